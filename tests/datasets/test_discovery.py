import argparse
import pickle
import random
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from awr_jax.cli import data_flags
from awr_jax.datasets.discovery import find_dataset, pair_directories
from awr_jax.datasets.file_matching import match_outputs
from awr_jax.datasets.pairs import find_shared_scenes, read_pair
from awr_jax.errors import UserError
from awr_jax.images.rgb import resize_image

# Each dataset's weather label, then path patterns for an input, its target and other files.
LAYOUTS = {
    "Rain100H-test": "rain rainy/rain-00{}.png norain-00{}.png",
    "Rain100H-train": "rain rain-{}.png norain-{}.png rainstreak-{}.png rainregion-{}.png",
    "Rain200H": "rain rain/X2/norain-{}x2.png norain/norain-{}.png",
    "Rain200L": "rain rain/norain-{}.png norain/norain-{}.png",
    "Rain13K": "rain input/{}.jpg target/{}.jpg",
    "AllWeather": "None input/{}_rain.png gt/{}_rain.png",
    "RESIDE-6K": "haze hazy/{}.jpg GT/{}.jpg",
    "OTS": "haze haze/000{}_0.8_0.2.jpg clear/000{}.png",
    "ITS": "haze hazy/{}_1_0.90179.png clear/{}.png trans/{}_1.png",
    "Snow100K": "snow synthetic/city_read_{}.jpg gt/city_read_{}.jpg mask/city_read_{}.jpg",
    "CSD": "snow Snow/{}.tif Gt/{}.jpg",
    "Outdoor-Rain": "rain in/im_00{}_s85_a05.png gt/im_00{}.png",
    "RainDrop": "None data/{}_rain.png gt/{}_clean.png",
    "LOL": "lowlight low/{}.png high/{}.png",
    "O-HAZE": "haze hazy/0{}_outdoor_hazy.jpg GT/0{}_outdoor_GT.JPG",
    "flat": "haze 0{}_outdoor_hazy.jpg 0{}_outdoor_GT.JPG",
    "DA-CLIP": "lowlight low-light/LQ/{}.png low-light/GT/{}.png",
    "nested": "snow input/snow/{}.png target/snow/{}.png",
}


def create_image(key, size=(12, 12)):
    rng = np.random.default_rng(zlib.crc32(str(key).encode()))
    return resize_image(rng.integers(256, size=(4, 4, 3), dtype=np.uint8), *size)


def write_images(directory, *names, key=None, size=(12, 12)):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(create_image(key or name, size)).save(directory / name)
    return directory


def list_targets(dataset, directory):
    return {pair.name: pair.target.relative_to(directory).as_posix() for pair in dataset.pairs}


@pytest.mark.parametrize("name", LAYOUTS)
def test_public_layouts_are_paired_and_labeled(tmp_path, name):
    weather, *patterns = LAYOUTS[name].split()
    numbers = (1, 2, 10, 11)
    directory = write_images(
        tmp_path / name, *(pattern.format(n) for pattern in patterns for n in numbers)
    )
    dataset = find_dataset(directory, "train")
    assert list_targets(dataset, directory) == {
        patterns[0].format(n): patterns[1].format(n) for n in numbers
    }
    assert {str(pair.weather) for pair in dataset.pairs} == {weather}
    assert "4 pairs of 4 scenes" in dataset.description
    assert pickle.loads(pickle.dumps(dataset)) == dataset


def test_sots_is_many_to_one_and_center_cropped(tmp_path):
    write_images(tmp_path, "clear/1400.png", "clear/1401.png", size=(32, 36))
    write_images(tmp_path, "hazy/1400_1.png", "hazy/1400_10.png", size=(12, 16))
    first, second = find_dataset(tmp_path, "test").pairs
    assert first.scene == second.scene
    np.testing.assert_array_equal(
        read_pair(first)[1], create_image("clear/1400.png", (32, 36))[10:-10, 10:-10]
    )
    write_images(tmp_path, "hazy/1400_1.png", size=(13, 16))
    with pytest.raises(UserError, match=r"1400_1.png is 16×13"):
        read_pair(first)


def test_synthetic_datasets_are_labeled_and_share_scenes(tmp_path):
    for weather_type in ("rain", "clear", "lowlight"):
        for name in ("a b", "rain-1"):
            write_images(tmp_path, f"{weather_type}/input/{name}.png")
            write_images(tmp_path, f"{weather_type}/target/{name}.png", key=name)
    pairs = find_dataset(tmp_path, "test").pairs
    assert [pair.weather for pair in pairs] == [pair.name.split("/")[0] for pair in pairs]
    assert (len(pairs), len({pair.scene for pair in pairs})) == (6, 2)
    assert {pair.weather for pair in find_dataset(tmp_path / "clear", "test").pairs} == {"clear"}


