"""The 3×3 depthwise convolution, in the fastest implementation for each platform."""

import itertools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from awr_jax.kernels.compiler_hints import block_fusion, force_materialization

Features = Float[Array, "batch height width channels"]
Kernel = Float[Array, "3 3 channels"]


def depthwise_conv_reference(x: Features, kernel: Kernel) -> Features:
    """Returns the zero-padded grouped convolution of `x`. This defines `depthwise_conv`."""
    return lax.conv_general_dilated(
        x,
        kernel[:, :, None, :],
        window_strides=(1, 1),
        padding=((1, 1), (1, 1)),
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


def depthwise_conv(x: Features, kernel: Kernel, bias: Float[Array, " channels"]) -> Features:
    """Returns `depthwise_conv_reference(x, kernel) + bias` in the dtype of `x`."""
    weights = force_materialization(jnp.vstack([kernel.reshape(9, -1), bias])).astype(x.dtype)
    return _convolve_depthwise(x, weights[:9].reshape(kernel.shape)) + weights[9]


# Differentiating `platform_dependent` itself would store the residuals of both branches.
@jax.custom_vjp
def _convolve_depthwise(x: Features, kernel: Kernel) -> Features:
    y: Features = lax.platform_dependent(
        x, kernel, cpu=_sum_shifted_inputs, default=depthwise_conv_reference
    )
    return y


def _pad_border(x: Features) -> Features:
    return block_fusion(jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))))


def _sum_shifted_inputs(x: Features, kernel: Kernel) -> Features:
    """Convolves by nine multiply-adds, which XLA:CPU fuses with the operations that follow."""
    padded, (_, height, width, _) = _pad_border(x), x.shape
    terms = [
        padded[:, i : i + height, j : j + width] * kernel[i, j]
        for i, j in itertools.product(range(3), range(3))
    ]
    total: Features = sum(terms[1:], terms[0])
    return total


def _compute_cpu_kernel_gradient(x: Features, cotangent: Features) -> Kernel:
    """Accumulates one row of pixels at a time, so that the nine sums stay in the cache."""
    padded, (batch, height, width, channels) = _pad_border(x), x.shape

    def add_row(row: Array, sums: list[Array]) -> list[Array]:
        window = lax.dynamic_slice_in_dim(padded, row, 3, axis=1)
        weights = lax.dynamic_slice_in_dim(cotangent, row, 1, axis=1)
        return [total + window[:, :, j : j + width] * weights for j, total in enumerate(sums)]

    sums = lax.fori_loop(0, height, add_row, [jnp.zeros((batch, 3, width, channels), x.dtype)] * 3)
    return jnp.stack([total.sum((0, 2)) for total in sums], 1)


def _compute_reference_kernel_gradient(x: Features, cotangent: Features) -> Kernel:
    kernel = jax.ShapeDtypeStruct((3, 3, x.shape[-1]), x.dtype)
    transposed = jax.linear_transpose(lambda k: depthwise_conv_reference(x, k), kernel)
    gradient: Kernel = transposed(cotangent)[0]
    return gradient


def _depthwise_fwd(x: Features, kernel: Kernel) -> tuple[Features, tuple[Features, Kernel]]:
    return _convolve_depthwise(x, kernel), (x, kernel)


def _depthwise_bwd(
    residuals: tuple[Features, Kernel], cotangent: Features
) -> tuple[Features, Kernel]:
    x, kernel = residuals
    return _convolve_depthwise(cotangent, kernel[::-1, ::-1]), lax.platform_dependent(
        x, cotangent, cpu=_compute_cpu_kernel_gradient, default=_compute_reference_kernel_gradient
    )


_convolve_depthwise.defvjp(_depthwise_fwd, _depthwise_bwd)
