"""Handles what libvips ignores in JPEG, PNG and HEIF files: color tags and auxiliary data."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyvips
from etils import epath

from awr_jax.images.color import BT601, BT709, SRGB, ColorSpace, compute_xyz_matrix
from awr_jax.images.decoding import Fields, get_field, get_fields
from awr_jax.images.icc import parse_icc_profile

type PngChunk = tuple[bytes, bytes]  # The type and the data.

_MAX_CLL = "content light level (MaxCLL)"
_PNG_SIGNATURE_BYTES, _PNG_HEADER_BYTES = 8, 33
_PNG_COLOR_CHUNKS = (b"cICP", b"sRGB", b"gAMA", b"cHRM", b"mDCV")
_PNG_METADATA_CHUNKS = (b"eXIf", b"iTXt", b"tEXt", b"zTXt")
_PNG_DROPPED_CHUNKS = {b"cLLI": _MAX_CLL, b"gdAT": "gain map", b"caBX": "content credentials"}

_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_APP0, _APP15, _COMMENT, _END_OF_IMAGE = 0xE0, 0xEF, 0xFE, 0xD9
# Application segments by the start of their data. None: preserved, or it describes the encoding.
_JPEG_SEGMENTS = {
    **dict.fromkeys((b"JFIF", b"JFXX", b"Exif", b"ICC_PROFILE", b"Photoshop", b"Adobe", b"Ducky")),
    **dict.fromkeys((b"http://ns.adobe.com/xap/", b"MPF", b"urn:iso:std:iso:ts:21496", b"AMPF")),
    b"http://ns.adobe.com/xmp/extension/": "extended XMP",
    b"JP": "content credentials",
}
_GAIN_MAP = re.compile(rb"hdr-gain-map|hdrgainmap|HDRGainMap|iso:ts:21496")
_MOTION_CLIP = re.compile(rb"ftyp(?:mp4|iso|qt  |avc1)")
_HEIF_DROPPED_KEYS = {
    "depth_images": "depth map",
    "content_light_level": _MAX_CLL,
    "mastering_display_colour_volume": "HDR mastering data",
    "ambient_viewing_environment": "ambient viewing environment",
    "nominal_diffuse_white_luminance": "diffuse white luminance",
    "pixel_aspect_ratio": "pixel aspect ratio",
}


class ContainerInfo(NamedTuple):
    color_space: ColorSpace
    png_color_chunks: tuple[PngChunk, ...] = ()
    dropped_features: tuple[str, ...] = ()  # What no output of this file has.
    fields: Fields | None = None  # Metadata that is stored after the pixels.


def read_container_info(path: epath.PathLike, image: pyvips.Image) -> ContainerInfo:
    """Parses the file at `path`, which libvips has opened as `image`."""
    profile = get_field(image, "icc-profile-data")
    color_space = parse_icc_profile(profile) if profile else ColorSpace()
    match get_field(image, "vips-loader"):
        case "pngload_source":
            return _parse_png(epath.Path(path).read_bytes(), color_space if profile else None)
        case "heifload_source":
            return _parse_heif(epath.Path(path).read_bytes(), color_space)
        case "jpegload_source":
            features = dict.fromkeys(_list_jpeg_features(epath.Path(path).read_bytes()))
            return ContainerInfo(color_space, dropped_features=tuple(features))
    return ContainerInfo(color_space)


def insert_png_chunks(png: bytes, chunks: Iterable[PngChunk]) -> bytes:
    """Returns `png` with `chunks` after its header."""
    encoded = (
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in chunks
    )
    return b"".join([png[:_PNG_HEADER_BYTES], *encoded, png[_PNG_HEADER_BYTES:]])


def replace_profile_with_nclx(avif: bytes, color_space: ColorSpace) -> bytes:
    """Replaces the ICC profile of `avif`, which libvips wrote, with the code points.

    A `free` box takes up the bytes that are saved, so that the file's offsets stay valid.
    """
    start = avif.index(b"colrrICC") - 4
    end = start + int.from_bytes(avif[start : start + 4])
    # The matrix and the full-range flag are those with which libheif encodes.
    nclx = struct.pack(">I8s3HB", 19, b"colrnclx", *color_space[:2], BT601, 0x80)
    padding = end - start - len(nclx)
    result = bytearray(avif[:start] + nclx + avif[end:])
    for parent in (b"ipco", b"iprp", b"meta"):  # From the innermost to the top level.
        offset = result.rindex(parent, 0, start) - 4
        size = int.from_bytes(result[offset : offset + 4]) - padding
        result[offset : offset + 4] = size.to_bytes(4)
    result[offset + size : offset + size] = padding.to_bytes(4) + b"free" + bytes(padding - 8)
    return bytes(result)


def _iterate_png_chunks(png: bytes) -> Iterator[PngChunk]:
    """Yields every chunk of `png` up to IEND. IDAT chunks come without their data."""
    offset, name = _PNG_SIGNATURE_BYTES, b""
    while offset + 8 <= len(png) and name != b"IEND":
        length, name = struct.unpack_from(">I4s", png, offset)
        yield name, b"" if name == b"IDAT" else png[offset + 8 : offset + 8 + length]
        offset += length + 12


def _parse_png(png: bytes, icc_color_space: ColorSpace | None) -> ContainerInfo:
    chunks = list(_iterate_png_chunks(png))
    names = [name for name, _ in chunks]
    color_chunks = {name: data for name, data in chunks if name in _PNG_COLOR_CHUNKS}
    fields = None
    if set(names[names.index(b"IDAT") :]) & set(_PNG_METADATA_CHUNKS):
        # libvips reads only the metadata that precedes the pixels.
        metadata = [chunk for chunk in chunks if chunk[0] in _PNG_METADATA_CHUNKS]
        carrier = insert_png_chunks(pyvips.Image.black(1, 1).pngsave_buffer(keep="none"), metadata)
        fields = get_fields(pyvips.Image.pngload_buffer(carrier))
        fields.pop("bits-per-sample", None)
    return ContainerInfo(
        _parse_png_color_space(color_chunks, icc_color_space),
        tuple(color_chunks.items()),
        tuple(label for name, label in _PNG_DROPPED_CHUNKS.items() if name in names),
        fields,
    )


def _parse_png_color_space(
    chunks: dict[bytes, bytes], icc_color_space: ColorSpace | None
) -> ColorSpace:
    """Applies PNG's order of precedence. Invalid chunks are ignored, as viewers ignore them."""
    if len(cicp := chunks.get(b"cICP", b"")) == 4:
        return ColorSpace(cicp[0], cicp[1])
    if icc_color_space is not None:
        return icc_color_space
    if b"sRGB" in chunks:
        return ColorSpace(BT709, SRGB)
    inverse_gamma = int.from_bytes(chunks.get(b"gAMA", b""))
    color_space = ColorSpace(gamma=100_000 / inverse_gamma if inverse_gamma else None)
    with suppress(struct.error, np.linalg.LinAlgError):
        points = tuple(n / 100_000 for n in struct.unpack(">8I", chunks.get(b"cHRM", b"")))
        candidate = color_space._replace(chromaticities=points)
        if points[1] and abs(np.linalg.det(compute_xyz_matrix(candidate))) > 1e-6:
            return candidate
    return color_space