@pytest.mark.parametrize(
    "splits", [("train", "test"), ("our485", "eval15"), ("ITS_train", "Test_a")]
)
def test_purpose_selects_the_split(tmp_path, splits):
    write_images(
        tmp_path, *(f"{s}/{role}/1.png" for s in (*splits, "val") for role in ("low", "high"))
    )
    for purpose, split in zip(("train", "test"), splits, strict=True):
        assert [pair.name for pair in find_dataset(tmp_path, purpose).pairs] == [
            f"{split}/low/1.png"
        ]
    assert f"test split {tmp_path / splits[1]}" in find_dataset(tmp_path, "train").description
    assert find_dataset(tmp_path / splits[1], "train").pairs


def test_clean_photos_allow_arbitrary_names(tmp_path):
    names = ["a/rain-forest.jpg", "b/1.png", "clean_0.png", "data/2.png"]
    dataset = find_dataset(write_images(tmp_path, *names, "test/3.png"), "train")
    assert not dataset.pairs
    assert [path.relative_to(tmp_path).as_posix() for path in dataset.clean] == names


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "no images"),
        ("hazy/1.png", "hazy/1.png"),
        ("rain-1.png", "rain-1.png"),
        ("a/input/1.png a/gt/1.png b/input/2.png", "b/input/2.png"),
        ("input/1.png input/2.png gt/1.png", "input/2.png"),
        ("input/1.png gt/1.png gt/2.png", "gt/2.png"),
        ("input/a.png input/a_1.png gt/a.png", "input/a_1.png"),
        ("input/a.png gt/b.png", "gt/b.png"),
        ("input/1.tif gt/1.png gt/1.jpg", "gt/1.jpg"),
        ("input/1.png gt/1.png clean/1.png", "More than one directory"),
        ("murky/1.png gt/1.png", "murky"),
        ("A/1.png A/2.png B/1.png B/2.png", "--input and --target"),
        ("test/input/1.png test/gt/1.png", "nothing to train on"),
    ],
)
def test_ambiguous_or_partial_pairing_is_rejected(tmp_path, names, message):
    with pytest.raises(UserError, match=message):
        find_dataset(write_images(tmp_path, *names.split()), "train")


def test_input_directory_is_not_treated_as_clean_photos(tmp_path):
    with pytest.raises(UserError, match="no targets"):
        find_dataset(write_images(tmp_path, "hazy/1.png") / "hazy", "train")


def test_input_and_target_directories_can_be_nested(tmp_path):
    write_images(tmp_path, "wet/rain-1.png", "norain-1.png", "rainstreak-1.png")
    assert list_targets(pair_directories(tmp_path / "wet", tmp_path), tmp_path) == {
        "rain-1.png": "norain-1.png"
    }


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    stems=st.sets(st.text("ab1_ -é", min_size=1, max_size=5), min_size=2, max_size=8),
    seed=st.integers(),
)
def test_pairing_matches_names_and_detects_missing_targets(stems, seed):
    choose = random.Random(seed).choice
    expected = {
        stem + choose([".png", ".JPG"]): f"b/{stem}{choose(['.png', '.tif'])}"
        for stem in sorted(stems)
    }
    with tempfile.TemporaryDirectory() as name:
        directory = write_images(
            Path(name), *(f"a/{name}" for name in expected), *expected.values()
        )
        assert (
            list_targets(pair_directories(directory / "a", directory / "b"), directory) == expected
        )
        (directory / choose(sorted(expected.values()))).unlink()
        with pytest.raises(UserError, match="no target"):
            pair_directories(directory / "a", directory / "b")


