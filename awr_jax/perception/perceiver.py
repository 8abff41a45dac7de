"""Classifies the weather of a whole image, and decides how much of each type to remove."""

from collections.abc import Mapping

import jax
import numpy as np
from flax.traverse_util import unflatten_dict

from awr_jax.images.decoding import convert_depth
from awr_jax.images.rgb import resize_image
from awr_jax.perception.classifier import INPUT_SIZE, predict_probabilities
from awr_jax.weather_types import WEATHER_TYPES

# The probabilities between which the removed fraction rises from 0 to 1. They are low, because the
# network also verifies the weather, and usually leaves an image without it unchanged.
_REMOVAL_RAMPS = {
    "rain": (0.02, 0.1),
    "snow": (0.02, 0.1),
    "haze": (0.03, 0.1),
    "lowlight": (0.25, 0.35),
}
_IS_PRECIPITATION = np.isin(WEATHER_TYPES, ("rain", "snow"))


class Perceiver:
    def __init__(self, classifier: Mapping[str, np.ndarray]) -> None:
        self._params = jax.device_put(unflatten_dict(classifier, sep="/"))

    def __call__(self, downscaled: np.ndarray, detail: np.ndarray) -> dict[str, float]:
        """Returns each weather type's probability.

        `downscaled` shows the whole scene. `detail` is at full resolution, and is checked for the
        rain and snow that downscaling hides.
        """
        top, left = (max(size - INPUT_SIZE, 0) // 2 for size in detail.shape[:2])
        in_detail = self._classify(detail[top : top + INPUT_SIZE, left : left + INPUT_SIZE])
        probabilities = np.maximum(self._classify(downscaled), in_detail * _IS_PRECIPITATION)
        return dict(zip(WEATHER_TYPES, probabilities.tolist(), strict=True))

    def _classify(self, image: np.ndarray) -> np.ndarray:
        view = resize_image(convert_depth(image, np.uint8), INPUT_SIZE, INPUT_SIZE)
        return np.ravel(predict_probabilities(self._params, view[None]))


def get_removal_fractions(probabilities: Mapping[str, float]) -> dict[str, float]:
    return {
        name: float(np.interp(probability, _REMOVAL_RAMPS[name], (0, 1)))
        for name, probability in probabilities.items()
    }
