"""Compares each optimized operation with its definition, in value and in gradient."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from awr_jax.kernels.attention import dot_product_attention, token_softmax
from awr_jax.kernels.convolution import conv2d, upsample_conv2d
from awr_jax.kernels.depthwise import depthwise_conv, depthwise_conv_reference
from awr_jax.kernels.lazy_affine import LazyAffine, project_pixels
from awr_jax.kernels.matmul import pointwise_conv
from benchmarks.inputs import random_normal
from tests.assertions import assert_close, quick_jit


def assert_same_function(optimized, reference, *shapes):
    @partial(quick_jit, static_argnums=0)
    def compute_value_and_vjp(function, *arguments):
        output, vjp = jax.vjp(function, *arguments)
        return output, vjp(random_normal(*output.shape, seed=9))

    arguments = [random_normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_close(
        compute_value_and_vjp(optimized, *arguments), compute_value_and_vjp(reference, *arguments)
    )


@pytest.mark.parametrize("size", [(1, 1), (5, 7)])
def test_depthwise_conv_matches_reference(size):
    def reference(x, kernel, bias):
        return depthwise_conv_reference(x, kernel) + bias

    assert_same_function(depthwise_conv, reference, (2, *size, 4), (3, 3, 4), (4,))


def test_upsample_conv2d_matches_reference():
    def reference(x, kernel):
        return conv2d(x.repeat(2, 1).repeat(2, 2), kernel)

    assert_same_function(upsample_conv2d, reference, (2, 3, 4, 3), (3, 3, 3, 5))


@pytest.mark.parametrize("matrix_count", [1, 2])
def test_pointwise_conv_matches_matmul_over_several_strips(matrix_count):
    assert_same_function(
        pointwise_conv, lambda x, w: x @ w[:, None], (2, 24, 100, 3), (matrix_count, 3, 5)
    )


@pytest.mark.parametrize("size", [(2, 2), (6, 7)], ids=["evaluated", "folded"])
def test_lazy_norm_matches_norm_then_matmul(size):
    def optimized(x, scale, shift, matrix, bias):
        return project_pixels(LazyAffine(x + 3, scale, shift, normalized=True), matrix, bias)

    def reference(x, scale, shift, matrix, bias):
        normalized = jax.nn.standardize(x + 3, epsilon=1e-6)
        return (normalized * scale[:, None, None] + shift[:, None, None]) @ matrix[0] + bias

    assert_same_function(optimized, reference, (2, *size, 8), (2, 8), (2, 8), (1, 8, 5), (1, 5))


@pytest.mark.parametrize("scale", [1, 200])
def test_token_softmax_matches_softmax(scale):
    assert_same_function(
        lambda x: token_softmax(scale * x), lambda x: jax.nn.softmax(scale * x), (2, 30, 8)
    )


def test_chunked_attention_matches_reference():
    mask = np.arange(600) < np.array([[600], [250]])
    assert_same_function(
        lambda *arrays: dot_product_attention(*arrays, mask),
        lambda *arrays: jax.nn.dot_product_attention(*arrays, mask=mask[:, None, None]),
        (2, 1000, 2, 4),
        *[(2, 600, 2, 4)] * 2,
    )


@pytest.mark.parametrize(("differentiate", "max_mebibytes"), [(False, 32), (True, 64)])
def test_attention_memory_is_bounded(differentiate, max_mebibytes):
    """The logits total 8 GiB, and one chunk of them is 8 MiB."""

    def sum_attention(query, key, value):
        return jnp.square(dot_product_attention(query, key, value, None)).sum()

    query, key = (jax.ShapeDtypeStruct((1, count, 1, 8), jnp.float32) for count in (2**17, 2**14))
    function = jax.grad(sum_attention, (0, 1, 2)) if differentiate else sum_attention
    memory = quick_jit(function).lower(query, key, key).compile().memory_analysis()
    assert memory.temp_size_in_bytes < max_mebibytes * 2**20


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_cpu_implementations_are_lowered_only_for_cpu(platform):
    def compute_loss(x, kernel, taps):
        y = depthwise_conv(conv2d(x, kernel), taps, taps[0, 0])
        tokens = y.reshape(1, -1, 1, 4)  # 2**24 logits, which only a CPU splits into chunks.
        return dot_product_attention(tokens, tokens, tokens, None).sum()

    traced = jax.jit(jax.grad(compute_loss, (0, 1, 2))).trace(
        random_normal(1, 64, 64, 4), random_normal(3, 3, 4, 4), random_normal(3, 3, 4)
    )
    module = traced.lower(lowering_platforms=(platform,)).as_text()
    on_cpu = platform == "cpu"
    assert ("stablehlo.reduce_precision" in module) == on_cpu
    assert ("stablehlo.while" in module) == on_cpu
    assert ("feature_group_count = 4" in module) != on_cpu
