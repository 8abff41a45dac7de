import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from awr_jax import Restorer
from awr_jax.cli.restore import format_summary
from awr_jax.errors import UserError
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.inference import output_manifest
from awr_jax.inference.jobs import plan_jobs
from awr_jax.priors.prior import unknown_prior
from awr_jax.storage import lock_output_directory
from tests.fakes import FAKE_DIGEST, FakeRestorer, mark_corner, run_restore
from tests.images.test_images import create_gradient, create_metadata, create_noise
from tests.images.test_raster import write_geotiff
from tests.video.test_video import write_test_video

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format_v1"
EXPORT = FIXTURES / "export"


def write_images(input_directory, *names):
    for index, name in enumerate(names):
        (input_directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (9, 7), (10 * index, 99, 0)).save(input_directory / name, "PNG")
    return input_directory


def list_files(input_directory):
    files = (
        path
        for path in input_directory.rglob("*")
        if path.is_file() and path.name != output_manifest.MANIFEST_NAME
    )
    return sorted(path.relative_to(input_directory).as_posix() for path in files)


def count_results(outcome):
    return len(outcome.written), len(outcome.skipped), len(outcome.failed)


def test_tree_is_mirrored_and_failures_are_isolated(tmp_path):
    valid_names = ["a.png", "sub dir/Été.JPG", "z.bmp"]
    input_directory = write_images(tmp_path / "in", *valid_names, "cut.png", "._a.png", "notes.txt")
    (input_directory / "cut.png").write_bytes((input_directory / "cut.png").read_bytes()[:50])
    (input_directory / "gone.jpg").symlink_to("nowhere")
    outcome = run_restore([input_directory], tmp_path / "out")
    assert list_files(tmp_path / "out") == valid_names
    assert sorted(result.job.source.name for result in outcome.failed) == ["cut.png", "gone.jpg"]


def test_rerun_skips_only_current_outputs(tmp_path):
    input_directory, output_directory = (
        write_images(tmp_path / "in", "a.png", "b.png"),
        tmp_path / "out",
    )
    assert count_results(run_restore([input_directory], output_directory)) == (2, 0, 0)
    restorer = FakeRestorer()
    assert count_results(run_restore([input_directory], output_directory, restorer)) == (0, 2, 0)
    assert not restorer.inputs
    for change in (
        {"key": "other"},
        {"strip_metadata": True},
        {"amount": 0.5},
        {"prior": unknown_prior(4)},
    ):
        assert count_results(run_restore([input_directory], output_directory, **change)) == (
            0,
            0,
            2,
        )

    white = np.full((3, 3, 3), 255, np.uint8)
    write_rgb(input_directory / "a.png", white)
    (output_directory / "b.png").write_bytes(b"retouched")
    assert count_results(run_restore([input_directory], output_directory)) == (0, 0, 2)
    assert (output_directory / "b.png").read_bytes() == b"retouched"
    assert count_results(run_restore([input_directory], output_directory, overwrite=True)) == (
        2,
        0,
        0,
    )
    np.testing.assert_array_equal(read_rgb(output_directory / "a.png"), mark_corner(white))


def test_interrupted_run_resumes(tmp_path):
    def interrupt_second_image(rgb):
        if len(restorer.inputs) > 1:
            raise KeyboardInterrupt
        return rgb

    restorer = FakeRestorer(interrupt_second_image)
    input_directory, output_directory = (
        write_images(tmp_path / "in", "a.png", "b.png", "c.png"),
        tmp_path / "out",
    )
    with pytest.raises(KeyboardInterrupt):
        run_restore([input_directory], output_directory, restorer)
    assert list_files(output_directory) == ["a.png"]
    with (output_directory / output_manifest.MANIFEST_NAME).open("a") as file:
        file.write('\n{"format_ver')
    assert count_results(run_restore([input_directory], output_directory)) == (2, 1, 0)
    assert count_results(run_restore([input_directory], output_directory)) == (0, 3, 0)


def test_newer_manifest_version_is_refused(tmp_path):
    (write_images(tmp_path, "in/a.png") / output_manifest.MANIFEST_NAME).write_text(
        json.dumps({"format_version": 99})
    )
    with pytest.raises(UserError, match="newer release"):
        run_restore([tmp_path / "in"], tmp_path)


def test_output_directory_is_excluded_from_inputs(tmp_path):
    write_images(tmp_path, "a.png")
    run_restore([tmp_path], tmp_path / "out")
    assert count_results(run_restore([tmp_path], tmp_path / "out")) == (0, 1, 0)
    assert list_files(tmp_path) == ["a.png", "out/a.png"]


