"""`awr train` in real processes, which can be made to fail at a chosen moment.

They are forked from a server that has done the imports, which would be most of their time.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import tempfile
import time
from multiprocessing import resource_tracker
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
from etils import epath

from awr_jax.cli import main
from awr_jax.priors.bank import load_bank
from awr_jax.priors.description import Description
from awr_jax.priors.record import Key, Record, serialize_record
from awr_jax.priors.store import MANIFEST, hash_manifest
from awr_jax.priors.tfrecord import frame_record
from awr_jax.storage import hash_file, write_bytes, write_json
from awr_jax.training import lock
from awr_jax.training.checkpointer import Checkpointer
from awr_jax.training.metrics_writer import MetricsWriter
from awr_jax.weather_types import WEATHER_TYPES
from tests.gcs_emulator import redirect_clients

TIMEOUT_SECONDS = 600  # Only a hang reaches it, even on a busy machine.

# The smallest network with every type of layer, because each program must be compiled.
AWR_VIP = {
    "model.widths": (8,),
    "model.encoder_blocks": (),
    "model.decoder_blocks": (),
    "model.igca_from_level": 0,
    "model.prior.hidden_width": 8,
    "data.crop": 16,
    "data.priors": "bank",
}
# Three validation photos, which two hosts cannot split evenly.
AWR_VIP_WITH_VALIDATION = AWR_VIP | {"data.validation_share": 0.5}
WITHOUT_PRIORS = {f"model.prior.{p}": False for p in ("weather", "tags", "instruction", "local")}
WEATHER_CLEAN = {
    "config": "weather_clean_tiny",
    "model.widths": (8, 8, 8, 8),
    "model.heads": (1, 1, 1, 1),
    "model.intra_pt": False,
    "model.prior.weather": True,
    "model.prior.hidden_width": 8,
    "loss.perceptual": 0,
    "data.crop": 16,
    "data.loss_crops": (),
    "data.priors": "bank",
    "data.validation_share": 0,
    "steps": 8,
    "batch_size": 8,
    "log_every": 1,
    "checkpoint_every": 4,
}

_FORK_CONTEXT = multiprocessing.get_context("forkserver")
_FORK_CONTEXT.set_forkserver_preload(["awr_jax.cli.train", "tensorboardX", __name__])


def build_train_argv(data, workdir, settings=None, *flags):
    fields = dict(settings or {})
    argv = ["train", "--config", fields.pop("config", "smoke"), "--data", data]
    argv += ["--workdir", workdir, *flags, *(f"--config.{k}={v}" for k, v in fields.items())]
    return [str(argument) for argument in argv]


def write_priors(directory, photos):
    """Writes priors for `photos` as `awr priors --synthetic` does, with the bank's texts."""
    bank, rng = load_bank(), np.random.default_rng(0)
    manifest = {
        "format_version": 1,
        "width": bank.width,
        "settings": {"text_encoder": bank.text_encoder},
    }
    write_json(directory / MANIFEST, manifest)
    records = [
        Record(
            Key(hash_file(photo), weather_type),
            photo.name,
            hash_manifest(manifest),
            Description(weather_type),
            bank.draw(rng, (weather_type,)),
        )
        for photo in sorted(photos.iterdir())
        for weather_type in (*WEATHER_TYPES, "clear")
    ]
    write_bytes(
        directory / "priors-0.tfrecord",
        b"".join(frame_record(serialize_record(r)) for r in records),
    )
    return directory


def read_log_rows(workdir, name="metrics.jsonl"):
    return [json.loads(line) for line in (epath.Path(workdir) / name).read_text().splitlines()]


def list_checkpoints(workdir):
    return sorted(path.name for path in (epath.Path(workdir) / "checkpoints").iterdir())


def assert_same_run(workdir, reference):
    """Asserts that `workdir` logged each step once, with the losses and state of `reference`."""
    actual, expected = read_log_rows(workdir), read_log_rows(reference)
    assert [row["step"] for row in actual] == [row["step"] for row in expected]
    assert [row["loss"] for row in actual] == [row["loss"] for row in expected]
    assert actual[-1]["fingerprint"] == expected[-1]["fingerprint"]
    assert main(["compare", str(workdir), str(reference)]) == 0


