"""The distributions of rain and snow."""

import dataclasses

from awr_jax.weather.image_ops import Rng, sample_bernoulli, sample_log_uniform, sample_tint
from awr_jax.weather.params import WHITE, Layer, Precipitation


def sample_rain(rng: Rng, scale: float, is_bright: bool) -> Precipitation:
    """Returns white, high-contrast streaks if `is_bright`, and otherwise faint ones."""
    wind = rng.uniform(-1.6, 1.6) if sample_bernoulli(rng, 0.06) else rng.normal(0, 0.25)
    if not is_bright:
        return _sample_drizzle(rng, scale, wind)
    return (_sample_shower if sample_bernoulli(rng, 0.54) else _sample_downpour)(rng, scale, wind)


def _sample_drizzle(rng: Rng, scale: float, wind: float) -> Precipitation:
    """Returns faint, dense, parallel streaks, as most photos show rain."""
    spread, length = rng.uniform(0, 0.06), sample_log_uniform(rng, 3.5, 40) * scale
    visibility = sample_log_uniform(rng, 0.6, 1.4)

    def sample_layer() -> Layer:
        is_distant = sample_bernoulli(rng, 0.5)  # The streaks overlap into a texture.
        return Layer(
            coverage=sample_log_uniform(rng, 0.15, 1)
            if is_distant
            else sample_log_uniform(rng, 0.015, 0.14),
            length=length * sample_log_uniform(rng, 0.55, 1.8) * (0.6 if is_distant else 1),
            width=sample_log_uniform(rng, 0.7, 2.2) * scale,
            angle=wind + rng.normal(0, spread),
            opacity=sample_log_uniform(rng, 0.1, 0.5) * visibility * (0.4 if is_distant else 1),
            hardness=sample_log_uniform(rng, 0.8, 2),
            bluntness=sample_log_uniform(rng, 2, 16) if sample_bernoulli(rng, 0.4) else 1,
            opacity_range=rng.uniform(0.4, 1),
        )

    layers = [sample_layer() for _ in range(rng.integers(2, 6))]
    if sample_bernoulli(rng, 0.3):  # A few drops by the lens, large and out of focus.
        width, coverage = (
            sample_log_uniform(rng, 3, 8) * scale,
            sample_log_uniform(rng, 0.004, 0.03),
        )
        opacity = sample_log_uniform(rng, 0.1, 0.35)
        layers.append(
            Layer(coverage, width * rng.uniform(2, 8), width, wind, opacity, opacity_range=0.7)
        )
    return Precipitation(
        tuple(layers),
        color=sample_tint(rng, 0.05, rng.uniform(0.8, 1)),
        occlusion=rng.uniform(0.5, 1),
        unevenness=rng.uniform(0, 1.6) * sample_bernoulli(rng, 0.7),
        sparkle=rng.uniform(0, 0.6) * sample_bernoulli(rng, 0.5),
        softness=rng.uniform(0.3, 0.7) * sample_bernoulli(rng, 0.6),
    )


def _sample_shower(rng: Rng, scale: float, wind: float) -> Precipitation:
    """Returns separate bright streaks, as when backlit."""
    spread = (
        rng.uniform(0, 0.05) if sample_bernoulli(rng, 0.8) else sample_log_uniform(rng, 0.05, 0.4)
    )
    length, density = sample_log_uniform(rng, 14, 60) * scale, sample_log_uniform(rng, 0.012, 0.06)

    def sample_layer() -> Layer:
        streaks = Layer(
            coverage=density * sample_log_uniform(rng, 0.5, 2),
            length=length * sample_log_uniform(rng, 0.5, 1.8),
            width=sample_log_uniform(rng, 1.1, 3) * scale,
            angle=wind + rng.normal(0, spread),
            opacity=sample_log_uniform(rng, 0.15, 0.9),
            hardness=sample_log_uniform(rng, 0.8, 2),
            bluntness=sample_log_uniform(rng, 2, 16) if sample_bernoulli(rng, 0.4) else 1,
            opacity_range=rng.uniform(0.5, 1),
        )
        return (
            _stretch_levels(rng, streaks, rng.uniform(1, 2.6))
            if sample_bernoulli(rng, 0.1)
            else streaks
        )

    return Precipitation(
        tuple(sample_layer() for _ in range(rng.integers(2, 5))),
        occlusion=float(sample_bernoulli(rng, 0.12)),
        unevenness=rng.uniform(0, 0.9) * sample_bernoulli(rng, 0.15),
        sparkle=rng.uniform(0.1, 0.7) * sample_bernoulli(rng, 0.75),
        softness=rng.uniform(0.4, 0.8) * sample_bernoulli(rng, 0.85),
    )


