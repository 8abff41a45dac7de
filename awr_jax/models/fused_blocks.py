"""A level's WeatherBlocks as fused GPU kernels, on the same parameters and statistics.

Every modulation and scale that does not depend on the features is folded into a matrix for each
image, for all the blocks at once.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from awr_jax.kernels.gated_conv import Taps, gated_conv, interleave_halves
from awr_jax.kernels.lazy_affine import LazyAffine
from awr_jax.kernels.matmul import multiply_small
from awr_jax.kernels.pointwise_stages import attend_to_tokens, feed_forward
from awr_jax.kernels.tile_kernel import WIDTH_MULTIPLE
from awr_jax.kernels.tiles import ALIGNMENT, Linear
from awr_jax.models.conditioning import Guidance, PreNorm, attend_over_channels
from awr_jax.models.layers import BLOCK_VARIABLE_AXES, get_statistic
from awr_jax.models.padding import Extent, Features, Validity

type Params = Mapping[str, Any]

_MASKED_LOGIT = -1e4


class _FoldedAttention(NamedTuple):
    address: Linear
    scale: Float[Array, "#batch channels"]
    shift: Float[Array, "#batch channels"]
    query_kernel: Float[Array, "channels channels"]
    key: Float[Array, "batch tokens channels"]
    value: Float[Array, "batch tokens channels"]
    output: Params


class _FoldedBlock(NamedTuple):
    sca_in: Linear
    taps: Taps
    sca_attention: Params
    sca_out: Linear  # In float32, because the channel attention is still to be folded in.
    igca: _FoldedAttention | None
    ffn_in: Linear
    ffn_out: Linear


def apply_fused_blocks(
    params: Params, x: Features, guidance: Guidance, valid: Validity, name: str
) -> Features:
    """Returns `x` after the blocks whose stacked parameters are `params`, in the scope `name`."""
    blocks = jax.vmap(_fold_block, (0, None, None))(params, x, guidance)
    extent, pixel_count, width = valid.get_extent(x), valid.count_positions(x), x.shape[2]
    if padding := -width % WIDTH_MULTIPLE:
        extent = jnp.array([x.shape[1:3]] * len(x)) if extent is None else extent
        x = jnp.pad(x, ((0, 0), (0, 0), (0, padding), (0, 0)))
    scan = nn.scan(
        _FusedBlock,
        variable_axes=BLOCK_VARIABLE_AXES,
        in_axes=(0, nn.broadcast, nn.broadcast),
        unroll=len(blocks.taps),  # A loop would copy each residual into and out of a stack.
        check_constancy_invariants=False,
    )
    y: Features = scan(name=name)(x, blocks, extent, pixel_count)[0]
    return y[:, :, :width]


def _modulate_norms(params: Params, x: Features, guidance: Guidance) -> dict[str, LazyAffine]:
    """Returns a block's modulated LayerNorms by name, from one matrix multiplication."""
    names = [name for name in params if name.endswith("_norm")]

    def get_scale_and_shift(norm_params: Params) -> Any:
        return PreNorm(parent=None).apply({"params": norm_params}, x, guidance.summary)[1:3]

    stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *(params[name] for name in names))
    rows = zip(names, *map(jnp.unstack, jax.vmap(get_scale_and_shift)(stacked)), strict=True)
    return {name: LazyAffine(x, scale, shift) for name, scale, shift in rows}


