"""Decides how to restore an image: under which prior, at which exposure and in which passes."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from awr_jax.errors import require
from awr_jax.images.color import get_max_value
from awr_jax.inference.engine import Views
from awr_jax.inference.forward import Conditioning
from awr_jax.inference.global_context import PassWeights, get_pass_weights
from awr_jax.inference.tiling import Image
from awr_jax.perception.perceiver import Perceiver
from awr_jax.priors.parts import create_soft_prior, override_prior
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.serialization.weights import Weights
from awr_jax.weather_types import WEATHER_TYPES

type Probabilities = dict[str, float] | None  # By weather type. None if nothing was perceived.
type ChooseFractions = Callable[[dict[str, float]], dict[str, float]]

# Below a median of about 0.3, the pretrained network brightens some images under any prior.
_MIN_MEDIAN_LEVEL, _MAX_EXPOSURE_GAIN = 0.4, 32.0


class Plan(NamedTuple):
    probabilities: Probabilities
    conditioning: Conditioning | None  # None if there is no weather to remove.
    pass_weights: PassWeights


class Planner:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._perceiver = Perceiver(weights.classifier) if weights.classifier else None
        self._unknown_prior: Prior = jax.device_put(unknown_prior(weights.config.prior.text_width))

    def perceive(self, get_views: Callable[[], Views]) -> Probabilities:
        if self._perceiver is None:
            return None
        return self._perceiver(get_views().downscaled, get_views().mosaic)

    def create_plan(
        self, get_views: Callable[[], Views], prior: Prior | None, choose_fractions: ChooseFractions
    ) -> Plan:
        """`choose_fractions` maps perceived probabilities to the fractions to remove."""
        if prior is not None:
            actual, expected = prior.weather.shape, self._unknown_prior.weather.shape
            require(actual == expected, f"prior.weather must have shape {expected}, got {actual}.")
        probabilities = self.perceive(get_views) if _needs_perception(prior) else None
        fractions: dict[str, float] | None
        if probabilities:
            fractions = choose_fractions(probabilities)
            if prior is None and not any(fractions.values()):
                return Plan(probabilities, None, PassWeights())
            perceived = create_soft_prior(self._weights.priors, fractions)
            prior = override_prior(perceived, prior) if prior else perceived
        else:
            fractions = self._get_named_fractions(prior) if prior else None
        gain = 1.0
        if fractions and self._weights.is_selective:
            gain = _compute_exposure_gain(get_views().downscaled, fractions)
        conditioning = Conditioning(prior or self._unknown_prior, gain)
        return Plan(probabilities, conditioning, get_pass_weights(fractions))

    def _get_named_fractions(self, prior: Prior) -> dict[str, float] | None:
        """Returns the selection of selective weights, if `prior` has a stored mixture's texts."""
        has_weather, _, has_instruction = prior.global_mask
        if not (self._weights.is_selective and has_weather):
            return None
        for mixture, stored in self._weights.priors.items():
            distances = np.linalg.norm(np.subtract(prior[:3], stored[:3]), axis=-1)
            if distances[0] < 0.01 and (distances[2] < 0.01 or not has_instruction):
                return {name: float(name in mixture.split(",")) for name in WEATHER_TYPES}
        return None


def _needs_perception(prior: Prior | None) -> bool:
    """Returns whether `prior` is absent, or has only tags and local instructions."""
    if prior is None:
        return True
    has_weather, has_tags, has_instruction = prior.global_mask
    return bool((has_tags or prior.local_mask.any()) and not (has_weather or has_instruction))


def _compute_exposure_gain(image: Image, fractions: Mapping[str, float]) -> float:
    """Returns the gain that hides `image`'s darkness from the network, unless that is removed."""
    level = float(np.median(image[::4, ::4].max(-1))) / get_max_value(image.dtype)
    gain = np.clip(_MIN_MEDIAN_LEVEL / (level + 1e-6), 1, _MAX_EXPOSURE_GAIN)
    return float(gain ** (1 - fractions["lowlight"]))
