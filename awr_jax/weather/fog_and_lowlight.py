"""Renders fog and low light."""

import numpy as np

from awr_jax.weather.effect import Effect
from awr_jax.weather.image_ops import (
    Map,
    Planes,
    Rng,
    box_blur,
    normalize_range,
    raise_to_power,
    sample_log_uniform,
    sample_smooth_noise,
    smooth_step,
    to_channel_array,
    to_linear,
    to_srgb,
)
from awr_jax.weather.params import WHITE, Darkness, Fog

# Below this transmission, 8-bit quantization dominates the scene. The target retains progressively
# more fog there, or the network would learn to amplify noise into blotches.
MIN_TRANSMISSION = 0.2


def sample_depth_map(rng: Rng, scene: Planes, fog: Fog) -> Map:
    """Returns a plausible depth in [0, 1]: a ground plane with a horizon, and upright objects."""
    shape = scene.shape[1:]
    height = np.linspace(1, 0, shape[0], dtype=np.float32)[:, None]
    height = height + rng.normal(0, 0.1) * np.linspace(-1, 1, shape[1], dtype=np.float32)
    horizon = rng.uniform(0.3, 1)
    ground = (1 - fog.depth_noise) * np.minimum(height / horizon, 1)
    ground += fog.depth_noise * sample_smooth_noise(rng, shape, int(rng.integers(1, 5)))
    depth: Map = normalize_range(ground) ** fog.depth_exponent
    for distance in rng.uniform(0.1, 0.9, fog.silhouette_count).tolist():
        mask = sample_silhouette(rng, scene, height, rng.uniform(0.1, 0.3 + 0.5 * distance))
        depth += mask * np.minimum(distance**fog.depth_exponent - depth, 0)
    return depth


def sample_silhouette(rng: Rng, scene: Planes, height: Map, area_fraction: float) -> Map:
    """Returns a soft mask over `area_fraction` of `scene`, favoring dark and low regions."""
    blur_size = int(sample_log_uniform(rng, 1, max(height.shape) / 20 + 2))
    brightness = normalize_range(box_blur(scene[1] + scene[2], blur_size))
    score = brightness * rng.uniform(0.2, 1.2) + rng.uniform(0.3, 1) * height
    score += rng.uniform(0.2, 1) * sample_smooth_noise(rng, height.shape, int(rng.integers(2, 8)))
    threshold = float(np.quantile(score[::4, ::4], area_fraction))
    mask: Map = 1 - smooth_step(score, threshold, sample_log_uniform(rng, 0.02, 0.3))
    return mask


def create_fog_effect(rng: Rng, scene: Planes, fog: Fog) -> Effect:
    """Returns I = J·t + A·(1 − t) (WeatherClean's Eq. 15), with a depth map drawn for `scene`."""
    shape = scene.shape[1:]
    transmission = np.exp(-(fog.near + (fog.far - fog.near) * sample_depth_map(rng, scene, fog)))
    airlight = to_channel_array(fog.airlight)
    if fog.airlight_variation:
        airlight = airlight * (1 - fog.airlight_variation * sample_smooth_noise(rng, shape, 2))
    illumination = to_channel_array(WHITE)
    if fog.illuminants:
        first, second = map(to_channel_array, fog.illuminants)
        illumination = first + (second - first) * sample_smooth_noise(rng, shape, 1)
    if fog.mottling:
        blotches = sample_smooth_noise(rng, shape, int(rng.integers(6, 30)))
        illumination = illumination * (1 - fog.mottling * blotches ** sample_log_uniform(rng, 1, 8))
    if fog.linear:
        airlight = to_linear(airlight)

    def scatter_light(radiance: Planes, fraction: Map) -> Planes:
        if fog.dispersion:
            fraction = fraction ** to_channel_array((1 - fog.dispersion, 1, 1 + fog.dispersion))
        light = airlight + ((to_linear(radiance) if fog.linear else radiance) - airlight) * fraction
        hazy: Planes = (to_srgb(light) if fog.linear else light) * illumination
        return hazy

    residual = np.clip((transmission / MIN_TRANSMISSION) ** 2, transmission, 1)
    return Effect(
        apply=lambda radiance: scatter_light(fog.shade * radiance, transmission),
        apply_residual=lambda radiance: scatter_light(radiance, residual),
    )


def create_lowlight_effect(rng: Rng, scene: Planes, darkness: Darkness) -> Effect:
    """Returns underexposure in linear light with sensor noise. Lit regions of `scene` stay lit."""
    shape = scene.shape[1:]
    strength: Map | float = 1.0
    if darkness.highlight_retention:
        brightness = box_blur(scene.max(0), int(sample_log_uniform(rng, 1, max(shape) / 12 + 2)))
        brightness += rng.uniform(0, 1) * sample_smooth_noise(rng, shape, 3)
        strength = 1 - darkness.highlight_retention * smooth_step(
            normalize_range(brightness), rng.uniform(0.55, 0.9), rng.uniform(0.05, 0.25)
        )
    if darkness.unevenness:
        strength *= 1 + darkness.unevenness * (sample_smooth_noise(rng, shape, 2) - 0.5)
    gain = raise_to_power(darkness.exposure * to_channel_array(darkness.tint), strength)
    noise = sample_sensor_noise(rng, shape)
    lamps = [render_lamp(rng, shape, darkness.lamp_scale) for _ in range(darkness.lamp_count)]

    def add_lamps(planes: Planes) -> Planes:
        for lamp in lamps:
            planes = planes + lamp * (1 - planes)
        return planes

    def apply_underexposure(planes: Planes) -> Planes:
        light = raise_to_power(to_linear(planes), 1 + (darkness.contrast - 1) * strength)
        light *= gain * (1 + darkness.headroom * strength * np.square(np.square(light)))
        deviation = np.sqrt(darkness.shot_noise * light + darkness.read_noise**2)
        dark = to_srgb(light + to_channel_array(darkness.black_level) + deviation * noise)
        return add_lamps(dark + (1 - darkness.saturation) * strength * (dark.mean(0) - dark))

    def apply_residual(planes: Planes) -> Planes:
        if darkness.residual:
            planes = to_srgb(to_linear(planes) * gain**darkness.residual)
        return add_lamps(planes)

    return Effect(apply_underexposure, apply_residual)


def sample_sensor_noise(rng: Rng, shape: tuple[int, ...]) -> Planes:
    """Returns noise of about unit variance, with random spatial and channel correlation."""
    noise = rng.standard_normal((3, shape[0] + 1, shape[1] + 1), np.float32)
    spatial, channel = rng.random(2).tolist()
    noise = noise[:, 1:] + spatial * noise[:, :-1]
    noise = (noise[:, :, 1:] + spatial * noise[:, :, :-1]) / (1 + spatial**2)
    mixed: Planes = (noise + channel * noise.sum(0)) / (1 + 2 * channel + 3 * channel**2) ** 0.5
    return mixed


def render_lamp(rng: Rng, shape: tuple[int, ...], scale: float) -> Planes:
    """Returns a saturated core in a colored halo, whose radius is multiplied by `scale`."""
    y, x = (np.arange(size, dtype=np.float32) - rng.uniform(0, size) for size in shape)
    radius = scale * sample_log_uniform(rng, 0.004, 0.04) * max(shape)
    halo = 1 / (1 + (y[:, None] ** 2 + (x * sample_log_uniform(rng, 0.6, 1.6)) ** 2) / radius**2)
    color = to_channel_array(rng.uniform((0.6, 0.3, 0.1), 1))
    lamp: Planes = np.minimum(3 / scale * color * halo ** rng.uniform(1.2, 2.5), 1)
    return lamp