@pytest.mark.parametrize(
    ("path", "output_directory"), [("in", "in"), ("in/a.png", "in"), ("in/a.png", "link")]
)
def test_inputs_are_never_overwritten(tmp_path, path, output_directory):
    (write_images(tmp_path, "in/a.png") / "link").symlink_to("in")
    with pytest.raises(UserError, match="another -o"):
        run_restore([tmp_path / path], tmp_path / output_directory, overwrite=True)


@pytest.mark.parametrize(
    ("names", "file_format", "outputs"),
    [
        ("a.png a.apng b.apng", None, "a.apng.png a.png b.png"),
        ("a.png a.jpg a.jpg.png", "png", "a-2.png a.jpg.png a.png"),
        ("A.png a.png", None, "A.png a-2.png"),
        ("x/a.png y/a.png", ".TIF", "x/a.tif y/a.tif"),
        ("x/a.png x/a.png y/b.png", None, "a.png b.png"),
    ],
)
def test_output_names_are_unique(tmp_path, names, file_format, outputs):
    input_directory = write_images(tmp_path / "in", *names.split())
    run_restore(
        [input_directory / name for name in names.split()],
        tmp_path / "out",
        file_format=file_format,
    )
    assert list_files(tmp_path / "out") == outputs.split()


@pytest.mark.parametrize(
    ("path", "file_format", "message"),
    [("missing.png", None, "does not exist"), ("a.txt", None, "no images"), (".", "psd", "psd")],
)
def test_invalid_arguments_are_refused_before_writing(tmp_path, path, file_format, message):
    write_images(tmp_path, "a.png", "a.txt")
    with pytest.raises(UserError, match=message):
        run_restore([tmp_path / path], tmp_path / "out", file_format=file_format)
    assert not (tmp_path / "out").exists()


