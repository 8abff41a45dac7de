"""Reads and writes image files with their depth, alpha, frames, color space and metadata."""

import io
import logging
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import pyvips
from etils import epath
from jaxtyping import Bool, Shaped

from awr_jax.errors import UserError
from awr_jax.images import decoding, xmp
from awr_jax.images.color import Rgb, convert_from_srgb, convert_to_srgb
from awr_jax.images.containers import read_container_info
from awr_jax.images.decoding import Fields, from_pixels, get_field
from awr_jax.images.encoding import JPEG, PNG, TIFF, Format, SampleTags, encode_image, get_format
from awr_jax.images.icc import create_icc_profile

logger = logging.getLogger(__name__)

type Pixels = Shaped[np.ndarray, "height width bands"]
type Mask = Bool[np.ndarray, "height width"]

_ICC, _XMP, _THUMBNAIL = "icc-profile-data", "xmp-data", "jpeg-thumbnail-data"
_DISPLAY_FIELDS = (_ICC, "loop", "delay", "resolution-unit")
_METADATA_FIELDS = ("exif-", _XMP, "iptc-data", "png-comment-", "image-description", _THUMBNAIL)
_MAX_JPEG_XMP_BYTES = 60_000  # libvips omits a larger packet.


class RgbTransform(Protocol):
    def __call__(self, rgb: Rgb, /, *, mask: Mask | None) -> Rgb: ...


@dataclass(frozen=True)
class ImageFile:
    frames: tuple[Pixels, ...]  # Upright. Gray or RGB, then alpha if `has_alpha`, then data bands.
    has_alpha: bool
    fields: Fields = field(default_factory=dict)
    resolution: tuple[float, float] = (72 / 25.4, 72 / 25.4)  # In pixels per millimeter.
    sample_tags: SampleTags = SampleTags()
    dropped_features: tuple[str, ...] = ()  # What the source has and this object does not.
    note: Mapping[str, str] = field(default_factory=dict)  # XMP properties to add.

    @property
    def color_count(self) -> int:
        return 3 if self.frames[0].shape[2] >= 3 else 1

    @property
    def data_band_count(self) -> int:
        return int(self.frames[0].shape[2]) - self.color_count - self.has_alpha

    def map_rgb(self, transform: RgbTransform) -> Self:
        """Applies `transform` to each frame as sRGB, with a mask that is False at alpha 0.

        Gray stays gray. Alpha, data bands and transparent pixels are unchanged.
        """
        return replace(self, frames=tuple(self._map_frame(transform, f) for f in self.frames))

    def without_metadata(self) -> Self:
        """Returns a copy with only the metadata that affects display."""
        fields = {name: value for name, value in self.fields.items() if name in _DISPLAY_FIELDS}
        return replace(self, fields=fields, note={})

    def _map_frame(self, transform: RgbTransform, frame: Pixels) -> Pixels:
        count, color_space = self.color_count, self.sample_tags.color_space
        mask = frame[..., count] > 0 if self.has_alpha else np.broadcast_to(True, frame.shape[:2])
        # WebP and palette files store gray images as RGB.
        rows = zip(frame[..., :count], mask, strict=True)
        is_gray = all((row == row[:, :1])[visible].all() for row, visible in rows)
        samples = frame[..., : 1 if is_gray else 3]
        srgb = convert_to_srgb(samples, color_space)
        transformed = transform(srgb, mask=None if mask.all() else mask)
        transformed = convert_from_srgb(transformed, srgb, samples, color_space)
        if transformed.shape == frame.shape:
            return transformed
        result = frame.copy()
        np.copyto(result[..., :count], transformed, where=mask[..., None])
        return result


