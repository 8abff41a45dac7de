"""Examples, batches and held-out scenes."""

import contextlib
import dataclasses
import itertools
import shutil
import threading
import types

import grain
import jax
import numpy as np
import pytest

from awr_jax.datasets.discovery import find_dataset
from awr_jax.datasets.pairs import Pair
from awr_jax.images.rgb import write_rgb
from awr_jax.input_pipeline import prefetch
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.loader import create_batch_dataset, create_example_dataset
from awr_jax.input_pipeline.sources import prepare_data, split_validation
from awr_jax.input_pipeline.transforms import ExampleTransform
from awr_jax.serialization.checkpoint_reader import hash_arrays

CONFIG = DataConfig(crop=16, loss_crops=(8,), priors="bank", validation_share=0)


def create_examples(directories, config=CONFIG, order=0, synthesis=0):
    data = prepare_data(config, [find_dataset(directory, "train") for directory in directories])
    return create_example_dataset(data.sources, ExampleTransform(config, 768), order, synthesis)


def take_batches(examples, steps):
    return list(itertools.islice(create_batch_dataset(examples, 4, steps.start), len(steps)))


def write_pairs(directory, images):
    """Each target is its input's negative."""
    for index, image in enumerate(images):
        write_rgb(directory / f"input/{index}.png", image)
        write_rgb(directory / f"target/{index}.png", 255 - image)
    return directory


def create_flat_images(levels):
    return [np.full((16, 16, 3), level, np.uint8) for level in levels]


def read_levels(examples, count):
    return [int(examples[index].crops[0].degraded[0, 0, 0]) for index in range(count)]


def test_a_batch_is_a_function_of_the_seed_and_the_step(photos, pairs):
    def hash_batches(steps, **seeds):
        return [
            hash_arrays(batch)
            for batch in take_batches(create_examples([photos, pairs], **seeds), steps)
        ]

    first = hash_batches(range(5))
    assert hash_batches(range(3, 5)) == first[3:]
    assert len({batch["key"] for batch in first}) == 5
    assert hash_batches(range(1), order=1) != first[:1] != hash_batches(range(1), synthesis=1)


def test_each_host_loads_only_its_local_rows(photos, monkeypatch):
    examples, calls = create_examples([photos]), []
    (global_batch,) = take_batches(examples, range(2, 3))
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    (local_batch,) = take_batches(
        examples.map(lambda example: calls.append(1) or example), range(2, 3)
    )
    assert len(calls) == 2
    assert hash_arrays(local_batch) == hash_arrays(
        jax.tree.map(lambda leaf: leaf[2:], global_batch)
    )


def test_the_order_and_the_draws_have_separate_seeds(tmp_path):
    directories = [write_pairs(tmp_path, create_flat_images(range(7)))]
    baseline, reordered, redrawn = (
        create_examples(directories),
        create_examples(directories, order=1),
        create_examples(directories, synthesis=1),
    )
    order = read_levels(baseline, 14)
    assert sorted(order[:7]) == sorted(order[7:]) == list(range(7)) and order[:7] != order[7:]
    assert read_levels(redrawn, 14) == order != read_levels(reordered, 14)
    assert tuple(reordered[3].key) == tuple(baseline[3].key) != tuple(redrawn[3].key)


def test_crops_flips_and_loss_crops_stay_aligned(tmp_path):
    row, column = np.mgrid[:40, :50]
    examples = create_examples(
        [write_pairs(tmp_path, [np.dstack([row, column, row]).astype(np.uint8)])]
    )
    orientations, corners = set(), set()
    for index in range(80):
        large, small = examples[index].crops
        for crop in (large, small):
            np.testing.assert_array_equal(crop.target, 255 - crop.degraded)
        windows = np.lib.stride_tricks.sliding_window_view(large.degraded, (8, 8, 3))
        assert (windows == small.degraded).all((-1, -2, -3)).sum() == 1
        coordinates = large.degraded[..., :2].astype(int)
        orientations.add(
            (*(coordinates[1, 0] - coordinates[0, 0]), *(coordinates[0, 1] - coordinates[0, 0]))
        )
        corners.add(tuple(coordinates.min((0, 1))))
    assert len(orientations) == 8 and len(corners) > 60


def test_sources_mix_by_weight_or_by_size(tmp_path):
    directories = [
        write_pairs(tmp_path / "a", create_flat_images([0, 1])),
        write_pairs(tmp_path / "b", create_flat_images(range(100, 106))),
    ]
    for weights, fraction in (((), 0.25), ((3.0, 1.0), 0.75)):
        drawn = read_levels(
            create_examples(directories, dataclasses.replace(CONFIG, weights=weights)), 200
        )
        assert np.mean(np.array(drawn) < 100) == pytest.approx(fraction, abs=0.01)


def test_whole_scenes_are_held_out_whatever_their_order():
    items = tuple(Pair(f"{s}-{v}", None, None, f"scene{s}", None) for s in range(20) for v in "ab")
    training_items, validation_items = split_validation(items, 0.1)
    assert len(validation_items) == 4 and len(training_items) == 36
    assert not {pair.scene for pair in training_items} & {pair.scene for pair in validation_items}
    assert set(split_validation(items[::-1], 0.1)[1]) == set(validation_items)


def test_the_digest_follows_the_content_and_not_the_path(pairs, tmp_path):
    def compute_digest(directory):
        return prepare_data(CONFIG, [find_dataset(directory, "train")]).digest

    moved = shutil.copytree(pairs, tmp_path / "haze")
    assert compute_digest(moved) == compute_digest(pairs)
    write_rgb(next((moved / "input").iterdir()), np.zeros((48, 56, 3), np.uint8))
    assert compute_digest(moved) != compute_digest(pairs)


def test_prefetcher_counts_only_the_wait_after_the_step_has_finished(monkeypatch):
    batches = grain.MapDataset.range(3).map(lambda index: np.full(2, index)).to_iter_dataset()
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    clock = itertools.count(10)  # Each reading is one second later.
    monkeypatch.setattr(prefetch, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with contextlib.closing(prefetch.BatchPrefetcher(batches, sharding)) as prefetcher:
        assert prefetcher.peek()[0] == next(prefetcher)[0] == 0

        step_finished = threading.Event()
        prefetcher.track_step(types.SimpleNamespace(block_until_ready=step_finished.wait))
        try:
            assert next(prefetcher)[0] == 1 and prefetcher.wait_seconds == 0
        finally:
            step_finished.set()
        prefetcher._step_end_time.result()
        assert next(prefetcher)[0] == 2 and prefetcher.wait_seconds == 1
