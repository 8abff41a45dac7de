import base64
import resource
import sys

import numpy as np
import pytest
import rasterio
from PIL import ExifTags, Image
from rasterio.control import GroundControlPoint
from rasterio.enums import ColorInterp
from rasterio.rpc import RPC

from awr_jax.images.readers import read_preview
from awr_jax.images.tiff_tags import add_tags
from tests.fakes import FAKE_DIGEST, FakeRestorer, run_restore
from tests.images.test_images import GPS, ICC, create_noise

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

RGB = create_noise(150, 40, 3).clip(1, 254)
FOOTPRINT = np.tri(150, 40, dtype=bool)
WORLD_FILE = "0.1\n0\n0\n-0.1\n500000\n5000000\n"
UNREFERENCED = {"crs": None, "transform": None}
UNIT = np.eye(20).tolist()
RPC_MODEL = RPC(0, 100, 45, 0.01, UNIT[0], UNIT[2], 75, 75, 15, 0.01, UNIT[0], UNIT[1], 20, 20)
GCPS = [GroundControlPoint(y, x, 5e5 + x, 5e6 - y) for y, x in ((0, 0), (9, 0), (0, 9))]


def write_geotiff(path, pixels=RGB, mask=None, colorinterp=None, **options):
    height, width, count = pixels.shape
    defaults = {
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(0.1, 0, 5e5, 0, -0.1, 5e6),
        "photometric": "RGB" if count >= 3 else "MINISBLACK",
        "dtype": pixels.dtype,
    }
    with rasterio.open(path, "w", "GTiff", width, height, count, **defaults | options) as file:
        if colorinterp:
            file.colorinterp = [ColorInterp[name] for name in colorinterp.split()]
        file.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            file.write_mask(mask)
    return path


def read_pixels(path):
    with rasterio.open(path) as file:
        return file.read().transpose(1, 2, 0)


def describe_raster(path):
    """Returns all that GDAL reads from `path` about location, validity and band meanings."""
    with rasterio.open(path) as file:
        names = ("crs", "transform", "colorinterp", "dtypes", "descriptions", "units", "scales")
        return {name: getattr(file, name) for name in names} | {
            "nodata": str(file.nodata),
            "rpcs": file.rpcs and file.rpcs.to_dict(),
            "gcps": ([(p.row, p.col, p.x, p.y) for p in file.gcps[0]], file.gcps[1]),
            "mask_flags": file.mask_flag_enums,
            "masks": file.read_masks().tobytes(),
            "icc": file.tags(ns="COLOR_PROFILE").get("SOURCE_ICC_PROFILE"),
        }


def fill_outside(pixels, value):
    return np.where(FOOTPRINT[..., None], pixels, value).astype(pixels.dtype)


def restore_raster(source, transform=np.invert, **options):
    restorer = FakeRestorer(transform)
    [result] = run_restore([source], source.parent / "out", restorer, **options).written
    return result.job.output, restorer


@pytest.mark.parametrize(
    ("options", "is_masked"),
    [
        ({"pixels": fill_outside(RGB, 0), "nodata": 0}, True),
        ({"pixels": fill_outside(RGB, 255), "nodata": 255}, True),
        ({"pixels": fill_outside(RGB[..., :1], 0), "nodata": 0, **UNREFERENCED}, True),
        ({"mask": FOOTPRINT}, True),
        ({"mask": FOOTPRINT, "compress": "jpeg", "photometric": "YCBCR", "tiled": True}, True),
        ({"pixels": np.dstack([RGB, np.uint8(255 * FOOTPRINT)]), "alpha": "YES"}, True),
        ({"pixels": fill_outside(RGB[..., [0, 1, 2, 0]], 0), "alpha": "UNSPECIFIED"}, False),
        ({"pixels": RGB.astype(np.uint16), "bigtiff": "YES", "endianness": "BIG"}, False),
        ({"rpcs": RPC_MODEL, **UNREFERENCED}, False),
        ({"gcps": GCPS, "transform": None}, False),
        ({"compress": "zstd", **UNREFERENCED}, False),
        ({"source_icc_profile": base64.b64encode(ICC).decode()}, False),
    ],
)
def test_gdal_reads_the_same_meaning_from_the_output(tmp_path, options, is_masked):
    source = write_geotiff(tmp_path / "a #1?.tif", **options)
    output, restorer = restore_raster(source)
    assert describe_raster(output) == describe_raster(source)
    assert sorted(path.name for path in output.parent.iterdir()) == [
        ".awr-restore.jsonl",
        source.name,
    ]

    expected, is_valid = read_pixels(source), FOOTPRINT | (not is_masked)
    np.invert(expected[..., :3], out=expected[..., :3], where=is_valid[..., None])
    np.testing.assert_array_equal(read_pixels(output), expected)
    np.testing.assert_array_equal(restorer.masks[0], FOOTPRINT[:100] if is_masked else None)


