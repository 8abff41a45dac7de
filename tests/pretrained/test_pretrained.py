from pathlib import Path

import numpy as np
import pytest
import skimage.data

from awr_jax import Restorer
from awr_jax.images.rgb import resize_image
from awr_jax.metrics import compute_scores
from awr_jax.priors.parts import make_prior
from awr_jax.priors.prior import unknown_prior
from awr_jax.serialization.weights import PRETRAINED_DIRECTORY
from awr_jax.weather.hard_negatives import sample_document, sample_star_field
from awr_jax.weather.image_ops import to_pixels
from awr_jax.weather.rendering import add_weather
from awr_jax.weather.sampling import WeatherConfig
from awr_jax.weather_types import WEATHER_TYPES, list_detected_weather

# It is not in the training set. One padded shape serves most tests, to compile once.
PHOTO = resize_image(skimage.data.coffee(), 256, 384)


@pytest.fixture(scope="module")
def restorer():
    return Restorer.load()


def degrade_photo(weather_type):
    config = WeatherConfig(realistic=False)
    return add_weather(np.random.default_rng(0), PHOTO, (weather_type,), config).degraded


def compute_psnr(image, target):
    return compute_scores(image, target).psnr


def compute_gain(restored, image, target):
    return compute_psnr(restored, target) - compute_psnr(image, target)


def test_weights_fit_the_wheel():
    files = [path for path in Path(PRETRAINED_DIRECTORY).rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 20e6


@pytest.mark.parametrize("weather_type", WEATHER_TYPES)
def test_each_weather_type_is_perceived_and_reduced(restorer, weather_type):
    image = degrade_photo(weather_type)
    restoration = restorer.restore(image)
    assert list_detected_weather(restoration.probabilities) == (weather_type,)
    assert compute_gain(restoration.pixels, image, PHOTO) > 6


@pytest.mark.parametrize("weather", ["rain", "rain,haze"])
def test_the_prior_selects_what_to_remove_from_rain_in_fog(restorer, weather):
    config, removal = WeatherConfig(realistic=False), dict.fromkeys(weather.split(","), 1.0)
    image, target, *_ = add_weather(
        np.random.default_rng(0), PHOTO, ("rain", "haze"), config, removal
    )
    assert compute_gain(restorer(image, weather=weather), image, target) > 8


@pytest.mark.parametrize(("weather_type", "weather"), [("lowlight", "rain"), ("haze", "clear")])
def test_weather_that_the_prior_omits_is_kept(restorer, weather_type, weather):
    image = degrade_photo(weather_type)
    assert compute_psnr(restorer(image, weather=weather), image) > 40


@pytest.mark.parametrize("weather_type", ["rain", "snow", "haze"])
def test_weather_is_removed_from_a_dark_image_that_stays_dark(restorer, weather_type):
    weather_types, config = (weather_type, "lowlight"), WeatherConfig(realistic=False)
    rng, gains = np.random.default_rng(0), []
    for _ in range(4):
        image, target, *_ = add_weather(rng, PHOTO, weather_types, config, {weather_type: 1.0})
        gains.append(compute_gain(restorer(image, weather=weather_type), image, target))
    assert min(gains) > 0  # The weights miss some dim snow, but must never brighten it.
    assert np.mean(gains) > 3


def test_a_letterboxed_image_is_dehazed_and_keeps_its_bars(restorer):
    image, bars = degrade_photo("haze"), ((28, 28), (0, 0), (0, 0))
    np.testing.assert_array_equal(restorer(np.pad(image, bars)), np.pad(restorer(image), bars))


def test_bars_may_appear_during_a_video(restorer):
    frame, stream = resize_image(degrade_photo("haze"), 256, 516), restorer.stream()
    stream(frame, 0.0)
    frame[:, :4] = 0
    assert np.abs(stream(frame, 0.04).astype(int) - frame).mean() > 20


def test_perception_supplies_the_prior_unless_the_weather_is_given(restorer):
    image = degrade_photo("haze")
    tags_only = make_prior(768, tags=restorer.weights.prior_for("clear").instruction)
    assert restorer.restore(image, tags_only).probabilities == restorer.perceive(image)
    for prior in (restorer.weights.prior_for("rain"), unknown_prior()):
        assert restorer.restore(image, prior).probabilities is None


def test_images_without_weather_are_preserved(restorer):
    generated = [
        to_pixels(sample(np.random.default_rng(0), 384))[:256]
        for sample in (sample_star_field, sample_document)
    ]
    for image in (PHOTO, *generated):
        assert compute_psnr(restorer(image), image) > 35


@pytest.mark.parametrize(
    "color",
    [(128, 128, 128), (200, 30, 30), (27, 27, 27), (30, 2, 2), (1, 31, 2), (2, 2, 30), (3, 3, 3)],
)
def test_a_flat_image_keeps_its_color(restorer, color):
    image = np.full(PHOTO.shape, color, np.uint8)
    assert np.abs(restorer(image).astype(int) - image).max() <= 10


def test_dehazing_does_not_depend_on_image_size_or_tile_size(restorer):
    hazy, tiled = degrade_photo("haze"), Restorer(restorer.weights, tile=384)
    at_limit, above_limit, large = (resize_image(hazy, 256, width) for width in (512, 516, 1000))
    expected = restorer(at_limit).astype(int)
    assert np.abs(expected - at_limit).mean() > 20
    for image, tolerance in ((above_limit, 2), (large, 5)):
        assert np.abs(resize_image(tiled(image), 256, 512) - expected).mean() < tolerance
    assert compute_psnr(tiled(above_limit), restorer(above_limit)) > 45


def test_haze_alone_takes_one_pass_and_continues_the_tiled_result(restorer):
    image, passes = resize_image(degrade_photo("haze"), 256, 1000), []
    counting = Restorer(restorer.weights, tile=384)
    counting.on_tile = lambda: passes.append(None)

    def restore_with_rain(fraction):
        fractions = {"rain": fraction, "snow": 0.0, "haze": 1.0, "lowlight": 0.0}
        return counting.restore(image, choose_fractions=lambda _: fractions).pixels.astype(int)

    without_tiles = restore_with_rain(0.0)
    assert len(passes) == 1
    assert np.abs(restore_with_rain(0.005) - without_tiles).mean() < 0.5
    assert len(passes) > 3
