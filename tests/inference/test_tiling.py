import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from awr_jax.inference import global_context, tiling
from awr_jax.inference.global_context import PassWeights
from awr_jax.weather_types import WEATHER_TYPES

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def blend_bands(tiles, outputs):
    ranges, bands = zip(*tiling.blend_tiles(tiles, outputs), strict=True)
    assert [rows.stop for rows in ranges] == np.cumsum(list(map(len, bands))).tolist()
    return np.concatenate(bands)


@seeded
@given(st.integers(1, 30_000), st.integers(64, 3000))
def test_spans_cover_an_axis_within_the_tile(size, tile):
    window, spans = tiling.split_axis(size, tile)
    assert window <= tile
    assert (spans[0].start, spans[-1].stop) == (0, size)
    assert all(
        span.start % 32 == 0 and span.overlap_before < span.stop - span.start <= window
        for span in spans
    )
    for earlier, later in itertools.pairwise(spans):
        assert earlier.stop - later.start == earlier.overlap_after == later.overlap_before > 0


@seeded
@given(
    st.integers(1, 700),
    st.integers(1, 700),
    st.integers(64, 400),
    st.sampled_from([np.uint8, np.uint16]),
)
def test_blending_unchanged_tiles_returns_the_image(height, width, tile, dtype):
    image = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, (height, width, 3), dtype)
    shape, tiles = tiling.split_into_tiles(height, width, tile)
    outputs = (tiling.pad_to(image[rows.slice, columns.slice], shape) for rows, columns in tiles)
    np.testing.assert_array_equal(blend_bands(tiles, outputs), image)


def test_tiles_that_disagree_are_faded_into_each_other():
    shape, tiles = tiling.split_into_tiles(600, 600, 256)
    outputs = (np.full((*shape, 3), 64 * (index % 3), np.uint8) for index in range(len(tiles)))
    joined = blend_bands(tiles, outputs).astype(int)
    assert max(np.abs(np.diff(joined, axis=axis)).max() for axis in (0, 1)) <= 2


def test_large_photos_of_any_size_use_few_shapes():
    sizes = np.random.default_rng(0).integers(1300, 9000, (200, 2))
    assert len({tiling.split_into_tiles(height, width, 1280)[0] for height, width in sizes}) <= 9


def downscale_image(image, tile):
    shape, tiles = tiling.split_into_tiles(*image.shape[:2], tile)
    return sum(
        global_context.downscale_tile(
            jnp.asarray(tiling.pad_to(image[span[0].slice, span[1].slice], shape)),
            None,
            global_context.get_placement(span, *image.shape[:2]),
        )
        for span in tiles
    )


def test_the_downscaled_image_does_not_depend_on_the_tiles():
    image = np.random.default_rng(0).random((500, 700, 3), np.float32)
    one, many = (global_context.normalize_sums(downscale_image(image, tile)) for tile in (768, 384))
    np.testing.assert_allclose(one, many, atol=1e-4)
    height, width = global_context.get_downscaled_size(500, 700)
    assert abs(one[:height, :width].mean() - image.mean()) < 1e-3


def match_tone(image, target, weights):
    tone = global_context.fit_tone_map(downscale_image(image, 768), target, weights)
    (tile,) = tiling.split_into_tiles(*image.shape[:2], 768)[1]
    placement = global_context.get_placement(tile, *image.shape[:2])
    return global_context.apply_tone_map(image, tone, placement)


@pytest.mark.parametrize("tile_weight", [0.0, 1.0])
def test_a_change_of_tone_in_the_downscaled_image_reaches_the_full_image(tile_weight):
    blocks = np.random.default_rng(0).random((64, 96, 3), np.float32)
    image = blocks.repeat(8, 0).repeat(8, 1)
    target = 0.5 * global_context.normalize_sums(downscale_image(image, 768)) + 0.2
    actual = match_tone(image, target, PassWeights(tile_weight))
    np.testing.assert_allclose(actual, 0.5 * image + 0.2, atol=0.01)


def test_a_slight_change_of_tone_in_the_downscaled_image_is_attenuated():
    image = np.random.default_rng(0).random((512, 768, 3), np.float32)
    target = global_context.normalize_sums(downscale_image(image, 768)) + 0.005
    np.testing.assert_allclose(match_tone(image, target, PassWeights()), image, atol=0.001)


def test_without_tiles_an_image_of_the_view_size_becomes_its_target():
    image, target = np.random.default_rng(0).random((2, 512, 512, 3), np.float32)
    np.testing.assert_allclose(match_tone(image, target, PassWeights(0.0, 0.5)), target, atol=1e-4)


@pytest.mark.parametrize(
    ("fractions", "expected"),
    [
        ({"haze": 0.5}, (0, 0.5)),
        ({"haze": 1, "snow": 0.125}, (0.5, 1)),
        ({"haze": 1, "rain": 1}, (1, 1)),
        ({"rain": 0.01}, (1, 0)),
        ({"lowlight": 1}, (1, 1)),
    ],
)
def test_only_the_passes_that_the_weather_needs_have_weight(fractions, expected):
    assert global_context.get_pass_weights(dict.fromkeys(WEATHER_TYPES, 0) | fractions) == expected
