"""Renders weather on a clean image, in the order of the light's path: air, particles, camera."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from awr_jax.images.rgb import jpeg_round_trip, resize_image
from awr_jax.weather.effect import Effect
from awr_jax.weather.fog_and_lowlight import (
    create_fog_effect,
    create_lowlight_effect,
    sample_sensor_noise,
)
from awr_jax.weather.image_ops import Pixels, Planes, Rng, box_blur, to_pixels, to_planes
from awr_jax.weather.params import Camera, Weather
from awr_jax.weather.precipitation_rendering import create_precipitation_effect
from awr_jax.weather.sampling import WeatherConfig, sample_weather
from awr_jax.weather_types import WEATHER_TYPES, Mixture, compute_mixture_weights

type Removal = Mapping[str, float]  # The fraction to remove of each weather type. The default is 0.

REMOVE_ALL = dict.fromkeys(WEATHER_TYPES, 1.0)
_UNMODIFIED_TARGETS = WeatherConfig(retouch_targets=False)
_REFERENCE_SIZE = 768  # Particle sizes are proportional to the shorter image axis above this.


class Rendered(NamedTuple):
    degraded: Pixels
    target: Pixels
    weather_types: Mixture
    strength: float  # The RMS difference between the two images, in [0, 1].


def add_weather(
    rng: Rng,
    clean: Pixels,
    weather_types: Mixture,
    config: WeatherConfig = _UNMODIFIED_TARGETS,
    removal: Removal = REMOVE_ALL,
) -> Rendered:
    """Samples and renders `weather_types`. With the defaults, the target equals `clean`."""
    scale = max(1.0, min(clean.shape[:2]) / _REFERENCE_SIZE)
    return render_weather(clean, sample_weather(rng, weather_types, config, scale), removal)


def render_weather(clean: Pixels, weather: Weather, removal: Removal = REMOVE_ALL) -> Rendered:
    """Returns `clean` under `weather`, and a target that lacks only the types in `removal`."""
    rng, camera, scene = np.random.default_rng(weather.seed), weather.camera, to_planes(clean)
    effects = _create_effects(rng, scene, weather)
    planes = _apply_effects(scene, effects, removed=())
    if camera.noise and not weather.lowlight:
        planes = planes + camera.noise * sample_sensor_noise(rng, scene.shape[1:])
    degraded = _apply_camera(planes, camera)
    if camera.jpeg_quality:
        degraded = jpeg_round_trip(degraded, camera.jpeg_quality)

    def render_target(removed: Mixture) -> Pixels:
        if effects.keys().isdisjoint(removed):
            return degraded  # With nothing to remove, even noise and JPEG artifacts stay.
        return _apply_camera(_apply_effects(scene, effects, removed), camera)

    weights = compute_mixture_weights({name: removal.get(name, 0) for name in effects})
    targets = [render_target(removed) for removed in weights]
    target = targets[0]
    if len(targets) > 1:
        target = np.average(targets, 0, list(weights.values())).round().astype(np.uint8)
    strength = np.sqrt(np.square(degraded.astype(np.float32) - target).mean()) / 255
    return Rendered(degraded, target, weather.weather_types, float(strength))


def _create_effects(rng: Rng, scene: Planes, weather: Weather) -> dict[str, Effect]:
    effects = {}
    if weather.haze:
        effects["haze"] = create_fog_effect(rng, scene, weather.haze)
    for name in ("rain", "snow"):
        if precipitation := getattr(weather, name):
            effects[name] = create_precipitation_effect(rng, scene.shape[1:], precipitation)
    if weather.lowlight:
        effects["lowlight"] = create_lowlight_effect(rng, scene, weather.lowlight)
    return effects


def _apply_effects(scene: Planes, effects: Mapping[str, Effect], removed: Mixture) -> Planes:
    for name, effect in effects.items():
        scene = effect.apply_residual(scene) if name in removed else effect.apply(scene)
    return scene


def _apply_camera(planes: Planes, camera: Camera) -> Pixels:
    """Applies the processing that is not weather, and so affects the target too."""
    _, height, width = planes.shape
    if camera.vignette:
        y, x = (np.linspace(-1, 1, size, dtype=np.float32) ** 2 for size in (height, width))
        planes = planes * (1 - camera.vignette * (y[:, None] + x) / 2)
    if camera.sharpening:
        planes = planes + camera.sharpening * (planes[1] - box_blur(planes[1], 3))
    pixels = to_pixels(planes)
    if camera.downscale == 1:
        return pixels
    small_shape = (max(round(size / camera.downscale), 1) for size in (height, width))
    return resize_image(resize_image(pixels, *small_shape), height, width)
