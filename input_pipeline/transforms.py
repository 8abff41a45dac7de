"""Turns a pair, or a clean photo, into one training example."""

import dataclasses

import numpy as np
from etils import epath

from awr_jax.datasets.pairs import Pair, read_pair
from awr_jax.extensions import load_degradation
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.input_pipeline.batch import UNKNOWN_STRENGTH, Batch, Crop
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.priors.bank import load_bank
from awr_jax.priors.parts import mask_parts
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.priors.selection import sample_selection
from awr_jax.priors.store import PriorStore
from awr_jax.weather.examples import synthesize_pair
from awr_jax.weather.image_ops import Rng
from awr_jax.weather.rendering import REMOVE_ALL, Rendered, add_weather
from awr_jax.weather.sampling import sample_weather_types
from awr_jax.weather_types import Mixture, parse_weather_types

MAX_PHOTO_SIZE = 1024  # Clean photos are downscaled to this, which also averages out their noise.


@dataclasses.dataclass
class ExampleTransform:
    config: DataConfig
    text_width: int
    store: PriorStore | None = None

    def __post_init__(self) -> None:
        self._cache: dict[Pair | epath.Path, tuple[Rgb, ...]] = {}
        self._cached_bytes = 0
        # Resolved here and pickled, because the workers have not run the user's file.
        self._degrade = load_degradation(self.config.degradation)

    def __call__(self, item: Pair | epath.Path, rng: Rng) -> Batch:
        prior: Prior | None = None
        weather_types: Mixture = ()
        strength = UNKNOWN_STRENGTH
        if isinstance(item, Pair):
            crop = Crop(*_crop_and_flip(rng, self._read_images(item), self.config.crop))
            weather_types = parse_weather_types(item.weather) if item.weather else ()
        elif self._degrade:
            [target] = _crop_and_flip(rng, self._read_images(item), self.config.crop)
            crop = Crop(self._degrade(target, rng), target)
        else:
            (degraded, target, weather_types, strength), prior = self._synthesize(rng, item)
            crop = Crop(degraded, target)
        loss_crops = [Crop(*_crop_randomly(rng, crop, size)) for size in self.config.loss_crops]
        return Batch(
            crops=(crop, *loss_crops),
            strength=np.float32(strength),
            key=rng.integers(2**32, size=2, dtype=np.uint32),
            prior=prior or self._sample_prior(rng, item, weather_types),
        )

    def _synthesize(self, rng: Rng, path: epath.Path) -> tuple[Rendered, Prior | None]:
        """Returns a synthetic pair, with its prior if the target depends on it."""
        config, [photo] = self.config, self._read_images(path)
        weather_types = sample_weather_types(rng, config.weather)
        prior, removal = None, REMOVE_ALL
        if config.selective and self.store is None:
            prior, removal = sample_selection(rng, weather_types, config.prior_dropout)
        if config.augmentation == "paper":
            [scene] = _crop_and_flip(rng, (photo,), config.crop)
            return add_weather(rng, scene, weather_types, config.weather, removal), prior
        pair = synthesize_pair(rng, photo, config.crop, weather_types, config.weather, removal)
        return pair, prior

    def _sample_prior(self, rng: Rng, item: Pair | epath.Path, weather_types: Mixture) -> Prior:
        if self.store is not None:
            prior = (
                self.store.get(item.input)
                if isinstance(item, Pair)
                else self.store.get(item, next(iter(weather_types), None))
            )
        elif self.config.priors == "bank" and weather_types:
            prior = load_bank().draw(rng, weather_types)
        else:
            prior = unknown_prior(self.text_width)
        dropout = self.config.prior_dropout
        return mask_parts(prior, (rng.random(4) >= dropout / 2) & (rng.random() >= dropout))

    def _read_images(self, item: Pair | epath.Path) -> tuple[Rgb, ...]:
        """Caches the first images that fit. Under a shuffle, eviction would gain nothing."""
        if item in self._cache:
            return self._cache[item]
        images = (
            read_pair(item)
            if isinstance(item, Pair)
            else (read_rgb(item, max_size=MAX_PHOTO_SIZE),)
        )
        total_bytes = self._cached_bytes + sum(image.nbytes for image in images)
        if total_bytes <= self.config.cache_gigabytes * 2**30:
            self._cache[item], self._cached_bytes = images, total_bytes
        return images


def _crop_randomly(rng: Rng, images: tuple[Rgb, ...], size: int) -> list[Rgb]:
    """Returns the same square of all `images`, which are mirror-padded if they are too small."""
    height, width, _ = images[0].shape
    top, left = rng.integers((max(height - size, 0) + 1, max(width - size, 0) + 1))
    padding = ((0, max(size - height, 0)), (0, max(size - width, 0)), (0, 0))
    return [
        np.pad(image[top : top + size, left : left + size], padding, "symmetric")
        for image in images
    ]


def _crop_and_flip(rng: Rng, images: tuple[Rgb, ...], size: int) -> list[Rgb]:
    crops = _crop_randomly(rng, images, size)
    rotation_count, direction = int(rng.integers(4)), int(rng.choice((1, -1)))
    return [np.rot90(crop, rotation_count)[:, ::direction] for crop in crops]
