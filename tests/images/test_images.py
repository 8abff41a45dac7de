import io
import itertools
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
import pyvips
import tifffile
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence

from awr_jax.errors import UserError
from awr_jax.images.file_search import find_images
from awr_jax.images.image_file import encode_image_file, read_image_file
from awr_jax.images.readers import read_preview
from awr_jax.images.rgb import check_readable, jpeg_round_trip, read_rgb, resize_image, write_rgb

GPS = {1: "N", 2: (46.0, 50.0, 33.5), 3: "W", 4: (91.0, 59.0, 38.25)}
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/" tiff:Orientation="6" dji:GimbalPitch="-89.9"/>'
ICC = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max, size=shape, dtype=dtype)


def create_gradient(height=48, width=64):
    return resize_image(create_noise(3, 4, 3), height, width)


def create_metadata(orientation=1):
    exif = Image.Exif()
    exif.update({271: "DJI", 274: orientation, 0x8825: GPS, 0x8769: {36867: "2020:01:02 03:04:05"}})
    return {"exif": exif.tobytes(), "xmp": XMP, "icc_profile": ICC}


def convert_file(source, output, transform=np.invert):
    image_file = read_image_file(source).map_rgb(lambda rgb, mask: transform(rgb))
    output.write_bytes(encode_image_file(image_file, output))
    return output


def test_find_images_skips_system_files_and_symlink_cycles(tmp_path):
    expected = ["a/b/é x.JPG", "b.png"]
    for name in [*expected, ".DS_Store", "._b.png", "Thumbs.db", "__MACOSX/c.png", ".git/d.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path)] == expected
    with pytest.raises(UserError, match="nowhere does not exist"):
        find_images(tmp_path / "nowhere")


@pytest.mark.parametrize("suffix", [".png", ".TIF", ".webp", ".bmp"])
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (17, 9)])
def test_lossless_formats_round_trip(tmp_path, suffix, size):
    path = tmp_path / f"shot [1]{suffix}"
    write_rgb(path, create_noise(*size, 3))
    np.testing.assert_array_equal(read_rgb(path), create_noise(*size, 3))
    np.testing.assert_array_equal(Image.open(path).convert("RGB"), create_noise(*size, 3))


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".bmp", ".gif", ".avif"])
@pytest.mark.parametrize("fraction", [0, 0.6])
def test_truncated_file_error_names_the_path(tmp_path, suffix, fraction):
    path = tmp_path / f"cut{suffix}"
    Image.fromarray(create_noise(64, 64, 3)).save(path)
    check_readable(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    for read in (check_readable, read_rgb, read_image_file):
        with pytest.raises(UserError, match=path.name):
            read(path)


def test_oversized_image_is_refused_from_its_header(tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, "JPEG")
    small, large = (struct.pack(">BHH", 8, size, size) for size in (8, 30000))
    head, marker, rest = file.getvalue().partition(b"\xff\xc0")
    (tmp_path / "vast.jpg").write_bytes(head + marker + rest.replace(small, large, 1))
    with pytest.raises(UserError, match="900 million pixels"):
        read_image_file(tmp_path / "vast.jpg")


@pytest.mark.parametrize(
    ("limit", "shape"), [(1000, (640, 480)), (320, (320, 240)), (40, (40, 30))]
)
def test_shrink_on_load_matches_resize(tmp_path, limit, shape):
    Image.fromarray(create_gradient(480, 640)).save(
        tmp_path / "a.jpg", quality=95, **create_metadata(6)
    )
    small = read_rgb(tmp_path / "a.jpg", max_size=limit)
    assert small.shape[:2] == shape
    assert (
        np.abs(
            small - resize_image(np.rot90(create_gradient(480, 640), -1), *shape).astype(int)
        ).mean()
        < 1.5
    )


def test_resize_is_antialiased_and_consistent_across_dtypes():
    stripes = np.tile(np.array([0, 255], np.uint8)[None, :, None], (60, 30, 3))
    assert np.abs(resize_image(stripes, 7, 7) - 127.5).max() < 10
    floats = resize_image(create_gradient().astype(np.float32) / 255, 20, 90)
    assert floats.dtype == np.float32
    assert np.abs(floats * 255 - resize_image(create_gradient(), 20, 90)).max() < 2


def test_jpeg_error_grows_at_lower_quality():
    low, high = (
        np.abs(jpeg_round_trip(create_gradient(), q) - create_gradient().astype(int)).mean()
        for q in (9, 95)
    )
    assert 0 < high < low / 2


def test_reading_imports_neither_jax_nor_pillow(tmp_path):
    write_rgb(tmp_path / "a.jpg", create_gradient())
    code = (
        "import sys; from awr_jax.images.image_file import read_image_file; "
        "read_image_file(sys.argv[1]); "
        "assert not {'jax', 'PIL.ImageFile', 'av'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.jpg"], check=True)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    source = tmp_path / f"a{suffix}"
    Image.fromarray(create_gradient()).save(source, quality=95, **create_metadata(orientation))
    expected = np.asarray(ImageOps.exif_transpose(Image.open(source))).astype(int)
    output = Image.open(convert_file(source, tmp_path / f"b{suffix}", np.copy))
    assert output.getexif().get(274, 1) == 1
    assert np.abs(output - expected).mean() < 2
    assert np.abs(read_rgb(source) - expected).mean() < 1


