"""PSNR and SSIM under one stated protocol, because published scripts differ."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, UInt8
from scipy import ndimage

PROTOCOL = (
    "8-bit output at full size, no resize, no border crop; RGB and BT.601 studio-range Y; "
    "SSIM with an 11-wide Gaussian window, sigma 1.5, valid region; PSNR capped at 100 dB; "
    "mean over images"
)
SSIM_WINDOW = 11
_MAX_PSNR = 100.0  # Identical images would score infinity, which has no mean and no JSON form.
_BAND_ROWS = 256

Pixels = UInt8[np.ndarray, "height width 3"]
Plane = Float[np.ndarray, "height width"]


class Scores(NamedTuple):
    psnr: float
    ssim: float
    psnr_y: float
    ssim_y: float


def compute_scores(image: Pixels, target: Pixels) -> Scores:
    """Scores `image` against `target`. Their height and width must be at least `SSIM_WINDOW`."""
    height, width, _ = image.shape
    margin = SSIM_WINDOW - 1
    squared_error, similarity = np.zeros(4), np.zeros(4)
    # Row bands keep the memory use independent of the image height.
    for top in range(0, height, _BAND_ROWS):
        rows = slice(top, top + _BAND_ROWS + margin)
        planes = zip(_split_planes(image[rows]), _split_planes(target[rows]), strict=True)
        for index, (x, y) in enumerate(planes):
            squared_error[index] += np.square(x - y)[:_BAND_ROWS].sum()
            similarity[index] += _compute_ssim_map(x, y).sum()
    squared_error /= height * width
    similarity /= (height - margin) * (width - margin)
    return Scores(
        _compute_psnr(squared_error[:3].mean()),
        float(similarity[:3].mean()),
        _compute_psnr(squared_error[3]),
        float(similarity[3]),
    )


def compute_luma(pixels: Pixels) -> Plane:
    """Returns the unrounded BT.601 studio-range Y of `pixels`, from 16 to 235."""
    luma: Plane = (
        16 + (65.481 * pixels[..., 0] + 128.553 * pixels[..., 1] + 24.966 * pixels[..., 2]) / 255
    )
    return luma


def _split_planes(pixels: Pixels) -> list[Plane]:
    """Returns R, G, B and Y."""
    return [
        *(pixels[..., channel].astype(np.float64) for channel in range(3)),
        compute_luma(pixels),
    ]


def _compute_psnr(mse: float) -> float:
    return min(_MAX_PSNR, 10 * math.log10(255**2 / mse)) if mse else _MAX_PSNR


def _compute_ssim_map(x: Plane, y: Plane) -> Plane:
    radius = SSIM_WINDOW // 2

    def compute_local_mean(plane: Plane) -> Plane:
        blurred: Plane = ndimage.gaussian_filter(plane, 1.5, radius=radius)
        return blurred[radius:-radius, radius:-radius]

    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    mean_x, mean_y = compute_local_mean(x), compute_local_mean(y)
    mean_product, squared_means = mean_x * mean_y, mean_x**2 + mean_y**2
    covariance = compute_local_mean(x * y) - mean_product
    variance_sum = compute_local_mean(x * x + y * y) - squared_means
    ssim: Plane = (
        (2 * mean_product + c1)
        * (2 * covariance + c2)
        / ((squared_means + c1) * (variance_sum + c2))
    )
    return ssim
