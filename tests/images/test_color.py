import io
import struct

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from awr_jax.images.color import HLG, PQ, ColorSpace, convert_from_srgb, convert_to_srgb
from awr_jax.images.containers import insert_png_chunks
from awr_jax.images.icc import create_icc_profile, parse_icc_profile
from awr_jax.images.image_file import read_image_file
from awr_jax.images.readers import read_preview
from awr_jax.images.rgb import read_rgb
from tests.fakes import FakeRestorer, run_restore
from tests.images.test_images import ICC, create_gradient, create_noise

LINEAR = ColorSpace(gamma=1.0)
CONVERTED_SPACES = [ColorSpace(9, PQ), ColorSpace(9, HLG), ColorSpace(12, 8), LINEAR]


def write_png(path, chunks, pixels=None):
    Image.fromarray(create_gradient() if pixels is None else pixels).save(path)
    path.write_bytes(insert_png_chunks(path.read_bytes(), chunks.items()))
    return path


def write_tagged_image(path, primaries, transfer, **options):
    """Writes a PNG with cICP, or a HEIF or AVIF file with nclx."""
    if path.suffix == ".png":
        return write_png(path, {b"cICP": bytes([primaries, transfer, 0, 1])})
    if path.suffix == ".avif":
        Image.fromarray(create_gradient()).save(path)
        before, _, after = path.read_bytes().partition(b"nclx")
        path.write_bytes(before + b"nclx" + struct.pack(">HH", primaries, transfer) + after[4:])
        return path
    data = (create_gradient().astype(np.uint16) * 257).tobytes()
    nclx = {"color_primaries": primaries, "transfer_characteristics": transfer}
    nclx |= {"matrix_coefficients": 9, "full_range_flag": 1}
    pillow_heif.encode("RGB;16", (64, 48), data, path, quality=90, **nclx, **options)
    return path


def read_code_points(path):
    if path.suffix == ".png":
        return tuple(path.read_bytes().partition(b"cICP")[2][:2])
    if path.suffix in (".jpg", ".tif", ".webp"):
        return tuple(Image.open(path).info["icc_profile"].rpartition(b"cicp")[2][4:6])
    nclx = pillow_heif.open_heif(path).info["nclx_profile"]
    return nclx["color_primaries"], nclx["transfer_characteristics"]


def render_in_srgb(image):
    """Converts `image` with Little CMS, as a color-managed viewer does."""
    profile = io.BytesIO(image.info["icc_profile"])
    return np.asarray(ImageCms.profileToProfile(image, profile, io.BytesIO(ICC), outputMode="RGB"))


@pytest.mark.parametrize(
    ("color_space", "value", "expected"),
    [
        # ITU-R BT.2408, table 1: an 18% gray card (26 cd/m², so 0.128 of reference white).
        (ColorSpace(9, PQ), 0.38, 0.393),
        (ColorSpace(9, HLG), 0.38, 0.393),
        (ColorSpace(9, PQ), 0.7518, 1.0),  # 1000 cd/m².
        (ColorSpace(9, HLG), 1.0, 1.0),
        (LINEAR, 0.18, 0.461),
    ],
)
def test_gray_levels_match_the_standards(color_space, value, expected):
    srgb = convert_to_srgb(np.full((1, 1, 3), value, np.float32), color_space)
    assert srgb / 65535 == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("color_space", CONVERTED_SPACES)
@pytest.mark.parametrize("color_count", [1, 3])
def test_unchanged_result_converts_back_exactly(color_space, color_count):
    samples = create_noise(40, 40, color_count, dtype=np.uint16)  # Far outside sRGB's gamut.
    srgb = convert_to_srgb(samples, color_space)
    np.testing.assert_array_equal(convert_from_srgb(srgb, srgb, samples, color_space), samples)