@pytest.mark.parametrize(
    "suffixes",
    [
        "jpg jpg",
        "jpg png png",
        "jpg webp webp",
        "jpg tif tif jpg",
        "heic png",
        "jpg heic heic",
        "avif avif",
    ],
)
def test_metadata_is_preserved_unless_stripped(tmp_path, suffixes):
    paths = [tmp_path / f"{n}.{suffix}" for n, suffix in enumerate(suffixes.split())]
    pillow_heif.register_heif_opener()
    Image.fromarray(create_gradient()).save(paths[0], **create_metadata(6))
    for source, path in itertools.pairwise(paths):
        output = Image.open(convert_file(source, path))
        exif = output.getexif()
        assert output.size == (48, 64)
        assert (exif[271], exif.get(274, 1)) == ("DJI", 1)
        assert GPS.items() <= exif.get_ifd(ExifTags.IFD.GPSInfo).items()
        assert exif.get_ifd(ExifTags.IFD.Exif)[36867] == "2020:01:02 03:04:05"
        assert b'tiff:Orientation="1" dji:GimbalPitch="-89.9"' in output.info["xmp"]
        assert output.info["icc_profile"] == ICC

        stripped = encode_image_file(read_image_file(source).without_metadata(), path)
        assert b"DJI" not in stripped and b"Gimbal" not in stripped
        assert not Image.open(io.BytesIO(stripped)).getexif().get_ifd(ExifTags.IFD.GPSInfo)
        assert Image.open(io.BytesIO(stripped)).info["icc_profile"] == ICC


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("bands", [1, 2, 3, 4])
def test_depth_and_band_count_are_preserved(tmp_path, suffix, dtype, bands):
    pixels = create_noise(20, 30, bands, dtype=dtype)
    space = [["b-w", "grey16"], ["srgb", "rgb16"]][bands > 2][dtype == np.uint16]
    pyvips.Image.new_from_array(pixels, interpretation=space).write_to_file(tmp_path / f"a{suffix}")
    output = convert_file(tmp_path / f"a{suffix}", tmp_path / f"b{suffix}")
    color_count = 3 if bands > 2 else 1
    expected = np.concatenate([~pixels[..., :color_count], pixels[..., color_count:]], axis=2)
    if bands > color_count:
        expected = np.where(pixels[..., -1:] == 0, pixels, expected)
    result = pyvips.Image.new_from_file(output).numpy()
    assert result.dtype == dtype
    np.testing.assert_array_equal(result.reshape(expected.shape), expected)


def test_gray_image_stored_as_rgb_stays_gray(tmp_path):
    write_rgb(tmp_path / "a.webp", create_noise(8, 8, 1).repeat(3, axis=2))
    output = convert_file(
        tmp_path / "a.webp", tmp_path / "b.png", lambda rgb: rgb // np.uint8([1, 2, 3])
    )
    assert np.ptp(read_rgb(output), axis=2).max() == 0


def test_unsupported_features_are_reported(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "a.tif", np.full((8, 8, 4), [0x8080] * 3 + [0xFFFF], np.uint16))
    output = convert_file(tmp_path / "a.tif", tmp_path / "b.jpg", np.copy)
    assert "without the input's 16-bit depth, transparency" in caplog.text
    assert (read_rgb(output) == 128).all()


