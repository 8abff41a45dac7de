"""`awr train`: its logs, its checkpoints and its refusals."""

import contextlib
import dataclasses
import gzip
import json
import shutil
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from tensorboardX.proto.event_pb2 import Event

from awr_jax import Restorer
from awr_jax.cli import main
from awr_jax.cli import train as train_command
from awr_jax.configs.loading import load_config
from awr_jax.datasets.discovery import find_dataset
from awr_jax.evaluation.overlap import TRAINED_IMAGES_KEY
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.input_pipeline import sources
from awr_jax.input_pipeline.sources import prepare_data
from awr_jax.priors import tfrecord
from awr_jax.serialization.weights import DEFAULT_WEIGHTS, load_weights
from awr_jax.storage import hash_file
from awr_jax.training import loop
from awr_jax.training.checkpointer import Checkpointer
from awr_jax.training.state import TrainState
from awr_jax.training.validation import ValidationResult
from tests.training_processes import (
    AWR_VIP,
    TrainerProcess,
    assert_same_run,
    block_until_timeout,
    build_train_argv,
    fail_after_step,
    list_checkpoints,
    read_log_rows,
    wait_until,
)


@pytest.fixture(scope="module", autouse=True)
def shared_train_step():
    """Tracing is most of a run's time, and no test here changes what the step computes."""
    original, steps = loop.jit_train_step, []

    def get_shared_step(config, state):
        steps[:] = steps or [original(config, state)]
        return steps[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "jit_train_step", get_shared_step)
        yield


