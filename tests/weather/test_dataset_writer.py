"""`awr synth`"""

import shutil

import numpy as np
import pytest

from awr_jax.datasets.discovery import find_dataset
from awr_jax.images.rgb import read_rgb
from awr_jax.storage import lock_output_directory
from awr_jax.weather import dataset_writer
from awr_jax.weather_types import WEATHER_TYPES


@pytest.fixture
def run_synth(awr, photos, tmp_path):
    def run(*flags, source=photos, output="out"):
        return awr("synth", source, "-o", tmp_path / output, "--weather", "haze", *flags)

    return run


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


def test_synth_writes_a_labeled_dataset_determined_by_the_seed(awr, photos, tmp_path):
    assert awr("synth", photos, "-o", tmp_path / "all")[0] == 0
    assert awr("synth", photos, "-o", tmp_path / "same", "--weather", "FOG")[0] == 0
    assert awr("synth", photos, "-o", tmp_path / "other", "--weather", "hazy", "--seed", 1)[0] == 0
    pairs = find_dataset(tmp_path / "all", "train").pairs
    assert sorted(pair.weather for pair in pairs) == sorted(WEATHER_TYPES * 6)
    first, same, other = (
        read_rgb(tmp_path / name / "haze/input/0.png") for name in ("all", "same", "other")
    )
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)
    assert np.array_equal(read_rgb(tmp_path / "all/rain/target/0.png"), read_rgb(photos / "0.png"))


@pytest.mark.parametrize("overwrite", [False, True])
def test_interrupted_synth_resumes(run_synth, tmp_path, monkeypatch, overwrite):
    write_rgb = dataset_writer.write_rgb

    def write_or_interrupt(path, pixels):
        if path.parts[-2:] == ("target", "3.png"):
            raise KeyboardInterrupt
        write_rgb(path, pixels)

    assert run_synth(output="expected")[0] == 0
    if overwrite:
        assert run_synth("--seed", 1)[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(dataset_writer, "write_rgb", write_or_interrupt)
        assert run_synth(*["--overwrite"] * overwrite)[0] == 130
    complete_count = len(list((tmp_path / "out/haze/target").iterdir()))
    (tmp_path / "out/haze/target/.partial-0123456789ab-1.png").write_text("left by SIGKILL")

    code, output = run_synth()
    assert code == 0 and f"Wrote {6 - complete_count} pairs" in output and 3 <= complete_count < 6
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "expected")


@pytest.mark.parametrize("change", ["seed", "basic", "photo", "manifest"])
def test_synth_replaces_other_pairs_only_with_overwrite(run_synth, photos, tmp_path, change):
    source = shutil.copytree(photos, tmp_path / "clean")
    assert run_synth(source=source)[0] == 0
    if change == "photo":
        shutil.copy(source / "1.png", source / "0.png")
    if change == "manifest":
        (tmp_path / "out" / dataset_writer.MANIFEST).unlink()
    expected = read_tree(tmp_path / "out")
    flags = {"seed": ["--seed", 1], "basic": ["--basic"]}.get(change, [])
    code, output = run_synth(*flags, source=source)
    assert code == 1 and "--overwrite" in output
    assert read_tree(tmp_path / "out") == expected
    assert "Wrote 6 pairs" in run_synth(*flags, "--overwrite", source=source)[1]


def test_synth_reports_an_unreadable_photo_and_keeps_its_pair(run_synth, photos, tmp_path):
    source = shutil.copytree(photos, tmp_path / "clean")
    assert run_synth(source=source)[0] == 0
    (source / "0.png").write_text("not a photo")
    code, output = run_synth("--overwrite", source=source)
    assert code == 1 and "0.png" in output and "Wrote 5 pairs" in output
    assert len(find_dataset(tmp_path / "out", "train").pairs) == 6


def test_synth_rejects_photos_with_the_same_output_name(run_synth, photos, tmp_path):
    source = shutil.copytree(photos, tmp_path / "clean")
    shutil.copy(source / "0.png", source / "0.jpg")
    code, output = run_synth(source=source)
    assert code == 1 and "2 photos would be written as 0.png" in output


def test_synth_rejects_a_second_writer(run_synth, tmp_path):
    with lock_output_directory(tmp_path / "out"):
        assert "Another awr command" in run_synth()[1]
