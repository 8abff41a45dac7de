"""Validation, masking and blending of pixel arrays on the host."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool

from awr_jax.errors import require
from awr_jax.inference.tiling import Image

type Mask = Bool[np.ndarray, "height width"]  # False for transparent and nodata pixels.
type ReadWindow = Callable[[slice, slice], tuple[Image, Mask | None]]


def convert_pixels(values: np.ndarray, dtype: np.dtype) -> Image:
    """Returns `values`, which are on the scale of `dtype`, rounded if that is an integer type."""
    return (np.rint(values) if dtype.kind == "u" else values).astype(dtype)


def check_pixels(image: Image, mask: Mask | None) -> None:
    """Raises `UserError` unless `image` is RGB in a supported type and range where `mask` is."""
    require(
        image.ndim == 3 and image.shape[2] == 3 and image.size > 0,
        "image must have shape (height, width), (height, width, 3) or (batch, height, width, 3), "
        f"got {image.shape}.",
    )
    if mask is not None:
        require(
            mask.shape == image.shape[:2] and mask.dtype == bool,
            f"mask must be bool of shape {image.shape[:2]}, got {mask.dtype} of {mask.shape}.",
        )
    require(
        image.dtype.kind == "f" or image.dtype in (np.uint8, np.uint16),
        f"image must be uint8, uint16 or float, got {image.dtype}.",
    )
    if image.dtype.kind == "f":
        valid = image if mask is None else image[mask]
        low, high = valid.min(initial=1), valid.max(initial=0)
        require(
            bool(low >= 0 and high <= 1),
            f"A float image must lie in [0, 1] without NaN, got values from {low} to {high}.",
        )


def zero_masked(image: Image, mask: Mask | None) -> Image:
    """Zeroes the pixels outside `mask`, which may be NaN."""
    return image if mask is None else np.where(mask[..., None], image, 0)


def fill_masked(image: Image, mask: Mask | None) -> Image:
    """Replaces each pixel outside `mask` with its reflection about the nearest valid pixel.

    A constant color would be taken for part of the scene, and repeating the edge draws streaks.
    """
    if mask is None or mask.all():
        return image
    if not mask.any():
        return np.zeros_like(image)
    from scipy import ndimage  # Few images have a mask, and the import is slow.

    nearest = ndimage.distance_transform_edt(~mask, return_distances=False, return_indices=True)
    nearest = nearest[:, ~mask]
    reflected = (2 * nearest - np.nonzero(~mask)).clip(0, np.array(mask.shape)[:, None] - 1)
    filled = image.copy()
    filled[~mask] = image[*np.where(mask[*reflected], reflected, nearest)]
    return filled


def blend_with_input(restored: Image, image: Image, mask: Mask | None, amount: float) -> Image:
    """Returns `image` moved by `amount` towards `restored`, and unchanged outside `mask`."""
    if amount != 1:
        restored = convert_pixels(amount * restored + (1 - amount) * image, image.dtype)
    if mask is not None:
        restored = np.where(mask[..., None], restored, image)
    return restored.astype(image.dtype, copy=False)
