"""Reads and writes GeoTIFF files window by window with rasterio."""

import base64
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyvips
import rasterio
from jaxtyping import Bool, Shaped
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp, MaskFlags, Resampling
from rasterio.errors import CRSError, NodataShadowWarning, NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from awr_jax.errors import UserError, require
from awr_jax.images import xmp
from awr_jax.images.color import ColorSpace, Rgb, Samples, convert_from_srgb, convert_to_srgb
from awr_jax.images.decoding import check_size, convert_depth
from awr_jax.images.encoding import SampleTags
from awr_jax.images.icc import parse_icc_profile
from awr_jax.images.image_file import ImageFile, Mask
from awr_jax.images.tiff_tags import add_tags, read_tiff_info

MAX_RASTER_SIZE = 100_000  # Memory grows with the width.

type Bands = Shaped[np.ndarray, "height width bands"]

_BLOCK_CACHE_BYTES = 256 << 20  # GDAL's default is 5% of the RAM.
_RGB = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
_XMP = "xml:XMP"
# Metadata domains that GDAL derives from the file, or that are written in another way.
_DERIVED_DOMAINS = ("IMAGE_STRUCTURE", "DERIVED_SUBDATASETS", "COLOR_PROFILE", "EXIF", "RPC")

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)
warnings.filterwarnings("ignore", category=NodataShadowWarning)


@contextmanager
def open_raster(path: Path) -> Iterator["Raster"]:
    """Opens the TIFF file at `path`. GDAL's errors in the block are raised as `UserError`."""
    try:
        # Without `driver`, a VRT file with a TIFF's name could make GDAL open any URL.
        with (
            rasterio.Env(GDAL_CACHEMAX=_BLOCK_CACHE_BYTES),
            rasterio.open(path.absolute(), driver="GTiff") as dataset,
        ):
            yield Raster(path, dataset)
    except (RasterioError, CPLE_BaseError, CRSError, UnicodeError) as error:
        raise UserError(f"Cannot restore {path}: {error.__cause__ or error}") from error


