import dataclasses

import numpy as np
import pytest
import skimage.data
from scipy import ndimage

from awr_jax.weather import fog_and_lowlight, precipitation_rendering
from awr_jax.weather.examples import synthesize_pair
from awr_jax.weather.hard_negatives import add_fine_structure
from awr_jax.weather.image_ops import to_planes
from awr_jax.weather.overlays import add_overlay
from awr_jax.weather.params import Camera, Darkness, Fog, Layer, Precipitation, Weather
from awr_jax.weather.rendering import add_weather, render_weather
from awr_jax.weather.sampling import WeatherConfig, sample_weather_types
from awr_jax.weather.scene_augmentation import sample_scene
from awr_jax.weather_types import parse_weather_types

PHOTO = skimage.data.coffee()[::4, ::4]


def create_rng(seed=0):
    return np.random.default_rng(seed)


def test_fog_follows_the_scattering_equation():
    rendered = render_weather(
        PHOTO, Weather(0, haze=Fog(near=0.7, far=0.7, airlight=(0.9, 0.8, 0.7)))
    )
    transmission = np.exp(-0.7)
    expected = PHOTO * transmission + 255 * np.array([0.9, 0.8, 0.7]) * (1 - transmission)
    assert np.abs(rendered.degraded - expected).max() < 0.501
    np.testing.assert_array_equal(rendered.target, PHOTO)
    assert rendered.strength == pytest.approx(
        np.sqrt(np.mean((expected - PHOTO) ** 2)) / 255, abs=1e-4
    )


def test_fog_too_dense_to_undo_stays_in_the_target():
    rendered = render_weather(PHOTO, Weather(0, haze=Fog(near=9, far=9, airlight=(0.8, 0.8, 0.8))))
    assert np.unique(rendered.degraded) == np.unique(rendered.target) == 204


def test_what_is_barely_seen_through_fog_is_not_amplified():
    faint = render_weather(PHOTO, Weather(0, haze=Fog(near=3.3, far=3.3, airlight=(0.8, 0.8, 0.8))))
    assert np.ptp(faint.degraded) > 5
    np.testing.assert_array_equal(faint.target, faint.degraded)


def test_fine_haze_turns_the_distance_blue_and_the_target_does_not():
    black = np.zeros((2, 2, 3), np.uint8)
    rendered = render_weather(black, Weather(0, haze=Fog(1, 1, (1, 1, 1), dispersion=0.2)))
    expected = 255 * (1 - np.exp([-0.8, -1, -1.2]))
    np.testing.assert_allclose(rendered.degraded[0, 0], expected, atol=0.501)
    assert not rendered.target.any()


def test_the_color_of_dusk_shifts_across_the_frame_and_stays_in_the_target():
    fog = Fog(1, 1, (1, 1, 1), illuminants=((1, 0.8, 0.6), (0.6, 0.8, 1)))
    rendered = render_weather(np.full((32, 32, 3), 255, np.uint8), Weather(0, haze=fog))
    assert np.ptp(rendered.degraded, (0, 1)).tolist() == [102, 0, 102]
    np.testing.assert_array_equal(rendered.target, rendered.degraded)


def test_dark_regions_are_nearer_than_the_sky():
    scene = np.full((64, 64, 3), 220, np.uint8)
    scene[:, 24:40] = 30

    def measure_depth_gap(silhouette_count):
        fog = Fog(0, 1, (1, 1, 1), depth_noise=0, silhouette_count=silhouette_count)
        depth = np.mean(
            [
                fog_and_lowlight.sample_depth_map(create_rng(n), to_planes(scene), fog)
                for n in range(20)
            ],
            0,
        )
        return depth[:32, np.r_[:16, 48:64]].mean() - depth[:32, 28:36].mean()

    assert measure_depth_gap(0) == pytest.approx(0, abs=0.02)
    assert measure_depth_gap(3) > 0.2


def test_the_lens_and_sharpening_change_the_target_like_the_input():
    fog, camera = Fog(0, 0, (1, 1, 1), mottling=0.05), Camera(vignette=0.5, sharpening=1)
    rendered = render_weather(
        np.full((41, 41, 3), 200, np.uint8), Weather(0, haze=fog, camera=camera)
    )
    np.testing.assert_array_equal(rendered.degraded, rendered.target)
    assert rendered.target[[20, 0], [20, 0], 0].tolist() == pytest.approx([195, 95], abs=7)


