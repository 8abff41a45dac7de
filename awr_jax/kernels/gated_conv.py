"""The first stage of a WeatherBlock: LayerNorm, 1×1 and depthwise convolutions, gate and pooling.

The forward kernel reads and writes one feature map. It recomputes the 1×1 convolution for each of
three column shifts, because Mosaic cannot shift a tile's pixels in registers. For wide feature
maps, XLA applies the LayerNorm and the matrix, and the kernels start from its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from awr_jax.kernels.depthwise import depthwise_conv
from awr_jax.kernels.pointwise_stages import cast_gradients, map_pixels
from awr_jax.kernels.tile_kernel import Input, TileKernel
from awr_jax.kernels.tiles import (
    ALIGNMENT,
    ArrayLayer,
    Extent,
    Features,
    Layer,
    Linear,
    Results,
    Tile,
    ZeroPadding,
    normalize_tile,
    split_halves,
    zero_outside,
)

type Taps = Float[Array, "10 2*channels"]  # The 3×3 kernel in row-major order, then the bias.
type Tiles = Sequence[Tile]
# The input, the gated output, and its sum over the valid pixels.
type Gated = tuple[Features, Features, Float[Array, "batch 1 channels"]]

_MAX_NARROW_CHANNELS = 160  # A wider tile does not fit in the registers.


def _get_chunk_width(channels: int) -> int:
    """Returns the number of gated channels that one thread block computes."""
    return math.gcd(channels, 2 * ALIGNMENT)


def interleave_halves(x: Float[Array, "*axes 2*channels"]) -> Float[Array, "*axes 2*channels"]:
    """Reorders the last axis so that each chunk holds both factors of its part of the gate."""
    width = _get_chunk_width(x.shape[-1] // 2)
    return rearrange(x, "... (half chunk c) -> ... (chunk half c)", half=2, c=width)


def gated_conv_reference(x: Features, expand: Linear, taps: Taps, extent: Extent | None) -> Gated:
    """Defines `gated_conv` in plain JAX."""
    y = zero_outside(ArrayLayer(expand)(normalize_tile(x.astype(jnp.float32)).values), extent)
    z = depthwise_conv(y.astype(x.dtype), taps[:9].reshape(3, 3, -1), taps[9])
    width = _get_chunk_width(x.shape[-1])
    first, second = rearrange(z, "... (chunk half c) -> half ... (chunk c)", half=2, c=width)
    gated = first * second
    return x, gated, zero_outside(gated, extent).sum((1, 2), dtype=jnp.float32)[:, None]


def gated_conv(x: Features, expand: Linear, taps: Taps, extent: Extent | None) -> Gated:
    """Returns `x`, g = gate(depthwise(expand(LN(x)))), and the sum of g within `extent`.

    The channels of `expand` and `taps` are ordered by `interleave_halves`. Using the returned `x`
    saves the backward pass a separate addition.
    """
    function = gated_conv_reference if x.shape[-1] % ALIGNMENT else _gated_conv
    return function(x, expand, taps, extent)


def _get_source(x: Features, expand: Linear) -> tuple[Input, Any]:
    """Returns the input and the parameter from which `_expand_tile` computes expand(LN(x))."""
    if x.shape[-1] <= _MAX_NARROW_CHANNELS:
        return Input(x), expand
    normalized = normalize_tile(x.astype(jnp.float32)).values.astype(x.dtype)
    product = jnp.einsum("bhwi,bio->bhwo", normalized, expand.matrix)
    return Input(product, is_chunked=True), expand.bias


def _expand_tile(source: Tile, parameter: Any) -> Tile:
    is_layer = isinstance(parameter, Layer)
    y: Tile = parameter(normalize_tile(source).values) if is_layer else source + parameter(0)
    return y


def _convolve_row(
    row: Tiles, expand: Any, taps: Callable[[int], Tile], zero_padding: ZeroPadding, carry: Tiles
) -> tuple[Tile, Tiles]:
    """Adds `row` to the three output rows that it touches, and returns the one that is complete."""
    sums = [*carry, taps(9)]
    for column, x in enumerate(row):
        y = zero_padding(_expand_tile(x, expand), 1, column - 1)
        sums = [total + y * taps(3 * (2 - index) + column) for index, total in enumerate(sums)]
    return sums[0], sums[1:]


def _convolve_and_gate(
    tiles: Tiles, parameters: Any, zero_padding: ZeroPadding, carry: Tiles
) -> Results:
    expand, taps = parameters
    z, carry = _convolve_row(tiles, expand, taps, zero_padding, carry)
    first, second = split_halves(z)
    return Results([first * second], sums=[zero_padding(first * second)], carry=carry)


def _gate_backward(
    tiles: Tiles, parameters: Any, zero_padding: ZeroPadding, carry: Tiles
) -> Results:
    (*row, d_gated), (expand, taps, d_sum) = tiles, parameters
    z, carry = _convolve_row(row, expand, taps, zero_padding, carry)
    first, second = split_halves(z)
    d_gated += zero_padding(d_sum(0))
    return Results([jnp.concatenate([d_gated * second, d_gated * first], -1)], carry=carry)


def _depthwise_backward(
    tiles: Tiles, parameters: Any, zero_padding: ZeroPadding, carry: Tiles
) -> Results:
    (*d_z_row, x), (expand, taps) = tiles, parameters
    window = [*carry, *d_z_row]
    y = zero_padding(_expand_tile(x, expand))
    terms = [d_z * taps(8 - index) for index, d_z in enumerate(window)]
    d_taps = [*(d_z * y for d_z in reversed(window)), window[4]]
    return Results([zero_padding(sum(terms[1:], terms[0]))], sums=d_taps, carry=window[3:])


def _expand_backward(tiles: Tiles, layers: Sequence[Layer], *_: Any) -> Results:
    (x, d_x, d_y), [expand] = tiles, layers
    norm = normalize_tile(x)
    return Results([d_x + norm.backpropagate(expand.apply_transposed(d_y))], [(norm.values, d_y)])


def _run_convolution(
    function: Any, source: Input, inputs: Sequence[Input], parameters: Any, extent: Extent | None
) -> Results:
    """Runs a `function` that calls `_convolve_row` on `source`. `parameters[1]` is the taps."""
    channels = parameters[1].shape[-1] // 2
    width, inputs = _get_chunk_width(channels), [source._replace(has_halo=True), *inputs]
    return TileKernel(function, inputs, parameters, extent, channels // width, [2 * width] * 2)()


@jax.custom_vjp
def _gated_conv(x: Features, expand: Linear, taps: Taps, extent: Extent | None) -> Gated:
    source, layer = _get_source(x, expand)
    results = _run_convolution(_convolve_and_gate, source, [], [layer, taps[None]], extent)
    return x, results.outputs[0], results.sums


def _gated_conv_bwd(residuals: Any, cotangents: Gated) -> tuple[Features, Linear, Taps, None]:
    (x, expand, taps, extent), (d_x, d_gated, d_sum) = residuals, cotangents
    source, layer = _get_source(x, expand)
    [d_z] = _run_convolution(
        _gate_backward,
        source,
        [Input(d_gated, is_chunked=True)],
        [layer, taps[None], d_sum],
        extent,
    ).outputs
    # The ten sums take the most registers, so these chunks are the narrowest.
    [d_y], _, d_taps, _ = TileKernel(
        _depthwise_backward,
        [Input(d_z, has_halo=True, is_chunked=True), source],
        [layer, taps[None]],
        extent,
        chunk_count=d_z.shape[-1] // ALIGNMENT,
        carry_widths=[ALIGNMENT] * 6,
    )()
    results = map_pixels(_expand_backward, (x, d_x, d_y), [expand])
    return results.outputs[0], cast_gradients(results.products, [expand])[0], d_taps.sum(0), None


_gated_conv.defvjp(lambda *inputs: (_gated_conv(*inputs), inputs), _gated_conv_bwd)