def _parse_heif(heif: bytes, color_space: ColorSpace) -> ContainerInfo:
    import pillow_heif

    images = pillow_heif.open_heif(heif)  # Parses AVIF too, and decodes nothing.
    info = images.info
    # Some encoders list a grid's tiles as images. A spatial photo has a second view.
    tiling = info.get("tiling", {})
    tile_size = tiling.get("tile_width"), tiling.get("tile_height")
    image_count = sum(image.size != tile_size for image in images)
    if nclx := info.get("nclx_profile"):
        color_space = ColorSpace(nclx["color_primaries"], nclx["transfer_characteristics"])
    features = [label for key, label in _HEIF_DROPPED_KEYS.items() if info.get(key)]
    features += ["gain map" if "gainmap" in urn else "auxiliary images" for urn in info["aux"]]
    if image_count > 1:
        features.append("secondary images")
    if re.search(rb"(?s)infe[\x02\x03].{7,9}tmap", heif):  # An ISO 21496 tone-map item.
        features.append("gain map")
    if _MOTION_CLIP.search(heif, 16):
        features.append("motion clip")
    return ContainerInfo(color_space, dropped_features=tuple(dict.fromkeys(features)))


def _list_jpeg_features(jpeg: bytes) -> Iterator[str]:
    """Yields a name for each segment that libvips drops, and for the data after the image."""
    offset = 0
    while (match := _JPEG_MARKER.search(jpeg, offset)) and (marker := match[0][1]) != _END_OF_IMAGE:
        offset = match.end() + int.from_bytes(jpeg[match.end() : match.end() + 2])
        if marker == _COMMENT:
            yield "JPEG comment"
        elif _APP0 < marker <= _APP15:
            data = jpeg[match.end() + 2 : offset]
            labels = (label for start, label in _JPEG_SEGMENTS.items() if data.startswith(start))
            if label := next(labels, f"APP{marker - _APP0} segment"):
                yield label
    trailer = jpeg[match.end() :] if match else b""
    features = {"gain map": _GAIN_MAP.search(trailer), "motion clip": _MOTION_CLIP.search(trailer)}
    if any(features.values()):
        yield from (feature for feature, is_present in features.items() if is_present)
    elif trailer.strip(b"\0\xff\r\n"):
        yield "secondary images" if b"\xff\xd8\xff" in trailer else "trailing data"
