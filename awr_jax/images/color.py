"""Converts gray, PQ, HLG and linear samples to the sRGB values of the network, and back."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

# Code points of ITU-T H.273 (CICP), which nclx boxes, cICP chunks and video streams share.
BT709, UNSPECIFIED, BT601, BT2020, SRGB, PQ, HLG = 1, 2, 6, 9, 13, 16, 18
_TRANSFER_GAMMAS = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_D65 = (0.3127, 0.3290)
_CHROMATICITIES = {  # The x and y of white, red, green and blue.
    1: (*_D65, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060),
    4: (0.310, 0.316, 0.670, 0.330, 0.210, 0.710, 0.140, 0.080),
    5: (*_D65, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),
    6: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    7: (*_D65, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    22: (*_D65, 0.630, 0.340, 0.295, 0.605, 0.155, 0.077),
}

# Linear light is in units of HDR reference white, which maps to SDR white (ITU-R BT.2408).
_WHITE_NITS = 203
_PEAK = 1000 / _WHITE_NITS
# Light from `_KNEE` to `_PEAK` maps logarithmically to the sRGB values above `_KNEE_VALUE`.
_KNEE_VALUE = 0.9
_KNEE = ((_KNEE_VALUE + 0.055) / 1.055) ** 2.4
_SHOULDER_SLOPE = (1 - _KNEE_VALUE) / math.log(_PEAK / _KNEE)

_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 78.84375, 0.8359375, 18.8515625, 18.6875
_HLG_A, _HLG_B, _HLG_C, _HLG_SYSTEM_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2
LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
_CHUNK_PIXELS = 1 << 18

type Samples = Shaped[np.ndarray, "height width colors"]  # One color (gray) or three.
type Rgb = Shaped[np.ndarray, "height width 3"]
type Values = Float[np.ndarray, "*shape"]


class ColorSpace(NamedTuple):
    """H.273 code points. `gamma` and `chromaticities` apply where those are unspecified."""

    primaries: int = UNSPECIFIED
    transfer: int = UNSPECIFIED
    gamma: float | None = None  # The exponent from samples to linear light.
    chromaticities: tuple[float, ...] = _CHROMATICITIES[BT709]

    @property
    def has_code_points(self) -> bool:
        return (self.primaries, self.transfer) != (UNSPECIFIED, UNSPECIFIED)

    @property
    def is_srgb(self) -> bool:
        """Whether an untagged file displays the same."""
        has_srgb_primaries = np.allclose(self.get_chromaticities(), _CHROMATICITIES[BT709], 0, 1e-3)
        return has_srgb_primaries and self.get_gamma() is None and self.transfer not in (PQ, HLG)

    @property
    def needs_conversion(self) -> bool:
        """Whether the transfer function is too far from sRGB's for the network."""
        return self.transfer in (PQ, HLG) or not 1.7 <= (self.get_gamma() or 2.2) <= 2.8

    def get_gamma(self) -> float | None:
        return self.gamma if self.transfer == UNSPECIFIED else _TRANSFER_GAMMAS.get(self.transfer)

    def get_chromaticities(self) -> tuple[float, ...]:
        return _CHROMATICITIES.get(self.primaries, self.chromaticities)


def convert_to_srgb(samples: Samples, color_space: ColorSpace) -> Rgb:
    """Returns the network's input for `samples`. It is uint16 if `color_space` needs conversion."""
    rgb = samples if samples.shape[2] == 3 else samples[..., [0, 0, 0]]
    if not color_space.needs_conversion:
        return rgb
    matrix = _compute_srgb_matrix(color_space)
    return _map_chunks(
        lambda chunk: _encode_srgb(decode_to_sdr_light(chunk, color_space, matrix)), np.uint16, rgb
    )


def convert_from_srgb(restored: Rgb, srgb: Rgb, samples: Samples, color_space: ColorSpace) -> Rgb:
    """Applies the change from `srgb` to `restored` to `samples`, from which `srgb` was converted.

    Adding the change preserves the highlights and colors that `convert_to_srgb` clipped.
    """
    if color_space.needs_conversion:
        matrix = np.linalg.inv(_compute_srgb_matrix(color_space))

        def invert(values: Values) -> Values:
            light = _decode_srgb(values)
            if color_space.transfer in (PQ, HLG):
                shoulder = _KNEE * np.exp((values - _KNEE_VALUE) / _SHOULDER_SLOPE)
                light = np.where(values > _KNEE_VALUE, shoulder, light)
            return _encode_light(np.maximum(light @ matrix.T, 0), color_space)

        restored = _map_chunks(
            lambda after, before, original: original + (invert(after) - invert(before)),
            samples.dtype.type,
            restored,
            srgb,
            samples,
        )
    if samples.shape[2] == 3:
        return restored
    return _map_chunks(lambda chunk: chunk @ LUMA_WEIGHTS, samples.dtype.type, restored)


