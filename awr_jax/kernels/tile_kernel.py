"""Applies a tile function to feature maps as one Mosaic GPU kernel.

Each thread block walks down a band of rows, 64 pixels wide. It writes partial sums that are added
afterwards, so there are no atomics and the result is deterministic.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from awr_jax.kernels.thread_block import (
    GRID_NAMES,
    BlockPlan,
    TileCopy,
    allocate_scratch,
    run_block,
)
from awr_jax.kernels.tiles import (
    ALIGNMENT,
    ArrayLayer,
    Extent,
    Features,
    Linear,
    Results,
    Tile,
    TileFunction,
)
from awr_jax.kernels.wgmma import TILE_PIXELS, OuterProduct, unpack_products

WIDTH_MULTIPLE = 8  # The copy engine moves groups of this many pixels, and drops a partial group.

_SHARED_BYTES = 216 * 1024  # Of 227 KiB. The rest is for barriers, alignment and reductions.
_MAX_STAGES = 3
_MIN_BLOCKS = 256  # About two for each multiprocessor of an H100.
_MIN_BAND_ROWS = 4  # Shorter bands would mostly repeat their halo and write partial sums.

type Parameter = Linear | Float[Array, "#batch rows channels"]


class Input(NamedTuple):
    array: Features
    # With a halo, the function gets three tiles of the next row, shifted by -1, 0 and 1 columns.
    has_halo: bool = False
    is_chunked: bool = False


@dataclasses.dataclass(frozen=True)
class TileKernel:
    """Applies `function` to the bfloat16 `inputs`, whose width is a multiple of `WIDTH_MULTIPLE`.

    The last axis of the parameters, the results and the chunked inputs is divided into
    `chunk_count` chunks, each for a separate thread block. If an input has a halo, the function
    is first called on the two preceding rows, only for its carry, which starts as zeros.
    """

    function: TileFunction
    inputs: Sequence[Input]
    parameters: Sequence[Parameter]
    extent: Extent | None
    chunk_count: int = 1
    carry_widths: Sequence[int] = ()

    @property
    def is_supported(self) -> bool:
        """Whether the channel counts are aligned, and the kernel fits in shared memory."""
        plan = self._plan
        widths = [*(copy.width for copies in plan.copies for copy in copies), *plan.widths.outputs]
        return all(width % ALIGNMENT == 0 for width in widths) and plan.stage_count > 0

    def __call__(self) -> Results:
        plan, arrays = self._plan, [x.array for x in self.inputs]
        (outputs, products, sums, _), (batch, height, width, _) = plan.widths, arrays[0].shape
        assert width % WIDTH_MULTIPLE == 0, width
        grid = batch, height // plan.band_rows, math.ceil(width / TILE_PIXELS), self.chunk_count

        def describe_partial_sums(rows: int, columns: int) -> jax.ShapeDtypeStruct | None:
            shape = (*grid[:3], rows, columns * self.chunk_count)
            return jax.ShapeDtypeStruct(shape, jnp.float32) if rows else None

        features, *partial_sums = plgpu.kernel(
            functools.partial(run_block, plan),
            out_type=[
                [
                    jax.ShapeDtypeStruct((batch, height, width, n * self.chunk_count), jnp.bfloat16)
                    for n in outputs
                ],
                describe_partial_sums(sum(p.packed_rows for p in products), ALIGNMENT),
                describe_partial_sums(len(sums), max(sums, default=0)),
            ],
            scratch_types=[allocate_scratch(plan)],
            grid=grid,
            grid_names=GRID_NAMES,
            kernel_name=self.function.__name__.lstrip("_"),
            compiler_params=plgpu.CompilerParams(approx_math=True),
        )(arrays, self.parameters, self.extent)
        packed, totals = jax.tree.map(lambda x: x.sum((1, 2)), partial_sums)
        # Without the barrier, XLA would launch a reduction for each slice.
        return Results(
            features, unpack_products(products, lax.optimization_barrier(packed)), totals
        )

    @functools.cached_property
    def _plan(self) -> BlockPlan:
        copies = [
            [
                TileCopy(int(halo), offset, x.shape[-1] // (self.chunk_count if chunked else 1))
                for offset in ((-1, 0, 1) if halo else (0,))
            ]
            for x, halo, chunked in self.inputs
        ]
        parameters = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((x.shape[1], x.shape[2] // self.chunk_count), x.dtype),
            self.parameters,
        )
        widths = self._infer_widths(copies, parameters)
        stage_count = _count_stages(copies, parameters, widths)
        return BlockPlan(
            self.function, copies, parameters, widths, stage_count, self._choose_band_rows()
        )

    def _infer_widths(self, copies: Sequence[Sequence[TileCopy]], parameters: Any) -> Results:
        """Returns the channel count of each result of the function, by tracing it."""

        def create_tile(width: int) -> Tile:
            return jnp.zeros((1, 1, 1, width))

        def apply_function(parameters: Sequence[Parameter]) -> Results:
            tiles = [create_tile(copy.width) for row in copies for copy in row]
            layers = [
                ArrayLayer(Linear(x.matrix[None], x.bias[None]))
                if isinstance(x, Linear)
                else x.__getitem__
                for x in parameters
            ]
            carry = list(map(create_tile, self.carry_widths))
            return self.function(tiles, layers, lambda x, *_, **__: x, carry)

        shapes = jax.eval_shape(apply_function, parameters)
        widths: Results = jax.tree.map(lambda x: x.shape[-1], shapes)
        return widths._replace(products=[OuterProduct(*pair) for pair in widths.products])

    def _choose_band_rows(self) -> int:
        """Returns the largest divisor of the height that leaves enough thread blocks."""
        batch, height, width, _ = self.inputs[0].array.shape
        tile_count = batch * height * math.ceil(width / TILE_PIXELS) * self.chunk_count
        max_rows = max(tile_count // _MIN_BLOCKS, _MIN_BAND_ROWS)
        return next(rows for rows in range(max_rows, 0, -1) if height % rows == 0)


def _count_stages(copies: Sequence[Sequence[TileCopy]], parameters: Any, widths: Results) -> int:
    """Returns the number of input rows that fit in shared memory beside the other buffers."""
    channel_bytes = 2 * TILE_PIXELS
    operand_width = max((sum(product.shape) for product in widths.products), default=0)
    free_bytes = _SHARED_BYTES - channel_bytes * (sum(widths.outputs) + operand_width)
    free_bytes -= sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(parameters))
    stage_bytes = channel_bytes * sum(copy.width for row in copies for copy in row)
    return int(min(free_bytes // stage_bytes, _MAX_STAGES))
