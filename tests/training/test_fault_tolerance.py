"""A run that is interrupted in a real process ends bit-identical to an uninterrupted run."""

import shutil

import pytest

from tests.training_processes import (
    AWR_VIP,
    WEATHER_CLEAN,
    assert_same_run,
    build_train_argv,
    fail_after_step,
    fill_disk,
    kill_before_commit,
    list_checkpoints,
    read_log_rows,
    run_trainer,
    send_sigkill,
    send_sigterm,
    write_priors,
)


@pytest.fixture(scope="module")
def priors(photos, tmp_path_factory):
    return "--priors", write_priors(tmp_path_factory.mktemp("priors"), photos)


@pytest.fixture(scope="module")
def uninterrupted_run(photos, priors, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("uninterrupted") / "run"
    run_trainer(build_train_argv(photos, run_directory, AWR_VIP, *priors))
    return run_directory


@pytest.mark.parametrize("settings", [AWR_VIP, WEATHER_CLEAN], ids=["awr_vip", "weather_clean"])
def test_run_resumes_after_sigkill_and_sigterm(
    settings, photos, priors, uninterrupted_run, tmp_path
):
    """Every step crosses an epoch boundary: a batch has eight examples, from at most six photos."""
    if settings is WEATHER_CLEAN:
        run_trainer(
            build_train_argv(
                photos, uninterrupted_run := tmp_path / "uninterrupted", settings, *priors
            )
        )
    run_directory = tmp_path / "run"

    def build_argv(count):
        return build_train_argv(photos, run_directory, settings | {"data.workers": count}, *priors)

    run_trainer(build_argv(1), fault=fail_after_step(6, send_sigkill), expected_code=-9)
    assert (len(read_log_rows(run_directory)), list_checkpoints(run_directory)) == (6, ["0", "4"])

    output = run_trainer(build_argv(1), fault=fail_after_step(5, send_sigterm), expected_code=75)
    assert "Resuming from step 4" in output and "saved at step 6" in output
    assert (len(read_log_rows(run_directory)), list_checkpoints(run_directory)) == (
        6,
        ["0", "4", "6"],
    )

    assert "Resuming from step 6" in run_trainer(build_argv(0))
    assert_same_run(run_directory, uninterrupted_run)


def test_training_is_bit_identical_across_worker_counts(
    photos, priors, uninterrupted_run, tmp_path
):
    run_trainer(build_train_argv(photos, tmp_path / "run", AWR_VIP | {"data.workers": 2}, *priors))
    assert_same_run(tmp_path / "run", uninterrupted_run)


def test_run_resumes_after_interrupted_save_and_full_disk(
    photos, priors, uninterrupted_run, tmp_path
):
    run_directory = tmp_path / "run"
    argv = build_train_argv(photos, run_directory, AWR_VIP, *priors)
    run_trainer(argv, fault=kill_before_commit(8), expected_code=-9)
    assert len(read_log_rows(run_directory)) == 8 and list_checkpoints(run_directory) == [
        "0",
        "4",
        "8.orbax-checkpoint-tmp",
    ]

    output = run_trainer(argv, fault=fail_after_step(7, fill_disk), expected_code=1)
    assert "The save at step 8 was interrupted" in output and "Resuming from step 4" in output
    assert "awr: error: A checkpoint could not be written" in output and "disk full" in output

    assert "Resuming from step 4" in run_trainer(argv)
    assert list_checkpoints(run_directory) == ["0", "4", "8"]
    assert_same_run(run_directory, uninterrupted_run)


def test_damaged_latest_checkpoint_is_quarantined(photos, priors, uninterrupted_run, tmp_path):
    run_directory = shutil.copytree(uninterrupted_run, tmp_path / "run")
    files = (
        path for path in (run_directory / "checkpoints/8/progress").rglob("*") if path.is_file()
    )
    largest = max(files, key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])

    output = run_trainer(build_train_argv(photos, run_directory, AWR_VIP, *priors))
    assert "checkpoints/8 is damaged" in output and "Resuming from step 4" in output
    assert (run_directory / "damaged_checkpoints/8.0/progress").is_dir()
    assert_same_run(run_directory, uninterrupted_run)
