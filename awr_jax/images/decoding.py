"""Opens image files with libvips, and converts between libvips and NumPy."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyvips
from etils import epath
from jaxtyping import Shaped

from awr_jax.errors import UserError
from awr_jax.images.color import get_max_value
from awr_jax.storage import get_file_size, is_remote

MAX_PIXELS = 250_000_000

Fields = dict[str, tuple[int, Any]]  # libvips' metadata: each name's type and value.

_SAMPLE_TYPES = {"uint8": "uchar", "uint16": "ushort", "float32": "float"}

# No file is read twice, so libvips' cache would only keep finished images in memory.
pyvips.cache_set_max(0)
# Its warnings name no file and would repeat on every epoch. Decoding errors are raised.
logging.getLogger("pyvips").setLevel(logging.ERROR)


@contextmanager
def translate_read_errors(path: epath.PathLike) -> Iterator[None]:
    """Raises decoder errors as a `UserError` that names `path`.

    libvips decodes lazily, so pixels must be read inside the block.
    """
    try:
        yield
    except UserError:
        raise
    except (pyvips.Error, EOFError, SyntaxError) as error:
        reason = get_error_reason(error)
        raise UserError(f"Cannot read {path}: it is truncated or damaged ({reason}).") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise UserError(f"Cannot read {path}: {get_error_reason(error)}") from error


def get_error_reason(error: Exception) -> str:
    """Returns the first line of the message of `error`."""
    text = getattr(error, "detail", None) or getattr(error, "strerror", None) or str(error)
    return text.strip().partition("\n")[0]


def open_image(path: epath.PathLike, **options: Any) -> pyvips.Image:
    """Opens `path` for one sequential read. `options` are passed to libvips' loader."""
    path = epath.Path(path)
    if not get_file_size(path):
        raise UserError(f"Cannot read {path}: the file is empty.")
    if is_remote(path):
        source = pyvips.Source.new_from_memory(path.read_bytes())
    else:
        source = pyvips.Source.new_from_file(bytes(path))
    try:
        # With "truncated", the missing part of a TIFF would come out black.
        image = pyvips.Image.new_from_source(
            source, "", access="sequential", fail_on="error", **options
        )
    except pyvips.Error as error:
        if path.suffix.lower() == ".bmp":  # libvips' wheel has no BMP reader.
            return _open_bmp(path)
        if "not in a known format" in error.detail:
            raise ValueError("it is damaged, or not a still image in a known format.") from error
        raise
    if get_field(image, "vips-loader") == "uhdrload_source":  # That loader ignores XMP and IPTC.
        image = pyvips.Image.jpegload_source(
            source, access="sequential", fail_on="error", **options
        )
        image = image.copy()
        image.set_type(pyvips.GValue.gstr_type, "vips-loader", "jpegload_source")
    check_size(path, image.width, image.height)
    if get_field(image, "vips-loader") != "heifload_source":
        return image
    # libvips' wheel parses an HEVC image's header, but cannot decode its pixels.
    image = (
        _open_heic(path, image) if get_field(image, "heif-compression") == "hevc" else image.copy()
    )
    image.set_type(pyvips.GValue.gint_type, "orientation", 1)  # libheif has applied it.
    return image


def from_pixels(
    pixels: Shaped[np.ndarray, "height width *bands"], fields: Fields | None = None
) -> pyvips.Image:
    """Wraps `pixels` (gray or RGB, then other bands) in an image with the metadata `fields`."""
    is_gray = pixels.ndim == 2 or pixels.shape[2] < 3
    spaces = ("grey16", "rgb16") if pixels.dtype == np.uint16 else ("b-w", "srgb")
    space = "scrgb" if pixels.dtype.kind == "f" and not is_gray else spaces[not is_gray]
    # Not `new_from_array`, which copies the pixels.
    image = pyvips.Image.new_from_memory(
        np.ascontiguousarray(pixels).data,
        pixels.shape[1],
        pixels.shape[0],
        math.prod(pixels.shape[2:]),
        _SAMPLE_TYPES[pixels.dtype.name],
    ).copy(interpretation=space)
    for name, (value_type, value) in (fields or {}).items():
        image.set_type(value_type, name, value)
    return image


