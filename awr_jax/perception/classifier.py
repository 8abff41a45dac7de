"""A multi-label weather classifier: a small head on frozen MobileNetV3 features."""

from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, Float, UInt8

from awr_jax.perception.mobilenet import MobileNet
from awr_jax.weather_types import WEATHER_TYPES

INPUT_SIZE = 224

type Views = UInt8[Any, "batch 224 224 3"]


class ClassifierHead(nn.Module):
    """Maps features to one logit for each of `WEATHER_TYPES`."""

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch features"], training: bool = False
    ) -> Float[Array, "batch types"]:
        shape = features.shape[-1:]
        mean = self.param("feature_mean", nn.initializers.zeros, shape)
        deviation = self.param("feature_deviation", nn.initializers.ones, shape)
        x = (features - jax.lax.stop_gradient(mean)) / jax.lax.stop_gradient(deviation)
        x = nn.Dropout(0.3, deterministic=not training)(x)
        x = nn.Dropout(0.3, deterministic=not training)(nn.gelu(nn.Dense(192, name="hidden")(x)))
        return nn.Dense(len(WEATHER_TYPES), name="output")(x)


@jax.jit
def extract_features(backbone_params: Any, views: Views) -> Float[Array, "batch features"]:
    features: Any = MobileNet().apply({"params": backbone_params}, views / 255)
    return features  # type: ignore[no-any-return]


@jax.jit
def predict_probabilities(params: Any, views: Views) -> Float[Array, "batch types"]:
    """Returns the probability of each of `WEATHER_TYPES`. `params` has "backbone" and "head"."""
    features = extract_features(params["backbone"], views)
    logits: Any = ClassifierHead().apply({"params": params["head"]}, features)
    return jax.nn.sigmoid(logits)
