"""Synthetic training pairs: a scene from a photo, weather on it, and sometimes an overlay."""

from awr_jax.weather.image_ops import Pixels, Rng, sample_bernoulli
from awr_jax.weather.overlays import add_overlay
from awr_jax.weather.rendering import REMOVE_ALL, Removal, Rendered, add_weather
from awr_jax.weather.sampling import WeatherConfig
from awr_jax.weather.scene_augmentation import sample_scene
from awr_jax.weather_types import Mixture


def synthesize_pair(
    rng: Rng,
    photo: Pixels,
    size: int,
    weather_types: Mixture,
    config: WeatherConfig,
    removal: Removal = REMOVE_ALL,
) -> Rendered:
    """Returns a `size` × `size` pair under `weather_types`, whose target follows `removal`."""
    scene = sample_scene(rng, photo, size, weather_types, with_negatives=config.realistic)
    rendered = add_weather(rng, scene, weather_types, config, removal)
    # An overlay misleads only the estimate of tone, so those weather types get most of them.
    changes_tone = not {"haze", "lowlight"}.isdisjoint(weather_types)
    if config.realistic and sample_bernoulli(rng, 0.2 if changes_tone else 0.08):
        degraded, target = add_overlay(rng, rendered.degraded, rendered.target)
        return rendered._replace(degraded=degraded, target=target)
    return rendered
