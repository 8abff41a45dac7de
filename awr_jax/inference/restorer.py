"""The public interface for restoring images: NumPy in, NumPy out."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from etils import epath

from awr_jax.errors import require
from awr_jax.images.color import LUMA_WEIGHTS
from awr_jax.images.rgb import read_rgb
from awr_jax.inference import tiling
from awr_jax.inference.black_bars import find_picture
from awr_jax.inference.engine import Bands, Engine, Source
from awr_jax.inference.forward import History, Statistics
from awr_jax.inference.global_context import VIEW_SIZE
from awr_jax.inference.pixels import (
    Mask,
    ReadWindow,
    blend_with_input,
    check_pixels,
    convert_pixels,
    fill_masked,
    zero_masked,
)
from awr_jax.inference.planning import ChooseFractions, Planner, Probabilities
from awr_jax.inference.temporal_smoothing import DEFAULT_SMOOTHING, StreamRestorer
from awr_jax.inference.tiling import Image
from awr_jax.kernels.selection import select_kernels
from awr_jax.models.registry import get_compute_dtype
from awr_jax.perception.perceiver import get_removal_fractions
from awr_jax.priors.prior import Prior
from awr_jax.serialization.weights import DEFAULT_WEIGHTS, Weights, load_weights


class Restoration(NamedTuple):
    pixels: Image
    probabilities: Probabilities
    statistics: Statistics | None = None  # For the next frame's history. None if no network ran.


class WindowedRestoration(NamedTuple):
    probabilities: Probabilities
    bands: Bands


class Restorer:
    """`Restorer.load()(image)` restores an image of uint8, uint16 or floats in [0, 1].

    `tile` bounds the size of the network's input for a large image, and so its memory. `strength`
    scales WeatherClean's complexity factor. `single_pass` disables tiles and tone matching.
    `kernels="fused"` selects the fused kernels on a Hopper GPU.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        tile: int | None = None,
        strength: float = 1.0,
        single_pass: bool = False,
        kernels: str = "xla",
    ) -> None:
        self.weights, self.single_pass = weights, single_pass
        self.tile = weights.config.default_tile_size if tile is None else tile
        require(self.tile >= tiling.MIN_TILE, f"tile must be >= {tiling.MIN_TILE}, got {tile}.")
        # Called before each pass of the network. An exception from it aborts the restoration.
        self.on_tile: Callable[[], None] = lambda: None
        model = weights.config.create_model(get_compute_dtype(), strength, select_kernels(kernels))
        self._engine = Engine(model, weights.params, self.tile, lambda: self.on_tile())
        self._planner = Planner(weights)

    @classmethod
    def load(
        cls,
        weights: epath.PathLike = DEFAULT_WEIGHTS,
        *,
        tile: int | None = None,
        strength: float = 1.0,
        single_pass: bool = False,
        kernels: str = "xla",
        code: str | Path | None = None,
    ) -> Self:
        """Loads `weights`: an export, a work directory or the name of pretrained weights.

        `code` names the file or module that defines a custom backbone.
        """
        loaded = load_weights(weights, code=code)
        return cls(loaded, tile=tile, strength=strength, single_pass=single_pass, kernels=kernels)

    def __call__(
        self,
        image: Any,
        *,
        weather: str | None = None,
        prior: Prior | None = None,
        amount: float = 1.0,
        mask: Mask | None = None,
    ) -> Any:
        """Returns `image` restored, with its shape and dtype.

        `image` is an RGB or gray array, a batch of RGB arrays, a path, or a list of those.
        `amount` blends the result with the input. Pixels where `mask` is false stay unchanged.
        """
        require(weather is None or prior is None, f"Got both prior and weather={weather!r}.")
        prior = prior if weather is None else self.weights.prior_for(weather)
        restore = functools.partial(self, prior=prior, amount=amount, mask=mask)
        if isinstance(image, list) and all(
            hasattr(item, "shape") or _is_path(item) for item in image
        ):
            return list(map(restore, image))
        pixels = read_rgb(image) if _is_path(image) else np.asarray(image)
        if pixels.ndim == 4 and pixels.size:
            return np.stack(list(map(restore, pixels)))
        if pixels.ndim == 2 or pixels.shape[2:] == (1,):
            luma = restore(np.dstack([pixels] * 3)) @ LUMA_WEIGHTS
            return convert_pixels(luma, pixels.dtype).reshape(pixels.shape)
        return self.restore(pixels, prior, amount, mask).pixels

    def restore(
        self,
        image: Image,
        prior: Prior | None = None,
        amount: float = 1.0,
        mask: Mask | None = None,
        *,
        history: History | None = None,
        choose_fractions: ChooseFractions = get_removal_fractions,
    ) -> Restoration:
        """Restores one RGB `image`, and also returns the weather that was perceived in it.

        `history` and `choose_fractions` let `StreamRestorer` smooth across frames.
        """
        _check_amount(amount)
        window, picture, picture_mask = self._crop_black_bars(image, mask)
        source = _create_source(picture, picture_mask)
        get_views = functools.cache(lambda: self._engine.read_views(source))
        probabilities, conditioning, pass_weights = self._planner.create_plan(
            get_views, prior, choose_fractions
        )
        if conditioning is None:
            return Restoration(image.copy(), probabilities)
        if self.single_pass or max(picture.shape) <= VIEW_SIZE:
            filled = fill_masked(picture, picture_mask)
            restored, statistics = self._engine.restore_in_one_pass(filled, conditioning, history)
        else:
            bands, statistics = self._engine.restore_in_tiles(
                source, get_views(), conditioning, pass_weights, history
            )
            restored = np.concatenate([band for _, band in bands])
        pixels = image.copy()
        pixels[window] = blend_with_input(restored, picture, picture_mask, amount)
        return Restoration(pixels, probabilities, statistics)

    def restore_windows(
        self,
        read_window: ReadWindow,
        height: int,
        width: int,
        prior: Prior | None = None,
        amount: float = 1.0,
    ) -> WindowedRestoration:
        """Restores an image that need not fit in memory, as `restore` would without black bars.

        `read_window(rows, columns)` returns the pixels in two slices, and their mask or None.
        """
        _check_amount(amount)
        all_columns = slice(0, width)
        if self.single_pass or max(height, width) <= VIEW_SIZE:
            image, mask = read_window(slice(0, height), all_columns)
            pixels, probabilities, _ = self.restore(image, prior, amount, mask)
            return WindowedRestoration(probabilities, iter([(slice(0, height), pixels)]))

        def read_checked_window(rows: slice, columns: slice) -> tuple[Image, Mask | None]:
            check_pixels(*(window := read_window(rows, columns)))
            return window

        source = Source(read_checked_window, height, width)
        views = self._engine.read_views(source)
        probabilities, conditioning, pass_weights = self._planner.create_plan(
            lambda: views, prior, get_removal_fractions
        )
        if conditioning is None:
            ranges = (slice(y, min(y + self.tile, height)) for y in range(0, height, self.tile))
            bands = ((rows, read_window(rows, all_columns)[0]) for rows in ranges)
        else:
            restored_bands, _ = self._engine.restore_in_tiles(
                source, views, conditioning, pass_weights
            )
            bands = (
                (rows, blend_with_input(band, *read_window(rows, all_columns), amount))
                for rows, band in restored_bands
            )
        return WindowedRestoration(probabilities, bands)

    def perceive(self, image: Image, mask: Mask | None = None) -> Probabilities:
        """Returns each weather type's probability, or None if the weights have no classifier."""
        source = _create_source(*self._crop_black_bars(image, mask)[1:])
        return self._planner.perceive(functools.cache(lambda: self._engine.read_views(source)))

    def stream(
        self, prior: Prior | None = None, smoothing: float = DEFAULT_SMOOTHING, amount: float = 1.0
    ) -> StreamRestorer:
        """Returns a function of `(frame, seconds)` that restores a video's frames in order."""
        _check_amount(amount)
        return StreamRestorer(
            functools.partial(self.restore, prior=prior, amount=amount), smoothing
        )

    def _crop_black_bars(
        self, image: Image, mask: Mask | None
    ) -> tuple[tuple[slice, slice], Image, Mask | None]:
        """Validates the arguments, and returns the window to restore with its pixels and mask."""
        check_pixels(image, mask)
        window = slice(None), slice(None)
        if self.weights.is_selective and not self.single_pass:
            window = find_picture(zero_masked(image, mask))
        return window, image[window], None if mask is None else mask[window]


def _create_source(image: Image, mask: Mask | None) -> Source:
    def read_window(rows: slice, columns: slice) -> tuple[Image, Mask | None]:
        return image[rows, columns], None if mask is None else mask[rows, columns]

    return Source(read_window, *image.shape[:2])


def _check_amount(amount: float) -> None:
    require(0 <= amount <= 1, f"amount must be between 0 and 1, got {amount}.")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)
