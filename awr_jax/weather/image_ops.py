"""Random draws and array operations that scenes and weather are built from.

Images in this package are planar, because NumPy broadcasts slowly over a last axis of length 3.
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float32, UInt8
from scipy import ndimage

from awr_jax.weather.params import Color

type Rng = np.random.Generator
type Map = Float32[np.ndarray, "height width"]
type Planes = Float32[np.ndarray, "3 height width"]
type Pixels = UInt8[np.ndarray, "height width 3"]


def sample_bernoulli(rng: Rng, probability: float) -> bool:
    return probability > 0 and rng.random() < probability


def sample_log_uniform(rng: Rng, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def sample_tint(rng: Rng, deviation: float, level: float = 1.0) -> Color:
    """Returns a color whose largest channel is `level`, mostly along the red-blue axis."""
    warmth, green = rng.normal(0, deviation), rng.normal(0, deviation / 3)
    red, green, blue = (
        math.exp(value - max(abs(warmth), green)) * level for value in (warmth, green, -warmth)
    )
    return red, green, blue


def to_planes(pixels: Pixels, gamma: float = 1.0) -> Planes:
    """Returns `(pixels / 255) ** gamma`, from a lookup table."""
    table = (np.arange(256, dtype=np.float32) / 255) ** gamma
    planes: Planes = table.take(pixels.transpose(2, 0, 1), mode="wrap")  # It checks no bounds.
    return planes


def clip_to_unit(planes: Planes) -> Planes:
    clipped: Planes = np.clip(planes, 0, 1)
    return clipped


def to_pixels(planes: Planes) -> Pixels:
    return np.stack(list((clip_to_unit(planes) * 255 + 0.5).astype(np.uint8)), -1)


def to_channel_array(color: Sequence[float] | np.ndarray) -> Float32[np.ndarray, "3 1 1"]:
    return np.asarray(color, np.float32).reshape(3, 1, 1)


def raise_to_power(base: Planes, exponent: np.ndarray | float) -> Planes:
    """Computes `base**exponent` for `base` >= 0, with NumPy's vectorized `exp` and `log`."""
    result: Planes = np.exp(exponent * np.log(np.maximum(base, 1e-12)))
    return result


def to_linear(planes: Planes) -> Planes:
    """Converts sRGB values to linear light."""
    above_toe = np.maximum(planes, 0.04045)
    light: Planes = raise_to_power((above_toe + 0.055) / 1.055, 2.4) + (planes - above_toe) / 12.92
    return light


def to_srgb(light: Planes) -> Planes:
    curve = 1.055 * raise_to_power(np.maximum(light, 0.0031308), 1 / 2.4) - 0.055
    planes: Planes = np.minimum(light * 12.92, curve)
    return planes


def normalize_range(values: Map) -> Map:
    scaled: Map = (values - values.min()) / (np.ptp(values) + 1e-6)
    return scaled


def sample_smooth_noise(rng: Rng, shape: Sequence[int], cell_count: int) -> Map:
    """Returns value noise in [0, 1], on a grid of `cell_count` cells along each axis."""

    def compute_basis(size: int) -> Map:
        distance = (
            np.linspace(0, cell_count, size, dtype=np.float32)
            - np.arange(cell_count + 1, dtype=np.float32)[:, None]
        )
        weights = np.exp(-1.5 * distance**2)
        basis: Map = weights / weights.sum(0)
        return basis

    values = rng.standard_normal((cell_count + 1, cell_count + 1), np.float32)
    # einsum, because a threaded BLAS in every data worker would oversubscribe the cores.
    columns = np.einsum("ih,ij->jh", compute_basis(shape[0]), values)
    return normalize_range(np.einsum("jh,jw->hw", columns, compute_basis(shape[1])))


def box_blur(values: Map, size: int) -> Map:
    """Applies two box filters of width `size`, at a cost that is independent of it."""
    blurred: Map = ndimage.uniform_filter(ndimage.uniform_filter(values, size | 1), size | 1)
    return blurred


def smooth_step(values: Map, threshold: float, width: float) -> Map:
    step: Map = 0.5 + 0.5 * np.tanh((values - threshold) / width)
    return step