def to_pixels(image: pyvips.Image, path: epath.PathLike) -> Shaped[np.ndarray, "h w bands"]:
    """Decodes `image` to uint8, uint16 or float32. `path` is for error messages."""
    if image.format not in _SAMPLE_TYPES.values():
        raise UserError(
            f"Cannot read {path}: its samples are of type {image.format}. Save it with 8 or 16 "
            "unsigned bits, or as 32-bit floats."
        )
    pixels: np.ndarray = image.numpy().reshape(image.height, image.width, image.bands)
    if pixels.dtype.kind != "f":
        return pixels
    if not -0.01 <= pixels.min() <= pixels.max() <= 1.01:  # Resampling overshoots a little.
        raise UserError(
            f"Cannot read {path}: its floating-point samples must lie in [0, 1], got "
            f"[{pixels.min():g}, {pixels.max():g}]."
        )
    return pixels.clip(0, 1)


def convert_depth(
    pixels: Shaped[np.ndarray, "h w bands"], dtype: type[np.unsignedinteger[Any]]
) -> Shaped[np.ndarray, "h w bands"]:
    """Rescales `pixels` to the range of the integer `dtype`, unless they have that type."""
    if pixels.dtype == dtype:
        return pixels
    max_value = get_max_value(pixels.dtype)
    scaled = from_pixels(pixels) * (np.iinfo(dtype).max / max_value) + 0.5
    converted: np.ndarray = scaled.cast(_SAMPLE_TYPES[np.dtype(dtype).name]).numpy()
    return converted.reshape(pixels.shape)


def get_fields(image: pyvips.Image) -> Fields:
    """Returns the metadata of `image`, without the fields that every image has."""
    names = set(image.get_fields()) - set(pyvips.Image.black(1, 1).get_fields())
    return {name: (image.get_typeof(name), image.get(name)) for name in sorted(names)}


def check_size(path: epath.PathLike, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{path} has {width * height / 1e6:.0f} million pixels ({width}×{height}), and the "
            f"limit is {MAX_PIXELS // 10**6} million. `awr restore` takes larger TIFF files."
        )


def get_field(image: pyvips.Image, name: str, default: Any = None) -> Any:
    return image.get(name) if image.get_typeof(name) else default


def apply_orientation(image: pyvips.Image) -> pyvips.Image:
    """Rotates and flips `image` by its EXIF orientation, and clears that tag."""
    return image if get_field(image, "orientation", 1) == 1 else image.copy_memory().autorot()


def to_gray_or_rgb(image: pyvips.Image) -> pyvips.Image:
    """Converts a CMYK or Lab `image` to sRGB, and returns any other unchanged."""
    if image.interpretation not in ("cmyk", "lab", "labq", "labs"):
        return image
    converted = image.colourspace("rgb16" if image.format == "ushort" else "srgb").copy()
    converted.remove("icc-profile-data")
    return converted


def has_hidden_frames(path: epath.PathLike, image: pyvips.Image) -> bool:
    """Returns whether `path` is an APNG or a HEIF sequence, of which libvips loads one frame."""
    loader = get_field(image, "vips-loader")
    with epath.Path(path).open("rb") as file:
        if loader == "heifload_source":
            brands = file.read(int.from_bytes(file.read(4)))
            return b"avis" in brands or b"msf1" in brands
        if loader == "pngload_source":
            from PIL.PngImagePlugin import PngImageFile

            return bool(PngImageFile(file).is_animated)
    return False


def _open_bmp(path: epath.Path) -> pyvips.Image:
    from PIL.BmpImagePlugin import BmpImageFile

    with path.open("rb") as file:
        bitmap = BmpImageFile(file)
        check_size(path, *bitmap.size)
        mode = {"1": "L", "P": "RGB"}.get(bitmap.mode, bitmap.mode)
        return from_pixels(np.asarray(bitmap.convert(mode)))


def _open_heic(path: epath.Path, header: pyvips.Image) -> pyvips.Image:
    import pillow_heif

    pixels = np.asarray(pillow_heif.open_heif(path.read_bytes(), convert_hdr_to_8bit=False))
    return from_pixels(pixels, get_fields(header))
