"""Renders rain and snow, after WeatherClean's section 4.1.1."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import fft, ndimage

from awr_jax.weather.effect import Effect
from awr_jax.weather.image_ops import (
    Map,
    Rng,
    box_blur,
    clip_to_unit,
    sample_smooth_noise,
    to_channel_array,
)
from awr_jax.weather.params import Layer, Precipitation


def create_precipitation_effect(
    rng: Rng, shape: tuple[int, ...], precipitation: Precipitation
) -> Effect:
    """Returns the blending of `precipitation` onto an image of `shape`."""
    alpha = np.zeros(shape, np.float32)
    for layer in precipitation.layers:
        alpha += render_layer(rng, shape, layer) * (1 - precipitation.occlusion * alpha)
    if precipitation.unevenness:
        alpha *= np.maximum(1 - precipitation.unevenness * sample_smooth_noise(rng, shape, 3), 0)
    if precipitation.sparkle:
        streak = precipitation.layers[0]
        size = round(math.sqrt(streak.length * streak.width) / 1.5)  # A flash spans its width.
        flashes = box_blur(rng.standard_normal(shape, np.float32), size)
        alpha *= 1 + np.tanh(precipitation.sparkle * flashes / (flashes.std() + 1e-3))
    if precipitation.softness:
        alpha = ndimage.gaussian_filter(alpha, precipitation.softness)
    light, transmission = (
        to_channel_array(precipitation.color) * alpha,
        1 - precipitation.occlusion * alpha,
    )
    return Effect(lambda scene: clip_to_unit(scene * transmission + light))


def render_layer(rng: Rng, shape: tuple[int, ...], layer: Layer) -> Map:
    """Returns the opacity of `layer` at each pixel."""
    kernel = render_particle(rng, layer)
    # The convolution wraps around, which is harmless while a particle fits the canvas.
    canvas = [
        fft.next_fast_len(max(size, kernel_size), real=True)
        for size, kernel_size in zip(shape, kernel.shape, strict=True)
    ]
    density = min(layer.coverage / float(kernel.sum()), 0.5)
    points = sample_points(rng, canvas, density, layer.opacity_range)
    # Transforming the kernel's rows first skips the rows of its padding.
    spectrum = fft.fft(fft.rfft(kernel, canvas[1]), canvas[0], axis=0)
    field = fft.irfft2(fft.rfft2(points) * spectrum, canvas)
    field = field[: shape[0], : shape[1]]
    if layer.levels:
        black, span = layer.levels
        deviation = float(field.std()) + 1e-3
        field = (field - max(float(field.mean()) + black * deviation, 0)) / (span * deviation)
    # Dense, faint rain adds up to a streaky veil rather than saturating.
    max_value = 1 if layer.levels or layer.coverage < 0.5 else 1 / layer.opacity
    opacity: Map = layer.opacity * np.clip(field, 0, max_value)
    return opacity


def sample_points(rng: Rng, shape: Sequence[int], density: float, opacity_range: float) -> Map:
    """Returns the distribution of white noise thresholded at `density`, from fewer draws."""
    points = np.zeros(shape, np.float32)
    count = rng.binomial(points.size, density)
    opacities = 1 - opacity_range * np.sqrt(rng.random(count, np.float32))
    points.put(rng.choice(points.size, count, replace=False, shuffle=False), opacities)
    return points


def render_particle(rng: Rng, layer: Layer) -> Map:
    """Returns the kernel of one streak or flake, with a peak of 1."""
    sine, cosine = math.sin(layer.angle), math.cos(layer.angle)
    radius_y = math.ceil(abs(cosine) * layer.length + abs(sine) * layer.width) + 1
    radius_x = math.ceil(abs(sine) * layer.length + abs(cosine) * layer.width) + 1
    y = np.arange(-radius_y, radius_y + 1, dtype=np.float32)[:, None] + rng.uniform(-0.4, 0.4)
    x = np.arange(-radius_x, radius_x + 1, dtype=np.float32) + rng.uniform(-0.4, 0.4)
    along, across = (y * cosine + x * sine) / layer.length, (x * cosine - y * sine) / layer.width
    radius = np.minimum(4 * along**2, 30) ** layer.bluntness + 4 * across**2
    modulation = np.ones_like(radius)
    ripple = min(4 + 3 * layer.length / layer.width, 21)  # A round flake has lumps, not stripes.
    for _ in range(2 if layer.roughness else 0):
        wave = np.sin(
            rng.uniform(3, ripple) * along + rng.normal(0, 3) * across + rng.uniform(0, 7)
        )
        modulation *= 1 + 0.5 * layer.roughness * wave
    kernel = modulation * np.exp(-(np.minimum(radius / modulation, 30) ** layer.hardness))
    normalized: Map = kernel / (kernel.max() + 1e-12)
    return normalized