class TrainerProcess:
    """One host, in a process group of its own. `fault` is called in it before the command."""

    def __init__(self, argv, devices=1, fault=None):
        self._log_directory = tempfile.TemporaryDirectory()
        self._log = Path(self._log_directory.name, "output.log")
        self.process = _FORK_CONTEXT.Process(
            target=_run_main, args=(argv, devices, fault, self._log, dict(os.environ))
        )
        self.process.start()

    def wait(self):
        """Returns the exit code and the output, after the process and its workers have ended."""
        try:
            self.process.join(TIMEOUT_SECONDS)
            assert self.process.exitcode is not None, f"It hangs: {self._log.read_text()}"
            wait_until(lambda: not self._list_group_members(), seconds=120)
        finally:
            for member in self._list_group_members():
                member.kill()
        with self._log_directory:
            return self.process.exitcode, self._log.read_text()

    def _list_group_members(self):
        matches = []
        for process in psutil.process_iter():
            with contextlib.suppress(ProcessLookupError, psutil.Error):
                if os.getpgid(process.pid) == self.process.pid and process.status() != "zombie":
                    matches.append(process)
        return matches


def run_trainer(argv, devices=1, fault=None, expected_code=0):
    code, output = TrainerProcess(argv, devices, fault).wait()
    assert code == expected_code, output
    assert "Traceback" not in output, output
    assert code == -signal.SIGKILL or "leaked" not in output, output
    return output


def start_hosts(argv, faults=(None, None), extra=((), ())):
    """Starts two hosts on the loopback interface, each with its fault and `extra` flags."""
    with socket.socket() as free_socket:
        free_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free_socket.getsockname()[1]}"
    cluster = ["--coordinator", address, "--num-processes", "2", "--process-id"]
    return [
        TrainerProcess([*argv, *cluster, str(index), *extra[index]], fault=faults[index])
        for index in range(2)
    ]


def run_hosts(argv, faults=(None, None), extra=((), ())):
    return [host.wait() for host in start_hosts(argv, faults, extra)]


def wait_until(condition, seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def fail_after_step(step, action):
    """Returns a fault that calls `action` once `step` is logged and earlier saves are done."""
    return functools.partial(_install_step_fault, step, action)


def send_sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def send_sigterm():
    """Signals the workers too, as a scheduler does."""
    os.killpg(os.getpid(), signal.SIGTERM)


def block_until_timeout():
    time.sleep(TIMEOUT_SECONDS)


def fill_disk():
    """Limits files to 60 kB, which the arrays exceed and the logs do not."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))


def kill_before_commit(step):
    """Returns a fault that sends SIGKILL when the checkpoint of `step` is all but committed."""
    return functools.partial(_install_commit_fault, step)


def _install_commit_fault(step):
    def intercept_rename(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(f"checkpoints/{step}"):
            send_sigkill()

    def intercept_marker(path, *arguments, **options):
        if str(path).endswith(f"checkpoints/{step}/commit_success.txt"):
            send_sigkill()
        return write_text(path, *arguments, **options)

    sys.addaudithook(intercept_rename)
    write_text, epath.Path.write_text = epath.Path.write_text, intercept_marker


def _install_step_fault(fault_step, action):
    check_for_errors, write = Checkpointer.check_for_errors, MetricsWriter.write

    def wait_and_check_for_errors(self):
        self._checkpointer.wait()
        check_for_errors(self)

    def write_and_fail(self, row, validation):
        write(self, row, validation)
        if row["step"] == fault_step:
            action()

    Checkpointer.check_for_errors, MetricsWriter.write = wait_and_check_for_errors, write_and_fail


def _run_main(argv, devices, fault, log, environment):
    os.setpgid(0, 0)
    os.environ.clear()  # The fork server has the environment of the first test that used it.
    os.environ.update(environment)
    if any(argument.startswith("gs://") for argument in argv):
        redirect_clients(pytest.MonkeyPatch(), environment["TEST_GCS_ADDRESS"])
        lock._HEARTBEAT_SECONDS = 0.5
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    resource_tracker._resource_tracker.__init__()  # A new tracker reports leaks to `log`.
    os.environ.pop("PJRT_NPROC", None)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)
    gloo = jax._src.lib._jax  # It would listen on whatever address the machine's name has.
    gloo.make_gloo_tcp_collectives = functools.partial(
        gloo.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    # WeatherClean takes long to compile, and its tests compare a program only with itself.
    jax.config.update("jax_disable_most_optimizations", WEATHER_CLEAN["config"] in argv)
    if fault:
        fault()
    try:
        sys.exit(main(argv))
    finally:
        jax.distributed.shutdown()  # As at any exit, but forked processes skip that.
