"""Reads and writes the TIFF tags that libvips ignores."""

import io
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import pyvips
from etils import epath
from PIL import ExifTags, Image, ImageSequence, TiffImagePlugin

from awr_jax.images.decoding import MAX_PIXELS, Fields, get_fields

Tags = dict[int, Any]

_DESCRIPTIVE_TAGS = [
    ExifTags.Base[name]
    for name in ("ImageDescription", "Make", "Model", "Software", "DateTime", "Artist", "Copyright")
]
# Pixel scale, tie points, transformation, GeoKeys and RPC coefficients.
_GEOREFERENCING_TAGS = (33550, 33922, 34264, 34735, 50844)
_GDAL_TAGS = (42112, 42113)  # Metadata and nodata.
_GDAL_COMPRESSIONS = (34887, 34925, 50000, 50002, 52546)  # LERC, LZMA, Zstandard and JPEG XL.
_WIDTH, _HEIGHT = TiffImagePlugin.IMAGEWIDTH, TiffImagePlugin.IMAGELENGTH
_SUBFILE_TYPE, _REDUCED, _MASK = ExifTags.Base.NewSubfileType, 1, 4
_BIGTIFF_VERSION = 43
_UNSPECIFIED, _ALPHA = 0, 2  # Values of the ExtraSamples tag.
_OFFSET_TAGS = (ExifTags.IFD.Interop, ExifTags.Base.MakerNote)  # Offsets into the old file.


class _TagReader(TiffImagePlugin.TiffImageFile):
    """Skips Pillow's decoder setup, which fails on unsupported sample layouts."""

    def _setup(self) -> None:
        self._mode, self._size = "L", (1, 1)


class TiffInfo(NamedTuple):
    exif_fields: Fields
    page_count: int  # Without overviews and masks.
    has_data_band: bool  # Whether the first band after the colors is not alpha.
    is_georeferenced: bool
    needs_gdal: bool  # Whether libvips would refuse the file, or lose its nodata value or mask.


def read_tiff_info(path: epath.PathLike) -> TiffInfo:
    with epath.Path(path).open("rb") as file:
        reader = _TagReader(file)
        tags = dict(reader.tag_v2)
        exif_fields = _convert_to_fields(_select_exif_tags(reader.getexif()))
        page_flags = [reader.tag_v2.get(_SUBFILE_TYPE, 0) for _ in ImageSequence.Iterator(reader)]
    page_count = 1 + sum(not flags & (_REDUCED | _MASK) for flags in page_flags[1:])
    if page_flags[0] & _REDUCED and page_count > 1:
        raise ValueError("its first page is only a preview")
    return TiffInfo(
        exif_fields,
        page_count,
        has_data_band=tags.get(TiffImagePlugin.EXTRASAMPLES, ())[:1] == (_UNSPECIFIED,),
        is_georeferenced=not tags.keys().isdisjoint(_GEOREFERENCING_TAGS),
        needs_gdal=(
            not tags.keys().isdisjoint(_GDAL_TAGS)
            or any(flags & _MASK for flags in page_flags)
            or tags.get(TiffImagePlugin.COMPRESSION) in _GDAL_COMPRESSIONS
            or tags.get(_WIDTH, 0) * tags.get(_HEIGHT, 0) > MAX_PIXELS
        ),
    )


def add_tags(file: BinaryIO, exif: bytes | None, extra_bands: Sequence[bool] = ()) -> None:
    """Adds `exif` to the first page of the TIFF `file`, by appending a new directory for it.

    `extra_bands` says for each band after the colors whether it is alpha.
    """
    exif_tags = Image.Exif()
    exif_tags.load(exif or b"")
    file.seek(0)
    header = file.read(16)
    endian = "<" if header.startswith(b"II") else ">"
    is_bigtiff = _BIGTIFF_VERSION in header[2:4]
    count_format, entry_size, offset_format = ("Q", 20, "Q") if is_bigtiff else ("H", 12, "L")
    count, offset = struct.Struct(endian + count_format), struct.Struct(endian + offset_format)

    def read_directory(position: int) -> tuple[dict[int, bytes], bytes]:
        """Returns the raw entries by tag, whose offsets stay valid, and the next page's offset."""
        file.seek(position)
        entries = [file.read(entry_size) for _ in range(*count.unpack(file.read(count.size)))]
        return {struct.unpack_from(endian + "H", e)[0]: e for e in entries}, file.read(offset.size)

    def seek_aligned_end() -> int:
        return file.seek(0, io.SEEK_END) + file.write(bytes(file.tell() % 2))

    directory = TiffImagePlugin.ImageFileDirectory_v2(header[: 2 * offset.size])
    entries, next_page = read_directory(directory.next)
    directory.update(_select_exif_tags(exif_tags))
    if extra_bands:
        directory[TiffImagePlugin.EXTRASAMPLES] = tuple(_ALPHA * alpha for alpha in extra_bands)
    position = seek_aligned_end()
    file.write(directory.tobytes(position))
    entries |= read_directory(position)[0]
    position = seek_aligned_end()
    file.write(
        b"".join([count.pack(len(entries)), *(entries[tag] for tag in sorted(entries)), next_page])
    )
    file.seek(offset.size)
    file.write(offset.pack(position))


def _select_exif_tags(exif: Image.Exif) -> Tags:
    # Pillow decodes text as Latin-1 but encodes it as ASCII, which would corrupt UTF-8.
    tags: Tags = {
        tag: value.encode("latin-1") if isinstance(value := exif[tag], str) else value
        for tag in _DESCRIPTIVE_TAGS
        if tag in exif
    }
    for pointer in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
        if nested := {k: v for k, v in exif.get_ifd(pointer).items() if k not in _OFFSET_TAGS}:
            tags[pointer] = nested
    return tags


def _convert_to_fields(tags: Tags) -> Fields:
    """Converts `tags` to libvips fields. libvips writes only tags that a loader has parsed."""
    if not tags:
        return {}
    exif, carrier = Image.Exif(), io.BytesIO()
    exif.update(tags)
    Image.new("L", (1, 1)).save(carrier, "PNG", exif=exif)
    fields = get_fields(pyvips.Image.new_from_buffer(carrier.getvalue(), ""))
    return {name: value for name, value in fields.items() if name.startswith("exif-")}