def read_image_file(path: epath.PathLike) -> ImageFile:
    with decoding.translate_read_errors(path):
        image = decoding.open_image(path)
        if decoding.has_hidden_frames(path, image):
            raise UserError(
                f"{path} is an animation or a burst, and only those in GIF, WebP or TIFF can be "
                "restored. Convert it to one of these, or to a video."
            )
        info = read_container_info(path, image)
        is_heif = get_field(image, "vips-loader") == "heifload_source"  # Only its primary image.
        page_count = 1 if is_heif else get_field(image, "n-pages", 1)
        dropped = list(info.dropped_features)
        extra_fields, may_have_alpha = info.fields or {}, True
        if get_field(image, "vips-loader") == "tiffload_source":
            from awr_jax.images.tiff_tags import read_tiff_info

            tiff = read_tiff_info(path)
            page_count, extra_fields = tiff.page_count, tiff.exif_fields
            may_have_alpha = not tiff.has_data_band
            dropped += ["georeferencing"] if tiff.is_georeferenced else []
        if image.interpretation == "cmyk":
            dropped.append("CMYK colors (converted to sRGB)")

        if page_count > 1:
            image = decoding.open_image(path, n=page_count).copy_memory()
        pages = []
        for page in image.pagesplit() if page_count > 1 else [image]:
            page = decoding.to_gray_or_rgb(page).copy()
            for name, (value_type, value) in extra_fields.items():
                page.set_type(value_type, name, value)
            pages.append(decoding.apply_orientation(page))
        frames = tuple(decoding.to_pixels(page, path) for page in pages)
        bit_depth = get_field(image, "bits-per-sample", 8 * frames[0].itemsize)
        return ImageFile(
            frames,
            has_alpha=may_have_alpha and pages[0].bands not in (1, 3),
            fields=_select_fields(pages[0]),
            resolution=(image.xres, image.yres),
            sample_tags=SampleTags(info.color_space, info.png_color_chunks, bit_depth),
            dropped_features=tuple(dropped),
        )


def check_frame_support(image_file: ImageFile, path: epath.PathLike) -> None:
    """Raises `UserError` if the format of `path` cannot store all frames of `image_file`."""
    if (frame_count := len(image_file.frames)) > 1 and not get_format(path).has_frames:
        raise UserError(f"{path} cannot hold {frame_count} frames. Use GIF, WebP or TIFF.")


def encode_image_file(image_file: ImageFile, path: epath.PathLike) -> bytes:
    """Encodes `image_file` for `path`, with a warning that names what the result lacks."""
    check_frame_support(image_file, path)
    file_format, is_animated = get_format(path), len(image_file.frames) > 1
    pixels = np.concatenate(image_file.frames) if is_animated else image_file.frames[0]
    if file_format is not TIFF:
        pixels = pixels[..., : image_file.color_count + image_file.has_alpha]
        if file_format.max_bit_depth == 8 or pixels.dtype.kind == "f":
            is_deep = file_format.max_bit_depth > 8
            pixels = decoding.convert_depth(pixels, np.uint16 if is_deep else np.uint8)

    image = from_pixels(pixels, _create_output_fields(image_file, file_format))
    if image_file.has_alpha and not file_format.has_alpha:
        image = image.flatten(background=255)
    image = image.copy(xres=image_file.resolution[0], yres=image_file.resolution[1])
    if is_animated:
        image.set_type(pyvips.GValue.gint_type, "page-height", len(image_file.frames[0]))
    if _THUMBNAIL in image_file.fields:  # The camera's thumbnail would still show the weather.
        image.set(_THUMBNAIL, image.thumbnail_image(160).jpegsave_buffer(keep="none"))
    content = encode_image(image, path, image_file.sample_tags)
    if file_format is TIFF:
        content = _add_tiff_tags(content, image_file, path)
    warn_dropped_features(path, _list_dropped_features(image_file, file_format))
    return content


def warn_dropped_features(path: epath.PathLike, features: list[str]) -> None:
    if features:
        logger.warning("%s is without the input's %s.", path, ", ".join(features))


