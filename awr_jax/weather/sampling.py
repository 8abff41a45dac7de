"""The distributions of weather. They are wide, because real photos vary more than any data set."""

import dataclasses
import math

from awr_jax.errors import require
from awr_jax.weather.fog_and_lowlight import MIN_TRANSMISSION
from awr_jax.weather.image_ops import Rng, sample_bernoulli, sample_log_uniform, sample_tint
from awr_jax.weather.params import Camera, Color, Darkness, Fog, Layer, Precipitation, Weather
from awr_jax.weather.precipitation_sampling import sample_rain, sample_snow
from awr_jax.weather_types import CLEAR, Mixture, parse_weather_types

_RECOVERABLE_DEPTH = -math.log(MIN_TRANSMISSION)


@dataclasses.dataclass(frozen=True)
class WeatherConfig:
    # The weather types or mixtures to sample, and the relative frequency of each.
    kinds: tuple[str, ...] = (
        *("rain", "snow", "haze", "lowlight", CLEAR),
        *("rain,haze", "snow,haze", "rain,lowlight", "snow,lowlight", "haze,lowlight"),
    )
    shares: tuple[float, ...] = (0.39, 0.045, 0.15, 0.11, 0.14, 0.055, 0.08, 0.015, 0.007, 0.008)
    realistic: bool = True  # False gives only WeatherClean's plain rain, snow and fog.
    # Allows effects that also change the target: lamps, colored light, opaque fog and resampling.
    retouch_targets: bool = True

    def __post_init__(self) -> None:
        require(
            len(self.kinds) == len(self.shares) > 0 and min(self.shares) > 0,
            "data.weather.shares needs a positive entry for each of data.weather.kinds, got "
            f"shares={self.shares} and kinds={self.kinds}.",
        )
        for mixture in self.kinds:
            parse_weather_types(mixture)

    def without_clear(self) -> "WeatherConfig":
        """Returns the config without clear weather, unless that is its only entry."""
        entries = [row for row in zip(self.kinds, self.shares, strict=True) if row[0] != CLEAR]
        if not entries:
            return self
        mixtures, frequencies = zip(*entries, strict=True)
        return dataclasses.replace(self, kinds=mixtures, shares=frequencies)


def sample_weather_types(rng: Rng, config: WeatherConfig) -> Mixture:
    total = sum(config.shares)
    index = rng.choice(len(config.kinds), p=[frequency / total for frequency in config.shares])
    return parse_weather_types(config.kinds[index])


def sample_weather(
    rng: Rng, weather_types: Mixture, config: WeatherConfig, scale: float = 1.0
) -> Weather:
    """Returns random parameters for `weather_types`. `scale` multiplies the particle sizes."""
    seed = int(rng.integers(2**63))
    if not config.realistic:
        return _sample_basic_weather(rng, seed, weather_types, scale)
    scale *= sample_log_uniform(rng, 1.3, 3.5) if sample_bernoulli(rng, 0.12) else 1
    retouch, is_mixed = config.retouch_targets, len(weather_types) > 1
    is_hazy, is_dark = "haze" in weather_types, "lowlight" in weather_types
    is_bright_rain = "rain" in weather_types and sample_bernoulli(rng, 0.3 if is_mixed else 0.78)
    has_camera = (retouch or weather_types != (CLEAR,)) and sample_bernoulli(
        rng, 0.3 if is_bright_rain else 0.65
    )
    return Weather(
        seed,
        rain=sample_rain(rng, scale, is_bright_rain) if "rain" in weather_types else None,
        snow=sample_snow(rng, scale) if "snow" in weather_types else None,
        haze=_sample_fog(rng, retouch, is_mixed) if is_hazy else None,
        lowlight=_sample_darkness(rng, retouch, is_mixed, is_hazy) if is_dark else None,
        camera=_sample_camera(rng, retouch, is_hazy) if has_camera else Camera(),
    )


def _sample_basic_weather(rng: Rng, seed: int, weather_types: Mixture, scale: float) -> Weather:
    angle, flake_size = rng.uniform(-0.5, 0.5), rng.uniform(2, 4) * scale
    streaks = Layer(rng.uniform(0.1, 0.3), rng.uniform(10, 30) * scale, 1.5 * scale, angle, 0.6)
    flakes = Layer(rng.uniform(0.05, 0.15), 1.5 * flake_size, flake_size, angle, 1)
    depth, airlight = rng.uniform(0.5, 1), rng.uniform(0.8, 0.95)
    is_dark = "lowlight" in weather_types
    return Weather(
        seed,
        rain=Precipitation((streaks,)) if "rain" in weather_types else None,
        snow=Precipitation((flakes,), occlusion=1) if "snow" in weather_types else None,
        haze=Fog(depth, depth + 0.3, (airlight,) * 3) if "haze" in weather_types else None,
        lowlight=Darkness(sample_log_uniform(rng, 0.02, 0.1)) if is_dark else None,
    )


def _sample_fog(rng: Rng, retouch: bool, is_mixed: bool) -> Fog:
    sample = _sample_veil if sample_bernoulli(rng, 0.56) else _sample_deep_fog
    return sample(rng, retouch, is_mixed)


def _sample_illuminants(rng: Rng, min_level: float) -> tuple[Color, Color]:
    red, green, blue = sample_tint(rng, 0.12, rng.uniform(min_level, 1))
    green *= rng.uniform(0.88, 1)  # Dusk turns violet.
    shift = sample_tint(rng, 0.06)
    return (red, green, blue), (red * shift[0], green * shift[1], blue * shift[2])


