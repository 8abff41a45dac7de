"""Data, priors, logs, checkpoints and the lock on a GCS bucket, which an emulator serves."""

import functools

import pytest
from etils import epath

from awr_jax import distributed
from awr_jax.configs.loading import load_config
from awr_jax.datasets.discovery import find_dataset, pair_directories
from awr_jax.errors import UserError
from awr_jax.input_pipeline.data_index import compute_signature
from awr_jax.input_pipeline.loader import create_example_dataset
from awr_jax.input_pipeline.sources import prepare_data
from awr_jax.input_pipeline.transforms import ExampleTransform
from awr_jax.priors.store import PriorStore
from awr_jax.serialization.checkpoint_reader import hash_arrays
from awr_jax.training import step_logs
from awr_jax.training.metrics_writer import MetricsWriter
from awr_jax.training.validation import ValidationResult
from tests.gcs_emulator import upload_directory
from tests.training_processes import (
    AWR_VIP_WITH_VALIDATION,
    assert_same_run,
    build_train_argv,
    kill_before_commit,
    list_checkpoints,
    run_hosts,
    run_trainer,
    write_priors,
)

CONFIG = load_config("smoke")
BUCKET = epath.Path("gs://bucket")


def test_remote_data_and_priors_match_local_ones(emulator, photos, pairs, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def describe_data(directory, priors=None):
        store = priors and PriorStore(priors)
        data = prepare_data(CONFIG.data, [find_dataset(directory, "train")], prior_store=store)
        transform = ExampleTransform(CONFIG.data, 768, store)
        examples = create_example_dataset(data.sources, transform, 0, 0)
        return data.digest, data.contents, [hash_arrays(examples[index]) for index in range(4)]

    priors = write_priors(tmp_path / "priors", photos)
    remote_photos = upload_directory(photos, BUCKET / "photos")
    remote_priors = upload_directory(priors, BUCKET / "priors")
    assert describe_data(remote_photos, remote_priors) == describe_data(photos, priors)
    assert describe_data(upload_directory(pairs, BUCKET / "haze")) == describe_data(pairs)
    assert len(pair_directories(BUCKET / "haze/input", BUCKET / "haze/target").pairs) == 6


def test_signature_changes_with_the_content_of_an_object(emulator):
    (BUCKET / "photos/a.png").write_bytes(b"old")
    signature = compute_signature(["gs://bucket/photos"], None)
    assert compute_signature(["gs://bucket/photos"], None) == signature
    (BUCKET / "photos/a.png").write_bytes(b"new")
    assert compute_signature(["gs://bucket/photos"], None) != signature


def test_run_resumes_after_an_interrupted_save_and_a_damaged_checkpoint(
    emulator, photos, two_device_run
):
    workdir, data = BUCKET / "run", upload_directory(photos, BUCKET / "photos")
    argv = build_train_argv(data, workdir, AWR_VIP_WITH_VALIDATION | {"checkpoint_every": 2})
    run_trainer(argv, devices=2, fault=kill_before_commit(6), expected_code=-9)
    assert list_checkpoints(workdir) == ["0", "2", "4", "6"]
    (workdir / "checkpoints/4/params/_METADATA").write_text('{"truncated')

    (first_code, output), (second_code, second_output) = run_hosts(argv)
    assert (first_code, second_code) == (0, 0), output + second_output
    assert "save at step 6 was interrupted" in output and "Resuming from step 2" in output
    assert "No image has changed" in output and "Traceback" not in output
    assert "run/damaged_checkpoints/4.0/params/_METADATA" in emulator.objects
    assert list_checkpoints(workdir) == ["4", "6", "8"]
    assert any(name.startswith("run/tensorboard/events") for name in emulator.objects)
    assert_same_run(workdir, two_device_run)


def test_failed_requests_become_user_errors(emulator, awr, photos, monkeypatch):
    step_logs.truncate_logs(BUCKET / "run", -1)
    emulator.failing_suffix = ".jsonl"
    with pytest.raises(UserError, match=r"metrics\.jsonl could not be written"):
        step_logs.append_row(BUCKET / "run/metrics.jsonl", {"step": 1}, durable=True)

    emulator.failing_suffix = ".json"
    code, output = awr(*build_train_argv(photos, BUCKET / "other"))
    assert code == 1 and "A request to the object store failed" in output

    # With several hosts, the error must reach the others instead of leaving them waiting.
    monkeypatch.setattr(distributed.jax, "process_count", lambda: 2)
    monkeypatch.setattr(distributed, "gather_from_hosts", lambda value: [value, (None, None)])
    with pytest.raises(UserError, match="On host 0"):
        distributed.run_on_all_hosts(functools.partial((BUCKET / "a.json").write_text, "{}"))


def test_failed_tensorboard_upload_is_retried(emulator):
    step_logs.truncate_logs(BUCKET / "run", -1)
    writer = MetricsWriter(BUCKET / "run", 0, 1, None)
    writer.write({"step": 1, "loss": 0.5, "images_per_second": 1.0}, ValidationResult({}, []))
    event_file = writer._summary_writer.file_writer.event_writer._ev_writer._file_name
    emulator.failing_suffix = epath.Path(event_file).name
    writer._summary_writer.flush()
    assert emulator.failure_count
    emulator.failing_suffix = None
    writer.close()
    assert b"loss" in epath.Path(event_file).read_bytes()