@pytest.mark.parametrize("color_space", CONVERTED_SPACES)
def test_restored_result_survives_the_conversion_back(color_space):
    samples = create_noise(40, 40, 3, dtype=np.uint16) // 32 + 22000
    srgb, restored = convert_to_srgb(samples, color_space), np.full_like(samples, 30000)
    restored += create_noise(40, 40, 1, dtype=np.uint16) // 2  # Up to the HDR shoulder.
    converted = convert_from_srgb(restored, srgb, samples, color_space)
    np.testing.assert_allclose(convert_to_srgb(converted, color_space), restored, atol=32)


@pytest.mark.parametrize(
    ("name", "code_points", "file_format"),
    [
        ("hlg.heic", (9, HLG), None),
        ("display_p3.heic", (12, 13), None),
        ("camera.HIF", (9, PQ), None),
        ("pq.avif", (9, PQ), None),
        ("pq.png", (9, PQ), None),
        ("hlg.heic", (9, HLG), "png"),
        ("pq.png", (9, PQ), "avif"),
        ("pq.png", (9, PQ), "heic"),
        ("pq.png", (9, PQ), "tif"),
        ("display_p3.heic", (12, 13), "jpg"),
        ("display_p3.png", (12, 13), "webp"),
    ],
)
def test_code_points_survive_in_the_form_of_the_output(tmp_path, name, code_points, file_format):
    source, restorer = write_tagged_image(tmp_path / name, *code_points), FakeRestorer()
    options = {"file_format": file_format, "strip_metadata": True}
    output = run_restore([source], tmp_path / "out", restorer, **options).written[0].job.output
    assert output.suffix == (f".{file_format}" if file_format else source.suffix)
    assert read_code_points(output) == code_points
    assert read_image_file(output).sample_tags.color_space[:2] == code_points
    # Averaged over blocks, because HEIF subsamples chroma.
    error = (read_rgb(output) - read_rgb(source).astype(int)).reshape(6, 8, 8, 8, 3).mean((1, 3))
    assert np.abs(error).mean() < 1
    expected = convert_to_srgb(read_image_file(source).frames[0], ColorSpace(*code_points))
    np.testing.assert_array_equal(restorer.inputs[0], expected)
    if output.suffix == source.suffix != ".png":
        bit_depths = {pillow_heif.open_heif(path).info["bit_depth"] for path in (source, output)}
        assert len(bit_depths) == 1


@pytest.mark.parametrize("color_count", [1, 3])
def test_linear_png_displays_the_same_in_every_format(tmp_path, color_count):
    pixels = create_gradient()[..., :color_count].squeeze()
    source = write_png(tmp_path / "a.png", {b"gAMA": struct.pack(">I", 100_000)}, pixels)
    for file_format in ("png", "tif"):
        run_restore([source], tmp_path / "out", FakeRestorer(np.invert), file_format=file_format)
    assert Image.open(tmp_path / "out/a.png").info["gamma"] == 1
    expected = 255 - read_preview(source, 64).astype(int)
    assert np.abs(read_preview(tmp_path / "out/a.tif", 64) - expected).mean() < 2
    assert np.abs(render_in_srgb(Image.open(tmp_path / "out/a.tif")) - expected).mean() < 2


def test_display_p3_profile_has_the_published_primaries():
    profile = ImageCms.getOpenProfile(io.BytesIO(create_icc_profile(ColorSpace(12, 13), False)))
    assert profile.profile.red_colorant[0] == pytest.approx((0.5151, 0.2412, -0.0011), abs=3e-4)


@pytest.mark.parametrize("profile", [ICC, ICC[:140], b""], ids=["srgb", "truncated", "empty"])
def test_ordinary_or_damaged_profile_is_not_converted(profile):
    assert not parse_icc_profile(profile).needs_conversion


@pytest.mark.parametrize("chunks", [{b"gAMA": bytes(4)}, {b"cHRM": bytes(32)}, {b"cICP": b"\t"}])
def test_invalid_color_chunks_are_ignored(tmp_path, chunks):
    assert read_image_file(write_png(tmp_path / "a.png", chunks)).sample_tags.color_space.is_srgb
