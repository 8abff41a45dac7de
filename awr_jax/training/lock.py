"""Excludes a second trainer from a work directory. A killed trainer does not keep the lock."""

import contextlib
import errno
import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import fsspec
from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.serialization.layout import RUN_LEASES, RUN_LOCK
from awr_jax.storage import is_remote

logger = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 10.0
_LEASE_HEARTBEATS = 3  # A lease expires after this many missed heartbeats.
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock_workdir(workdir: epath.Path) -> Iterator[Callable[[], None]]:
    """Locks `workdir`, and yields a function that raises `UserError` if the lock has been lost.

    The lock is an `flock` where that is supported, and otherwise a lease.
    """
    workdir.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if not is_remote(workdir) and _try_flock(workdir, stack):
            yield lambda: None
        else:
            yield stack.enter_context(contextlib.closing(_Lease(workdir))).check_held


def _try_flock(workdir: epath.Path, stack: contextlib.ExitStack) -> bool:
    """Locks `workdir` until `stack` closes. Returns False if its file system has no `flock`."""
    # Not filelock, whose fallback is a marker file that a job on another node never clears.
    file = stack.enter_context(Path(workdir, RUN_LOCK).open("ab"))  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _create_in_use_error(workdir) from None
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        return False
    return True


class _Lease:
    """A numbered file that its holder rewrites at every heartbeat. The highest number is valid.

    A trainer takes over an expired lease by creating the next number. That is a conditional write,
    so exactly one of several contenders succeeds.
    """

    def __init__(self, workdir: epath.Path) -> None:
        self._workdir = workdir
        self._file_system, self._directory = fsspec.url_to_fs(
            str(workdir / RUN_LEASES), use_listings_cache=False
        )
        self._file_system.makedirs(self._directory, exist_ok=True)
        if latest := self._read_latest():
            timeout = _LEASE_HEARTBEATS * _HEARTBEAT_SECONDS
            logger.info(f"Waiting {timeout:.0f} s for the lease on {workdir} to expire.")
            time.sleep(timeout)
            earlier, latest = latest, self._read_latest()
            if latest not in (None, earlier):
                raise _create_in_use_error(workdir)
        self._number = latest[0] + 1 if latest else 0
        try:
            self._write_heartbeat("xb")
        except FileExistsError:
            raise _create_in_use_error(workdir) from None
        self._is_held, self._closing = True, threading.Event()
        self._thread = threading.Thread(target=self._renew_until_closed, daemon=True)
        self._thread.start()

    def check_held(self) -> None:
        require(
            self._is_held,
            f"The lease on {self._workdir} expired, and another trainer has taken it over.",
        )

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        # A lease that cannot be removed expires. Ascending, so that the valid one is removed last.
        with contextlib.suppress(Exception):
            for number in self._list_numbers():
                if number <= self._number:
                    self._file_system.rm_file(f"{self._directory}/{number}")

    def _renew_until_closed(self) -> None:
        while self._is_held and not self._closing.wait(_HEARTBEAT_SECONDS):
            try:
                self._is_held = self._list_numbers()[-1:] == [self._number]
                if self._is_held:
                    self._write_heartbeat("wb")
            except Exception as error:  # The clients' errors share no narrower type.
                logger.warning(f"The lease on {self._workdir} could not be renewed: {error}")

    def _write_heartbeat(self, mode: str) -> None:
        with self._file_system.open(f"{self._directory}/{self._number}", mode) as file:
            file.write(uuid.uuid4().hex.encode())

    def _read_latest(self) -> tuple[int, bytes] | None:
        with contextlib.suppress(FileNotFoundError):  # Its holder has just released it.
            for number in self._list_numbers()[-1:]:
                return number, self._file_system.cat_file(f"{self._directory}/{number}")
        return None

    def _list_numbers(self) -> list[int]:
        try:
            paths = self._file_system.ls(self._directory, detail=False)
        except FileNotFoundError:  # An object store has no empty directories.
            return []
        names = (path.rpartition("/")[2] for path in paths)
        return sorted(int(name) for name in names if name.isdecimal())


def _create_in_use_error(workdir: epath.Path) -> UserError:
    return UserError(f"Another trainer is running in {workdir}. Stop it, or use another --workdir.")
