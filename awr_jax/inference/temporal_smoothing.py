"""Restores the frames of a video without flicker."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from awr_jax.errors import require
from awr_jax.images.color import get_max_value
from awr_jax.images.rgb import resize_image
from awr_jax.inference.forward import History, Statistics
from awr_jax.inference.pixels import blend_with_input
from awr_jax.inference.tiling import Image
from awr_jax.perception.perceiver import get_removal_fractions

DEFAULT_SMOOTHING = 0.5
_MIN_FRACTION = 0.005  # A moving average that decays below this is set to zero.
# The network starts to dehaze abruptly, so its mean correction may grow by only this fraction of
# the value range in one time constant.
_MAX_CORRECTION_GROWTH = 0.05
_MIN_MOSAIC_INTERVAL = 0.25  # In time constants. A mosaic costs a pass, and yields only statistics.

type Thumbnail = Float[np.ndarray, "12 12 3"]


class _FrameState(NamedTuple):
    seconds: float
    shape: tuple[int, ...]
    thumbnail: Thumbnail
    statistics: Statistics | None
    mosaic_age: float  # The time since the mosaic's statistics were measured, in time constants.
    correction: float  # The mean difference between the thumbnails of the output and the frame.


class StreamRestorer:
    """Restores frames in order, with moving averages of their weather and their statistics.

    `smoothing` is the averages' time constant in seconds. A scene cut resets them. `restore` is
    `Restorer.restore`. `probabilities` holds the weather that was perceived in the last frame.
    """

    def __init__(
        self,
        restore: Callable[..., tuple[Image, dict[str, float] | None, Statistics | None]],
        smoothing: float,
    ) -> None:
        require(0 <= smoothing < math.inf, f"smoothing must be >= 0 seconds, got {smoothing}.")
        self._restore, self._smoothing = restore, smoothing
        self._previous: _FrameState | None = None
        self._fractions: dict[str, float] = {}
        self.probabilities: dict[str, float] | None = None

    def __call__(self, frame: Image, seconds: float) -> Image:
        previous, thumbnail, weight, history = self._previous, _create_thumbnail(frame), 0.0, None
        max_correction, mosaic_age = math.inf, 0.0
        if (
            previous
            and self._smoothing
            and previous.shape == frame.shape
            and not _is_scene_cut(previous.thumbnail, thumbnail)
        ):
            interval = abs(seconds - previous.seconds) / self._smoothing
            weight = math.exp(-interval)
            max_correction = previous.correction + _MAX_CORRECTION_GROWTH * interval
            mosaic_age, mosaic_weight = previous.mosaic_age + interval, 1.0
            if mosaic_age >= _MIN_MOSAIC_INTERVAL:
                mosaic_age, mosaic_weight = 0.0, math.exp(-mosaic_age)
            if previous.statistics:
                history = History(previous.statistics, weight, mosaic_weight)

        def smooth_fractions(probabilities: dict[str, float]) -> dict[str, float]:
            for name, fraction in get_removal_fractions(probabilities).items():
                average = fraction + weight * (self._fractions.get(name, 0) - fraction)
                self._fractions[name] = average if fraction or average > _MIN_FRACTION else 0.0
            return self._fractions

        pixels, self.probabilities, statistics = self._restore(
            frame, history=history, choose_fractions=smooth_fractions
        )
        correction = float(np.abs(_create_thumbnail(pixels) - thumbnail).mean())
        if correction > max_correction:
            pixels = blend_with_input(pixels, frame, None, max_correction / correction)
            correction = max_correction
        self._previous = _FrameState(
            seconds, frame.shape, thumbnail, statistics, mosaic_age, correction
        )
        return pixels


def _create_thumbnail(frame: Image) -> Thumbnail:
    step = max(1, min(frame.shape[:2]) // 128)
    values = frame[::step, ::step].astype(np.float32) / get_max_value(frame.dtype)
    return resize_image(values, 12, 12)


def _is_scene_cut(before: Thumbnail, after: Thumbnail) -> bool:
    """Compares the change to the frames' contrast, which is low in haze and at night.

    It favors false positives: they only interrupt the smoothing, while a miss corrupts frames.
    """
    contrast = min(np.abs(image - image.mean(axis=(0, 1))).mean() for image in (before, after))
    return bool(np.abs(after - before).mean() > 0.3 * contrast + 0.004)