def _fold_block(params: Params, x: Features, guidance: Guidance) -> _FoldedBlock:
    batch, channels = len(x), x.shape[-1]
    norms = _modulate_norms(params, x, guidance)

    def broadcast_images(array: Array) -> Array:
        return jnp.broadcast_to(array, (batch, *array.shape[-2:]))

    def create_linear(matrix: Array, bias: Array, dtype: Any = x.dtype) -> Linear:
        return Linear(broadcast_images(matrix).astype(dtype), broadcast_images(bias[..., None, :]))

    def fold_input(norm: str, kernel: Array, bias: Array) -> Linear:
        return create_linear(*norms[norm].fold_into(kernel, bias))

    def fold_output(layer: Params, scale: str) -> Params:
        return {name: array * params[scale] for name, array in layer.items()}

    def fold_attention(tokens: Float[Array, "batch tokens hidden"]) -> _FoldedAttention:
        layers, norm, padding = params["igca"], norms["igca_norm"], -tokens.shape[1] % ALIGNMENT
        spatial_key, key, value = jnp.split(tokens @ layers["text"]["kernel"], 3, -1)
        matrix = jnp.pad(spatial_key.mT / math.sqrt(channels), ((0, 0), (0, 0), (0, padding)))
        bias = jnp.pad(jnp.zeros(tokens.shape[1]), (0, padding), constant_values=_MASKED_LOGIT)
        address, output = fold_input("igca_norm", matrix, bias), layers["output"]
        query_kernel, output = layers["query"]["kernel"], fold_output(output, "igca_scale")
        return _FoldedAttention(address, norm.scale, norm.shift, query_kernel, key, value, output)

    sca_in, depthwise = jax.tree.map(interleave_halves, (params["sca_in"], params["sca_depthwise"]))
    sca_out, ffn_out = (fold_output(params[f"{x}_out"], f"{x}_scale") for x in ("sca", "ffn"))
    return _FoldedBlock(
        fold_input("sca_norm", **sca_in),
        jnp.vstack([depthwise["taps"].reshape(9, -1), depthwise["bias"]]),
        params["sca_attention"],
        create_linear(sca_out["kernel"], sca_out["bias"], jnp.float32),
        None if guidance.tokens is None else fold_attention(guidance.tokens),
        fold_input("ffn_norm", **params["ffn_in"]),
        create_linear(ffn_out["kernel"], ffn_out["bias"]),
    )


class _FusedBlock(nn.Module):
    @nn.compact
    def __call__(
        self, x: Features, block: _FoldedBlock, extent: Extent | None, pixel_count: Array
    ) -> tuple[Features, None]:
        x, y, sums = gated_conv(x, block.sca_in, block.taps, extent)
        pooled = get_statistic(self, "sca_pool", lambda: sums[:, 0] / pixel_count)
        attention = (
            multiply_small(pooled, block.sca_attention["kernel"]) + block.sca_attention["bias"]
        )
        matrix = (attention[..., None] * block.sca_out.matrix).astype(x.dtype)
        mix = Linear(matrix, block.sca_out.bias)
        if block.igca is not None:
            x, y, pooled_sums = attend_to_tokens(x, y, [mix, block.igca.address], extent)
            mix = _TokenMixing(name="igca")(block.igca, pooled_sums, pixel_count)
        return feed_forward(x, y, [mix, block.ffn_in, block.ffn_out]), None


class _TokenMixing(nn.Module):
    """Returns the layer that maps a pixel's token weights to IGCA's output."""

    @nn.compact
    def __call__(self, igca: _FoldedAttention, sums: Linear, pixel_count: Array) -> Linear:
        _, token_count, channels = igca.key.shape

        def pool_features() -> Float[Array, "batch tokens*channels"]:
            modulated = sums.matrix * igca.scale[..., None] + sums.bias * igca.shift[..., None]
            return rearrange(modulated[..., :token_count], "b c t -> b (t c)") / pixel_count

        pooled = get_statistic(self, "pool", pool_features).reshape(igca.key.shape)
        attended = attend_over_channels(
            multiply_small(pooled, igca.query_kernel), igca.key, igca.value
        )
        padding = ((0, 0), (0, -token_count % ALIGNMENT), (0, 0))
        matrix = jnp.pad(multiply_small(attended, igca.output["kernel"]), padding)
        bias = jnp.broadcast_to(igca.output["bias"], (len(matrix), 1, channels))
        return Linear(matrix.astype(igca.address.matrix.dtype), bias)
