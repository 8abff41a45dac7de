"""The lease that locks a work directory on an object store, or on a disk without `flock`."""

import errno
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from etils import epath

from awr_jax.errors import UserError
from awr_jax.training import lock
from tests.training_processes import wait_until


@pytest.fixture(params=["gcs", "no_flock"])
def workdir(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.05)
    if request.param == "gcs":
        request.getfixturevalue("emulator")
        return epath.Path("gs://bucket/run")

    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(lock.fcntl, "flock", raise_unsupported)
    (tmp_path / ".leases").mkdir()
    return epath.Path(tmp_path)


def replace_expiry_wait(monkeypatch, function):
    monkeypatch.setattr(lock, "time", types.SimpleNamespace(sleep=lambda _: function()))


def wait_for_heartbeats(path, count=2):
    contents = set()
    wait_until(lambda: contents.add(path.read_bytes()) or len(contents - {b""}) > count)


def test_live_lease_is_refused_and_released_lease_is_free(workdir, monkeypatch):
    replace_expiry_wait(monkeypatch, lambda: wait_for_heartbeats(workdir / ".leases/0"))
    with lock.lock_workdir(workdir) as check_held:
        with pytest.raises(UserError, match="Another trainer"), lock.lock_workdir(workdir):
            pass
        check_held()
    replace_expiry_wait(monkeypatch, lambda: pytest.fail("A released lease needs no wait."))
    with lock.lock_workdir(workdir) as check_held:
        check_held()


def test_exactly_one_contender_takes_over_an_expired_lease(workdir, monkeypatch):
    (workdir / ".leases/3").write_text("left by a killed trainer")
    write_heartbeat, barrier = lock._Lease._write_heartbeat, threading.Barrier(2, timeout=120)

    def write_simultaneously(self, mode):
        if mode == "xb":
            barrier.wait()  # Both have now seen the lease expire.
        write_heartbeat(self, mode)

    def try_lock(_):
        try:
            with lock.lock_workdir(workdir):
                barrier.wait()
                return True
        except UserError:
            barrier.wait()
            return False

    monkeypatch.setattr(lock._Lease, "_write_heartbeat", write_simultaneously)
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(try_lock, range(2))) == [False, True]
    assert not (workdir / ".leases/3").exists() and not (workdir / ".leases/4").exists()


def test_holder_notices_a_takeover(workdir):
    with pytest.raises(UserError, match="taken it over"), lock.lock_workdir(workdir) as check_held:
        (workdir / ".leases/1").write_text("written while the holder was suspended")
        wait_until(check_held)
    assert (workdir / ".leases/1").exists()


@pytest.mark.parametrize("workdir", ["gcs"], indirect=True)
def test_heartbeat_continues_after_an_http_error(workdir, emulator):
    with lock.lock_workdir(workdir):
        emulator.failing_suffix = ".leases/0"
        wait_until(lambda: emulator.failure_count > 1)
        emulator.failing_suffix = None
        wait_for_heartbeats(workdir / ".leases/0")
