"""Measures how much restoring changes a file, over its frames or strips."""

from collections import Counter
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from awr_jax.images.color import Rgb, get_max_value
from awr_jax.images.image_file import Mask
from awr_jax.weather_types import list_detected_weather

# A frame is unchanged if its mean absolute change, in 8-bit levels, is below `_MAX_MEAN_CHANGE`
# and almost no sample changes visibly. The second test detects a few removed rain streaks.
_MAX_MEAN_CHANGE = 1.0
_VISIBLE_CHANGE, _MAX_VISIBLE_FRACTION = 8, 1e-4
_CHUNK_ROWS = 64


class Change(NamedTuple):
    status: Literal["restored", "unchanged"]
    weather: tuple[str, ...] = ()  # Empty if the weights have no classifier.
    mean_change: float | None = None  # In 8-bit levels, over the valid pixels.


class ChangeMeter:
    def __init__(self) -> None:
        self._total_change, self._sample_count, self._is_changed = 0.0, 0, False
        self._probability_sums: Counter[str] = Counter()
        self._frame_count = 0

    def add_pixels(self, before: Rgb, after: Rgb, mask: Mask | None = None) -> None:
        """Adds the change from `before` to `after` in one frame or strip, where `mask` is True."""
        total_change, sample_count, visible_count = 0.0, 0, 0
        for top in range(0, len(before), _CHUNK_ROWS):
            rows = slice(top, top + _CHUNK_ROWS)
            change = np.abs(np.subtract(after[rows], before[rows], dtype=np.float32))
            change = change if mask is None else change[mask[rows]]
            change *= 255 / get_max_value(before.dtype)
            total_change += float(change.sum())
            sample_count += change.size
            visible_count += int(np.count_nonzero(change > _VISIBLE_CHANGE))
        self._total_change += total_change
        self._sample_count += sample_count
        self._is_changed |= sample_count > 0 and (
            total_change >= _MAX_MEAN_CHANGE * sample_count
            or visible_count > _MAX_VISIBLE_FRACTION * sample_count
        )

    def add_weather(self, probabilities: Mapping[str, float] | None) -> None:
        """Adds one frame's `probabilities`. The file's weather comes from their mean."""
        if probabilities is not None:
            self._probability_sums.update(probabilities)
            self._frame_count += 1

    def get_change(self) -> Change:
        means = {name: total / self._frame_count for name, total in self._probability_sums.items()}
        weather = list_detected_weather(means) if self._frame_count else ()
        if not self._is_changed:  # The output then has the input's pixels.
            return Change("unchanged", weather, 0.0)
        return Change("restored", weather, round(self._total_change / self._sample_count, 3))