def test_a_blunt_streak_is_as_bright_near_its_ends_as_in_its_middle():
    def compute_profile(bluntness):
        streak = Layer(coverage=1, length=40, width=3, angle=0, opacity=1, bluntness=bluntness)
        brightness = precipitation_rendering.render_particle(create_rng(), streak).max(1)
        return brightness[len(brightness) // 2 + np.array([0, 15, 25])]

    assert compute_profile(12) == pytest.approx([1, 1, 0], abs=0.01)
    assert compute_profile(1) == pytest.approx(
        np.exp(-((np.array([0, 15, 25]) / 20) ** 2)), abs=0.03
    )


def test_darkness_cuts_exposure_in_linear_light():
    white = np.full((4, 4, 3), 255, np.uint8)
    assert np.unique(render_weather(white, Weather(0, lowlight=Darkness(0.18))).degraded) == 118


def test_highlights_that_the_photo_compressed_stand_out_in_the_dark():
    gray_and_white = np.array([[[100] * 3, [255] * 3]], np.uint8)
    plain = render_weather(gray_and_white, Weather(0, lowlight=Darkness(0.06))).degraded[0, :, 0]
    rendered = render_weather(gray_and_white, Weather(0, lowlight=Darkness(0.06, headroom=2)))
    assert rendered.degraded[0, :, 0].tolist() == [plain[0], 118]
    np.testing.assert_array_equal(rendered.target, gray_and_white)


def test_a_wrong_black_level_tints_the_shadows_of_the_input_alone():
    black = np.zeros((2, 2, 3), np.uint8)
    rendered = render_weather(
        black, Weather(0, lowlight=Darkness(0.1, black_level=(0, 6e-4, -6e-4)))
    )
    assert rendered.degraded[0, 0].tolist() == [0, 2, 0]
    assert not rendered.target.any()


def test_a_bright_room_keeps_its_exposure_as_a_target_and_a_dim_one_is_lifted():
    def measure_exposure(level, weather_types):
        wall = np.full((32, 32, 3), level, np.uint8)
        return np.mean(
            [
                sample_scene(create_rng(n), wall, 16, weather_types, with_negatives=False)
                for n in range(40)
            ]
        )

    assert measure_exposure(230, ("lowlight",)) == pytest.approx(230, abs=3)
    assert measure_exposure(60, ("haze",)) < 70 < 95 < measure_exposure(60, ("lowlight",))


def test_sparkle_and_softness_move_the_light_of_streaks_and_add_none():
    def render_streaks(**optics):
        layers = (Layer(coverage=0.1, length=60, width=1, angle=0, opacity=0.3, bluntness=16),)
        black = np.zeros((3, 256, 256), np.float32)
        precipitation = Precipitation(layers, **optics)
        effect = precipitation_rendering.create_precipitation_effect(
            create_rng(), (256, 256), precipitation
        )
        return effect.apply(black)[0]

    plain, sparkling, soft = (
        render_streaks(),
        render_streaks(sparkle=0.7),
        render_streaks(softness=0.7),
    )
    assert [sparkling.mean(), soft.mean()] == pytest.approx([plain.mean()] * 2, rel=0.05)
    assert np.abs(np.diff(sparkling, axis=0)).sum() > 2 * np.abs(np.diff(plain, axis=0)).sum()
    assert np.abs(np.diff(soft, axis=1)).sum() < 0.7 * np.abs(np.diff(plain, axis=1)).sum()


def test_lit_areas_keep_their_brightness_at_night():
    scene = np.full((64, 64, 3), 100, np.uint8)
    scene[:, 40:] = 250
    night = render_weather(
        scene, Weather(1, lowlight=Darkness(0.02, highlight_retention=1))
    ).degraded
    assert night[:, :24].mean() < 40
    assert night[:, 48:].max() > 200


def test_a_night_target_keeps_part_of_the_darkness():
    white = np.full((4, 4, 3), 255, np.uint8)
    night = render_weather(white, Weather(0, lowlight=Darkness(0.18**2, residual=0.5)))
    assert np.unique(night.target) == 118


def test_points_are_distributed_as_thresholded_noise():
    points = precipitation_rendering.sample_points(create_rng(), (400, 400), 0.3, 0)
    assert set(np.unique(points)) == {0, 1}
    np.testing.assert_allclose(points.reshape(4, -1).mean(1), 0.3, atol=0.01)


def test_a_layer_is_thresholded_noise_under_a_rotated_blur():
    layer, reference_rng = (
        Layer(coverage=0.1, length=9, width=1.5, angle=0.4, opacity=0.5),
        create_rng(),
    )
    kernel = precipitation_rendering.render_particle(reference_rng, layer)
    density = layer.coverage / float(kernel.sum())
    points = precipitation_rendering.sample_points(reference_rng, (48, 48), density, 0)
    blurred = ndimage.convolve(points.astype(float), kernel, mode="wrap")
    expected = 0.5 * np.roll(blurred, [size // 2 for size in kernel.shape], (0, 1)).clip(0, 1)
    np.testing.assert_allclose(
        precipitation_rendering.render_layer(create_rng(), (48, 48), layer), expected, atol=1e-5
    )

    y, x = np.indices(kernel.shape).reshape(2, -1)
    _, axes = np.linalg.eigh(np.cov(y, x, aweights=kernel.ravel()))
    assert np.arctan(axes[1, 1] / axes[0, 1]) == pytest.approx(0.4, abs=0.02)


@pytest.mark.parametrize("mixture", WeatherConfig().kinds)
@pytest.mark.filterwarnings("error")
def test_any_weather_fits_any_size_and_keeps_the_target(mixture):
    weather_types = parse_weather_types(mixture)
    for seed, (height, width) in enumerate([(1, 1), (1, 40), (37, 2), *[(50, 61)] * 12]):
        clean = PHOTO[:height, :width]
        rendered = add_weather(create_rng(seed), clean, weather_types)
        assert rendered.degraded.shape == clean.shape
        assert rendered.weather_types == weather_types
        np.testing.assert_array_equal(rendered.target, clean)
        np.testing.assert_array_equal(
            rendered.degraded, add_weather(create_rng(seed), clean, weather_types).degraded
        )


@pytest.mark.filterwarnings("error")
def test_only_clear_training_examples_come_through_unchanged():
    config, strengths = WeatherConfig(), {True: [], False: []}
    for seed in range(300):
        rng = create_rng(seed)
        weather_types = sample_weather_types(rng, config)
        rendered = synthesize_pair(rng, PHOTO, 64, weather_types, config)
        strengths[weather_types == ("clear",)].append(rendered.strength)
    assert set(strengths[True]) == {0}
    assert np.median(strengths[False]) > 0.05


def test_weather_types_are_sampled_by_their_frequencies():
    config, rng = WeatherConfig(kinds=("rain", "fog,snow"), shares=(1, 3)), create_rng()
    samples = [sample_weather_types(rng, config) for _ in range(800)]
    assert samples.count(("snow", "haze")) / 800 == pytest.approx(0.75, abs=0.05)


RAIN = Precipitation((Layer(coverage=0.2, length=12, width=1.5, angle=0.2, opacity=0.6),))
MIXED = Weather(3, rain=RAIN, haze=Fog(0.7, 0.7, (0.9, 0.9, 0.9)), lowlight=Darkness(0.1))


@pytest.mark.parametrize(
    ("removed", "remaining"),
    [
        (("rain",), {"rain": None}),
        (("lowlight",), {"lowlight": None}),
        (("rain", "haze"), {"rain": None, "haze": None}),
        (("snow",), {}),
    ],
)
def test_target_keeps_the_weather_that_is_not_removed(removed, remaining):
    rendered = render_weather(PHOTO, MIXED, dict.fromkeys(removed, 1.0))
    expected = render_weather(PHOTO, dataclasses.replace(MIXED, **remaining)).degraded
    np.testing.assert_array_equal(rendered.target, expected)
    np.testing.assert_array_equal(rendered.degraded, render_weather(PHOTO, MIXED).degraded)


def test_partial_removal_interpolates_the_targets():
    none, partial, full = (render_weather(PHOTO, MIXED, {"haze": f}).target for f in (0, 0.25, 1))
    np.testing.assert_allclose(partial, 0.75 * none + 0.25 * full, atol=0.501)


def test_dehazed_target_regains_the_exposure_that_the_fog_shades():
    rendered = render_weather(PHOTO, Weather(0, haze=Fog(0, 0, (1, 1, 1), shade=0.5)))
    np.testing.assert_allclose(rendered.degraded, PHOTO / 2, atol=0.501)
    np.testing.assert_array_equal(rendered.target, PHOTO)


def test_overlay_is_identical_on_both_images_and_leaves_the_rest():
    gray = np.full((64, 64, 3), 128, np.uint8)
    for seed in range(30):
        first, second = add_overlay(create_rng(seed), gray, gray.copy())
        np.testing.assert_array_equal(first, second)
        assert 0.25 < (first == 128).mean() < 1


def test_fine_structure_covers_only_part_of_the_scene():
    gray = np.full((3, 128, 128), 0.5, np.float32)
    for seed in range(30):
        assert (add_fine_structure(create_rng(seed), gray) == gray).mean() > 0.1
