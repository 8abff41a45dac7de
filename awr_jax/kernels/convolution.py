"""Dense convolutions and pixel shuffles."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float

from awr_jax.kernels.compiler_hints import block_fusion
from awr_jax.kernels.matmul import Inputs, Outputs, pointwise_conv

Kernel = Float[Array, "size size inputs outputs"]
LayerParams = Mapping[str, Array]  # "kernel" and "bias".


def conv2d(x: Inputs, kernel: Kernel, stride: int = 1) -> Outputs:
    """Convolves `x` in its dtype, zero-padded by half the size of `kernel`."""
    padding, layouts = [(len(kernel) // 2, len(kernel) // 2)] * 2, ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(
        x, kernel.astype(x.dtype), (stride, stride), padding, dimension_numbers=layouts
    )
    return block_fusion(y)


def fused_conv_dense(x: Inputs, convs: Sequence[LayerParams], dense: LayerParams) -> Outputs:
    """Applies `convs` to consecutive channel groups of `x`, then `dense` to their concatenation.

    They are multiplied into one kernel, so the wide intermediate map is never materialized.
    """
    split_indices = np.cumsum([len(conv["bias"]) for conv in convs])[:-1]
    blocks = jnp.split(dense["kernel"], split_indices)
    kernels = [conv["kernel"] @ block for conv, block in zip(convs, blocks, strict=True)]
    bias = dense["bias"] + jnp.concatenate([conv["bias"] for conv in convs]) @ dense["kernel"]
    return conv2d(x, jnp.concatenate(kernels, -2)) + bias.astype(x.dtype)


def upsample_conv2d(x: Inputs, kernel: Float[Array, "3 3 inputs outputs"]) -> Outputs:
    """Returns `conv2d` of `x` after 2× nearest-neighbor upsampling.

    A 3×3 window then covers only 2×2 distinct pixels. Summing the taps that read the same pixel
    leaves four ninths of the multiplications, and the upsampled input is never materialized.
    """
    for axis in (0, 1):
        first, middle, last = jnp.unstack(kernel, axis=axis)
        phases = [
            jnp.stack(taps, axis) for taps in ((first + middle, last), (first, middle + last))
        ]
        kernel = jnp.stack(phases, -2)
    padded, slices = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), np.s_[:-1, 1:]
    patches = jnp.concatenate([padded[:, rows, cols] for rows in slices for cols in slices], -1)
    y = pointwise_conv(patches, kernel.reshape(1, patches.shape[-1], -1))
    return pixel_shuffle(y, 2)[:, 1:-1, 1:-1]


def pixel_unshuffle(x: Inputs, factor: int) -> Outputs:
    """Moves each `factor`×`factor` block of pixels into the channels (space to depth)."""
    return rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=factor, j=factor)


def pixel_shuffle(x: Inputs, factor: int) -> Outputs:
    """Inverts `pixel_unshuffle` with the same `factor` (depth to space)."""
    return rearrange(x, "b h w (i j c) -> b (h i) (w j) c", i=factor, j=factor)
