"""Reads and writes images as 8-bit RGB arrays, for training and scoring."""

import io
from typing import Any

import numpy as np
import pyvips
from etils import epath
from jaxtyping import Shaped, UInt8

from awr_jax.images.decoding import (
    apply_orientation,
    convert_depth,
    from_pixels,
    get_field,
    open_image,
    to_gray_or_rgb,
    to_pixels,
    translate_read_errors,
)
from awr_jax.images.encoding import encode_image
from awr_jax.storage import write_bytes

Rgb = UInt8[np.ndarray, "height width 3"]


def read_rgb(path: epath.PathLike, *, max_size: int | None = None, flatten: bool = False) -> Rgb:
    """Reads `path` upright, downscaled to at most `max_size` in each dimension.

    Alpha is dropped, or with `flatten` is used to composite the image over gray.
    """
    with translate_read_errors(path):
        image = open_image(path)
        scale = 1.0 if max_size is None else max_size / max(image.width, image.height)
        height, width = (max(1, round(size * scale)) for size in (image.height, image.width))
        if get_field(image, "orientation", 1) > 4:
            height, width = width, height
        # JPEG's shrink-on-load is fast but aliases, so `resize_image` does the last factor of 2.
        if scale <= 1 / 4 and _can_shrink_on_load(image):
            image = open_image(path, shrink=max(n for n in (2, 4, 8) if scale * n <= 1 / 2))
        pixels = _decode_rgb(apply_orientation(to_gray_or_rgb(image)), path, flatten)
    return resize_image(pixels, height, width) if scale < 1 else pixels


def check_readable(path: epath.PathLike) -> None:
    """Raises the error that `read_rgb(path)` would. Truncation shows only on decoding."""
    with translate_read_errors(path):
        image = open_image(path)
        if _can_shrink_on_load(image):
            image = open_image(path, shrink=8)
        _decode_rgb(image, path)


def write_rgb(path: epath.PathLike, pixels: Rgb) -> None:
    """Writes `pixels` atomically, in the format that the suffix of `path` selects."""
    write_bytes(path, encode_image(from_pixels(pixels), path))


def resize_image(
    pixels: Shaped[np.ndarray, "h w *channels"], height: int, width: int
) -> Shaped[np.ndarray, "height width *channels"]:
    """Resizes uint8 or float32 `pixels` (antialiased bicubic). Floats keep their value range."""
    from PIL import Image

    def resize_plane(plane: Any) -> Any:
        return np.array(Image.fromarray(plane).resize((width, height), Image.Resampling.BICUBIC))

    if pixels.shape[:2] == (height, width):
        return pixels
    if pixels.ndim == 2 or (pixels.dtype == np.uint8 and pixels.shape[2] == 3):
        resized: np.ndarray = resize_plane(pixels)
    else:
        resized = np.stack([resize_plane(plane) for plane in np.moveaxis(pixels, -1, 0)], axis=-1)
    if pixels.dtype != np.uint8:
        np.clip(resized, pixels.min(), pixels.max(), out=resized)
    return resized


def jpeg_round_trip(pixels: Rgb, quality: int) -> Rgb:
    """Returns `pixels` after JPEG compression at `quality` with 4:2:0 chroma."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=int(quality))
    return np.array(Image.open(file, formats=["JPEG"]))


def _can_shrink_on_load(image: pyvips.Image) -> bool:
    is_jpeg = get_field(image, "vips-loader") == "jpegload_source"
    return bool(is_jpeg and min(image.width, image.height) >= 8)


def _decode_rgb(image: pyvips.Image, path: epath.PathLike, flatten: bool = False) -> Rgb:
    pixels = convert_depth(to_pixels(image, path), np.uint8)
    if flatten and image.bands in (2, 4):
        pixels = from_pixels(pixels).flatten(background=128).numpy().reshape(*pixels.shape[:2], -1)
    return np.ascontiguousarray(pixels[..., :3] if image.bands >= 3 else pixels[..., [0, 0, 0]])
