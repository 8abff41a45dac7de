"""Runs a network on an image of any size under a known prior, in bounded working memory."""

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from awr_jax.images.color import get_max_value
from awr_jax.inference import forward, global_context, tiling
from awr_jax.inference.forward import Conditioning, History, Pixels, Statistics
from awr_jax.inference.global_context import VIEW_SIZE, PassWeights, Placement, View
from awr_jax.inference.pixels import Mask, ReadWindow, convert_pixels, fill_masked, zero_masked
from awr_jax.inference.tiling import Image
from awr_jax.models.registry import Params

type Bands = Iterator[tuple[slice, Image]]  # Full-width row ranges, from top to bottom.
type PlacedTile = tuple[Pixels, forward.TileMask, Placement]

_MAX_PIXELS_IN_MEMORY = 100e6  # The restored tiles of a larger image wait in a temporary file.


class Source(NamedTuple):
    read_window: ReadWindow
    height: int
    width: int


class Views(NamedTuple):
    """The images that represent a source, with masked pixels filled. See `global_context`."""

    mosaic: Image
    downscaled: Image
    sums: Any = None  # The `View` of sums behind `downscaled`, if that is smaller than the source.


class Engine:
    """`on_pass` is called before each pass of `model`, and may raise to abort the restoration."""

    def __init__(
        self, model: nn.Module, params: Params, tile_size: int, on_pass: Callable[[], None]
    ) -> None:
        self._model, self._params = model, jax.device_put(params)
        self._tile_size, self._on_pass = tile_size, on_pass

    def restore_in_one_pass(
        self,
        image: Image,
        conditioning: Conditioning,
        history: History | None = None,
        name: str = "downscaled",
        min_shape: tuple[int, ...] = (0, 0),
    ) -> tuple[Image, Statistics]:
        """Restores `image`, whose statistics are under the key `name` here and in `history`.

        Images with the same `min_shape` share a compiled program.
        """
        self._on_pass()
        previous = history.statistics.get(name) if history else None
        history = History(previous, history.weight) if history and previous else None
        height, width, _ = image.shape
        # A video has one shape for all its frames, so it gains nothing from the coarser sizes.
        get_size = tiling.get_aligned_size if history else tiling.get_padded_size
        padded_height, padded_width = map(get_size, map(max, image.shape, min_shape))
        padded, extent = tiling.pad_to(image, (padded_height, padded_width)), [(height, width)]
        restored, statistics = forward.restore_view(
            self._model, self._params, history, padded, np.array(extent), conditioning
        )
        pixels = np.asarray(restored)[:height, :width].astype(image.dtype, order="C")
        return pixels, {name: statistics}

    def read_views(self, source: Source) -> Views:
        mosaic, mosaic_mask = global_context.read_mosaic(*source)
        if mosaic_mask.shape == (source.height, source.width):
            filled = fill_masked(mosaic, mosaic_mask)
            return Views(filled, filled)
        sums = _create_sums()
        for pixels, mask, _, placement in self._read_tiles(source, zero_masked):
            sums = forward.accumulate_downscaled(sums, pixels, mask, placement)
        height, width = global_context.get_downscaled_size(source.height, source.width)
        values = np.asarray(global_context.normalize_sums(sums))[:height, :width].clip(0, 1)
        downscaled = fill_masked(
            convert_pixels(values * get_max_value(mosaic.dtype), mosaic.dtype),
            np.asarray(sums)[:height, :width, 3] > 0,
        )
        mosaic = fill_masked(mosaic, mosaic_mask) if mosaic_mask.any() else downscaled
        return Views(mosaic, downscaled, sums)

    def restore_in_tiles(
        self,
        source: Source,
        views: Views,
        conditioning: Conditioning,
        weights: PassWeights,
        history: History | None = None,
    ) -> tuple[Bands, Statistics]:
        """Returns the restored bands, and the statistics of `views` for the next `history`."""
        statistics: Statistics = {}
        min_shape = views.mosaic.shape[:2] if weights.tiles else (0, 0)
        previous, weight, mosaic_weight = history or ({}, 0.0, 0.0)

        def restore_view(name: str, history_weight: float) -> Image:
            view, view_history = getattr(views, name), History(previous, history_weight)
            restored, measured = self.restore_in_one_pass(
                view, conditioning, view_history, name, min_shape
            )
            statistics.update(measured)
            return restored

        (_, height, width), dtype = source, jax.dtypes.canonicalize_dtype(views.mosaic.dtype)
        _, tiles = tiling.split_into_tiles(height, width, self._tile_size)
        outputs: Iterable[Pixels]
        if weights.tiles:
            if mosaic_weight == 1 and "mosaic" in previous:
                statistics["mosaic"] = previous["mosaic"]
            else:
                restore_view("mosaic", mosaic_weight)
            restore_tiles = functools.partial(
                self._restore_tiles, source, conditioning, statistics["mosaic"], weights.tiles
            )
            if not weights.tone:
                outputs = (output for output, _, _ in restore_tiles(dtype))
                return tiling.blend_tiles(tiles, map(np.asarray, outputs)), statistics
            outputs, sums = _store_and_downscale(restore_tiles(np.uint16), height * width)
        else:
            outputs = (pixels for pixels, *_ in self._read_tiles(source, zero_masked))
            sums = views.sums
        target = tiling.pad_to(restore_view("downscaled", weight), (VIEW_SIZE, VIEW_SIZE))
        tone_map = forward.fit_tone_map(sums, target, weights)
        placements = (global_context.get_placement(tile, height, width) for tile in tiles)
        matched = (
            np.asarray(forward.match_tone(output, tone_map, placement, dtype))
            for output, placement in zip(outputs, placements, strict=True)
        )
        return tiling.blend_tiles(tiles, matched), statistics

    def _restore_tiles(
        self,
        source: Source,
        conditioning: Conditioning,
        statistics: Statistics,
        weight: float,
        dtype: Any,
    ) -> Iterator[PlacedTile]:
        for pixels, mask, extent, placement in self._read_tiles(source, fill_masked):
            self._on_pass()
            if mask is None or mask.any():
                output = forward.restore_tile(
                    self._model,
                    self._params,
                    statistics,
                    pixels,
                    extent,
                    conditioning,
                    weight,
                    dtype,
                )
            else:
                output = np.zeros(pixels.shape, dtype)
            yield output, mask, placement

    def _read_tiles(
        self, source: Source, replace_masked: Callable[[Image, Mask | None], Image]
    ) -> Iterator[tuple[Image, forward.TileMask, np.ndarray, Placement]]:
        """Yields each tile's padded pixels and mask, its extent and its placement."""
        shape, tiles = tiling.split_into_tiles(source.height, source.width, self._tile_size)
        for rows, columns in tiles:
            pixels, mask = source.read_window(rows.slice, columns.slice)
            yield (
                tiling.pad_to(replace_masked(pixels, mask), shape),
                None if mask is None else tiling.pad_to(mask, shape),
                np.array([pixels.shape[:2]]),
                global_context.get_placement((rows, columns), source.height, source.width),
            )


