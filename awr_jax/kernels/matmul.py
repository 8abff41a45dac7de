"""Matrix multiplications, mostly over the pixels of feature maps."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from awr_jax.kernels.compiler_hints import save_for_backward

Inputs = Float[Array, "batch height width inputs"]
Outputs = Float[Array, "batch height width outputs"]
Matrices = Float[Array, "#batch inputs outputs"]

# With fewer input channels, recomputing a matmul costs less than storing its result.
_MIN_CHANNELS_TO_SAVE = 128


def multiply_small(
    left: Float[Array, "*axes rows inner"], right: Float[Array, "*#axes inner columns"]
) -> Float[Array, "*axes rows columns"]:
    """Returns `left @ right` as a reduction, which XLA fuses with the operations around it."""
    return (left[..., None] * right[..., None, :, :]).sum(-2)


def sum_outer_products(x: Inputs, y: Outputs) -> Float[Array, "batch inputs outputs"]:
    """Returns Σ xᵀy over each image's pixels, in float32.

    A single matmul would have a tiny result and a very long contraction, which fits no cache and
    occupies few of a GPU's cores. So horizontal strips are multiplied separately (split-K).
    """
    batch, height, width, inputs = x.shape
    strip_count = height
    if not jax.export.is_symbolic_dim(height * width):
        max_count = max(height * width // max(8 * min(inputs, y.shape[-1]), 1024), 1)
        strip_count = next(count for count in range(max_count, 0, -1) if height % count == 0)
    left, right = (array.reshape(batch, strip_count, -1, array.shape[-1]) for array in (x, y))
    partial_sums = jnp.einsum("bsni,bsno->bsio", left, right, preferred_element_type=jnp.float32)
    return partial_sums.sum(1)


@jax.custom_vjp
def pointwise_conv(x: Inputs, matrices: Matrices) -> Outputs:
    """Returns the 1×1 convolution of `x` in its dtype. `matrices` is shared or per image."""
    return _multiply_pixels("bni,bio->bno", x, matrices)


def _multiply_pixels(subscripts: str, x: Inputs, matrices: Matrices) -> Outputs:
    rows = x.reshape(matrices.shape[0], -1, x.shape[-1])
    y = jnp.einsum(subscripts, rows, matrices.astype(x.dtype))
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _pointwise_conv_fwd(x: Inputs, matrices: Matrices) -> tuple[Outputs, tuple[Inputs, Matrices]]:
    y = pointwise_conv(x, matrices)
    return (save_for_backward(y) if x.shape[-1] >= _MIN_CHANNELS_TO_SAVE else y), (x, matrices)


def _pointwise_conv_bwd(
    residuals: tuple[Inputs, Matrices], cotangent: Outputs
) -> tuple[Inputs, Matrices]:
    x, matrices = residuals
    grouped = (array.reshape(len(matrices), -1, *array.shape[2:]) for array in (x, cotangent))
    matrix_gradient = sum_outer_products(*grouped)
    input_gradient = _multiply_pixels("bno,bio->bni", cotangent, matrices)
    return input_gradient, matrix_gradient.astype(matrices.dtype)


pointwise_conv.defvjp(_pointwise_conv_fwd, _pointwise_conv_bwd)
