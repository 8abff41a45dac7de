"""The program of one thread block of a `TileKernel`.

The copy engine (TMA) fetches rows ahead of their use. It reads zeros outside an array, and drops
writes there.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int

from awr_jax.kernels.tiles import Linear, Results, Tile, TileFunction
from awr_jax.kernels.wgmma import (
    TILE_PIXELS,
    Ref,
    SharedLayer,
    SharedRows,
    allocate_matrix,
    store_products,
)

GRID_NAMES = ("image", "band", "strip", "chunk")

type Index = Int[Array, ""] | int
type LoopState = tuple[list[Tile], list[Tile]]  # The function's carry, and the running sums.


class TileCopy(NamedTuple):
    row_offset: int
    column_offset: int
    width: int  # In channels.


class BlockPlan(NamedTuple):
    function: TileFunction
    copies: Sequence[Sequence[TileCopy]]  # For each input.
    parameters: Any  # The shape and dtype of one chunk of each.
    widths: Results  # The channel count of each result of the function.
    stage_count: int  # The number of rows in flight.
    band_rows: int


class _Scratch(NamedTuple):
    tiles: Sequence[Ref]
    tile_barriers: Ref
    parameters: Any
    parameter_barrier: Ref
    outputs: Sequence[Ref]


def allocate_scratch(plan: BlockPlan) -> _Scratch:
    def allocate_parameter(x: jax.ShapeDtypeStruct) -> Ref:
        is_matrix = x.dtype == jnp.bfloat16
        return allocate_matrix(x.shape, x.shape) if is_matrix else plgpu.SMEM(x.shape, x.dtype)

    widths = [copy.width for row in plan.copies for copy in row]
    return _Scratch(
        [plgpu.SMEM((plan.stage_count, TILE_PIXELS, width), jnp.bfloat16) for width in widths],
        plgpu.Barrier(num_arrivals=len(widths), num_barriers=plan.stage_count),
        jax.tree.map(allocate_parameter, plan.parameters),
        plgpu.Barrier(num_arrivals=len(jax.tree.leaves(plan.parameters))),
        [plgpu.SMEM((TILE_PIXELS, width), jnp.bfloat16) for width in plan.widths.outputs],
    )


def run_block(
    plan: BlockPlan,
    inputs: Sequence[Ref],
    parameters: Any,
    extent: Ref | None,
    outputs: Sequence[Ref],
    products: Ref | None,
    sums: Ref | None,
    scratch: _Scratch,
) -> None:
    image, band, strip, chunk = map(lax.axis_index, GRID_NAMES)
    valid_size = inputs[0].shape[1:3] if extent is None else (extent[image, 0], extent[image, 1])
    origin = band * plan.band_rows, strip * TILE_PIXELS
    block = _Block(plan, inputs, outputs, scratch, image, chunk, origin, valid_size)
    warm_up_count = 2 * any(copy.row_offset for row in plan.copies for copy in row)

    def process_band(*accumulators: Ref) -> None:
        def warm_up(row: Array, carry: list[Tile]) -> list[Tile]:
            return list(block.apply_function(row, carry, warm_up_count).carry)

        def process_row(row: Array, state: LoopState) -> LoopState:
            results = block.apply_function(row, state[0], warm_up_count)
            block.store_outputs(row, results.outputs)
            for index, product in enumerate(plan.widths.products):
                product.accumulate(accumulators[index], *results.products[index])
            return list(results.carry), [a + b for a, b in zip(state[1], results.sums, strict=True)]

        carry, totals = (list(map(_create_zeros, x)) for x in (plan.widths.carry, plan.widths.sums))
        if warm_up_count:
            carry = lax.fori_loop(-warm_up_count, 0, warm_up, carry)
        _, totals = lax.fori_loop(0, plan.band_rows, process_row, (carry, totals))
        if products is not None:
            store_products(plan.widths.products, accumulators, products.at[image, band, strip])
        if sums is not None:
            channels = block.get_channels(sums, plan.widths.sums[0])
            _store_sums(totals, sums.at[image, band, strip, :, channels])

    sources, buffers = map(jax.tree.leaves, (parameters, scratch.parameters))
    for source, buffer in zip(sources, buffers, strict=True):
        channels = block.get_channels(source, buffer.shape[1])
        window = source.at[image if source.shape[0] > 1 else 0, :, channels]
        plgpu.copy_gmem_to_smem(window, buffer, scratch.parameter_barrier)
    for slot in range(min(plan.stage_count, warm_up_count + plan.band_rows)):
        block.fetch_row(slot - warm_up_count, slot)
    plgpu.barrier_wait(scratch.parameter_barrier)
    pl.run_scoped(process_band, *(plgpu.ACC(x.shape, jnp.float32) for x in plan.widths.products))
    plgpu.wait_smem_to_gmem(0)


@dataclasses.dataclass(frozen=True)
class _Block:
    """The operations on one row of a band. Rows are numbered from the band's `origin`."""

    plan: BlockPlan
    inputs: Sequence[Ref]
    outputs: Sequence[Ref]
    scratch: _Scratch
    image: Array
    chunk: Array
    origin: tuple[Array, Array]
    valid_size: tuple[Index, Index]

    def get_channels(self, ref: Ref, width: int) -> Any:
        return slice(None) if ref.shape[-1] == width else pl.ds(self.chunk * width, width)

    def get_window(self, ref: Ref, row: Index, copy: TileCopy) -> Ref:
        top, left = self.origin
        columns = pl.ds(left + copy.column_offset, TILE_PIXELS)
        channels = self.get_channels(ref, copy.width)
        return ref.at[self.image, top + row + copy.row_offset, columns, channels]

    def fetch_row(self, row: Index, slot: Index) -> None:
        buffers, barrier = iter(self.scratch.tiles), self.scratch.tile_barriers.at[slot]
        for source, copies in zip(self.inputs, self.plan.copies, strict=True):
            for copy in copies:
                window = self.get_window(source, row, copy)
                plgpu.copy_gmem_to_smem(window, next(buffers).at[slot], barrier)

    def apply_function(self, row: Array, carry: Sequence[Tile], warm_up_count: int) -> Results:
        plan, scratch = self.plan, self.scratch
        slot, next_row = lax.rem(row + warm_up_count, plan.stage_count), row + plan.stage_count
        plgpu.barrier_wait(scratch.tile_barriers.at[slot])
        tiles = [
            plgpu.load(buffer.at[slot], layout=plgpu.Layout.WGMMA).astype(jnp.float32)
            for buffer in scratch.tiles
        ]
        plgpu.commit_smem()  # Orders those loads before the copies that overwrite their slot.
        pl.when(next_row < plan.band_rows)(lambda: self.fetch_row(next_row, slot))
        layers = [
            SharedLayer(*buffer) if isinstance(buffer, Linear) else SharedRows(buffer)
            for buffer in scratch.parameters
        ]
        return plan.function(tiles, layers, functools.partial(self.zero_padding, row), carry)

    def zero_padding(
        self, row: Array, x: Tile, row_offset: int = 0, column_offset: int = 0
    ) -> Tile:
        (top, left), (height, width) = self.origin, self.valid_size
        y = top + row + row_offset
        stop = jnp.where((y >= 0) & (y < height), width, 0)
        column = left + column_offset + lax.broadcasted_iota(jnp.int32, x.shape, 0)
        return jnp.where((column >= 0) & (column < stop), x, 0)

    def store_outputs(self, row: Array, tiles: Sequence[Tile]) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for buffer, tile in zip(self.scratch.outputs, tiles, strict=True):
            buffer[...] = tile.astype(buffer.dtype)
        plgpu.commit_smem()
        for buffer, output in zip(self.scratch.outputs, self.outputs, strict=True):
            window = self.get_window(output, row, TileCopy(0, 0, buffer.shape[1]))
            plgpu.copy_smem_to_gmem(buffer, window)


def _create_zeros(width: int) -> Tile:
    tile: Tile = plgpu.layout_cast(jnp.zeros((TILE_PIXELS, width)), plgpu.Layout.WGMMA)
    return tile


def _store_sums(tiles: Sequence[Tile], destination: Ref) -> None:
    def store_through(buffer: Ref) -> None:
        for index, tile in enumerate(tiles):
            buffer[index] = tile.sum(0)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, destination)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store_through, plgpu.SMEM(destination.shape, jnp.float32))
