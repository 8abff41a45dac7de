"""Scores the parameters on full-size validation images during training."""

from typing import NamedTuple

import numpy as np

from awr_jax import distributed
from awr_jax.datasets.pairs import Pair, read_pair
from awr_jax.evaluation.protocol import ProtocolRestorer
from awr_jax.evaluation.scoring import mean_scores
from awr_jax.extensions import load_degradation
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.data_index import Item
from awr_jax.input_pipeline.sources import TrainingData
from awr_jax.metrics import SSIM_WINDOW, Scores, compute_scores
from awr_jax.priors.prior import Prior
from awr_jax.priors.store import PriorStore
from awr_jax.serialization.weights import Weights
from awr_jax.weather.rendering import add_weather
from awr_jax.weather.sampling import sample_weather_types

_SAMPLE_COUNT = 4
_MAX_PHOTO_SIZE = 512


class ValidationResult(NamedTuple):
    scores: dict[str, float]  # The mean scores and the count, `images`. Empty without images.
    samples: list[Rgb]  # Input, output and target side by side, for a few of this host's images.
    protocol: str = ""  # How the images were restored.


def run_validation(weights: Weights, data: TrainingData, config: DataConfig) -> ValidationResult:
    """Scores `weights` on `data.validation`, which is divided among the hosts.

    Clean photos are degraded as `config` specifies.
    """
    restorer = ProtocolRestorer(weights)
    samples: list[Rgb] = []

    def score_image(index: int) -> Scores | None:
        item = data.validation[index]
        degraded, target, prior = _load_example(item, index, config, data.prior_store)
        if min(target.shape[:2]) < SSIM_WINDOW:
            return None
        restored = restorer(degraded, prior=prior)
        if len(samples) < _SAMPLE_COUNT:
            images = (degraded, restored, target)
            samples.append(np.hstack([x[:_MAX_PHOTO_SIZE, :_MAX_PHOTO_SIZE] for x in images]))
        return compute_scores(restored, target)

    results = distributed.map_across_hosts(
        score_image, range(len(data.validation)), "Validating", threads=1
    )
    scores = [Scores(*result) for result in results if result]
    means = mean_scores(scores) | {"images": len(scores)} if scores else {}
    return ValidationResult(means, samples, restorer.describe_inference())


def _load_example(
    item: Item, index: int, config: DataConfig, store: PriorStore | None
) -> tuple[Rgb, Rgb, Prior | None]:
    if isinstance(item, Pair):
        return *read_pair(item), store.get(item.input) if store else None
    rng = np.random.default_rng(index)  # Not the run's seed, so every run gets the same weather.
    photo = read_rgb(item, max_size=_MAX_PHOTO_SIZE)
    if degrade := load_degradation(config.degradation):
        return degrade(photo, rng), photo, None
    # A clear example would score up to 100 dB and dominate the mean.
    weather_types = sample_weather_types(rng, config.weather.without_clear())
    rendered = add_weather(rng, photo, weather_types, config.weather)
    return rendered.degraded, rendered.target, store.get(item, weather_types[0]) if store else None
