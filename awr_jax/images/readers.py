"""Selects libvips or rasterio for a file, and reads a preview with either."""

import importlib.util
import struct
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from etils import epath

from awr_jax.errors import require
from awr_jax.images import decoding
from awr_jax.images.color import convert_to_srgb
from awr_jax.images.containers import read_container_info
from awr_jax.images.file_search import TIFF_SUFFIXES
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.images.sidecars import find_sidecars
from awr_jax.storage import is_remote

if TYPE_CHECKING:
    from awr_jax.images.raster import Raster


def is_raster(path: Path) -> bool:
    """Returns whether `path` is a single-page TIFF whose meaning only GDAL preserves."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    from awr_jax.images.tiff_tags import read_tiff_info

    try:
        info = read_tiff_info(path)
    except (OSError, SyntaxError, ValueError, EOFError, struct.error):
        return False  # `read_image_file` reports the damage, or finds another format.
    has_sidecars = bool(find_sidecars(path, path))
    return info.page_count == 1 and (info.is_georeferenced or info.needs_gdal or has_sidecars)


def open_raster(path: Path) -> AbstractContextManager["Raster"]:
    require(
        importlib.util.find_spec("rasterio") is not None,
        f"{path} is a GeoTIFF, or a TIFF that needs GDAL. Run: pip install 'awr-jax[geo]'",
    )
    from awr_jax.images import raster

    return raster.open_raster(path)


def read_preview(path: epath.PathLike, max_size: int) -> Rgb:
    """Reads `path` as the network sees it, in 8 bits and at most `max_size` in each dimension.

    Unlike `read_rgb`, it converts PQ, HLG and linear samples, hides the color under transparent
    pixels, and reads GeoTIFFs of any size.
    """
    if not is_remote(path) and importlib.util.find_spec("rasterio") and is_raster(Path(path)):
        with open_raster(Path(path)) as raster:
            srgb = raster.read_preview(max_size)
    else:
        with decoding.translate_read_errors(path):
            color_space = read_container_info(path, decoding.open_image(path)).color_space
        srgb = convert_to_srgb(read_rgb(path, max_size=max_size, flatten=True), color_space)
    return np.ascontiguousarray(decoding.convert_depth(srgb, np.uint8))
