"""The stored list of a run's images, and the signature that invalidates it."""

import dataclasses
import os
import shutil

import pytest
from etils import epath

from awr_jax.datasets.discovery import find_dataset
from awr_jax.input_pipeline.data_index import (
    IndexEntry,
    compute_signature,
    read_index,
    write_index,
)
from awr_jax.input_pipeline.sources import index_datasets
from awr_jax.input_pipeline.tfds_source import RecordPath


@pytest.fixture
def data_directory(pairs, tmp_path):
    directory = shutil.copytree(pairs, tmp_path / "haze")
    (directory / "list.csv").write_text("input/0.png,target/0.png\n")
    return directory


def test_index_round_trips_only_under_its_signature(pairs, photos, tmp_path):
    datasets = [find_dataset(directory, "train") for directory in (pairs, photos)]
    index, path = index_datasets(datasets, None, 0.3), epath.Path(tmp_path / "index.jsonl")
    assert {*index.sources[0], *index.sources[1], *index.validation} == {
        *datasets[0].pairs,
        *datasets[1].clean,
    }
    assert read_index(path, "a") is None
    write_index(path, dataclasses.replace(index, signature="a"))
    assert read_index(path, "a") == index
    assert read_index(path, "b") is None
    path.write_bytes(path.read_bytes()[:-20])
    assert read_index(path, "a") is None


def test_tfds_record_paths_round_trip():
    path = RecordPath("rain:1.0.0", "train%5B:10%25%5D", "3", "image", "a b.png")
    restored = IndexEntry.from_item(path, "").to_item()
    assert isinstance(restored, RecordPath) and restored.parts == path.parts


def replace_preserving_size_and_mtime(path):
    stat = path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # The clock's resolution is coarse.
        path.write_bytes(path.read_bytes()[::-1])
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


@pytest.mark.parametrize(
    ("location", "change"),
    [
        ("", replace_preserving_size_and_mtime),
        ("", lambda path: path.unlink()),
        ("", lambda path: path.rename(path.with_name("renamed.png"))),
        ("", lambda path: shutil.copy(path, path.with_name("added.PNG"))),
        ("list.csv", replace_preserving_size_and_mtime),
    ],
)
def test_signature_detects_changed_images(location, change, data_directory):
    locations = [str(data_directory / location)]
    signature = compute_signature(locations, [0.05])
    (data_directory / "notes.txt").write_text("not an image")
    assert compute_signature(locations, [0.05]) == signature != compute_signature(locations, [0.1])
    change(data_directory / "input/0.png")
    assert compute_signature(locations, [0.05]) != signature


def test_signature_follows_symbolic_links_without_looping(data_directory, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links/data").symlink_to(data_directory)
    (data_directory / "cycle").symlink_to(tmp_path / "links")
    signature = compute_signature([str(tmp_path / "links")], None)
    (data_directory / "input/0.png").unlink()
    assert compute_signature([str(tmp_path / "links")], None) != signature
