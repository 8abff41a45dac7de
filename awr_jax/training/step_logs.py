"""The work directory's logs: JSON Lines files in which every row has a `step`."""

import hashlib
import json
import os
from typing import Any

from etils import epath

from awr_jax import distributed
from awr_jax.errors import UserError
from awr_jax.input_pipeline.batch import Batch
from awr_jax.object_store import is_client_error
from awr_jax.serialization.checkpoint_reader import hash_arrays
from awr_jax.serialization.layout import HASHES_LOG, METRICS_LOG
from awr_jax.storage import is_remote, write_bytes
from awr_jax.training.state import TrainState

Row = dict[str, Any]


def read_rows(path: epath.Path) -> list[Row]:
    """Returns the rows of `path` by step. An unterminated last line, left by a kill, is skipped."""
    *lines, _ = (path.read_bytes() if path.exists() else b"").split(b"\n")
    try:
        rows = [json.loads(line) for line in lines if line.strip()]
        return sorted(rows, key=lambda row: int(row["step"]))
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} has a damaged line ({error!r}). Delete that line.") from error


def truncate_logs(workdir: epath.Path, last_step: int) -> None:
    """Removes the rows after `last_step`, which a resumed run logs again."""
    for path in (workdir / METRICS_LOG, workdir / HASHES_LOG):
        rows = [row for row in read_rows(path) if row["step"] <= last_step]
        write_bytes(path, b"".join(map(_encode_row, rows)))


def append_row(path: epath.Path, row: Row, durable: bool) -> None:
    """Appends `row` to `path`. With `durable`, it is synced to the disk before the call returns."""
    try:
        if is_remote(path):  # Object stores cannot append.
            path.write_bytes(path.read_bytes() + _encode_row(row))
            return
        with path.open("ab") as file:
            file.write(_encode_row(row))
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except Exception as error:
        if not isinstance(error, OSError) and not is_client_error(error):
            raise
        raise UserError(
            f"{path} could not be written: {error}. The same command resumes "
            "from the last checkpoint."
        ) from error


def log_hashes(workdir: epath.Path, state: TrainState, batch: Batch) -> dict[str, str]:
    """Logs the hash of each array of `state` and `batch`, and returns those of `state`."""
    state_hashes = hash_arrays(state.to_items())
    row = {"step": int(state.step), "state": state_hashes, "batch": hash_arrays(batch)}
    distributed.run_on_primary_host(lambda: append_row(workdir / HASHES_LOG, row, durable=True))
    return state_hashes


def compute_fingerprint(state_hashes: dict[str, str]) -> str:
    """Combines `state_hashes` into one hash of the whole train state."""
    return hashlib.sha256(json.dumps(state_hashes, sort_keys=True).encode()).hexdigest()[:16]


def _encode_row(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"