@pytest.mark.parametrize(
    ("dtype", "nodata", "value"),
    [
        ("uint8", 0, 0),
        ("uint8", 255, 255),
        ("float32", 0, 0),
        ("float64", np.nan, 1),
        ("float32", -9999, 0),
    ],
)
def test_valid_samples_never_become_nodata(tmp_path, dtype, nodata, value):
    pixels = fill_outside((RGB / (1 if dtype == "uint8" else 255)).astype(dtype), nodata)
    pixels[-1, 0, 0] = nodata  # GDAL masks each band separately.
    source = write_geotiff(tmp_path / "a.tif", pixels, nodata=nodata)
    output, _ = restore_raster(source, lambda rgb: np.full_like(rgb, value))
    assert describe_raster(output) == describe_raster(source)
    assert read_pixels(output)[-1, -1].tolist() == pytest.approx(
        [value] * 3, abs=1 if dtype == "uint8" else 1e-4
    )


def test_bands_are_found_by_label_and_scaled_by_bit_depth(tmp_path):
    pixels = np.dstack([RGB[..., ::-1], RGB[..., 0]]).astype(np.uint16) * 16
    options = {"colorinterp": "blue green red undefined", "photometric": "MINISBLACK", "nbits": 12}
    source = write_geotiff(tmp_path / "a.tif", pixels, **options)
    output, restorer = restore_raster(source, lambda rgb: 1 - rgb)
    np.testing.assert_allclose(restorer.inputs[0], RGB[:100] * (16 / 4095), atol=1e-6)
    assert describe_raster(output) == describe_raster(source)
    expected = np.dstack([4095 - pixels[..., :3], pixels[..., 3]])
    np.testing.assert_array_equal(read_pixels(output), expected)


def test_tags_are_preserved_and_derived_data_is_rebuilt(tmp_path):
    with rasterio.open(source := write_geotiff(tmp_path / "a.tif"), "r+") as file:
        file.update_tags(AREA_OR_POINT="Point", TIFFTAG_ARTIST="Ana", SITE="Span 4")
        file.update_tags(1, STATISTICS_MEAN="1", WAVELENGTH="650")
        file.descriptions, file.units, file.scales = ("r", "g", "b"), ("DN",) * 3, (2, 2, 2)
        file.build_overviews([2])
    output, _ = restore_raster(source, np.zeros_like)
    assert describe_raster(output) == describe_raster(source)
    with rasterio.open(source) as before, rasterio.open(output) as after:
        assert (after.tags(), after.tags(1)) == (before.tags(), {"WAVELENGTH": "650"})
        assert after.overviews(1) == [2] and not after.read(out_shape=(75, 20)).any()
    assert f'awr:WeightsDigest="{FAKE_DIGEST}"'.encode() in Image.open(output).info["xmp"]


