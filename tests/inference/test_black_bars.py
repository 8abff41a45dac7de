import numpy as np
import pytest
import skimage.data

from awr_jax.images.rgb import jpeg_round_trip
from awr_jax.inference.black_bars import find_picture

PHOTO = skimage.data.coffee()[::2, ::2]
HAZY = PHOTO // 2 + 100


@pytest.mark.parametrize("bars", [((20, 21), (0, 0)), ((0, 0), (150, 150)), ((1, 0), (9, 2))])
@pytest.mark.parametrize("white", [np.uint8(255), np.uint16(65535), np.float32(1)])
def test_bars_are_cropped_in_every_dtype(bars, white):
    picture = (HAZY / 255 * white).astype(white.dtype)
    image = np.pad(picture, (*bars, (0, 0)))
    np.testing.assert_array_equal(image[find_picture(image)], picture)


def test_compressed_bars_are_found():
    image = jpeg_round_trip(np.pad(HAZY, ((24, 24), (0, 0), (0, 0))), 60)
    assert find_picture(image) == (slice(24, 224), slice(0, 300))


@pytest.mark.parametrize(
    "image",
    [
        HAZY,
        PHOTO // 20,
        np.zeros_like(PHOTO),
        np.uint8(HAZY * np.linspace(0, 1, 200)[:, None, None]),
        skimage.data.hubble_deep_field(),
        *(HAZY[:size, :size] for size in range(1, 6)),
    ],
)
def test_an_image_without_bars_is_not_cropped(image):
    assert image[find_picture(image)].shape == image.shape