@pytest.mark.parametrize(
    "text",
    [
        "x/a 1.png,y/a.png,Fog\nx/b.png,y/a.png\n",
        '\ufeffWeather;Input;Target\r\nhazy;"x\\a 1.png";y\\a.png\r\n;;\r\n;x/b.png;y/a.png',
        "# a note\ninput\ttarget\tweather\nx/a 1.png\ty/a.png\thaze\n\nx/b.png\ty/a.png\t\n",
        '"x/a 1.png" y/a.png haze\nx/b.png  y/a.png\n',
    ],
)
def test_pair_list_accepts_common_dialects(tmp_path, text):
    write_images(tmp_path, "x/a 1.png", "x/b.png", "y/a.png")
    (tmp_path / "list.csv").write_bytes(text.encode())
    pairs = find_dataset(tmp_path / "list.csv", "train").pairs
    assert [(pair.name, pair.weather) for pair in pairs] == [
        ("x/a 1.png", "haze"),
        ("x/b.png", None),
    ]
    assert pairs[0].scene == pairs[1].scene


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("c.png,b.png", "c.png does not"),
        ("b.png,a.png,hail", "hail"),
        ("b.png,a.png,rain,a note", "a note"),
        ("b.png,a.png,clear,rain", "cannot combine clear"),
        ("a.png,b.png", "twice"),
        ("b.png", "target=''"),
    ],
)
def test_pair_list_errors_name_the_line(tmp_path, row, message):
    (write_images(tmp_path, "a.png", "b.png") / "list.csv").write_text(f"a.png,b.png\n{row}\n")
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        find_dataset(tmp_path / "list.csv", "train")


@pytest.mark.parametrize("delimiter", "\t;, ")
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("foggy", "haze"),
        ("low light", "lowlight"),
        ("rain,haze", "rain,haze"),
        ("Fog, low light, rain", "rain,haze,lowlight"),
    ],
)
def test_pair_list_accepts_aliases_and_mixtures(tmp_path, delimiter, quote, label, expected):
    row = delimiter.join(["a.png", "b.png", f"{quote}{label}{quote}"])
    (write_images(tmp_path, "a.png", "b.png") / "list.csv").write_text(row)
    [pair] = find_dataset(tmp_path / "list.csv", "train").pairs
    assert (pair.name, pair.weather) == ("a.png", expected)


def test_pair_list_distinguishes_comments_from_file_names(tmp_path):
    write_images(tmp_path, "#1.png", "#site/2.png", "3.png", "gt.png")
    (tmp_path / "list.csv").write_text(
        "# A note\n#1.png,gt.png\n#site/2.png,gt.png\n#3.png,gt.png\n# 3.png,gt.png\n"
    )
    dataset = find_dataset(tmp_path / "list.csv", "train")
    assert [pair.name for pair in dataset.pairs] == ["#1.png", "#site/2.png"]
    assert "commented out with #: 2, from line 4" in dataset.description


def test_files_whose_owner_has_no_name_are_paired(tmp_path, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert len(find_dataset(write_images(tmp_path, "in/1.png", "gt/1.png"), "train").pairs) == 1


def test_shared_scenes_are_detected_by_content(tmp_path):
    write_images(
        tmp_path, "a/in/1.png", "a/in/2.png", "a/gt/2.png", "b/in/2.png", "b/in/3.png", "b/gt/2.png"
    )
    write_images(tmp_path, "a/gt/1.png", key="same", size=(200, 200))
    write_images(tmp_path, "b/gt/3.jpg", key="same", size=(160, 160))
    train, validation = (find_dataset(tmp_path / name, "train").pairs for name in "ab")
    assert find_shared_scenes(train, validation) == ["gt/3.jpg"]


@pytest.mark.parametrize("pattern", ["{}/input/1.jpg", "{}/1.PNG", "{}/1_restored.png"])
def test_outputs_are_matched_by_name(tmp_path, pattern):
    weather_types = ("rain", "snow")
    write_images(
        tmp_path / "set",
        *(
            f"{weather_type}/{role}/1.png"
            for weather_type in weather_types
            for role in ("input", "gt")
        ),
    )
    pairs = find_dataset(tmp_path / "set", "test").pairs
    assert match_outputs(pairs, tmp_path / "set") == [pair.input for pair in pairs]
    assert match_outputs(pairs[:1], tmp_path / "set/rain/input") == [pairs[0].input]

    names = [pattern.format(weather_type) for weather_type in weather_types]
    directory = write_images(tmp_path / "out", *names)
    assert [str(file.relative_to(directory)) for file in match_outputs(pairs, directory)] == names
    (directory / names[0]).unlink()
    with pytest.raises(UserError, match="could be the output for"):
        match_outputs(pairs, directory)


def test_data_flags_select_datasets_in_order(tmp_path):
    parser = argparse.ArgumentParser()
    data_flags.add_arguments(parser)
    a, b = (str(write_images(tmp_path / name, "1.png")) for name in "ab")
    arguments = parser.parse_args(["--data", a, "--data", b, "--input", a, "--target", b])
    assert [len(each.pairs) for each in data_flags.load_datasets(arguments, "train")] == [0, 0, 1]
    for flags in ([], ["--input", a]):
        with pytest.raises(UserError, match="--target"):
            data_flags.load_datasets(parser.parse_args(flags), "train")
