import dataclasses

import jax
import numpy as np
import pytest
import skimage.data

from awr_jax import Restorer
from awr_jax.errors import UserError
from awr_jax.images.rgb import write_rgb
from awr_jax.inference import engine
from awr_jax.inference.forward import History
from awr_jax.priors.prior import unknown_prior
from awr_jax.serialization.weights import load_weights
from tests.assertions import assert_close
from tests.test_stored_formats import FIXTURES

PHOTO = skimage.data.coffee()
SMALL, TILED = (50, 60), (40, 600)


@pytest.fixture(scope="module")
def restorer():
    return Restorer.load(FIXTURES / "export", tile=256)


def crop_photo(shape):
    return np.ascontiguousarray(PHOTO[: shape[0], : shape[1]])


@pytest.mark.parametrize("shape", [(1, 1), (7, 64), (3, 1500)])
def test_output_has_the_input_shape(restorer, shape):
    image = np.resize(PHOTO, (*shape, 3))
    restored = restorer(image)
    assert (restored.shape, restored.dtype) == (image.shape, np.uint8)
    assert restored.flags.writeable


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1), (np.float64, 1)])
def test_every_dtype_gives_the_same_image(restorer, dtype, white):
    image = crop_photo(SMALL)
    restored = restorer((image * (white / 255)).astype(dtype))
    assert restored.dtype == dtype
    assert np.abs(restored / white * 255 - restorer(image)).max() < 0.51


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros(8, np.uint8), "shape"),
        (np.zeros((3, 8, 8), np.uint8), "shape"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (np.zeros((8, 8, 3), np.int64), "int64"),
        (np.full((8, 8, 3), 255.0), r"\[0, 1\].*255"),
        (np.full((8, 8, 3), np.nan), "NaN"),
    ],
)
def test_invalid_images_are_refused(restorer, image, cause):
    with pytest.raises(UserError, match=cause):
        restorer(image)


def test_batches_lists_paths_and_gray_images_match_single_rgb_images(restorer, tmp_path):
    image = crop_photo(SMALL)
    write_rgb(tmp_path / "photo.png", image)
    expected = np.stack([restorer(image), restorer(image[::-1])])
    np.testing.assert_array_equal(restorer(np.stack([image, image[::-1]])), expected)
    np.testing.assert_array_equal(restorer([tmp_path / "photo.png", image[::-1]]), expected)
    luma = restorer(image[..., [1, 1, 1]]) @ (0.299, 0.587, 0.114)
    for gray in (image[..., 1], image[..., 1:2]):
        actual = restorer(gray)
        assert (actual.shape, actual.dtype) == (gray.shape, np.uint8)
        np.testing.assert_allclose(actual.reshape(SMALL), luma, atol=0.501)


def test_amount_blends_the_result_with_the_input(restorer):
    image = crop_photo(SMALL)
    np.testing.assert_array_equal(restorer(image, amount=0), image)
    expected = 0.25 * restorer(image) + 0.75 * image
    np.testing.assert_allclose(restorer(image, amount=0.25), expected, atol=0.501)
    with pytest.raises(UserError, match=r"amount .* 1\.5"):
        restorer(image, amount=1.5)


@pytest.mark.parametrize("shape", [SMALL, TILED])
def test_masked_pixels_are_unchanged_and_affect_no_others(restorer, shape):
    mask = np.zeros(shape, bool)
    mask[5:, : shape[1] // 3] = True
    black, white = (np.where(mask[..., None], crop_photo(shape), np.uint8(v)) for v in (0, 255))
    first, second = restorer(black, mask=mask), restorer(white, mask=mask)
    np.testing.assert_array_equal(first[mask], second[mask])
    assert (first[~mask] == 0).all() and (second[~mask] == 255).all()
    assert (first != black).any()
    np.testing.assert_array_equal(restorer(white, mask=mask & False), white)


def test_windowed_restoration_from_disk_equals_restoration_in_memory(restorer, monkeypatch):
    image = crop_photo(TILED)
    expected = restorer(image, amount=0.5)
    monkeypatch.setattr(engine, "_MAX_PIXELS_IN_MEMORY", 0)
    _, bands = restorer.restore_windows(lambda *key: (image[key], None), *TILED, amount=0.5)
    actual = np.zeros_like(image)
    for rows, band in bands:
        actual[rows] = band
    np.testing.assert_array_equal(actual, expected)


def test_tiled_result_continues_the_single_pass_result(restorer):
    image = crop_photo((40, 513))
    single_pass, tiled = restorer(image[:, :512]).astype(int), restorer(image)[:, :512]
    assert np.abs(single_pass - image[:, :512]).mean() > 10
    assert np.abs(tiled - single_pass).mean() < 1


def test_on_tile_can_abort_a_restoration(restorer):
    aborting = Restorer(restorer.weights)
    aborting.on_tile = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        aborting(PHOTO)


@pytest.mark.parametrize("shape", [SMALL, TILED])
def test_history_is_blended_into_the_statistics(restorer, shape):
    image = crop_photo(shape)
    expected, _, statistics = restorer.restore(image)
    shifted = jax.tree.map(lambda values: values + 100, statistics)

    def restore_after(previous, weight):
        return restorer.restore(image, history=History(previous, weight, weight))

    def measure_change(previous, weight):
        return np.abs(restore_after(previous, weight).pixels.astype(int) - expected).max()

    assert measure_change(statistics, 0.9) <= 1
    assert measure_change(shifted, 0.0) <= 1
    assert measure_change(shifted, 0.9) > 1
    assert_close(restore_after(shifted, 1.0).statistics, shifted)


def test_options_that_the_weights_do_not_support_are_refused(restorer):
    without_priors = dataclasses.replace(restorer.weights, text_encoder=None)
    with pytest.raises(UserError, match="without priors"):
        Restorer(without_priors)(PHOTO, weather="rain")
    with pytest.raises(UserError, match="512"):
        restorer(PHOTO, prior=unknown_prior(512))
    with pytest.raises(UserError, match=r"strength.*2"):
        Restorer(restorer.weights, strength=2)
    with pytest.raises(UserError, match="not an export"):
        load_weights(FIXTURES / "workdir/checkpoints")
