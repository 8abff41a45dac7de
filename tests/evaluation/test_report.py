import base64
import csv
import hashlib
import io
import os
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from awr_jax.evaluation.plot import Axis
from awr_jax.evaluation.report import select_ranked_examples
from awr_jax.evaluation.restore_report import FileChange, write_restore_report
from awr_jax.images.rgb import read_rgb, write_rgb

MARKUP = "<img src=x onerror=alert(1)>"


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed((directory / "index.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)

    def find_tags(self, tag):
        return [attributes for name, attributes in self.tags if name == tag]

    def decode_pictures(self):
        sources = (
            image["src"].removeprefix("data:image/jpeg;base64,") for image in self.find_tags("img")
        )
        return [Image.open(io.BytesIO(base64.b64decode(text, validate=True))) for text in sources]


@pytest.fixture
def report(awr, tmp_path):
    def run(*arguments):
        code, printed = awr("eval", *arguments, "--report", tmp_path / "report")
        assert code == 0, printed
        assert os.listdir(tmp_path / "report") == ["index.html"]  # noqa: PTH208
        return Page(tmp_path / "report")

    return run


def test_report_has_dataset_scores_plot_and_sliders(report, evaluate, pairs, halfway):
    summary, _ = evaluate("--data", pairs, "--restored", halfway)
    page = report("--data", pairs, "--restored", halfway)
    assert f"{summary['restored']['ssim_y']:.4f}" in page.texts
    assert summary["protocol"] in "".join(page.texts)
    assert {"Best", "Typical", "Worst"} <= set(page.texts)
    assert len(page.find_tags("circle")) == 6
    assert f"Scores on {pairs.parent.name}/haze" in page.texts

    best = max(summary["by_image"], key=lambda row: row["restored"]["psnr"] - row["input"]["psnr"])
    name = best["name"].removeprefix("input/")
    files = [
        read_rgb(directory / name) for directory in (pairs / "input", halfway, pairs / "target")
    ]
    for picture, file in zip(page.decode_pictures(), files, strict=False):
        assert np.abs(np.asarray(picture, float) - file).mean() < 4  # JPEG's loss.


def test_report_is_self_contained_and_allows_its_script(report, pairs, halfway):
    page = report("--data", pairs, "--restored", halfway, pairs / "input")
    links = [tag[key] for _, tag in page.tags for key in ("src", "href") if key in tag]
    assert len(page.find_tags("img")) == 6 * 4
    assert all(link.startswith(("data:", "#")) for link in links)
    [script] = [text for text in page.texts if "querySelector" in text]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert any(f"'sha256-{digest}'" in meta.get("content", "") for meta in page.find_tags("meta"))


def test_names_and_instructions_are_escaped(report, pairs_copy, guided, store, tmp_path):
    for role in ("input", "target"):
        (pairs_copy / role / "0.png").rename(pairs_copy / role / f"{MARKUP}.png")
    weights = shutil.copytree(guided[0], tmp_path / f'">{MARKUP}')
    page = report("--data", pairs_copy, "--weights", weights, "--priors", store.directory)
    assert {f"input/{MARKUP}.png", str(weights), "“<b>keep</b> 0”"} <= set(page.texts)
    assert not any("onerror" in attributes for _, attributes in page.tags)


def test_photos_without_targets_get_sliders_without_metadata(report, tmp_path):
    exif, directory = Image.Exif(), tmp_path / "holiday"
    exif.update({0x010F: "A camera", 0x0112: 6})
    directory.mkdir()
    Image.new("RGB", (3000, 30)).save(directory / "a.jpg", exif=exif, xmp=b"<x/>", comment="home")
    page = report("--data", directory, "--restored", directory)
    assert not page.find_tags("table") and not page.find_tags("svg")
    before, after = page.decode_pictures()
    assert before.size == after.size == (13, 1280)
    assert all(key.startswith(("jfif", "dpi")) for key in (*before.info, *after.info))


@pytest.mark.parametrize("flag", ["--data", "--input"])
def test_directory_named_after_weather_needs_no_targets(report, pairs, export, tmp_path, flag):
    directory = shutil.copytree(pairs / "input", tmp_path / "rain")
    assert len(report(flag, directory, "--weights", export).decode_pictures()) == 6 * 2


def test_existing_report_needs_overwrite(awr, report, pairs, halfway, tmp_path):
    report("--data", pairs, "--restored", halfway)
    code, printed = awr("eval", "--data", pairs, "--report", tmp_path / "report")
    assert code == 1 and "--overwrite" in printed
    assert report("--data", pairs, "--restored", pairs / "input", "--overwrite").find_tags("circle")


def test_examples_are_ranked_by_gain():
    assert select_ranked_examples(np.arange(11.0)) == {
        "Best": [10, 9, 8],
        "Typical": [6, 5, 4],
        "Worst": [0, 1, 2],
    }
    for count in range(1, 11):
        selected = [
            index
            for indices in select_ranked_examples(np.zeros(count)).values()
            for index in indices
        ]
        assert 0 < len(selected) == len(set(selected))


@pytest.mark.parametrize(("low", "high"), [(0, 0), (-0.03, 0.31), (7.7, 28.3), (-100, 100)])
def test_axis_covers_its_range(low, high):
    axis = Axis.from_range(low, high)
    assert 0 <= axis.normalize(low) <= axis.normalize(high) <= 1 and len(axis.ticks) <= 8


def test_restore_report_keeps_names_as_text(tmp_path):
    names = [
        "=1+1.png",
        "-2.png",
        " @a.png",
        "'b.png",
        'c",\n=d.png',
        f"{MARKUP}.png",
        "\udcff.png",
    ]
    changes = [
        FileChange(name, tmp_path / name, tmp_path / name, "restored", ("rain", "haze"), 9 - index)
        for index, name in enumerate(names)
    ]
    source = tmp_path / "e.jpg"
    changes.append(FileChange("e.jpg", source, source, "failed", message=f"Cannot read {source}"))
    write_restore_report(tmp_path, changes[::-1], MARKUP)
    with (tmp_path / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows, failed = csv.reader(file)
    assert header == ["name", "status", "weather", "mean_change", "message"]
    expected = [*(f"'{name}" for name in names[:4]), *names[4:6], "\\udcff.png"]
    assert [row[0] for row in rows] == expected
    assert rows[0][1:] == ["restored", "rain,haze", "9.0", ""]
    assert failed == ["e.jpg", "failed", "", "", "Cannot read e.jpg"]
    page = Page(tmp_path)
    assert f"{MARKUP}.png" in page.texts
    assert not any("onerror" in attributes for _, attributes in page.tags)


def test_difference_map_locates_the_change_and_stale_previews_are_removed(tmp_path):
    before = np.full((64, 64, 3), 100, np.uint8)
    after = before.copy()
    after[:, 32:] -= 48
    write_rgb(tmp_path / "in.png", before)
    write_rgb(tmp_path / "out.png", after)
    change = FileChange("out.png", tmp_path / "in.png", tmp_path / "out.png", "restored", (), 24)
    previews = tmp_path / "report" / "previews"
    write_restore_report(previews.parent, [change] * 2, "")
    (previews / "user.jpg").touch()
    write_restore_report(previews.parent, [change], "")
    assert not list(previews.glob("1-*")) and (previews / "user.jpg").exists()
    difference = read_rgb(previews / "0-difference.jpg")
    np.testing.assert_allclose(difference[0, [8, 56]], [(0, 0, 0), (250, 150, 30)], atol=3)