def _sample_downpour(rng: Rng, scale: float, wind: float) -> Precipitation:
    """Returns overlapping bright streaks, in front of faint ones that lower the contrast."""
    spread = (
        rng.uniform(0, 0.06) if sample_bernoulli(rng, 0.4) else sample_log_uniform(rng, 0.05, 0.4)
    )
    length = sample_log_uniform(rng, 20, 90) * scale

    def sample_layer(is_near: bool) -> Layer:
        streaks = Layer(
            coverage=sample_log_uniform(rng, 0.15, 0.8 if is_near else 0.6),
            length=length * sample_log_uniform(rng, 0.55, 1.8),
            width=(
                sample_log_uniform(rng, 1.2, 3.6) if is_near else sample_log_uniform(rng, 0.9, 2)
            )
            * scale,
            angle=wind + rng.normal(0, spread),
            opacity=sample_log_uniform(rng, 0.12, 0.45)
            if is_near
            else sample_log_uniform(rng, 0.05, 0.18),
            hardness=sample_log_uniform(rng, 0.8, 4 if is_near else 1.2),
            bluntness=sample_log_uniform(rng, 2, 16) if sample_bernoulli(rng, 0.8) else 1,
            opacity_range=rng.uniform(0, 0.7) * sample_bernoulli(rng, 0.5),
        )
        is_stretched = is_near and sample_bernoulli(rng, 0.25)
        return _stretch_levels(rng, streaks, rng.uniform(-0.4, 1.3)) if is_stretched else streaks

    return Precipitation(
        tuple(map(sample_layer, [True] * rng.integers(1, 6) + [False] * rng.integers(1, 4))),
        occlusion=float(sample_bernoulli(rng, 0.15)),
        unevenness=rng.uniform(0, 0.9) * sample_bernoulli(rng, 0.1),
        sparkle=rng.uniform(0, 0.4) * sample_bernoulli(rng, 0.25),
        softness=rng.uniform(0.3, 0.6) * sample_bernoulli(rng, 0.4),
    )


def _stretch_levels(rng: Rng, streaks: Layer, black: float) -> Layer:
    """Turns `streaks` into blurred noise with stretched levels, as photo editors make rain."""
    return dataclasses.replace(
        streaks,
        coverage=sample_log_uniform(rng, 0.2, 5),
        opacity=rng.uniform(0.15, 0.55),
        levels=(black, sample_log_uniform(rng, 0.8, 4)),
    )


def sample_snow(rng: Rng, scale: float) -> Precipitation:
    wind, gustiness = rng.normal(0, 0.5), rng.random() * sample_bernoulli(rng, 0.7)
    density = sample_log_uniform(rng, 0.006, 0.07)

    def sample_layer() -> Layer:
        size = (
            sample_log_uniform(rng, 7, 45)
            if sample_bernoulli(rng, 0.38)
            else sample_log_uniform(rng, 1.1, 7)
        )
        is_defocused = size > 7
        speed = sample_log_uniform(rng, 1, 12) if sample_bernoulli(rng, gustiness) else 1
        stretch = rng.uniform(1, 1.4) * speed ** (min(2.5 / size, 1) + 0.1)
        return Layer(
            coverage=density * sample_log_uniform(rng, 0.4, 2.5) / stretch**0.3,
            length=size * stretch * scale,
            width=size * scale,
            angle=wind + rng.normal(0, 0.25 if speed > 1 else 1.5),
            opacity=rng.triangular(0.15 if is_defocused else 0.3, 1, 1),
            hardness=sample_log_uniform(rng, 0.7, 3),
            roughness=rng.uniform(0, 0.7 if is_defocused else 1),
            opacity_range=rng.uniform(0.2, 0.9),
        )

    return Precipitation(
        tuple(sample_layer() for _ in range(rng.integers(2, 7))),
        color=sample_tint(rng, 0.02, rng.uniform(0.8, 1)) if sample_bernoulli(rng, 0.6) else WHITE,
        occlusion=1.0 if sample_bernoulli(rng, 0.8) else 0.0,
        unevenness=rng.uniform(0, 0.7) * sample_bernoulli(rng, 0.3),
    )
