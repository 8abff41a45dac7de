"""Hopper's matrix multiplications, on a tile in registers and parameters in shared memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from awr_jax.kernels.tiles import ALIGNMENT, Linear, Tile

TILE_PIXELS = 64  # The row count of the wgmma instruction.

type Ref = Any


class SharedRows(NamedTuple):
    """Per-channel vectors. Indexing broadcasts one over the pixels of a tile."""

    ref: Ref

    def __call__(self, index: int) -> Tile:
        layout = plgpu.Layout.WGMMA.reduce(0)
        vector = plgpu.load(self.ref.at[index], layout=layout, optimized=False)
        return lax.broadcast_in_dim(vector, (TILE_PIXELS, len(vector)), (1,))


class SharedLayer(NamedTuple):
    """The `Layer` of a kernel."""

    matrix: Ref
    bias: Ref

    def __call__(self, x: Tile) -> Tile:
        return _multiply_tile(x, self.matrix) + SharedRows(self.bias)(0)

    def apply_transposed(self, y: Tile) -> Tile:
        return _multiply_tile(y, self.matrix.transpose((1, 0)))


def allocate_matrix(shape: tuple[int, ...], swizzled_sizes: tuple[int, ...]) -> Ref:
    """Returns shared memory for an operand of wgmma, with a swizzle that divides `swizzled_sizes`.

    Mosaic would infer a swizzle from one axis only, and can take minutes to do so.
    """
    columns = math.gcd(*swizzled_sizes, 64)
    tiling = plgpu.TilingTransform((8, columns))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(2 * columns)  # type: ignore[abstract]
    return plgpu.SMEM(shape, jnp.bfloat16, transforms=(tiling, swizzle))


def _multiply_tile(x: Tile, matrix: Ref) -> Tile:
    def accumulate(accumulator: Ref) -> Tile:
        plgpu.wgmma(accumulator, x.astype(matrix.dtype), matrix)
        product: Tile = accumulator[...]
        return product

    y: Tile = pl.run_scoped(accumulate, plgpu.ACC((TILE_PIXELS, matrix.shape[1]), jnp.float32))
    return y


class OuterProduct(NamedTuple):
    """The sum `[x, 1]ᵀ·y` over pixels, whose last rows are Σy.

    wgmma's result has a multiple of 64 rows, so it holds the transpose if that needs less padding.
    """

    x_width: int
    y_width: int

    @property
    def is_transposed(self) -> bool:
        x_width, y_width = self.x_width + ALIGNMENT, self.y_width
        return _round_up(y_width) * x_width < _round_up(x_width) * y_width

    @property
    def shape(self) -> tuple[int, int]:
        widths = self.x_width + ALIGNMENT, self.y_width
        rows, columns = reversed(widths) if self.is_transposed else widths
        return _round_up(rows), columns

    def accumulate(self, accumulator: Ref, x: Tile, y: Tile) -> None:
        def multiply(*buffers: Ref) -> None:
            for buffer, tile in zip(buffers, (y, x) if self.is_transposed else (x, y), strict=True):
                padded = tile.astype(buffer.dtype)
                if padding := buffer.shape[1] - tile.shape[1]:
                    ones = jnp.ones((TILE_PIXELS, padding), buffer.dtype)
                    padded = jnp.concatenate([padded, ones], 1)
                buffer[...] = padded
            plgpu.commit_smem()
            plgpu.wgmma(accumulator, buffers[0].transpose((1, 0)), buffers[1])
            plgpu.wgmma_wait(0)

        buffers = (allocate_matrix((TILE_PIXELS, width), self.shape) for width in self.shape)
        pl.run_scoped(multiply, *buffers)

    @property
    def packed_rows(self) -> int:
        """The row count of the result when its groups of 16 columns are stacked."""
        return math.prod(self.shape) // ALIGNMENT


def store_products(
    products: Sequence[OuterProduct], accumulators: Sequence[Ref], destination: Ref
) -> None:
    """Packs `accumulators` into the 16 columns of `destination`, for a single reduction."""
    offset = 0
    for product, accumulator in zip(products, accumulators, strict=True):
        total, (rows, columns) = accumulator[...], product.shape
        for column in range(0, columns, ALIGNMENT):
            group = lax.slice(total, (0, column), (rows, column + ALIGNMENT))
            destination[pl.ds(offset, rows)] = group
            offset += rows


def unpack_products(
    products: Sequence[OuterProduct], packed: Float[Array, "batch rows 16"]
) -> list[Linear]:
    """Inverts `store_products`, and removes the padding."""
    results, offset = [], 0
    for product in products:
        groups = packed[:, offset : (offset := offset + product.packed_rows)]
        total = rearrange(groups, "b (group row) c -> b row (group c)", row=product.shape[0])
        total = (total.mT if product.is_transposed else total)[..., : product.y_width]
        results.append(Linear(total[:, : product.x_width], total[:, product.x_width, None]))
    return results


def _round_up(width: int) -> int:
    return (width + TILE_PIXELS - 1) // TILE_PIXELS * TILE_PIXELS
