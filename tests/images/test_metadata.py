"""Auxiliary data that restoring drops is named, and XMP describes only what the output has."""

import io
import struct
from xml.etree import ElementTree

import pillow_heif
import pytest
from PIL import Image, PngImagePlugin

from awr_jax.images.xmp import NOTE_NAMESPACE, add_note
from tests.fakes import FAKE_DIGEST, run_restore
from tests.images.test_color import write_png, write_tagged_image
from tests.images.test_images import create_gradient, create_metadata

CLIP = b"\0\0\0\x18ftypisom" + bytes(40)
MOTION_PHOTO = 'xmlns:GCamera="http://ns.google.com/photos/1.0/camera/"'
CONTAINER = (
    'xmlns:C="http://ns.google.com/photos/1.0/container/"><C:Directory><rdf:Seq><rdf:li>'
    '<C:Item Length="48"/></rdf:li></rdf:Seq></C:Directory>'
)
GAIN_MAP = 'xmlns:hdrgm="http://ns.adobe.com/hdr-gain-map/1.0/" hdrgm:Version="1.0"'


def create_xmp(description=">"):
    return (
        '<x:xmpmeta xmlns:x="adobe:ns:meta/">'
        '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
        f'<rdf:Description xmlns:dji="urn:dji" dji:Site="Évry" {description}</rdf:Description>'
        "</rdf:RDF></x:xmpmeta>"
    ).encode()


def encode_jpeg(**options):
    file = io.BytesIO()
    Image.fromarray(create_gradient()).save(file, "JPEG", **options)
    return file.getvalue()


def restore_one(source, **options):
    return run_restore([source], source.parent / "out", **options).written[0].job.output


def read_xmp_attributes(packet):
    elements = ElementTree.fromstring(packet.rstrip(b"\0")).iter()
    return [item for element in elements for item in element.attrib.items()]


@pytest.mark.parametrize(
    ("description", "trailer", "dropped"),
    [
        (
            f'{MOTION_PHOTO} GCamera:MicroVideo="1" GCamera:MicroVideoOffset="48">',
            CLIP,
            "motion clip",
        ),
        (
            f"{MOTION_PHOTO} {CONTAINER}<GCamera:MotionPhoto>1</GCamera:MotionPhoto>",
            CLIP,
            "motion clip",
        ),
        (f"{GAIN_MAP} {CONTAINER}", encode_jpeg(xmp=create_xmp(f"{GAIN_MAP}>")), "gain map"),
        (">", encode_jpeg(), "secondary images"),
    ],
    ids=["micro_video", "motion_photo", "gain_map", "second_view"],
)
def test_jpeg_trailer_is_named_and_no_longer_referenced(
    tmp_path, caplog, description, trailer, dropped
):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(xmp=create_xmp(description)) + trailer)
    packet = Image.open(restore_one(tmp_path / "a.jpg")).info["xmp"]
    assert f"a.jpg is without the input's {dropped}." in caplog.text
    assert ("{urn:dji}Site", "Évry") in read_xmp_attributes(packet)
    assert b"google" not in packet and b"hdrgm" not in packet


def test_jpeg_segments_are_named_only_if_dropped(tmp_path, caplog):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(progressive=True, **create_metadata()) + bytes(9))
    restore_one(tmp_path / "a.jpg")
    assert not caplog.text
    (tmp_path / "b.jpg").write_bytes(encode_jpeg(comment="Span 4", extra=b"\xff\xe3\0\6heat"))
    restore_one(tmp_path / "b.jpg")
    assert "without the input's APP3 segment, JPEG comment." in caplog.text


def test_xmp_that_exceeds_a_jpeg_segment_is_named(tmp_path, caplog):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(xmp=create_xmp(f'dji:Log="{"x" * 61_000}">')))
    assert FAKE_DIGEST.encode() in Image.open(restore_one(tmp_path / "a.jpg")).info["xmp"]
    assert "without the input's XMP." in caplog.text


def test_max_cll_is_named(tmp_path, caplog):
    levels = {"max_content_light_level": 1000, "max_pic_average_light_level": 400}
    restore_one(write_tagged_image(tmp_path / "a.heic", 9, 16, content_light_level=levels))
    restore_one(write_png(tmp_path / "a.png", {b"cLLI": struct.pack(">II", 1000, 400)}))
    assert caplog.text.count("without the input's content light level (MaxCLL).") == 2


def test_secondary_heif_images_are_named(tmp_path, caplog):
    images = pillow_heif.from_pillow(Image.new("RGB", (16, 16)))
    images.add_from_pillow(Image.fromarray(create_gradient()))
    images.save(tmp_path / "a.heic", primary_index=1)
    assert pillow_heif.open_heif(restore_one(tmp_path / "a.heic")).size == (64, 48)
    assert "without the input's secondary images." in caplog.text


def test_png_metadata_after_the_pixels_is_preserved(tmp_path):
    Image.fromarray(create_gradient()).save(source := tmp_path / "a.png")
    png, chunk = source.read_bytes(), io.BytesIO()
    PngImagePlugin.putchunk(chunk, b"eXIf", create_metadata(orientation=6)["exif"][6:])
    source.write_bytes(png[:-12] + chunk.getvalue() + png[-12:])
    output = Image.open(restore_one(source))
    assert (output.getexif()[271], output.size) == ("DJI", (48, 64))


@pytest.mark.parametrize("file_format", ["jpg", "png", "tif", "webp", "avif"])
def test_xmp_note_names_the_weights_and_adds_no_exif(tmp_path, file_format):
    (tmp_path / "a.jpg").write_bytes(encode_jpeg())
    output = Image.open(restore_one(tmp_path / "a.jpg", file_format=file_format))
    attributes = read_xmp_attributes(output.info["xmp"])
    assert (f"{{{NOTE_NAMESPACE}}}WeightsDigest", FAKE_DIGEST) in attributes
    assert "exif" not in output.info


def test_note_is_escaped_and_replaces_an_earlier_note():
    packet = add_note(add_note(create_xmp(), {"Model": "first"}), {"Model": '<"a" & \\1>'})
    names, values = zip(*read_xmp_attributes(packet), strict=True)
    assert '<"a" & \\1>' in values and "first" not in values
    assert sum(name.endswith("DigitalSourceType") for name in names) == 1