def _select_fields(image: pyvips.Image) -> Fields:
    fields = {
        name: value
        for name, value in decoding.get_fields(image).items()
        if name.startswith(_DISPLAY_FIELDS + _METADATA_FIELDS)
    }
    if "exif-data" in fields:  # The pixels are upright now, and must not be rotated again.
        fields["orientation"] = pyvips.GValue.gint_type, 1
        fields.pop("exif-ifd1-Orientation", None)  # The thumbnail's.
    if _XMP in fields:
        value_type, packet = fields[_XMP]
        fields[_XMP] = value_type, xmp.remove_references(xmp.reset_orientation(packet))
    return fields


def _create_output_fields(image_file: ImageFile, file_format: Format) -> Fields:
    """Adds the XMP note, and an ICC profile if `file_format` has no tags for the color space."""
    fields, color_space = dict(image_file.fields), image_file.sample_tags.color_space
    if _has_oversized_xmp(image_file, file_format):
        del fields[_XMP]
    if image_file.note:
        packet = fields[_XMP][1] if _XMP in fields else None
        fields[_XMP] = pyvips.GValue.blob_type, xmp.add_note(packet, image_file.note)
    has_tags = file_format is PNG or (file_format.has_code_points and color_space.has_code_points)
    if not (has_tags or color_space.is_srgb or _ICC in fields):
        profile = create_icc_profile(color_space, is_gray=image_file.color_count == 1)
        fields[_ICC] = pyvips.GValue.blob_type, profile
    return fields


def _has_oversized_xmp(image_file: ImageFile, file_format: Format) -> bool:
    if file_format is not JPEG or _XMP not in image_file.fields:
        return False
    return len(xmp.add_note(image_file.fields[_XMP][1], image_file.note)) > _MAX_JPEG_XMP_BYTES


def _add_tiff_tags(tiff: bytes, image_file: ImageFile, path: epath.PathLike) -> bytes:
    _, exif = image_file.fields.get("exif-data", (0, None))
    if not (exif or image_file.data_band_count):
        return tiff
    from awr_jax.images.tiff_tags import add_tags

    file = io.BytesIO(tiff)
    try:  # libvips labels the first extra band as alpha, even if it is data.
        add_tags(file, exif, [True] * image_file.has_alpha + [False] * image_file.data_band_count)
    except (SyntaxError, TypeError, ValueError, struct.error) as error:
        raise UserError(
            f"Cannot write {path}: its input's EXIF is damaged ({error}). Pass "
            "--strip-metadata, or choose another --format."
        ) from error
    return file.getvalue()


def _list_dropped_features(image_file: ImageFile, file_format: Format) -> list[str]:
    names, tags = image_file.fields.keys(), image_file.sample_tags
    bit_depth = min(8 * image_file.frames[0].itemsize, max(tags.bit_depth, 8))
    if image_file.frames[0].dtype.kind == "f":
        bit_depth = 32
    is_multipage_tiff = file_format is TIFF and len(image_file.frames) > 1
    has_no_metadata = not file_format.has_metadata
    is_dropped = {
        f"{bit_depth}-bit depth": bit_depth > file_format.max_bit_depth,
        "transparency": image_file.has_alpha and not file_format.has_alpha,
        "data bands": image_file.data_band_count and file_format is not TIFF,
        "band types": image_file.data_band_count and is_multipage_tiff,
        "color profile": (_ICC in names or not tags.color_space.is_srgb) and has_no_metadata,
        "HDR mastering data": b"mDCV" in dict(tags.png_color_chunks) and file_format is not PNG,
        "EXIF": "exif-data" in names and has_no_metadata,
        "XMP": (_XMP in names and has_no_metadata) or _has_oversized_xmp(image_file, file_format),
        "IPTC": "iptc-data" in names and file_format not in (JPEG, TIFF),
        "PNG text": any(n.startswith("png-comment") for n in names) and file_format is not PNG,
    }
    return [*image_file.dropped_features, *(name for name in is_dropped if is_dropped[name])]
