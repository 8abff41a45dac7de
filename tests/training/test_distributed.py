"""Several devices and several hosts, in real processes."""

import jax
import numpy as np
import pytest

from awr_jax.serialization.checkpoint_reader import hash_arrays
from awr_jax.serialization.weights import load_weights
from awr_jax.training import loop, sharding
from awr_jax.training.checkpointer import Checkpointer
from tests.training_processes import (
    AWR_VIP,
    AWR_VIP_WITH_VALIDATION,
    WITHOUT_PRIORS,
    assert_same_run,
    build_train_argv,
    fail_after_step,
    list_checkpoints,
    read_log_rows,
    run_hosts,
    run_trainer,
    send_sigkill,
    send_sigterm,
)

SMALLEST = AWR_VIP | WITHOUT_PRIORS | {"data.validation_share": 0}
SHARDS = SMALLEST | {"reproducibility.shards": 8}  # Each device compiles its own gradient.


def create_run_fixture(settings):
    @pytest.fixture(scope="module")
    def fixture(photos, tmp_path_factory):
        run_directory = tmp_path_factory.mktemp("reference") / "run"
        run_trainer(build_train_argv(photos, run_directory, settings))
        return run_directory

    return fixture


one_device = create_run_fixture(AWR_VIP_WITH_VALIDATION)
eight_shards = create_run_fixture(SHARDS)


def assert_close_run(workdir, reference_run):
    for name in ("step", "loss", "gradient_norm"):
        actual, expected = (
            [row[name] for row in read_log_rows(run_directory)]
            for run_directory in (workdir, reference_run)
        )
        np.testing.assert_allclose(actual, expected, rtol=1e-4)
    actual, expected = (
        jax.tree.leaves(load_weights(run).params) for run in (workdir, reference_run)
    )
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)  # Each step moves them by about 1e-3.


def test_four_devices_match_one_device_within_rounding(photos, one_device, tmp_path):
    run_trainer(build_train_argv(photos, tmp_path / "run", AWR_VIP_WITH_VALIDATION), devices=4)
    assert_close_run(tmp_path / "run", one_device)


def test_two_hosts_resume_after_sigkill_and_sigterm(photos, two_device_run, tmp_path):
    workdir = tmp_path / "run"
    argv = build_train_argv(photos, workdir, AWR_VIP_WITH_VALIDATION)
    (survivor_code, output), (killed_code, _) = run_hosts(
        [*argv, "--host-timeout", "10"], faults=(None, fail_after_step(5, send_sigkill))
    )
    assert (survivor_code, killed_code) == (75, -9), output
    assert "Devices: 2 × cpu on 2 hosts" in output
    assert "Lost contact with another host" in output and "Traceback" not in output

    (first, output), (second, _) = run_hosts(argv, (None, fail_after_step(5, send_sigterm)))
    assert (first, second) == (75, 75), output
    assert "Resuming from step 4" in output and list_checkpoints(workdir)[-1] == "7"

    (first, output), (second, second_output) = run_hosts(argv)
    assert (first, second) == (0, 0), output + second_output
    assert_same_run(workdir, two_device_run)
    actual, expected = read_log_rows(workdir)[-1], read_log_rows(two_device_run)[-1]
    assert actual["val_images"] == 3
    assert all(actual[name] == expected[name] for name in ("val_psnr", "val_ssim"))
    assert "validation PSNR" in output and "validation PSNR" not in second_output
    assert len(list((workdir / "tensorboard").iterdir())) == 3  # One for each start.


def resume_late_and_terminate_during_save():
    """Creates a checkpoint at step 100,000 to resume. Host 1 gets SIGTERM in the second save."""
    restore, save = loop.restore_train_state, Checkpointer.save

    def save_and_restore(workdir, abstract_state):
        state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract_state)
        state = state._replace(step=np.int32(100_000))
        checkpointer = Checkpointer(workdir, 1)
        hashes = hash_arrays(state.to_items())
        checkpointer.save(100_000, sharding.shard_arrays(state, fsdp=False), hashes, {})
        checkpointer.close()
        return restore(workdir, abstract_state)

    def save_and_terminate(self, step, *arguments):
        save(self, step, *arguments)  # It continues in the background.
        if step == 100_008 and jax.process_index() == 1:
            send_sigterm()

    loop.restore_train_state, Checkpointer.save = save_and_restore, save_and_terminate


def test_late_resume_stops_within_two_steps_of_sigterm(photos, tmp_path):
    argv = build_train_argv(photos, tmp_path / "run", SMALLEST | {"steps": 100_020})
    (first, output), (second, _) = run_hosts(argv, [resume_late_and_terminate_during_save] * 2)
    assert (first, second) == (75, 75), output
    assert "Resuming from step 100000" in output and "saved at step 100010" in output
    assert list_checkpoints(tmp_path / "run")[-1] == "100010"


def test_fsdp_state_resumes_on_one_device(photos, one_device, tmp_path):
    run_directory = tmp_path / "run"
    argv = build_train_argv(photos, run_directory, AWR_VIP_WITH_VALIDATION | {"shard_state": True})
    host_flags = ((), ("--stop-after", "0"))  # One host's clock is enough to stop both.
    (first, output), (second, _) = run_hosts(argv, extra=host_flags)
    assert (first, second) == (0, 0) and "Stopped and saved" in output, output
    stop = list_checkpoints(run_directory)[-1]
    assert '\\"data\\"]' in (run_directory / "checkpoints" / stop / "params/_sharding").read_text()

    output = run_trainer(build_train_argv(photos, run_directory, AWR_VIP_WITH_VALIDATION))
    assert f"Resuming from step {stop}" in output
    assert "devices: 2 × cpu on 2 hosts → 1 × cpu" in output
    assert_close_run(run_directory, one_device)


def test_config_mismatch_is_reported_on_every_host(photos, tmp_path):
    argv = build_train_argv(photos, tmp_path / "run", AWR_VIP_WITH_VALIDATION)
    for code, output in run_hosts(argv, extra=((), ("--config.seed=1",))):
        assert code == 1 and "different runs:\n  config.seed: 0 → 1" in output


def test_shards_are_bit_identical_on_one_and_eight_devices(photos, eight_shards, tmp_path):
    run_trainer(build_train_argv(photos, tmp_path / "run", SHARDS), devices=8)
    assert_same_run(tmp_path / "run", eight_shards)


def test_shards_resume_on_another_device_count(photos, eight_shards, tmp_path):
    argv = build_train_argv(photos, tmp_path / "run", SHARDS)
    run_trainer(argv, devices=4, fault=fail_after_step(5, send_sigkill), expected_code=-9)
    output = run_trainer(argv, devices=2)
    assert "Resuming from step 4" in output and "devices:" not in output
    assert_same_run(tmp_path / "run", eight_shards)