def _sample_veil(rng: Rng, retouch: bool, is_mixed: bool) -> Fog:
    """Returns haze over the whole scene, as in distant and aerial views."""
    if sample_bernoulli(rng, 0.2):  # Thin in the foreground, and visible in the distance.
        near = rng.uniform(0.05, 0.25)
        far = near + sample_log_uniform(rng, 0.2, 1.3)
    else:
        near = rng.triangular(0.18, 0.3, 1 if is_mixed else 1.3)
        far = near * sample_log_uniform(rng, 1.05, 2.4)
    is_thick = near > 0.5  # A thin veil that is dim or colored looks like faded blacks.
    if is_mixed:  # Rain and snow fall under gray skies.
        brightness = rng.triangular(0.55, 0.8, 1)
    else:
        brightness = rng.triangular(0.6 if is_thick else 0.75, 0.93, 1)
    is_colored = retouch and is_thick and sample_bernoulli(rng, 0.2)
    return Fog(
        near,
        far=min(far, _RECOVERABLE_DEPTH),
        airlight=sample_tint(rng, 0.03 * sample_bernoulli(rng, 0.5), brightness),
        depth_noise=rng.random(),
        silhouette_count=int(sample_bernoulli(rng, 0.35)),
        dispersion=rng.uniform(0, 0.25) * (is_thick and sample_bernoulli(rng, 0.2)),
        illuminants=_sample_illuminants(rng, 0.8) if is_colored else None,
    )


def _sample_deep_fog(rng: Rng, retouch: bool, is_mixed: bool) -> Fog:
    """Returns fog seen from within: the foreground may be clear, and the distance is opaque."""
    near = rng.uniform(0, 0.1) if sample_bernoulli(rng, 0.5) else rng.triangular(0, 0.2, 1.2)
    is_shallow = sample_bernoulli(rng, 0.75 if is_mixed else 0.25)
    far = near + sample_log_uniform(rng, *((0.6, 2.5) if is_shallow else (2.5, 9)))
    is_colored = retouch and sample_bernoulli(rng, 0.4)
    return Fog(
        near,
        far=far if retouch else min(far, _RECOVERABLE_DEPTH),
        airlight=sample_tint(rng, 0.03 * sample_bernoulli(rng, 0.5), rng.triangular(0.5, 0.85, 1)),
        depth_noise=rng.uniform(0, 0.3),
        depth_exponent=sample_log_uniform(rng, 1, 2.5),
        silhouette_count=int(rng.integers(1, 5)),
        airlight_variation=rng.uniform(0, 0.3) * sample_bernoulli(rng, 0.6),
        mottling=rng.uniform(0, 0.06) * (retouch and sample_bernoulli(rng, 0.6)),
        linear=sample_bernoulli(rng, 0.3),
        dispersion=rng.uniform(0, 0.35) * sample_bernoulli(rng, 0.35),
        shade=rng.uniform(0.45, 1) if retouch else 1.0,
        illuminants=_sample_illuminants(rng, 0.8) if is_colored else None,
    )


def _sample_darkness(rng: Rng, retouch: bool, is_mixed: bool, is_hazy: bool) -> Darkness:
    # With more night scenes, the network takes dim rooms for night and leaves them dim.
    is_night = sample_bernoulli(rng, 0.5 if is_hazy else 0.2)
    is_backlit = not is_night and sample_bernoulli(rng, 0.15)
    if is_mixed or is_backlit:
        exposure = sample_log_uniform(rng, 0.035, 0.16)
    else:
        exposure = sample_log_uniform(rng, *((0.015, 0.08) if is_night else (0.006, 0.15)))
    red, green, blue = rng.normal(-5e-5, 2e-4, 3).tolist()
    return Darkness(
        exposure,
        contrast=rng.uniform(0.8, 1.15),
        headroom=sample_log_uniform(rng, 0.3, 3) * sample_bernoulli(rng, 0.85),
        saturation=rng.uniform(0.7, 1.05),
        tint=sample_tint(rng, 0.05),
        black_level=(red, green, blue),
        shot_noise=sample_log_uniform(rng, 5e-6, 3e-4),
        read_noise=sample_log_uniform(rng, 4e-5, 6e-4),
        highlight_retention=rng.uniform(0.8, 1) * (is_night or is_backlit),
        unevenness=rng.uniform(0, 0.4) * is_night,
        lamp_count=int(rng.integers(0, 5)) if is_night and retouch else 0,
        lamp_scale=rng.uniform(1.5, 4) if is_hazy else 1.0,
        residual=0.16 if is_night and retouch else 0.0,
    )


def _sample_camera(rng: Rng, retouch: bool, is_hazy: bool) -> Camera:
    is_resampled = retouch and sample_bernoulli(rng, 0.17)
    return Camera(
        downscale=sample_log_uniform(rng, 1.1, 2.5) if is_resampled else 1.0,
        noise=sample_log_uniform(rng, 0.002, 0.016)
        * sample_bernoulli(rng, 0.4 if is_hazy else 0.2),
        vignette=rng.triangular(0, 0, 0.7) * (retouch and sample_bernoulli(rng, 0.3)),
        sharpening=rng.uniform(0, 1) * (retouch and sample_bernoulli(rng, 0.25)),
        jpeg_quality=int(rng.triangular(40, 90, 98)) if sample_bernoulli(rng, 0.8) else None,
    )
