"""NIQE, a no-reference quality score (Mittal, Soundararajan and Bovik, 2013). Lower is better.

It is the distance between two Gaussians over block features: one fitted to the image, and one to
pristine photos. `python -m awr_jax.evaluation.niqe OUTPUT.npz DIR...` fits a pristine model.
"""

import argparse
import io
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.io
from einops import rearrange
from etils import epath
from jaxtyping import Float
from scipy import ndimage
from scipy.special import gamma

from awr_jax.errors import UserError
from awr_jax.evaluation.scoring import Metric
from awr_jax.images.file_search import find_images
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.metrics import Plane, compute_luma

BLOCK_SIZE = 96
BUILT_IN_MODEL = epath.Path(__file__).parent / "niqe_model.npz"

_FEATURE_COUNT = 36
_WINDOW_RADIUS, _WINDOW_SIGMA = 3, 7 / 6
_SHARPNESS_THRESHOLD = 0.75  # Relative to an image's sharpest block.
_HALVING_KERNEL = np.array([-3, -9, 29, 111, 111, 29, -9, -3]) / 256  # Antialiased bicubic.
# The shapes of generalized Gaussians, and the increasing ratio E[|x|]² / E[x²] of each.
_SHAPES = np.linspace(0.2, 10, 9801)
_MOMENT_RATIOS = gamma(2 / _SHAPES) ** 2 / (gamma(1 / _SHAPES) * gamma(3 / _SHAPES))

Blocks = Float[np.ndarray, "blocks size size"]
PerBlock = Float[np.ndarray, " blocks"]
Features = Float[np.ndarray, "blocks features"]


class Gaussian(NamedTuple):
    mean: Float[np.ndarray, " 36"]
    covariance: Float[np.ndarray, "36 36"]


def create_niqe_metric(model_file: epath.PathLike | None = None) -> Metric:
    """Returns NIQE with the pristine model in `model_file`, or else with the built-in one."""
    model = load_niqe_model(model_file or BUILT_IN_MODEL)
    model_name = f"the model {epath.Path(model_file).name}" if model_file else "the built-in model"
    return Metric(
        "NIQE",
        lambda image, _: {"niqe": compute_niqe(image, model)},
        f"NIQE (lower is better) on rounded studio-range Y at full size, with {model_name}",
        BLOCK_SIZE,
        needs_target=False,
    )


def compute_niqe(image: Rgb, pristine: Gaussian) -> float:
    """Returns the distance of `image` from `pristine`. It needs one whole block."""
    features, _ = _extract_features(image)
    # A constant image has no features. Zeros put it far from any photo.
    fitted = _fit_gaussian(features if len(features) else np.zeros((1, _FEATURE_COUNT)))
    difference = pristine.mean - fitted.mean
    precision = np.linalg.pinv((pristine.covariance + fitted.covariance) / 2)
    return float(np.sqrt(difference @ precision @ difference))


def fit_niqe_model(images: Iterable[Rgb]) -> Gaussian:
    """Fits a pristine model to the sharpest blocks of each of `images`."""
    selected = [
        features[sharpness > _SHARPNESS_THRESHOLD * sharpness.max(initial=0)]
        for features, sharpness in map(_extract_features, images)
    ]
    return _fit_gaussian(np.concatenate(selected))


def load_niqe_model(path: epath.PathLike) -> Gaussian:
    """Reads `path`: the authors' .mat file, or an .npz file with BasicSR's array names."""
    content = io.BytesIO(epath.Path(path).read_bytes())
    try:
        if zipfile.is_zipfile(content):
            content.seek(0)
            arrays, suffix = np.load(content), "pris_param"
        else:
            arrays, suffix = scipy.io.loadmat(content), "prisparam"
        return Gaussian(
            arrays[f"mu_{suffix}"].reshape(_FEATURE_COUNT),
            arrays[f"cov_{suffix}"].reshape(_FEATURE_COUNT, _FEATURE_COUNT),
        )
    except (LookupError, ValueError, scipy.io.matlab.MatReadError) as error:
        raise UserError(f"--niqe-model {path} is not a NIQE model: {error}") from error


def _fit_gaussian(features: Features) -> Gaussian:
    covariance = np.cov(features, rowvar=False, ddof=int(len(features) > 1))
    return Gaussian(features.mean(axis=0), covariance)


