"""Splits an image into overlapping tiles of a few fixed shapes, and blends them again."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

type Image = Shaped[np.ndarray, "height width 3"]

MIN_TILE = 64
# Arrays are padded to these sizes, because each new shape costs a compilation.
_TILE_SIZES = (64, 128, 256, 384, 512, 640, 768, 1088, 1280, 1536, 1920)
# For an axis that fits in one tile, where the gap above 768 would waste up to 40% of the work.
_PADDED_SIZES = tuple(sorted((*_TILE_SIZES, 896, 1024, 1152)))
_ALIGNMENT = 32
_OVERLAP = 128


class Span(NamedTuple):
    """A tile's range along one axis."""

    start: int
    stop: int
    overlap_before: int
    overlap_after: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)


type Tile = tuple[Span, Span]


def get_aligned_size(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


def get_padded_size(size: int, choices: tuple[int, ...] = _PADDED_SIZES) -> int:
    return next((padded for padded in choices if padded >= size), math.ceil(size / 256) * 256)


def split_axis(size: int, tile_size: int) -> tuple[int, list[Span]]:
    """Returns the padded length of the fewest spans within `tile_size`, and those spans."""
    # Tiles start at multiples of 32, so that a network's strides have the same phase in all.
    tile_size = tile_size // MIN_TILE * MIN_TILE
    overlap = min(_OVERLAP, tile_size // 2)
    start_limit = max(size - overlap, 1)
    count = math.ceil(start_limit / (tile_size - overlap))
    if count == 1:
        return min(get_padded_size(size), tile_size), [Span(0, size, 0, 0)]
    length = min(get_padded_size(math.ceil(start_limit / count) + overlap, _TILE_SIZES), tile_size)
    return length, [
        Span(
            start,
            min(start + length, size),
            overlap * (start > 0),
            overlap * (start + length < size),
        )
        for start in range(0, start_limit, length - overlap)
    ]


def split_into_tiles(height: int, width: int, tile_size: int) -> tuple[tuple[int, int], list[Tile]]:
    """Returns the shape to which tiles are padded, and the tiles in row-major order."""
    padded_height, rows = split_axis(height, tile_size)
    padded_width, columns = split_axis(width, tile_size)
    return (padded_height, padded_width), list(itertools.product(rows, columns))


def pad_to(array: Shaped[np.ndarray, "h w *channels"], shape: tuple[int, int]) -> np.ndarray:
    padded = np.zeros((*shape, *array.shape[2:]), array.dtype)
    padded[: array.shape[0], : array.shape[1]] = array
    return padded


def blend_tiles(tiles: list[Tile], outputs: Iterable[Image]) -> Iterator[tuple[slice, Image]]:
    """Cross-fades the padded `outputs` of `tiles`, and yields full-width bands with their rows."""
    outputs, width, band_above = iter(outputs), tiles[-1][1].stop, None
    for rows, row_tiles in itertools.groupby(tiles, key=lambda tile: tile[0]):
        for _, columns in row_tiles:
            output = next(outputs)[: rows.stop - rows.start, : columns.stop - columns.start]
            if columns.start == 0:
                band = np.empty((len(output), width, 3), output.dtype)
            left = band[:, columns.start : columns.start + columns.overlap_before].copy()
            band[:, columns.slice] = output
            _cross_fade(left.swapaxes(0, 1), band[:, columns.slice].swapaxes(0, 1))
        if band_above is not None:
            _cross_fade(band_above, band)
        band, band_above = np.split(band, [len(band) - rows.overlap_after])
        yield slice(rows.start, rows.stop - rows.overlap_after), band


def _cross_fade(earlier: Image, later: Image) -> None:
    """Blends `earlier` into the first rows of `later`. The quarter nearest each edge is unused."""
    overlap = len(earlier)
    position = (np.arange(overlap, dtype=np.float32)[:, None, None] + 0.5) / max(overlap, 1)
    weight = np.clip(2 * position - 0.5, 0, 1)
    blend = earlier * (1 - weight) + later[:overlap] * weight
    later[:overlap] = np.rint(blend) if later.dtype.kind == "u" else blend
