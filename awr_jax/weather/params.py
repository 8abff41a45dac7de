"""The parameters of one example's weather, which `sampling` draws and `rendering` applies."""

import dataclasses

from awr_jax.weather_types import CLEAR, WEATHER_TYPES, Mixture

type Color = tuple[float, float, float]
WHITE = (1.0, 1.0, 1.0)


@dataclasses.dataclass(frozen=True)
class Layer:
    """Particles at one distance: thresholded noise under a rotated blur. Sizes are in pixels."""

    coverage: float  # The mean number of particles that overlap a pixel.
    length: float
    width: float
    angle: float  # Radians from the vertical.
    opacity: float
    hardness: float = 1.0  # 1 is a Gaussian profile; larger values tend to a bar or a disc.
    bluntness: float = 1.0  # 1 tapers at both ends; larger values give a uniform streak.
    roughness: float = 0.0  # The amplitude of brightness variation within a particle.
    opacity_range: float = 0.0  # The largest fraction of `opacity` that a particle may lack.
    levels: tuple[float, float] | None = None  # Black point and range, in standard deviations.


@dataclasses.dataclass(frozen=True)
class Precipitation:
    layers: tuple[Layer, ...]
    color: Color = WHITE
    occlusion: float = 0.0  # 0 is additive blending, as for streaks; 1 is alpha blending.
    unevenness: float = 0.0  # Spatial variation of opacity. Above 1, some regions have none.
    sparkle: float = 0.0  # Brightness variation along each streak, from drop oscillation.
    softness: float = 0.0  # The standard deviation of the lens blur, in pixels.


@dataclasses.dataclass(frozen=True)
class Fog:
    near: float  # The optical depth of the nearest point.
    far: float  # The optical depth of the farthest point.
    airlight: Color
    depth_noise: float = 0.3  # The weight of smooth noise in the depth map, against image height.
    depth_exponent: float = 1.0  # Above 1, depth concentrates at the horizon, as in perspective.
    silhouette_count: int = 0  # Upright objects, each at one depth, cut from dark regions.
    airlight_variation: float = 0.0
    mottling: float = 0.0  # The amplitude of lens dust blotches, which the target keeps.
    linear: bool = False  # Scatter in linear light rather than in sRGB values.
    dispersion: float = 0.0  # The excess scattering of blue over green, and of green over red.
    shade: float = 1.0  # The scene's brightness under the fog, relative to the target's.
    # Dusk or street light. It tints the input and the target, and varies across the image.
    illuminants: tuple[Color, Color] | None = None


@dataclasses.dataclass(frozen=True)
class Darkness:
    exposure: float  # In linear light.
    contrast: float = 1.0  # The exponent that a camera's tone curve adds.
    headroom: float = 0.0  # Highlight intensity that the tone curve or clipping removed.
    saturation: float = 1.0  # Cameras desaturate shadows to hide their noise.
    tint: Color = WHITE
    black_level: Color = (0.0, 0.0, 0.0)  # The error of each channel, in linear light.
    shot_noise: float = 0.0
    read_noise: float = 0.0
    highlight_retention: float = 0.0  # The fraction of lost stops that bright regions retain.
    unevenness: float = 0.0
    lamp_count: int = 0
    lamp_scale: float = 1.0  # Multiplies the radius of each lamp's halo, as fog does.
    residual: float = 0.0  # The fraction of lost stops that the target lacks too.


@dataclasses.dataclass(frozen=True)
class Camera:
    downscale: float = 1.0  # The image is downscaled by this factor and upscaled again.
    noise: float = 0.0
    vignette: float = 0.0  # The fraction of brightness lost at the corners.
    sharpening: float = 0.0
    jpeg_quality: int | None = None


@dataclasses.dataclass(frozen=True)
class Weather:
    seed: int  # For particle positions and all other noise.
    rain: Precipitation | None = None
    snow: Precipitation | None = None
    haze: Fog | None = None
    lowlight: Darkness | None = None
    camera: Camera = Camera()

    @property
    def weather_types(self) -> Mixture:
        return tuple(name for name in WEATHER_TYPES if getattr(self, name)) or (CLEAR,)