def test_video_without_pyav_names_the_extra(awr, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    input_directory = write_images(tmp_path / "in", "a.mp4")
    code, printed = awr("restore", input_directory, "-o", tmp_path / "out", "--weights", EXPORT)
    assert code == 1 and "awr-jax[video]" in printed


def test_outputs_of_an_earlier_run_are_not_inputs(tmp_path):
    input_directory = write_images(tmp_path / "in", "x.png", "a/original.png")
    run_restore([input_directory], input_directory / "a")
    run_restore([input_directory], input_directory / "b")
    assert list_files(input_directory / "b") == ["a/original.png", "x.png"]
    run_restore([input_directory / "a"], tmp_path / "explicit")
    assert list_files(tmp_path / "explicit") == ["original.png", "x.png"]


@pytest.mark.parametrize("locked", ["out", "out/sub"])
def test_second_restore_into_one_directory_is_refused(tmp_path, locked):
    input_directory = write_images(tmp_path / "in", "sub/a.png")
    with lock_output_directory(tmp_path / locked), pytest.raises(UserError, match="Another awr"):
        run_restore([input_directory], tmp_path / "out")
    assert list_files(tmp_path / "out") == []


def test_next_run_removes_the_partial_files_of_a_killed_run(tmp_path):
    write_images(tmp_path / "out", ".partial-0123456789ab-7.mp4", "sub/.partial-0123456789ab-7.png")
    run_restore([write_images(tmp_path / "in", "sub/a.png")], tmp_path / "out")
    assert list_files(tmp_path / "out") == ["sub/a.png"]


def test_file_whose_owner_has_no_passwd_entry_is_restored(tmp_path, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert run_restore([write_images(tmp_path / "in", "a.png")], tmp_path / "out").written


def test_transparent_pixels_are_masked_and_unchanged(tmp_path):
    pixels, restorer = create_noise(8, 8, 4) | 1, FakeRestorer(np.invert)
    pixels[:3, :, 3] = 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    [result] = run_restore([tmp_path / "a.png"], tmp_path / "out", restorer).written
    np.testing.assert_array_equal(restorer.masks[0], pixels[..., 3] > 0)
    np.testing.assert_array_equal(np.asarray(Image.open(result.job.output))[:3], pixels[:3])
    expected_change = np.abs(255 - 2 * pixels[3:, :, :3].astype(int)).mean()
    assert result.mean_change == pytest.approx(expected_change, abs=1e-3)


@pytest.mark.parametrize(
    ("transform", "options", "status", "is_copy", "has_note"),
    [
        (np.copy, {}, "unchanged", True, False),
        (lambda rgb: rgb | 1, {"file_format": "jpeg"}, "unchanged", True, False),
        (np.copy, {"file_format": "png"}, "unchanged", False, False),
        (np.copy, {"strip_metadata": True}, "unchanged", False, False),
        (mark_corner, {}, "restored", False, True),  # A small mean change, but a visible one.
        (np.invert, {"strip_metadata": True}, "restored", False, False),
    ],
)
def test_unchanged_image_is_copied_and_restored_image_has_a_note(
    tmp_path, transform, options, status, is_copy, has_note
):
    source = tmp_path / "a.jpg"
    Image.fromarray(create_gradient()).save(source, **create_metadata())
    [result] = run_restore([source], tmp_path / "out", FakeRestorer(transform), **options).written
    content = result.job.output.read_bytes()
    assert result.status == status
    assert (content == source.read_bytes()) == is_copy
    assert (FAKE_DIGEST.encode() in content) == has_note
    assert (b"DJI" in content) != ("strip_metadata" in options)


def test_summary_counts_by_weather_and_covers_skipped_files(tmp_path):
    input_directory = write_images(tmp_path / "in", "a.png", "b.png", "c.png", "d.jp2", "e.txt")
    restorer = FakeRestorer(lambda rgb: ~rgb if rgb[0, 0, 0] else rgb)
    restorer.perceive = lambda rgb: {"haze": float(rgb[0, 0, 0] > 0), "rain": rgb[0, 0, 0] / 25}
    first = run_restore([input_directory], tmp_path / "out", restorer).written
    rerun = run_restore([input_directory], tmp_path / "out").skipped
    assert [result._replace(is_skipped=False) for result in rerun] == first
    unsupported_files = plan_jobs([input_directory], tmp_path / "out").unsupported_files
    assert format_summary(rerun, unsupported_files, "out").splitlines() == [
        "Wrote 0 files to out. Skipped 3 made from the same input, weights and options. "
        "Ignored 1 in unsupported formats (.jp2).",
        "2 restored, 1 unchanged, by detected weather:",
        "  clear         0 restored     1 unchanged",
        "  haze          1 restored     0 unchanged",
        "  rain+haze     1 restored     0 unchanged",
    ]


def test_report_covers_skipped_outputs_of_the_first_release(awr, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_v1"))
    flags = "-o", "restored_without_priors", "--weights", "export", "--report", "pairs/input/report"
    for _ in range(2):  # The second run must not take the report's previews for inputs.
        code, printed = awr("restore", "pairs/input", *flags)
        assert code == 0 and "Wrote 0 files" in printed and "3 restored" in printed
    table = Path("pairs/input/report/report.csv").read_text("utf-8-sig")
    rows = list(csv.DictReader(table.splitlines()))
    assert len(rows) == 3
    for row in rows:
        before, after = (read_rgb(f"{name}/{row['name']}") for name in ("pairs/input", flags[1]))
        expected = np.abs(after - before.astype(int)).mean()
        assert float(row["mean_change"]) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--amount", "1.5"), "--amount must be in [0, 1], got 1.5"),
        (("--amount", "nan"), "got nan"),
        (("--report", "site"), "index.html exists"),
    ],
)
def test_command_refuses_invalid_flags(awr, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(write_images(tmp_path, "a.png", "site/index.html", "site/report.csv"))
    code, printed = awr("restore", "a.png", "-o", "out", *flags)
    assert code == 1 and message in printed


def test_command_reports_written_skipped_and_failed_files(awr, tmp_path):
    input_directory, output_directory = write_images(tmp_path / "in", "a.png"), tmp_path / "out"
    (input_directory / "bad.jpg").write_text("not an image")
    write_test_video(input_directory / "clip.mp4", size=(32, 32), times=range(3))
    write_geotiff(input_directory / "b.tif", read_rgb(input_directory / "a.png"))
    command = "restore", input_directory, "-o", output_directory, "--weights", EXPORT
    code, printed = awr(*command, "--amount", 0.5)
    assert code == 1 and "bad.jpg" in printed and "Wrote 3 files" in printed
    expected = Restorer.load(EXPORT)(read_rgb(input_directory / "a.png"), amount=0.5)
    assert np.abs(expected - read_rgb(input_directory / "a.png").astype(int)).max() > 1
    for name in ("a.png", "b.tif"):
        np.testing.assert_array_equal(read_rgb(output_directory / name), expected)

    (input_directory / "bad.jpg").unlink()
    code, printed = awr(*command, "--amount", 0.5)
    assert code == 0 and "Skipped 3" in printed
    code, printed = awr(*command, "--amount", 0.5, "--tile", 512)
    assert code == 1 and "--overwrite" in printed
