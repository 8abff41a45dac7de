"""Kills two hosts at random moments while they train from TFDS with priors on an emulated bucket.

It takes minutes, so pytest collects it only by name:

    pytest -s tests/training/check_random_kills.py
"""

import json
import random
import time

from etils import epath

from awr_jax.cli import main
from tests.gcs_emulator import upload_directory
from tests.training_processes import (
    AWR_VIP,
    assert_same_run,
    build_train_argv,
    run_hosts,
    run_trainer,
    start_hosts,
    wait_until,
    write_priors,
)

KILL_COUNT = 10
SETTINGS = AWR_VIP | {"steps": 120, "checkpoint_every": 4, "data.validation_share": 0}


def test_run_is_bit_identical_after_random_kills(emulator, photos, tmp_path, monkeypatch):
    bucket, rng = epath.Path("gs://bucket"), random.Random(0)
    priors = write_priors(tmp_path / "priors", photos)
    run_trainer(build_train_argv(photos, tmp_path / "expected", SETTINGS, "--priors", priors), 2)
    assert main(["pack", str(photos), "--name", "photos", "-o", str(tmp_path / "tfds")]) == 0
    monkeypatch.setenv("TFDS_DATA_DIR", str(upload_directory(tmp_path / "tfds", bucket / "tfds")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    remote_priors = upload_directory(priors, bucket / "priors")
    argv = build_train_argv("tfds:photos", bucket / "run", SETTINGS, "--priors", remote_priors)

    def list_incomplete_steps():
        names = [name for name in list(emulator.objects) if name.startswith("run/checkpoints/")]
        steps = {name.split("/")[2] for name in names}
        return {step for step in steps if f"run/checkpoints/{step}/commit_success.txt" not in names}

    def get_last_logged_step():
        log = bucket / "run/metrics.jsonl"
        lines = log.read_text().splitlines() if log.exists() else []
        return json.loads(lines[-1])["step"] if lines else 0

    interrupted_save_count = 0
    for kill_index in range(KILL_COUNT):
        # The kills are spread over the run, and each comes a random time after a random step.
        step = 10 * kill_index + rng.randint(1, 9)
        hosts = start_hosts(argv)
        try:
            wait_until(
                lambda hosts=hosts, step=step: (
                    get_last_logged_step() >= step or not all(x.process.is_alive() for x in hosts)
                )
            )
            time.sleep(rng.uniform(0, 1))
        finally:
            for host in rng.sample(hosts, len(hosts)):
                host.process.kill()
        results = [host.wait() for host in hosts]
        assert all(code in (-9, 75) for code, _ in results), results
        incomplete_steps = list_incomplete_steps()
        interrupted_save_count += bool(incomplete_steps)
        print(f"Killed at step {get_last_logged_step()}; incomplete: {sorted(incomplete_steps)}")

    results = run_hosts(argv)
    assert [code for code, _ in results] == [0, 0], results
    assert interrupted_save_count > 0
    assert_same_run(bucket / "run", tmp_path / "expected")
