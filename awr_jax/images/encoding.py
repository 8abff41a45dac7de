"""Declares the writable image formats and their capabilities."""

import io
from collections.abc import Callable
from typing import NamedTuple

import pyvips
from etils import epath

from awr_jax.errors import UserError
from awr_jax.images.color import BT601, BT709, BT2020, SRGB, ColorSpace
from awr_jax.images.containers import PngChunk, insert_png_chunks, replace_profile_with_nclx
from awr_jax.images.decoding import get_error_reason, get_field, get_fields
from awr_jax.images.file_search import HEIF_SUFFIXES, JPEG_SUFFIXES, TIFF_SUFFIXES
from awr_jax.images.icc import create_icc_profile

_HEIF_TILE_SIZE = 1024  # HEVC levels limit the size of one picture.


class SampleTags(NamedTuple):
    """What describes an image's samples and has no libvips field."""

    color_space: ColorSpace = ColorSpace()
    png_color_chunks: tuple[PngChunk, ...] = ()  # The source's, if it is a PNG.
    bit_depth: int = 16  # The number of significant bits in a uint16 sample.


class Format(NamedTuple):
    save: Callable[[pyvips.Image, SampleTags], bytes]
    max_bit_depth: int = 8
    has_alpha: bool = True
    has_frames: bool = False
    has_metadata: bool = True
    has_code_points: bool = False


def _save_with_libvips(image: pyvips.Image, saver: str, **options: object) -> bytes:
    keep = pyvips.ForeignKeep.ALL
    if not image.get_typeof("exif-data"):  # libvips would create EXIF.
        keep &= ~pyvips.ForeignKeep.EXIF
    content: bytes = getattr(image, saver)(keep=keep, **options)
    return content


def _create_saver(saver: str, **options: object) -> Callable[[pyvips.Image, SampleTags], bytes]:
    return lambda image, _: _save_with_libvips(image, saver, **options)


def _save_png(image: pyvips.Image, tags: SampleTags) -> bytes:
    chunks = list(tags.png_color_chunks)
    if not chunks and tags.color_space.has_code_points and not tags.color_space.is_srgb:
        chunks.append((b"cICP", bytes([*_get_code_points(tags.color_space), 0, 1])))
    if xmp := get_field(image, "xmp-data"):  # libvips reads XMP from PNG, but does not write it.
        chunks.append((b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + xmp.rstrip(b"\0")))
    png = _save_with_libvips(image, "pngsave_buffer", compression=3, filter="sub")
    return insert_png_chunks(png, chunks)


def _save_avif(image: pyvips.Image, tags: SampleTags) -> bytes:
    needs_nclx = tags.color_space.has_code_points and not tags.color_space.is_srgb
    if needs_nclx:  # libvips writes no nclx box, so a profile reserves a color box for it.
        profile = create_icc_profile(tags.color_space, is_gray=image.bands < 3)
        image = image.copy()
        image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    bit_depth = _select_heif_bit_depth(image, tags)
    avif = _save_with_libvips(
        image, "heifsave_buffer", compression="av1", Q=90, effort=1, bitdepth=bit_depth
    )
    return replace_profile_with_nclx(avif, tags.color_space) if needs_nclx else avif


def _save_heif(image: pyvips.Image, tags: SampleTags) -> bytes:
    import pillow_heif  # libvips' wheel has no HEVC encoder.

    mode = ("L", "LA", "RGB", "RGBA")[image.bands - 1] + (";16" if image.format == "ushort" else "")
    primaries, transfer = _get_code_points(tags.color_space)
    file = io.BytesIO()
    pillow_heif.encode(
        mode,
        (image.width, image.height),
        image.numpy().tobytes(),
        file,
        quality=75,
        enc_params={"preset": "ultrafast"},
        tile_size=_HEIF_TILE_SIZE,
        bit_depth=_select_heif_bit_depth(image, tags),
        color_primaries=primaries,
        transfer_characteristics=transfer,
        matrix_coefficients=BT2020 if primaries == BT2020 else BT601,
        full_range_flag=1,
        icc_profile=get_field(image, "icc-profile-data"),
        exif=_serialize_exif(image),
        xmp=get_field(image, "xmp-data"),
    )
    return file.getvalue()


def _save_bmp(image: pyvips.Image, _: SampleTags) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    pixels = image.numpy().reshape(image.height, image.width, image.bands)
    Image.fromarray(pixels[..., 0] if image.bands == 1 else pixels).save(file, "BMP")
    return file.getvalue()


def _get_code_points(color_space: ColorSpace) -> tuple[int, int]:
    return color_space[:2] if color_space.has_code_points else (BT709, SRGB)


def _select_heif_bit_depth(image: pyvips.Image, tags: SampleTags) -> int:
    return 8 if image.format == "uchar" else 10 if tags.bit_depth <= 10 else 12


def _serialize_exif(image: pyvips.Image) -> bytes | None:
    """Returns the EXIF block with the changes to the fields of `image`, which only savers apply."""
    if not image.get_typeof("exif-data"):
        return None
    carrier = pyvips.Image.black(image.width, image.height).copy(xres=image.xres, yres=image.yres)
    for name, (value_type, value) in get_fields(image).items():
        carrier.set_type(value_type, name, value)
    png = carrier.pngsave_buffer(compression=1, keep="exif")
    exif: bytes = pyvips.Image.pngload_buffer(png).get("exif-data")
    return b"Exif\0\0" + exif.removeprefix(b"Exif\0\0")


# From quality 90 up, libvips does not subsample chroma.
JPEG = Format(_create_saver("jpegsave_buffer", Q=95, optimize_coding=True), has_alpha=False)
PNG = Format(_save_png, 16, has_code_points=True)
TIFF = Format(_create_saver("tiffsave_buffer", compression="deflate", level=3), 32, has_frames=True)
FORMATS = {
    **dict.fromkeys(JPEG_SUFFIXES, JPEG),
    ".png": PNG,
    **dict.fromkeys(TIFF_SUFFIXES, TIFF),
    ".webp": Format(_create_saver("webpsave_buffer", lossless=True, effort=0), has_frames=True),
    ".avif": Format(_save_avif, 12, has_code_points=True),
    **dict.fromkeys(HEIF_SUFFIXES, Format(_save_heif, 12, has_code_points=True)),
    ".gif": Format(
        _create_saver("gifsave_buffer", keep_duplicate_frames=True),
        has_frames=True,
        has_metadata=False,
    ),
    ".bmp": Format(_save_bmp, has_alpha=False, has_metadata=False),
}


def get_format(path: epath.PathLike) -> Format:
    suffix = epath.Path(path).suffix.lower()
    if suffix not in FORMATS:
        raise UserError(f"Cannot write {path}. Choose a suffix from {', '.join(FORMATS)}.")
    return FORMATS[suffix]


def encode_image(
    image: pyvips.Image, path: epath.PathLike, tags: SampleTags | None = None
) -> bytes:
    """Encodes `image` in the format that the suffix of `path` selects."""
    file_format = get_format(path)
    try:
        return file_format.save(image, tags or SampleTags())
    except (pyvips.Error, RuntimeError, ValueError) as error:
        raise UserError(f"Cannot write {path}: {get_error_reason(error)}") from error