@pytest.fixture(scope="module")
def finished_run(photos, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("finished")
    assert main(build_train_argv(photos, run_directory, AWR_VIP)) == 0
    return run_directory


@pytest.fixture
def train(awr, photos, tmp_path):
    def run(*flags, data=photos, workdir=tmp_path / "run", **settings):
        return awr(*build_train_argv(data, workdir, AWR_VIP | settings, *flags))

    return run


def inject_state_fault(monkeypatch, step, change):
    """Applies `change` to the state that `step` returns."""
    original = loop.jit_train_step

    def create_faulty_step(config, state):
        def run_step(*arguments):
            state, metrics = original(config, arguments[0])(*arguments)
            return change(state) if int(state.step) == step else state, metrics

        return run_step

    monkeypatch.setattr(loop, "jit_train_step", create_faulty_step)


def test_logs_contain_every_step_with_scores_and_images(finished_run):
    rows = read_log_rows(finished_run)
    assert [row["step"] for row in rows] == list(range(1, 9))
    assert [row["step"] for row in rows if "fingerprint" in row] == [4, 8]
    cosine = [1e-7 + (1e-3 - 1e-7) * (1 + np.cos(np.pi * step / 8)) / 2 for step in range(8)]
    assert [row["learning_rate"] for row in rows] == pytest.approx(cosine, rel=1e-5)
    assert all(row["images_per_second"] > 0 and 0 <= row["data_wait"] <= 1 for row in rows)
    assert [row["step"] for row in read_log_rows(finished_run, "hashes.jsonl")] == [0, 4, 8]

    (file,) = (finished_run / "tensorboard").iterdir()
    events = [Event.FromString(payload) for _, payload in tfrecord.scan_records(epath.Path(file))]
    values = {(value.tag, e.step): value for e in events for value in e.summary.value}
    assert values["loss", 3].simple_value == pytest.approx(rows[2]["loss"])
    assert values["val_psnr", 8].simple_value == pytest.approx(rows[7]["val_psnr"])
    image = values["input_output_target/0", 8].image
    assert image.width > 2 * image.height and image.encoded_image_string[1:4] == b"PNG"


def test_stop_after_exits_zero_and_the_run_resumes(train, finished_run, tmp_path):
    code, output = train("--stop-after", "0")
    assert code == 0 and "Stopped and saved" in output and "\r" not in output
    assert "step 1 of 8 (UNFINISHED)" in load_weights(tmp_path / "run").description

    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    runtime_settings = {
        "checkpoint_every": 3,
        "keep_checkpoints": 1,
        "reproducibility.hash_every": 2,
    }
    code, output = train(**runtime_settings)
    assert code == 0 and "Resuming from step 1" in output and "is finished" in output
    assert [row["step"] for row in read_log_rows(tmp_path / "run", "hashes.jsonl")] == [
        0,
        1,
        2,
        3,
        4,
        6,
        8,
    ]
    assert_same_run(tmp_path / "run", finished_run)

    rows = read_log_rows(tmp_path / "run")
    assert train()[0] == 0 and read_log_rows(tmp_path / "run") == rows


def test_fine_tune_starts_from_its_source_and_validates_it(train, finished_run, photos, tmp_path):
    assert train("--init", finished_run, "--stop-after", "0")[0] == 0
    step_zero, step_one = read_log_rows(tmp_path / "run")
    assert (step_zero["step"], step_zero["loss"]) == (0, step_one["loss"])
    assert step_zero["val_psnr"] == read_log_rows(finished_run)[-1]["val_psnr"]
    assert step_zero.keys() == step_one.keys()

    photo = read_rgb(photos / "0.png") / 255
    expected = Restorer.load(finished_run)(photo)
    assert np.abs(expected - photo).max() > 1e-3
    np.testing.assert_array_equal(Restorer.load(tmp_path / "run/checkpoints/0")(photo), expected)


def test_fine_tune_resumes_after_the_pretrained_weights_are_replaced(
    train, finished_run, tmp_path, monkeypatch
):
    old_weights = load_weights(finished_run)
    new_weights = dataclasses.replace(
        old_weights,
        params=jax.tree.map(lambda array: array + 1, old_weights.params),
        provenance={"init": old_weights.digest},
    )

    def fine_tune(weights, name, *flags):
        weights = dataclasses.replace(weights, description=name)
        monkeypatch.setattr(train_command, "read_model_config", lambda _: weights.config)
        monkeypatch.setattr(train_command, "load_weights", lambda _: weights)
        return train("--init", name, *flags)

    assert fine_tune(old_weights, DEFAULT_WEIGHTS, "--stop-after", "0")[0] == 0
    code, output = fine_tune(new_weights, "runs/another_fine_tune")
    assert code == 1 and f"init: {old_weights.digest} →" in output
    code, output = fine_tune(new_weights, DEFAULT_WEIGHTS)
    assert code == 0 and "Resuming from step 1" in output
    assert json.loads((tmp_path / "run/run.json").read_text())["init"] == old_weights.digest


def test_python_caller_gets_metrics_and_the_run_of_the_command(finished_run, photos, tmp_path):
    config = load_config("smoke", [f"--config.{name}={value}" for name, value in AWR_VIP.items()])
    data, logged = prepare_data(config.data, [find_dataset(photos, "train")]), {}
    assert loop.train(config, data, tmp_path, log_metrics=lambda x, step: logged.update({step: x}))
    assert_same_run(tmp_path, finished_run)
    assert [x["loss"] for x in logged.values()] == [x["loss"] for x in read_log_rows(tmp_path)]
    assert list(logged) == list(range(1, 9)) and "val_psnr" in logged[8]


def test_manifest_lists_the_trained_images_without_validation_images(finished_run, photos):
    prefixes = json.loads((finished_run / "run.json").read_text())[TRAINED_IMAGES_KEY].split()
    assert len(prefixes) == 5
    assert set(prefixes) < {hash_file(photo)[:12] for photo in photos.iterdir()}


def test_resume_reads_no_image_unless_one_has_changed(train, photos, tmp_path, monkeypatch):
    data = shutil.copytree(photos, tmp_path / "data")
    assert train("--stop-after", "0", data=data)[0] == 0
    with monkeypatch.context() as patch:
        patch.setattr(train_command.data_flags, "load_datasets", None)
        patch.setattr(sources, "check_item", None)
        assert train("--stop-after", "0", data=data)[0] == 0
    for name in ("0.png", "1.png"):  # At most one is held out.
        write_rgb(data / name, 255 - read_rgb(data / name))
    code, output = train(data=data)
    assert code == 1 and "data.source_1" in output


def test_logs_of_a_run_without_checkpoints_are_replaced_only_with_overwrite(
    train, finished_run, tmp_path
):
    workdir = shutil.copytree(finished_run, tmp_path / "run")
    changed = {"reproducibility.order_seed": 1}
    code, output = train("--overwrite", **changed)
    assert code == 1 and "with a new --workdir" in output

    for step in ("4", "8"):
        shutil.rmtree(workdir / "checkpoints" / step)
    code, output = train(**changed)
    assert code == 1 and "Pass --overwrite" in output
    assert read_log_rows(workdir) == read_log_rows(finished_run)
    assert train("--overwrite", "--stop-after", "0", **changed)[0] == 0
    assert len(read_log_rows(workdir)) == len(list((workdir / "tensorboard").iterdir())) == 1


def test_profile_traces_the_named_steps(train, finished_run, tmp_path):
    assert train("--profile", "3:4")[0] == 0
    (trace,) = (tmp_path / "run/profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert [x["args"]["step_num"] for x in events if x.get("name") == "train"] == ["3", "4"]
    assert trace.with_name(trace.name.replace("trace.json.gz", "xplane.pb")).exists()
    assert_same_run(tmp_path / "run", finished_run)


def test_validation_is_the_same_for_every_seed(train, finished_run, tmp_path, monkeypatch):
    validated_images = []
    monkeypatch.setattr(
        Restorer, "__call__", lambda _, image, prior: validated_images.append(image) or image
    )
    for seed in (0, 1):
        seeds = {f"reproducibility.{name}_seed": seed for name in ("order", "synthesis")}
        assert train("--stop-after", "0", workdir=tmp_path / str(seed), seed=seed, **seeds)[0] == 0
    assert len(validated_images) == 2
    np.testing.assert_array_equal(*validated_images)


@pytest.mark.parametrize(
    ("step", "factor", "message"),
    [
        (5, np.nan, "The loss or its gradient stopped being finite at step 6"),
        (8, np.inf, "The parameters or the optimizer state stopped being finite at step 8"),
        (8, 1e30, "The parameters or the optimizer state stopped being finite at step 8"),
    ],
)
def test_divergence_stops_the_run_and_keeps_the_last_valid_checkpoint(
    step, factor, message, train, tmp_path, monkeypatch
):
    def scale_params(state):
        return state._replace(params=jax.tree.map(lambda p: p * jnp.float32(factor), state.params))

    inject_state_fault(monkeypatch, step, scale_params)
    code, output = train(log_every=4)
    assert code == 1 and message in output
    assert list_checkpoints(tmp_path / "run") == ["0", "4"]
    params = jax.tree.leaves(load_weights(tmp_path / "run").params)
    assert all(np.abs(array).max() < 100 for array in params)


def test_run_that_failed_at_step_one_restarts_with_another_config(train, tmp_path, monkeypatch):
    def raise_out_of_memory(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 GB.")

    with monkeypatch.context() as patch:
        inject_state_fault(patch, 1, raise_out_of_memory)
        code, output = train()
    assert code == 1 and "ran out of memory" in output and "micro_batches" in output

    assert train(**{"reproducibility.order_seed": 1})[0] == 0
    assert [row["step"] for row in read_log_rows(tmp_path / "run", "hashes.jsonl")] == [0, 4, 8]
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["config"]["reproducibility"]["order_seed"] == 1


def test_best_checkpoint_is_retained_across_resumes(train, tmp_path, monkeypatch):
    psnr = iter([20.0, 25.0, 22.0, 21.0, 23.0, 24.0, 24.0, 24.0])
    monkeypatch.setattr(
        loop, "run_validation", lambda *_: ValidationResult({"psnr": next(psnr)}, [])
    )
    settings = {"validate_every": 1, "keep_checkpoints": 1}
    for flags in (["--stop-after", "0"], ["--stop-after", "0"], []):
        assert train(*flags, **settings)[0] == 0
    assert list_checkpoints(tmp_path / "run") == ["2", "8"]
    best = load_weights(tmp_path / "run/checkpoints/2")
    assert best.provenance["step"] == 2 and best.provenance["scores"] == {"psnr": 25.0}


def test_photos_smaller_than_the_crop_train(train, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("clean/a", "clean/b", "pairs/input/a", "pairs/target/a"):
        write_rgb(tmp_path / f"{name}.png", rng.integers(256, size=(5, 3, 3), dtype=np.uint8))
    assert train("--data", tmp_path / "pairs", data=tmp_path / "clean")[0] == 0
    assert len(read_log_rows(tmp_path / "run")) == 8


def test_resuming_a_different_run_is_refused(train, finished_run, photos, tmp_path):
    before = read_log_rows(finished_run), (finished_run / "run.json").read_text()
    code, output = train(workdir=finished_run, **{"optimizer.learning_rate": 0.01})
    assert code == 1 and "config.optimizer.learning_rate: 0.001 → 0.01" in output

    larger_data = shutil.copytree(photos, tmp_path / "more")
    write_rgb(larger_data / "6.png", np.zeros((20, 20, 3), np.uint8))
    code, output = train(workdir=finished_run, data=larger_data)
    assert code == 1 and "data.source_1: 5 clean photos" in output and "→ 6 clean photos" in output
    assert (read_log_rows(finished_run), (finished_run / "run.json").read_text()) == before


def test_a_second_trainer_is_refused_until_the_first_is_killed(
    train, photos, finished_run, tmp_path
):
    first = TrainerProcess(
        build_train_argv(photos, tmp_path / "run", AWR_VIP),
        fault=fail_after_step(5, block_until_timeout),
    )
    try:
        wait_until((tmp_path / "run/checkpoints/4").exists)
        code, output = train()
        assert code == 1 and "Another trainer is running" in output
    finally:
        first.process.kill()
        first.wait()
    assert train()[0] == 0
    assert_same_run(tmp_path / "run", finished_run)


@pytest.mark.parametrize("pattern", ["_CHECKPOINT_METADATA", "metrics/metrics", "params/_METADATA"])
def test_damaged_metadata_falls_back_to_the_previous_checkpoint(
    pattern, train, finished_run, tmp_path
):
    shutil.copytree(finished_run, tmp_path / "run")
    (tmp_path / "run/checkpoints/8" / pattern).write_text('{"cut')
    assert load_weights(tmp_path / "run").provenance["step"] == 4
    code, output = train()
    assert code == 0 and "is damaged" in output
    assert_same_run(tmp_path / "run", finished_run)


def test_arrays_that_read_without_error_are_still_checked(finished_run, tmp_path):
    run_directory = shutil.copytree(finished_run, tmp_path / "run") / "checkpoints"
    shutil.rmtree(run_directory / "8/params")
    shutil.copytree(run_directory / "0/params", run_directory / "8/params")
    assert load_weights(tmp_path / "run").provenance["step"] == 4


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (None, ["--config.step=3"], "no field step. Did you mean steps?"),
        (shutil.rmtree, [], "does not exist"),
        (lambda data: [file.unlink() for file in data.rglob("*.png")], [], "no images"),
        (lambda data: (data / "target/3.png").unlink(), [], "input/3.png"),
        (lambda data: (data / "input/2.png").write_text("no"), [], "input/2.png"),
        (None, ["--config.micro_batches=3"], "batch_size 8 does not divide over 1 devices"),
        (None, ["--config.reproducibility.shards=3"], "does not divide over 3 shards"),
        (None, ["--config.reproducibility.shards=2", "--config.shard_state=True"], "excludes"),
        (None, ["--process-id", "0"], "Give all of --coordinator"),
        (None, ["--stop-after", "nan"], "--stop-after must be"),
        (None, ["--profile", "4:3"], "--profile must be FIRST:LAST"),
        (None, ["--profile", "8:9"], "within steps 1:8, got 8:9"),
    ],
)
def test_train_reports_invalid_arguments_before_compiling(
    damage, flags, message, train, pairs, tmp_path, monkeypatch
):
    data = shutil.copytree(pairs, tmp_path / "data")
    if damage:
        damage(data)
    monkeypatch.setenv("PJRT_NPROC", "2")  # Or `shards` would set it for the tests that follow.
    monkeypatch.setattr(jax._src.compiler, "compile_or_get_cached", None)
    code, output = train(*flags, data=data)
    assert code == 1 and output.count("awr: error:") == 1 and message in output
    assert not (tmp_path / "run").exists()


def test_compare_reports_the_first_mismatch_and_manifest_changes(
    awr, train, finished_run, tmp_path
):
    assert train(**{"reproducibility.synthesis_seed": 1})[0] == 0
    code, output = awr("compare", finished_run, tmp_path / "run")
    assert code == 1 and "first differ at step 0" in output and "crops/0/degraded" in output
    assert "In the state" not in output  # The initial parameters have a seed of their own.
    assert "config.reproducibility.synthesis_seed: -1 → 1" in output

    other = shutil.copytree(finished_run, tmp_path / "other")
    hashes, manifest = (
        read_log_rows(other, "hashes.jsonl"),
        json.loads((other / "run.json").read_text()),
    )
    hashes[2]["state"]["params/head/bias"] = manifest["source"]["losses.py"] = "0"
    manifest["versions"]["jax"], manifest["flags"]["XLA_FLAGS"] = "0", "--fast"
    (other / "hashes.jsonl").write_text("".join(json.dumps(row) + "\n" for row in hashes))
    (other / "run.json").write_text(json.dumps(manifest))
    code, output = awr("compare", finished_run, other)
    assert code == 1 and "first differ at step 8. They last agreed at step 4" in output
    for name in ("params/head/bias", "source.losses.py", "versions.jax", "flags.XLA_FLAGS"):
        assert f"\n  {name}" in output


def test_compare_rejects_runs_with_different_last_steps(awr, train, finished_run, tmp_path):
    assert train("--stop-after", "0")[0] == 0
    code, output = awr("compare", finished_run, tmp_path / "run")
    assert code == 1 and "ends at step 8" in output and "at step 1" in output
    code, output = awr("compare", finished_run, tmp_path)
    assert code == 1 and "is not a work directory" in output


def test_saves_leave_no_event_loop_threads(tmp_path):
    state, earlier_threads = (
        TrainState(jnp.int32(0), {"a": jnp.ones(1)}, (), None),
        threading.enumerate(),
    )
    with contextlib.closing(Checkpointer(epath.Path(tmp_path), 1)) as checkpointer:
        for step in range(2):
            checkpointer.save(step, state, {}, {})
    new_threads = set(threading.enumerate()) - set(earlier_threads)
    wait_until(lambda: not any(x.is_alive() and "_run_loop" in x.name for x in new_threads), 60)