class Raster:
    """An open GeoTIFF. Its color bands are those labeled RGB, or else the first three or one."""

    def __init__(self, path: Path, dataset: rasterio.DatasetReader) -> None:
        self._path, self._dataset = path, dataset
        self.height: int = dataset.height
        self.width: int = dataset.width
        require(
            max(dataset.shape) <= MAX_RASTER_SIZE,
            f"{path} has {self.width}×{self.height} pixels, and the limit is {MAX_RASTER_SIZE} "
            "in each dimension. Split it with gdal_retile.",
        )
        require(
            dataset.dtypes[0] in ("uint8", "uint16", "float32", "float64"),
            f"Cannot read {path}: its samples are of type {dataset.dtypes[0]}. Save it with 8 or "
            "16 unsigned bits, or as floats.",
        )
        band_types = dataset.colorinterp
        require(
            ColorInterp.palette not in band_types,
            f"{path} has a color table. Convert it with `gdal_translate -expand rgb`.",
        )
        self._alpha_bands = [i for i, t in enumerate(band_types) if t == ColorInterp.alpha]
        if set(_RGB) <= set(band_types):
            self._color_bands = [band_types.index(color) for color in _RGB]
        else:
            candidates = [i for i in range(dataset.count) if i not in self._alpha_bands] or [0]
            self._color_bands = candidates[: 3 if len(candidates) >= 3 else 1]
        self._icc_profile = base64.b64decode(
            dataset.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE", "")
        )
        self._color_space = (
            parse_icc_profile(self._icc_profile) if self._icc_profile else ColorSpace()
        )
        self._is_float = dataset.dtypes[0].startswith("float")
        bit_depth = dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS")
        self._bit_depth = None if self._is_float or bit_depth is None else int(bit_depth)

    def read_window(self, rows: slice, columns: slice) -> tuple[Rgb, Mask | None]:
        """Returns the window as sRGB, and a mask that is False at nodata and transparent pixels."""
        _, samples, is_valid = self._read_bands(self._create_window(rows, columns))
        mask = is_valid.any(axis=2)
        return convert_to_srgb(samples, self._color_space), None if mask.all() else mask

    def read_preview(self, max_size: int) -> Rgb:
        """Returns the raster as sRGB, downscaled to at most `max_size` in each dimension."""
        scale = min(1, max_size / max(self.height, self.width))
        shape = max(1, round(scale * self.height)), max(1, round(scale * self.width))
        _, samples, _ = self._read_bands(None, out_shape=shape, resampling=Resampling.average)
        return convert_to_srgb(samples, self._color_space)

    def read_image_file(self) -> ImageFile:
        """Reads the color bands for output in another format. The mask becomes alpha."""
        check_size(self._path, self.width, self.height)
        bands, frame, is_valid = self._read_bands(None)
        if self._bit_depth:
            frame = convert_depth(frame, np.uint8 if self._bit_depth <= 8 else np.uint16)
        mask = is_valid.any(axis=2, keepdims=True)
        has_alpha = bool(self._alpha_bands or not mask.all())
        if has_alpha:
            alpha = mask.astype(np.float32)
            for band in self._alpha_bands:
                alpha *= self._normalize(bands[..., [band]])
            frame = np.dstack([frame, convert_depth(alpha, frame.dtype.type)])
        blobs = {"icc-profile-data": self._icc_profile, "xmp-data": self._get_xmp()}
        fields = {name: (pyvips.GValue.blob_type, blob) for name, blob in blobs.items() if blob}
        has_data_bands = self._dataset.count > len(self._color_bands) + len(self._alpha_bands)
        return ImageFile(
            (frame,),
            has_alpha,
            fields | read_tiff_info(self._path).exif_fields,
            sample_tags=SampleTags(self._color_space),
            dropped_features=("GeoTIFF tags", *["data bands"] * has_data_bands),
        )

    def write(
        self,
        path: Path,
        strips: Iterable[tuple[slice, Rgb]],
        note: Mapping[str, str],
        strip_metadata: bool,
    ) -> None:
        """Writes a copy to `path`, with the colors of `strips`: full-width sRGB rows, in order."""
        source, checksums = self._dataset, []
        # Without PAM, GDAL stores everything in the file and creates no sidecar.
        with (
            rasterio.Env(GDAL_PAM_ENABLED=False, GDAL_TIFF_INTERNAL_MASK=True),
            rasterio.open(path.absolute(), "w", **self._create_profile()) as output,
        ):
            output.colorinterp = source.colorinterp
            output.scales, output.offsets = source.scales, source.offsets
            if not strip_metadata:
                self._copy_metadata(output, note)
            for rows, restored in strips:
                window = self._create_window(rows, slice(None))
                bands = np.ascontiguousarray(
                    self._merge_colors(window, restored).transpose(2, 0, 1)
                )
                output.write(bands, window=window)
                if (mask := _read_mask_band(source, window)) is not None:
                    output.write_mask(mask, window=window)
                checksums.append((window, _compute_checksum(bands, mask)))
            if factors := source.overviews(1):
                output.build_overviews(factors, Resampling.average)
        if not _has_checksums(path, checksums):
            raise OSError("The output could not be written. Is the disk full?")
        _, exif = read_tiff_info(self._path).exif_fields.get("exif-data", (0, None))
        if exif and not strip_metadata:  # GDAL does not write EXIF to TIFF files.
            with path.open("r+b") as file:
                add_tags(file, exif)

    def _create_window(self, rows: slice, columns: slice) -> Window:
        return Window.from_slices(rows.indices(self.height)[:2], columns.indices(self.width)[:2])

    def _read_bands(
        self, window: Window | None, **options: Any
    ) -> tuple[Bands, Samples, Bool[np.ndarray, "height width colors"]]:
        """Returns all bands, the color bands at full scale, and which color samples are valid."""
        dataset, indexes = self._dataset, [index + 1 for index in self._color_bands]
        bands = dataset.read(window=window, **options).transpose(1, 2, 0)
        colors = bands[..., self._color_bands]
        is_valid = dataset.read_masks(indexes, window=window, **options).transpose(1, 2, 0) > 0
        # GDAL's mask comes from only one of the mask band, the nodata value and alpha.
        is_valid &= (bands[..., self._alpha_bands] > 0).all(axis=2, keepdims=True)
        if dataset.nodata is not None:
            is_valid &= colors != dataset.nodata
        if self._is_float:
            is_valid &= ~np.isnan(colors)
            colors = np.where(is_valid, colors, 0)
            require(
                -0.01 <= colors.min() <= colors.max() <= 1.01,
                f"Cannot read {self._path}: its floating-point samples must lie in [0, 1], got "
                f"[{colors.min():g}, {colors.max():g}].",
            )
        samples = self._normalize(colors) if self._is_float or self._bit_depth else colors
        return bands, samples, is_valid

    def _normalize(self, bands: Bands) -> Bands:
        """Returns `bands` as float32 in [0, 1]."""
        max_value = 1 if self._is_float else 2 ** (self._bit_depth or 8 * bands.itemsize) - 1
        normalized: np.ndarray = bands.astype(np.float32) / max_value
        return normalized.clip(0, 1)

    def _merge_colors(self, window: Window, restored: Rgb) -> Bands:
        """Returns all bands of `window`, with the valid color samples replaced by `restored`."""
        bands, samples, is_valid = self._read_bands(window)
        srgb = convert_to_srgb(samples, self._color_space)
        colors = convert_from_srgb(restored, srgb, samples, self._color_space)
        if self._bit_depth:
            colors = np.rint(colors * (2**self._bit_depth - 1)).astype(bands.dtype)
        original = bands[..., self._color_bands]
        if (nodata := self._dataset.nodata) is not None and 0 <= nodata <= 65535:
            # A valid sample that reaches nodata moves one step back toward its original value.
            step = 1e-5 if self._is_float else 1
            collides = (
                np.isclose(colors, nodata, 0, step / 2) if self._is_float else colors == nodata
            )
            colors = colors.copy()
            colors[collides] = np.where(
                original[collides] > nodata, nodata + step, nodata - step
            ).clip(0)
        bands[..., self._color_bands] = np.where(is_valid, colors, original)
        return bands

    def _create_profile(self) -> dict[str, Any]:
        source = self._dataset
        compression = source.profile.get("compress")
        profile = {
            **{key: source.profile[key] for key in ("height", "width", "count", "dtype", "nodata")},
            "driver": "GTiff",
            "photometric": "RGB" if source.colorinterp[:3] == _RGB else "MINISBLACK",
            "alpha": "UNSPECIFIED",  # `colorinterp` then labels an alpha band.
            # Lossy compression would change nodata values and data bands.
            "compress": compression if compression in ("lzw", "zstd") else "deflate",
            "tiled": True,
            "bigtiff": "IF_SAFER",
        }
        if self._bit_depth:
            profile["nbits"] = self._bit_depth
        else:
            profile["predictor"] = 3 if self._is_float else 2
        if self._icc_profile:
            profile["source_icc_profile"] = base64.b64encode(self._icc_profile).decode()
        return profile

    def _copy_metadata(self, output: Any, note: Mapping[str, str]) -> None:
        source = self._dataset
        if source.crs:
            output.crs = source.crs
        if not source.transform.is_identity:
            output.transform = source.transform
        if source.gcps[0]:
            output.gcps = source.gcps[0], source.gcps[1] or rasterio.CRS()
        if rpc_tags := source.tags(ns="RPC"):
            output.update_tags(ns="RPC", **rpc_tags)
        output.descriptions, output.units = source.descriptions, source.units
        for band in (0, *source.indexes):  # Band 0 is the dataset.
            for domain in (None, *source.tag_namespaces(band)):
                if domain in _DERIVED_DOMAINS or (domain or "").startswith("xml:"):
                    continue
                tags = source.tags(band, domain)
                output.update_tags(
                    band, domain, **{k: v for k, v in tags.items() if _is_copyable(k)}
                )
        # rasterio joins a key and a value with "=", and GDAL stores the result as the packet.
        key, _, value = xmp.add_note(self._get_xmp(), note).decode().partition("=")
        output.update_tags(ns=_XMP, **{key: value})

    def _get_xmp(self) -> bytes:
        return str(self._dataset.tags(ns=_XMP).get(_XMP, "")).encode()


def _read_mask_band(dataset: rasterio.DatasetReader, window: Window) -> Mask | None:
    """Returns the mask in `window`, if it is stored apart from nodata values and alpha."""
    flags = dataset.mask_flag_enums[0]
    if MaskFlags.per_dataset not in flags or MaskFlags.alpha in flags:
        return None
    mask: Mask = dataset.read_masks(1, window=window) > 0
    return mask


def _has_checksums(path: Path, checksums: Iterable[tuple[Window, tuple[int, int]]]) -> bool:
    """Reads `path` back. GDAL flushes on closing, where rasterio does not report write errors."""
    with suppress(RasterioError), rasterio.open(path.absolute(), driver="GTiff") as output:
        return all(
            _compute_checksum(output.read(window=window), _read_mask_band(output, window))
            == checksum
            for window, checksum in checksums
        )
    return False


def _compute_checksum(bands: np.ndarray, mask: Mask | None) -> tuple[int, int]:
    return zlib.crc32(bands.data), zlib.crc32(b"" if mask is None else mask.data)


def _is_copyable(key: str) -> bool:
    """Returns False for statistics of the old pixels, and for `update_tags`' parameter names."""
    return not key.startswith("STATISTICS_") and key not in ("bidx", "ns")
