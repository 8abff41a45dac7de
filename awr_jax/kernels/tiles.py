"""The interface of a tile function, which runs on tiles in a GPU kernel or on whole arrays.

A tile function takes float32 tiles whose last axis is the channels, and may mix values along that
axis only. It reaches other pixels through the sums that its caller computes for it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

type Features = Float[Array, "batch height width channels"]
type Tile = Float[Array, "*pixels channels"]
type Extent = Int[Array, "batch 2"]  # The height and width of each image's valid region.

ALIGNMENT = 16  # Channel counts in a kernel are multiples of this.


class Linear(NamedTuple):
    """A linear layer for each image, or its gradient."""

    matrix: Float[Array, "batch inputs outputs"]
    bias: Float[Array, "batch 1 outputs"]


@runtime_checkable
class Layer(Protocol):
    """A `Linear` as a tile function sees it."""

    def __call__(self, x: Tile) -> Tile: ...
    def apply_transposed(self, y: Tile) -> Tile: ...


class ZeroPadding(Protocol):
    def __call__(self, x: Tile, row_offset: int = 0, column_offset: int = 0) -> Tile:
        """Zeroes the pixels of `x` whose position, plus the offsets, is outside the extent."""


class Results(NamedTuple):
    """What a tile function returns for a tile, and what its caller returns for the whole array."""

    outputs: Sequence[Any] = ()  # Tiles, which become feature maps.
    products: Sequence[Any] = ()  # Pairs (x, y), which become Linear(Σ xᵀy, Σ y) for each image.
    sums: Any = ()  # Tiles, which become one array of shape (batch, sums, channels).
    carry: Sequence[Any] = ()  # Tiles for the call on the next row.


# Takes the tiles, the parameters, a `ZeroPadding` and the carry.
type TileFunction = Callable[[Sequence[Tile], Any, ZeroPadding, Sequence[Tile]], Results]


class ArrayLayer(NamedTuple):
    """The `Layer` for whole feature maps. It multiplies in the dtype of the matrix."""

    linear: Linear

    def __call__(self, x: Features) -> Features:
        return (
            _multiply_features("bhwi,bio->bhwo", x, self.linear.matrix) + self.linear.bias[:, None]
        )

    def apply_transposed(self, y: Features) -> Features:
        return _multiply_features("bhwo,bio->bhwi", y, self.linear.matrix)


def _multiply_features(subscripts: str, x: Features, matrix: Array) -> Features:
    return jnp.einsum(subscripts, x.astype(matrix.dtype), matrix).astype(jnp.float32)


def zero_outside(x: Features, extent: Extent | None) -> Features:
    """Zeroes the pixels of `x` that are outside `extent`."""
    if extent is None:
        return x
    rows, columns = (lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in (1, 2))
    heights, widths = extent.T[..., None, None, None]
    return jnp.where((rows < heights) & (columns < widths), x, 0)


def map_arrays(
    function: TileFunction,
    inputs: Sequence[Features],
    layers: Sequence[Linear],
    extent: Extent | None,
) -> Results:
    """Applies `function`, which has no halo, sums or carry, to whole arrays in plain JAX."""
    dtype = inputs[0].dtype

    def zero_padding(x: Tile, row_offset: int = 0, column_offset: int = 0) -> Tile:
        return zero_outside(x, extent)

    def sum_products(x: Features, y: Features) -> Linear:
        x = jnp.pad(x.astype(dtype), ((0, 0),) * 3 + ((0, ALIGNMENT),), constant_values=1)
        total = jnp.einsum("bhwi,bhwo->bio", x, y.astype(dtype), preferred_element_type=jnp.float32)
        return Linear(total[:, :-ALIGNMENT], total[:, -1:])

    tiles = [x.astype(jnp.float32) for x in inputs]
    results = function(tiles, list(map(ArrayLayer, layers)), zero_padding, ())
    # Without the barrier, XLA would recompute a level's whole chain of residual additions.
    return Results(
        lax.optimization_barrier([output.astype(dtype) for output in results.outputs]),
        [sum_products(*pair) for pair in results.products],
    )


def broadcast_channels(values: Float[Array, "*pixels"], like: Tile) -> Tile:
    """Repeats each pixel's value over the channels of `like`. Mosaic has no `keepdims`."""
    return lax.broadcast_in_dim(values, like.shape, tuple(range(values.ndim)))


def split_halves(x: Tile) -> tuple[Tile, Tile]:
    """Returns the two halves of the channels of `x`. Mosaic has no `split`."""
    origin, half = [0] * (x.ndim - 1), x.shape[-1] // 2
    return lax.slice(x, [*origin, 0], [*x.shape[:-1], half]), lax.slice(x, [*origin, half], x.shape)


class Normalized(NamedTuple):
    """The result of LayerNorm without scale and shift."""

    values: Tile
    inverse_std: Tile

    def backpropagate(self, cotangent: Tile) -> Tile:
        projection = self.values * _average_channels(cotangent * self.values)
        return self.inverse_std * (cotangent - _average_channels(cotangent) - projection)


def normalize_tile(x: Tile) -> Normalized:
    centered = x - _average_channels(x)
    variance = (centered * centered).sum(-1) * (1 / x.shape[-1])
    inverse_std = broadcast_channels(lax.rsqrt(variance + 1e-6), x)
    return Normalized(centered * inverse_std, inverse_std)


def _average_channels(x: Tile) -> Tile:
    return broadcast_channels(x.sum(-1) * (1 / x.shape[-1]), x)