def _create_sums() -> View:
    sums: View = jax.device_put(np.zeros((VIEW_SIZE, VIEW_SIZE, 4), np.float32))
    return sums


def _store_and_downscale(
    tiles: Iterable[PlacedTile], pixel_count: int
) -> tuple[Iterable[Pixels], View]:
    """Consumes `tiles`, and returns their pixels and the sums of their downscaled image."""
    sums = _create_sums()

    def measure_tiles() -> Iterator[Pixels]:
        nonlocal sums
        for output, mask, placement in tiles:
            sums = forward.accumulate_downscaled(sums, output, mask, placement)
            yield output

    outputs = (_spool_to_disk if pixel_count > _MAX_PIXELS_IN_MEMORY else list)(measure_tiles())
    return outputs, sums


def _spool_to_disk(arrays: Iterable[Pixels]) -> Iterable[np.ndarray]:
    """Consumes `arrays` into a temporary file now, and returns an iterator that reads it back."""
    file, count = tempfile.TemporaryFile(), 0  # noqa: SIM115 (the iterator closes it)
    for array in arrays:
        np.save(file, array)
        count += 1

    def read_arrays() -> Iterator[np.ndarray]:
        with file:
            file.seek(0)
            for _ in range(count):
                yield np.load(file)

    return read_arrays()
