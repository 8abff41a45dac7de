"""Each fused kernel with its plain definition and seeded arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from awr_jax.kernels import gated_conv, pointwise_stages
from awr_jax.kernels.attention import cudnn_attention, dot_product_attention
from awr_jax.kernels.tiles import ALIGNMENT, Linear


class KernelCase(NamedTuple):
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: tuple[Any, ...]  # Those with a gradient.
    constants: tuple[Any, ...] = ()


def create_block_cases(shape: tuple[int, int, int, int]) -> dict[str, KernelCase]:
    """Returns the cases of a WeatherBlock whose input has `shape`. Its first image has padding."""
    batch, height, width, channels = shape
    rng = np.random.default_rng(0)

    def sample_features(count: int) -> np.ndarray:
        return rng.standard_normal((*shape[:3], count), np.float32).astype(jnp.bfloat16)

    def sample_layer(inputs: int, outputs: int) -> Linear:
        matrix = rng.normal(0, inputs**-0.5, (batch, inputs, outputs)).astype(jnp.bfloat16)
        return Linear(matrix, np.float32(rng.normal(0, 0.3, (batch, 1, outputs))))

    x, y, tokens = map(sample_features, (channels, channels, ALIGNMENT))
    square, expand = sample_layer(channels, channels), sample_layer(channels, 2 * channels)
    taps = np.float32(rng.normal(0, 0.3, (10, 2 * channels)))
    extent = np.array([(height - 1, width - 5), *[(height, width)] * (batch - 1)], np.int32)
    feed_forward = pointwise_stages.feed_forward, pointwise_stages.feed_forward_reference
    return {
        "gated_conv": KernelCase(
            gated_conv.gated_conv, gated_conv.gated_conv_reference, (x, expand, taps), (extent,)
        ),
        "attend_to_tokens": KernelCase(
            pointwise_stages.attend_to_tokens,
            pointwise_stages.attend_to_tokens_reference,
            (x, y, [square, sample_layer(channels, ALIGNMENT)]),
            (extent,),
        ),
        "feed_forward": KernelCase(
            *feed_forward, (x, tokens, [sample_layer(ALIGNMENT, channels), expand, square])
        ),
        "feed_forward_without_igca": KernelCase(
            *feed_forward, (x, y, [sample_layer(channels, channels), expand, square])
        ),
    }


def create_attention_case() -> KernelCase:
    """Returns WeatherClean's attention at its first stage, with some keys masked."""
    rng, shapes = np.random.default_rng(0), [(8, count, 1, 64) for count in (4096, 256, 256)]
    arguments = tuple(rng.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    mask = np.arange(256) < rng.integers(128, 257, (8, 1))
    return KernelCase(cudnn_attention, dot_product_attention, arguments, (mask,))


def add_backward_pass(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function from `(arguments, constants)` to the results and the gradients."""

    def create_cotangent(result: jax.Array) -> jax.Array:
        values = jax.random.normal(jax.random.key(0), result.shape, jnp.bfloat16)
        return values.astype(result.dtype)

    def compute_gradients(arguments: Any, constants: Any) -> Any:
        results, pullback = jax.vjp(lambda *inputs: function(*inputs, *constants), *arguments)
        return results, pullback(jax.tree.map(create_cotangent, results))

    return compute_gradients


def compute_expected(case: KernelCase) -> Any:
    """Returns the results and gradients of the plain definition, in float32."""
    arguments = jax.tree.map(lambda array: array.astype(np.float32), case.arguments)
    with jax.default_matmul_precision("highest"):
        return jax.jit(add_backward_pass(case.reference))(arguments, case.constants)


def compute_max_error(actual: Any, expected: Any) -> float:
    """Returns the largest ‖actual − expected‖ / ‖expected‖ over the arrays, or NaN."""
    errors = jax.tree.map(
        lambda a, b: jnp.linalg.norm(a.astype(jnp.float32) - b) / jnp.linalg.norm(b),
        actual,
        expected,
    )
    return float(np.max(jax.tree.leaves(errors)))
