import pytest

from awr_jax.object_store import configure_clients
from tests.gcs_emulator import redirect_clients, run_emulator
from tests.training_processes import AWR_VIP_WITH_VALIDATION, build_train_argv, run_trainer


@pytest.fixture
def emulator(monkeypatch):
    """Serves `gs://bucket` to this process, and to the trainers that it starts."""
    with run_emulator() as server:
        redirect_clients(monkeypatch, server.address)
        configure_clients()
        yield server


@pytest.fixture(scope="session")
def two_device_run(photos, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("two_devices") / "run"
    run_trainer(build_train_argv(photos, workdir, AWR_VIP_WITH_VALIDATION), devices=2)
    return workdir