def decode_to_sdr_light(
    values: Values, color_space: ColorSpace, matrix: Float[np.ndarray, "3 3"] | None = None
) -> Values:
    """Returns linear light in [0, 1]: decodes `values`, applies `matrix` and tone-maps HDR."""
    light = _decode_light(values, color_space)
    if matrix is not None:
        light = light @ matrix.T
    if color_space.transfer in (PQ, HLG):
        shoulder = _KNEE_VALUE + _SHOULDER_SLOPE * np.log(np.maximum(light, _KNEE) / _KNEE)
        light = np.where(light > _KNEE, _decode_srgb(shoulder), light)
    return light.clip(0, 1)


def compute_xyz_matrix(color_space: ColorSpace) -> Float[np.ndarray, "3 3"]:
    """Returns the matrix from linear RGB in `color_space` to CIE XYZ."""
    x, y = np.reshape(color_space.get_chromaticities(), (4, 2)).T
    xyz = np.stack([x, y, 1 - x - y])
    matrix: np.ndarray = xyz[:, 1:] * np.linalg.solve(xyz[:, 1:], xyz[:, 0] / y[0])
    return matrix


def get_max_value(dtype: np.dtype) -> int:
    """Returns the sample value of white in `dtype`."""
    return 1 if dtype.kind == "f" else int(np.iinfo(dtype).max)


def _compute_srgb_matrix(color_space: ColorSpace) -> Float[np.ndarray, "3 3"]:
    matrix = np.linalg.solve(compute_xyz_matrix(ColorSpace()), compute_xyz_matrix(color_space))
    normalized: np.ndarray = matrix / matrix.sum(axis=1, keepdims=True)  # Maps white to white.
    return normalized.astype(np.float32)


def _decode_light(values: Values, color_space: ColorSpace) -> Values:
    """Applies the EOTF. HLG's system gamma is applied per channel, for a 1000 cd/m² display."""
    light: np.ndarray
    if color_space.transfer == PQ:
        root = values ** (1 / _PQ_M2)
        light = (np.maximum(root - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)
        light *= 10_000 / _WHITE_NITS
    elif color_space.transfer == HLG:
        highlights = (np.exp((values - _HLG_C) / _HLG_A) + _HLG_B) / 12
        light = _PEAK * np.where(values > 0.5, highlights, values**2 / 3) ** _HLG_SYSTEM_GAMMA
    else:
        gamma = color_space.get_gamma()
        light = _decode_srgb(values) if gamma is None else values**gamma
    return light


def _encode_light(light: Values, color_space: ColorSpace) -> Values:
    """Inverts `_decode_light` for a `color_space` that needs conversion."""
    values: np.ndarray
    if color_space.transfer == PQ:
        power = (light * (_WHITE_NITS / 10_000)) ** _PQ_M1
        values = ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2
    elif color_space.transfer == HLG:
        scene = (light / _PEAK) ** (1 / _HLG_SYSTEM_GAMMA)
        highlights = _HLG_A * np.log(np.maximum(12 * scene, 1) - _HLG_B) + _HLG_C
        values = np.where(scene > 1 / 12, highlights, np.sqrt(3 * scene))
    else:
        values = light ** (1 / (color_space.get_gamma() or 1))
    return np.asarray(values)


def _decode_srgb(values: Values) -> Values:
    light: Values = np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
    return light


def _encode_srgb(light: Values) -> Values:
    values: Values = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return values


def _map_chunks(function: Callable[..., Values], dtype: type, *images: Samples) -> Samples:
    """Applies `function` to `images` as floats in [0, 1], a few rows at a time to bound memory."""
    height, width, _ = images[0].shape
    row_count, max_value = max(1, _CHUNK_PIXELS // width), get_max_value(np.dtype(dtype))
    chunks = []
    for top in range(0, height, row_count):
        rows = slice(top, top + row_count)
        values = function(*(im[rows] / np.float32(get_max_value(im.dtype)) for im in images))
        values = values.clip(0, 1) * max_value
        chunks.append((values if max_value == 1 else values.round()).astype(dtype))
    return np.concatenate(chunks)
