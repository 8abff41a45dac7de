"""Linear operations that fold a preceding LayerNorm or per-channel scale into their weights.

The networks are bound by memory traffic. Scaling a matrix costs far less than scaling every
pixel, and it saves the backward pass a reduction over the pixels for each scale and shift.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from awr_jax.kernels.compiler_hints import block_fusion, save_for_backward
from awr_jax.kernels.matmul import (
    Matrices,
    Outputs,
    multiply_small,
    pointwise_conv,
    sum_outer_products,
)

type Features = Float[Array, "batch height width channels"]


class LazyAffine(NamedTuple):
    """The unevaluated feature map `scale·x + shift`, or `scale·LN(x) + shift` if `normalized`."""

    x: Features
    scale: Float[Array, "#batch channels"]
    shift: Float[Array, "#batch channels"]
    normalized: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape

    def evaluate(self) -> Features:
        """Returns the feature map as an array."""
        x = layer_normalize(self.x) if self.normalized else self.x
        scale, shift = (array[:, None, None].astype(x.dtype) for array in (self.scale, self.shift))
        return x * scale + shift

    def fold_into(
        self, matrices: Matrices, bias: Float[Array, "#batch outputs"]
    ) -> tuple[Matrices, Float[Array, "#batch outputs"]]:
        """Returns the `matrices` and `bias` of a next layer that applies the scale and shift."""
        offset = multiply_small(self.shift[:, None], matrices)[:, 0]
        return matrices * self.scale[:, :, None], bias + offset


# The input of a linear operation.
type LinearInput = Features | LazyAffine


def layer_normalize(x: Float[Array, "*axes channels"]) -> Float[Array, "*axes channels"]:
    """Returns LayerNorm of `x` over the last axis, without scale and shift."""
    return (_subtract_mean(x.astype(jnp.float32), -1) * _compute_inverse_std(x)).astype(x.dtype)


def scale_channels(x: Features, scale: Float[Array, "#batch channels"]) -> LazyAffine:
    """Returns `scale·x`, as the input of a linear operation."""
    return LazyAffine(x, scale, jnp.zeros((1, x.shape[-1])))


def apply_linear(
    x: Float[Array, "*axes inputs"] | LazyAffine,
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"],
    scale: Float[Array, " outputs"] | None = None,
) -> Float[Array, "*axes outputs"]:
    """Returns `scale·(x @ kernel + bias)` in the dtype of `x`."""
    if scale is not None:
        kernel, bias = kernel * scale, bias * scale
    if isinstance(x, LazyAffine):
        return project_pixels(x, kernel[None], bias[None])
    if x.ndim == 4:
        return pointwise_conv(x, kernel[None]) + bias.astype(x.dtype)
    return save_for_backward(x @ kernel.astype(x.dtype)) + bias.astype(x.dtype)


def project_pixels(
    features: LinearInput, matrices: Matrices, bias: Float[Array, "#batch outputs"] | None = None
) -> Outputs:
    """Returns `features @ matrices + bias`. `matrices` and `bias` are shared or per image."""
    bias = jnp.zeros((1, 1)) if bias is None else bias
    _, height, width, channels = features.shape
    pixel_count = height * width
    # On a small feature map, scaling the matrices costs more than scaling the pixels.
    is_small = not jax.export.is_symbolic_dim(pixel_count) and pixel_count < 4 * channels
    if isinstance(features, LazyAffine) and is_small:
        features = features.evaluate()
    if not isinstance(features, LazyAffine):
        return pointwise_conv(features, matrices) + bias[:, None, None].astype(features.dtype)

    x, (matrices, bias) = features.x, features.fold_into(matrices, bias)
    if features.normalized:
        # Zero-mean columns cancel each pixel's mean.
        y = pointwise_conv(x, _subtract_mean(matrices, 1)) * _compute_inverse_std(x)
    else:
        y = pointwise_conv(x, matrices)
    return (y + bias[:, None, None]).astype(x.dtype)


def pool_pixels(
    features: LinearInput, weights: Float[Array, "batch height width maps"]
) -> Float[Array, "batch maps channels"]:
    """Returns the weighted sum of the pixels of `features` for each map of `weights`."""
    if not isinstance(features, LazyAffine):
        return sum_outer_products(weights, features)
    x, scale, shift, normalized = features
    weight_sums = weights.sum((1, 2), dtype=jnp.float32)[..., None]
    if normalized:
        weights = (weights * _compute_inverse_std(x)).astype(x.dtype)
    sums = sum_outer_products(weights, x)
    sums = _subtract_mean(sums, -1) if normalized else sums
    return sums * scale[:, None] + weight_sums * shift[:, None]


def _compute_inverse_std(x: Float[Array, "*axes channels"]) -> Float[Array, "*axes 1"]:
    x = x.astype(jnp.float32)
    mean, mean_square = (save_for_backward(array.mean(-1, keepdims=True)) for array in (x, x**2))
    return block_fusion(jax.lax.rsqrt(jnp.maximum(mean_square - mean**2, 0) + 1e-6))


def _subtract_mean(x: Array, axis: int) -> Array:
    return x - x.mean(axis, keepdims=True)
