"""The per-pixel stages of a WeatherBlock, each one kernel forward and one backward.

Both begin with `x + mix(y)`, which ends the block's previous residual branch. Their LayerNorms
have no scale and shift, which the caller folds into the next layer.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from awr_jax.kernels.tile_kernel import Input, TileKernel
from awr_jax.kernels.tiles import (
    Extent,
    Features,
    Layer,
    Linear,
    Results,
    Tile,
    TileFunction,
    ZeroPadding,
    broadcast_channels,
    map_arrays,
    normalize_tile,
    split_halves,
)

type Tiles = Sequence[Tile]
type Layers = Sequence[Layer]


def map_pixels(
    function: TileFunction,
    inputs: Sequence[Features],
    layers: Sequence[Linear],
    extent: Extent | None = None,
) -> Results:
    """Returns `map_arrays` of the arguments, from one kernel if the layers fit in one."""
    kernel = TileKernel(function, list(map(Input, inputs)), layers, extent)
    return kernel() if kernel.is_supported else map_arrays(function, inputs, layers, extent)


def cast_gradients(gradients: Sequence[Linear], layers: Sequence[Linear]) -> Sequence[Linear]:
    """Returns `gradients` in the dtypes of `layers`."""
    return [
        Linear(gradient.matrix.astype(layer.matrix.dtype), gradient.bias)
        for gradient, layer in zip(gradients, layers, strict=True)
    ]


def _feed_forward(tiles: Tiles, layers: Layers, *_: Any) -> Results:
    (x, y), (mix, expand, contract) = tiles, layers
    x += mix(y)
    first, second = split_halves(expand(normalize_tile(x).values))
    return Results([x + contract(first * second)])


def _feed_forward_backward(tiles: Tiles, layers: Layers, *_: Any) -> Results:
    (x, y, d_output), (mix, expand, contract) = tiles, layers
    norm = normalize_tile(x + mix(y))
    first, second = split_halves(expand(norm.values))
    d_gated = contract.apply_transposed(d_output)
    d_expanded = jnp.concatenate([d_gated * second, d_gated * first], -1)
    d_x = d_output + norm.backpropagate(expand.apply_transposed(d_expanded))
    products = [(y, d_x), (norm.values, d_expanded), (first * second, d_output)]
    return Results([d_x, mix.apply_transposed(d_x)], products)


def feed_forward_reference(x: Features, y: Features, layers: Sequence[Linear]) -> Features:
    """Defines `feed_forward` in plain JAX."""
    output: Features = map_arrays(_feed_forward, (x, y), layers, None).outputs[0]
    return output


@jax.custom_vjp
def feed_forward(x: Features, y: Features, layers: Sequence[Linear]) -> Features:
    """Returns z + contract(gate(expand(LN(z)))) for z = x + mix(y).

    `layers` is the list of mix, expand and contract.
    """
    output: Features = map_pixels(_feed_forward, (x, y), layers).outputs[0]
    return output


def _feed_forward_bwd(residuals: Any, cotangent: Features) -> tuple[Any, ...]:
    x, y, layers = residuals
    results = map_pixels(_feed_forward_backward, (x, y, cotangent), layers)
    return *results.outputs, cast_gradients(results.products, layers)


feed_forward.defvjp(lambda *inputs: (feed_forward(*inputs), inputs), _feed_forward_bwd)


def _compute_softmax(logits: Tile) -> Tile:
    weights = jnp.exp(logits - broadcast_channels(logits.max(-1), logits))
    return weights * broadcast_channels(1 / weights.sum(-1), weights)


def _attend_to_tokens(tiles: Tiles, layers: Layers, zero_padding: ZeroPadding, _: Tiles) -> Results:
    (x, y), (mix, address) = tiles, layers
    x += mix(y)
    normalized = normalize_tile(x).values
    weights = _compute_softmax(address(normalized))
    return Results([x, weights], [(normalized, zero_padding(weights))])


def _attend_to_tokens_backward(
    tiles: Tiles, layers: Layers, zero_padding: ZeroPadding, _: Tiles
) -> Results:
    (z, y, weights, d_z, d_weights), (mix, address, d_pooled) = tiles, layers
    norm = normalize_tile(z)
    d_weights += zero_padding(d_pooled(norm.values))
    d_logits = weights * (d_weights - broadcast_channels((d_weights * weights).sum(-1), weights))
    d_norm = address.apply_transposed(d_logits) + d_pooled.apply_transposed(zero_padding(weights))
    d_x = d_z + norm.backpropagate(d_norm)
    return Results([d_x, mix.apply_transposed(d_x)], [(y, d_x), (norm.values, d_logits)])


type Attended = tuple[Features, Features, Linear]


def attend_to_tokens_reference(
    x: Features, y: Features, layers: Sequence[Linear], extent: Extent | None
) -> Attended:
    """Defines `attend_to_tokens` in plain JAX."""
    (z, weights), [pooled], *_ = map_arrays(_attend_to_tokens, (x, y), layers, extent)
    return z, weights, pooled


@jax.custom_vjp
def attend_to_tokens(
    x: Features, y: Features, layers: Sequence[Linear], extent: Extent | None
) -> Attended:
    """Returns z = x + mix(y), A = softmax(address(LN(z))), and Σ LN(z)ᵀA and ΣA within `extent`.

    `layers` is the list of mix and address.
    """
    (z, weights), [pooled], *_ = map_pixels(_attend_to_tokens, (x, y), layers, extent)
    return z, weights, pooled


def _attend_to_tokens_fwd(
    x: Features, y: Features, layers: Sequence[Linear], extent: Extent | None
) -> tuple[Attended, Any]:
    z, weights, pooled = attend_to_tokens(x, y, layers, extent)
    return (z, weights, pooled), ((z, y, weights), layers, extent)


def _attend_to_tokens_bwd(residuals: Any, cotangents: Attended) -> tuple[Any, ...]:
    (features, layers, extent), (d_z, d_weights, d_pooled) = residuals, cotangents
    all_layers = [*layers, *cast_gradients([d_pooled], layers[:1])]
    results = map_pixels(
        _attend_to_tokens_backward, (*features, d_z, d_weights), all_layers, extent
    )
    return *results.outputs, cast_gradients(results.products, layers), None


attend_to_tokens.defvjp(_attend_to_tokens_fwd, _attend_to_tokens_bwd)