def _extract_features(image: Rgb) -> tuple[Features, PerBlock]:
    """Returns the features, at two scales, and the sharpness of each block that has texture."""
    height, width = (size // BLOCK_SIZE * BLOCK_SIZE for size in image.shape[:2])
    luma = halved = compute_luma(image[:height, :width]).round().astype(np.float32)
    for axis in range(2):
        filtered = ndimage.correlate1d(halved, _HALVING_KERNEL, axis, mode="reflect")
        halved = filtered[1::2] if axis == 0 else filtered[:, 1::2]
    feature_rows, sharpness_rows = [], []
    for row in range(height // BLOCK_SIZE):  # One row of blocks at a time bounds the memory use.
        fine, sharpness = _normalize_block_row(luma, row, BLOCK_SIZE)
        coarse, _ = _normalize_block_row(halved, row, BLOCK_SIZE // 2)
        feature_rows.append(np.hstack([_describe_blocks(fine), _describe_blocks(coarse)]))
        sharpness_rows.append(sharpness)
    features = np.concatenate(feature_rows)
    is_valid = np.isfinite(features).all(axis=1)
    return features[is_valid], np.concatenate(sharpness_rows)[is_valid]


def _normalize_block_row(luma: Plane, row: int, size: int) -> tuple[Blocks, PerBlock]:
    """Returns the normalized luminance and the mean local deviation of each block."""
    indices = np.arange(row * size - _WINDOW_RADIUS, (row + 1) * size + _WINDOW_RADIUS)
    band = luma[indices.clip(0, len(luma) - 1)].astype(np.float64)
    mean, mean_square = (
        ndimage.gaussian_filter(plane, _WINDOW_SIGMA, mode="nearest", radius=_WINDOW_RADIUS)
        for plane in (band, band**2)
    )
    deviation = np.sqrt(np.abs(mean_square - mean**2))
    # Without rounding, floating-point noise would give constant regions an arbitrary sign.
    normalized = (band - mean).round(9) / (deviation + 1)
    blocks, deviations = (
        rearrange(plane[_WINDOW_RADIUS:-_WINDOW_RADIUS], "h (blocks w) -> blocks h w", w=size)
        for plane in (normalized, deviation)
    )
    return blocks, deviations.mean(axis=(1, 2))


def _describe_blocks(blocks: Blocks) -> Features:
    """Returns 18 features: 2 of the values, and 4 of their products with each of 4 neighbors."""
    shape, left_scale, right_scale = _fit_asymmetric_gaussian(blocks)
    features = [shape, (left_scale + right_scale) / 2]
    for offset in ((0, 1), (1, 0), (1, 1), (1, -1)):
        products = blocks * np.roll(blocks, offset, axis=(1, 2))
        shape, left_scale, right_scale = _fit_asymmetric_gaussian(products)
        mean = (right_scale - left_scale) * gamma(2 / shape) / gamma(1 / shape)
        features += [shape, mean, left_scale, right_scale]
    return np.stack(features, axis=1)


def _fit_asymmetric_gaussian(blocks: Blocks) -> tuple[PerBlock, PerBlock, PerBlock]:
    """Matches the moments of an asymmetric generalized Gaussian to each of `blocks`.

    Returns its shape, left scale and right scale. A scale is NaN if no value has its sign.
    """
    values = blocks.reshape(len(blocks), -1)
    squares = values**2
    with np.errstate(divide="ignore", invalid="ignore"):
        left, right = (
            np.sqrt((squares * mask).sum(axis=1) / mask.sum(axis=1))
            for mask in (values < 0, values > 0)
        )
        asymmetry = left / right
        ratio = np.abs(values).mean(axis=1) ** 2 / squares.mean(axis=1)
        ratio *= (asymmetry**3 + 1) * (asymmetry + 1) / (asymmetry**2 + 1) ** 2
    shape = np.interp(ratio, _MOMENT_RATIOS, _SHAPES)
    scale = np.sqrt(gamma(1 / shape) / gamma(3 / shape))
    return shape, left * scale, right * scale


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a pristine model for --niqe-model.")
    parser.add_argument("output", help="the .npz file to create")
    parser.add_argument("directories", nargs="+", help="sharp, clean photos of 96×96 or more")
    arguments = parser.parse_args()
    files = [file for directory in arguments.directories for file in find_images(directory)]
    model = fit_niqe_model(map(read_rgb, files))
    with open(arguments.output, "xb") as output:  # noqa: PTH123
        np.savez(output, mu_pris_param=model.mean, cov_pris_param=model.covariance)


if __name__ == "__main__":
    main()