@pytest.mark.parametrize("options", [{}, {"bigtiff": True}, {"byteorder": ">"}])
def test_tiff_data_band_stays_data_and_overviews_are_dropped(tmp_path, options):
    pixels = create_noise(300, 40, 4, dtype=np.uint16)
    pixels[:100, :, 3] = 0
    with tifffile.TiffWriter(tmp_path / "a.tif", **options) as file:
        file.write(pixels, photometric="rgb", extrasamples=[0])
        file.write(pixels[::2, ::2], subfiletype=1)
    with tifffile.TiffFile(convert_file(tmp_path / "a.tif", tmp_path / "b.tif")) as output:
        (page,) = output.pages
        assert page.extrasamples == (0,)
        np.testing.assert_array_equal(page.asarray(), np.dstack([~pixels[..., :3], pixels[..., 3]]))
    assert Image.open(convert_file(tmp_path / "a.tif", tmp_path / "b.png")).mode == "RGB"


def test_damaged_exif_is_reported_for_tiff_output(tmp_path):
    Image.fromarray(create_gradient()).save(
        tmp_path / "a.jpg", exif=create_metadata()["exif"].replace(b"MM", b"M?")
    )
    with pytest.raises(UserError, match="EXIF is damaged"):
        convert_file(tmp_path / "a.jpg", tmp_path / "b.tif")


def test_float_tiff_stays_float_and_is_range_checked(tmp_path):
    pixels = create_gradient().astype(np.float32) / 255
    tifffile.imwrite(tmp_path / "a.tif", pixels, photometric="rgb")
    output = convert_file(tmp_path / "a.tif", tmp_path / "b.tif", np.sqrt)
    np.testing.assert_array_equal(pyvips.Image.new_from_file(output).numpy(), np.sqrt(pixels))
    np.testing.assert_array_equal(read_rgb(tmp_path / "a.tif"), create_gradient())
    tifffile.imwrite(tmp_path / "a.tif", pixels * 300, photometric="rgb")
    with pytest.raises(UserError, match="must lie in"):
        read_image_file(tmp_path / "a.tif")


def write_animation(path):
    frames = [Image.new("RGB", (16, 12), (80 * n, 0, 255)) for n in range(3)]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=70, lossless=True)
    return path


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".tif"])
def test_all_animation_frames_are_restored(tmp_path, suffix):
    source = write_animation(tmp_path / f"a{suffix}")
    output = Image.open(convert_file(source, tmp_path / f"b{suffix}"))
    corners = [frame.convert("RGB").getpixel((0, 0)) for frame in ImageSequence.Iterator(output)]
    assert corners == [(255 - 80 * n, 255, 0) for n in range(3)]
    assert suffix == ".tif" or output.info["duration"] == 70
    with pytest.raises(UserError, match="cannot hold 3 frames"):
        convert_file(source, tmp_path / "b.png")


@pytest.mark.parametrize(
    ("suffix", "message"), [(".png", "an animation"), (".avif", "not a still")]
)
def test_unsupported_animations_are_refused(tmp_path, suffix, message):
    with pytest.raises(UserError, match=f"moving{suffix}.* {message}"):
        read_image_file(write_animation(tmp_path / f"moving{suffix}"))


def test_sample_files_preserve_shape_and_dtype(shared_data, tmp_path):
    for source in find_images(shared_data / "formats"):
        if "Landscape" not in source.name and "DJI" not in source.name:
            suffix = source.suffix
            before, after = (
                read_image_file(source),
                read_image_file(convert_file(source, tmp_path / f"a{suffix}")),
            )
            assert [(frame.shape, frame.dtype) for frame in after.frames] == [
                (frame.shape, frame.dtype) for frame in before.frames
            ], source


def test_drone_photo_preserves_gps_and_gimbal_tags(shared_data, tmp_path):
    source = shared_data / "formats/drone/DJI_0025.JPG"
    before, after = Image.open(source), Image.open(convert_file(source, tmp_path / "a.jpg"))
    position = before.getexif().get_ifd(ExifTags.IFD.GPSInfo)
    assert position and after.getexif().get_ifd(ExifTags.IFD.GPSInfo) == position
    thumbnail = pyvips.Image.new_from_file(tmp_path / "a.jpg").get("jpeg-thumbnail-data")
    assert abs(np.mean(Image.open(io.BytesIO(thumbnail))) - np.mean(after)) < 1
    assert b"GimbalPitchDegree" in after.info["xmp"]
    assert after.info["xmp"] == before.info["xmp"]


@pytest.mark.parametrize("color", [(200, 10, 10), (200,)])
def test_a_preview_hides_the_color_under_transparent_pixels(tmp_path, color):
    Image.fromarray(np.uint8([[(*color, 0), (*color, 255)]])).save(tmp_path / "a.png")
    expected = [[[128] * 3, np.resize(color, 3).tolist()]]
    assert read_preview(tmp_path / "a.png", 64).tolist() == expected