@pytest.mark.parametrize(
    ("name", "world_file", "file_format", "output_world_file"),
    [("a.tif", "a.tfw", None, "a.tfw"), ("a.JPG", "a.JGW", "png", "a.PGW")],
)
def test_sidecars_are_copied_unless_stripped(
    tmp_path, name, world_file, file_format, output_world_file
):
    Image.fromarray(RGB).save(source := tmp_path / name)
    (tmp_path / world_file).write_text(WORLD_FILE)
    (tmp_path / "a.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt())
    (tmp_path / f"{name}.aux.xml").write_text(
        '<PAMDataset><SRS>EPSG:32633</SRS><PAMRasterBand band="1"><Metadata>'
        '<MDI key="STATISTICS_MEAN">1</MDI></Metadata></PAMRasterBand></PAMDataset>'
    )
    output, _ = restore_raster(source, file_format=file_format)
    assert describe_raster(output) == describe_raster(source)
    assert output.with_name(output_world_file).read_text() == WORLD_FILE
    assert output.with_suffix(".prj").exists()
    assert "STATISTICS" not in output.with_name(f"{output.name}.aux.xml").read_text()

    restore_raster(source, file_format=file_format, strip_metadata=True, overwrite=True)
    assert len(list(output.parent.iterdir())) == 2
    with rasterio.open(output) as file:
        assert file.crs is None and file.transform.is_identity


@pytest.mark.parametrize("options", [{}, {"bigtiff": "YES"}])
def test_exif_is_preserved_beside_georeferencing(tmp_path, options):
    source = write_geotiff(tmp_path / "a.tif", mask=FOOTPRINT, **options)
    exif = Image.Exif()
    exif.update({271: "DJI", 315: "Zoé".encode(), ExifTags.IFD.GPSInfo: GPS})
    with source.open("r+b") as file:
        add_tags(file, exif.tobytes())
    output, _ = restore_raster(source)
    assert describe_raster(output) == describe_raster(source)
    actual = Image.open(output).getexif()
    assert actual[271] == "DJI" and actual.get_ifd(ExifTags.IFD.GPSInfo) == GPS
    with rasterio.open(output) as file:
        assert file.tags()["TIFFTAG_ARTIST"] == "Zoé"
    restore_raster(source, strip_metadata=True, overwrite=True)
    assert b"DJI" not in output.read_bytes()


def test_external_mask_is_applied_and_part_of_the_cache_key(tmp_path):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False):
        source = write_geotiff(tmp_path / "a.tif", mask=FOOTPRINT)
    output, _ = restore_raster(source)
    assert describe_raster(output) == describe_raster(source)
    assert (tmp_path / "out/a.tif.msk").exists()
    assert run_restore([source], tmp_path / "out").skipped
    (tmp_path / "a.tif.msk").unlink()
    assert run_restore([source], tmp_path / "out").failed


def test_stripping_removes_the_location_but_not_nodata(tmp_path):
    source = write_geotiff(tmp_path / "a.tif", fill_outside(RGB, 0), nodata=0, rpcs=RPC_MODEL)
    output, _ = restore_raster(source, np.copy, strip_metadata=True)
    removed = {"crs": None, "rpcs": None, "transform": rasterio.Affine.identity()}
    assert describe_raster(output) == describe_raster(source) | removed


def test_other_format_gets_the_mask_as_alpha(tmp_path, caplog):
    source = write_geotiff(tmp_path / "a.tif", mask=FOOTPRINT, compress="zstd")
    output, _ = restore_raster(source, np.copy, file_format="png")
    np.testing.assert_array_equal(Image.open(output), np.dstack([RGB, 255 * FOOTPRINT]))
    assert "without the input's GeoTIFF tags" in caplog.text


def test_raster_above_the_pixel_limit_is_read_in_windows(tmp_path, monkeypatch):
    for module in ("decoding", "tiff_tags"):
        monkeypatch.setattr(f"awr_jax.images.{module}.MAX_PIXELS", 5000)
    Image.fromarray(RGB).save(source := tmp_path / "a.tif")
    output, _ = restore_raster(source)
    np.testing.assert_array_equal(read_pixels(output), ~RGB)
    assert read_preview(output, 75).shape == (75, 20, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pixels": RGB.astype(np.int16)}, "of type int16"),
        ({"pixels": RGB.astype(np.float32)}, "must lie in [0, 1], got [1, 254]"),
        ({"pixels": RGB[..., :1], "photometric": "PALETTE"}, "color table"),
        ({"pixels": np.zeros((1, 100_001, 1), np.uint8)}, "the limit is 100000"),
    ],
)
def test_unsupported_raster_is_refused(tmp_path, options, message):
    [result] = run_restore([write_geotiff(tmp_path / "a.tif", **options)], tmp_path / "out").failed
    assert "a.tif" in result.message and message in result.message


def test_truncated_raster_is_refused(tmp_path):
    source = write_geotiff(tmp_path / "a.tif")
    source.write_bytes(source.read_bytes()[:9000])
    assert run_restore([source], tmp_path / "out").failed
    assert not list((tmp_path / "out").iterdir())


def test_full_disk_leaves_no_output(tmp_path):
    source, limits = write_geotiff(tmp_path / "a.tif"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))
    try:
        outcome = run_restore([source], tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Is the disk full?" in outcome.failed[0].message
    assert not list((tmp_path / "out").iterdir())


def test_geotiff_without_rasterio_names_the_extra(tmp_path, monkeypatch):
    write_geotiff(tmp_path / "a.tif")
    Image.fromarray(RGB).save(tmp_path / "plain.tif")
    monkeypatch.setitem(sys.modules, "rasterio", None)
    outcome = run_restore([tmp_path], tmp_path / "out")
    assert len(outcome.written) == 1
    assert "a.tif is a GeoTIFF" in outcome.failed[0].message
    assert "awr-jax[geo]" in outcome.failed[0].message
