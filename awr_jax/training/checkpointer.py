"""Saves the train state as asynchronous Orbax checkpoints, and restores the latest valid one."""

import itertools
import logging
import math
from contextlib import AbstractContextManager, closing
from operator import itemgetter

import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from awr_jax import distributed
from awr_jax.errors import require
from awr_jax.serialization import layout
from awr_jax.serialization.checkpoint_reader import (
    list_checkpoint_steps,
    load_latest_valid_checkpoint,
)
from awr_jax.storage import translate_write_errors
from awr_jax.training.state import TrainState

logger = logging.getLogger(__name__)

_COMMIT_MARKER = "commit_success.txt"
_get_best_metric = itemgetter(layout.BEST_CHECKPOINT_METRIC)


def list_committed_steps(workdir: epath.Path) -> list[int]:
    """Returns the steps in `workdir` whose save completed, in descending order."""
    directory = workdir / layout.CHECKPOINTS
    return [
        step for step in list_checkpoint_steps(directory) if _is_committed(directory / str(step))
    ]


def restore_train_state(workdir: epath.Path, abstract_state: TrainState) -> TrainState | None:
    """Returns the latest valid state in `workdir` as NumPy arrays, or None if there is none.

    Incomplete saves are deleted, and damaged checkpoints after that state are quarantined.
    """
    distributed.run_on_primary_host(lambda: _delete_incomplete_saves(workdir / layout.CHECKPOINTS))
    steps = distributed.run_on_primary_host(lambda: list_committed_steps(workdir))
    if not steps:
        return None
    items = {}

    def load_items() -> int:
        checkpoint = load_latest_valid_checkpoint(
            workdir / layout.CHECKPOINTS, steps, abstract_state.to_items()
        )
        items.update(checkpoint.items)
        return checkpoint.step

    loaded_steps = distributed.run_on_all_hosts(load_items)
    require(
        len(set(loaded_steps)) == 1,
        f"The hosts loaded different checkpoints from {workdir}: steps {loaded_steps}. Check that "
        "all of them can read it, and start again.",
    )
    damaged_steps = [step for step in steps if step > loaded_steps[0]]
    distributed.run_on_primary_host(lambda: _quarantine_checkpoints(workdir, damaged_steps))
    return TrainState.from_items(items)


def _is_committed(path: epath.Path) -> bool:
    """On GCS, Orbax writes under the final name and adds a marker. Elsewhere it renames."""
    if str(path).startswith("gs://"):
        return bool((path / _COMMIT_MARKER).exists())
    return ".orbax-checkpoint-tmp" not in path.name


def _delete_incomplete_saves(directory: epath.Path) -> None:
    for path in directory.iterdir() if directory.exists() else ():
        if path.stem.isdecimal() and not _is_committed(path):
            logger.warning(f"The save at step {path.stem} was interrupted, and is discarded.")
            path.rmtree()


def _quarantine_checkpoints(workdir: epath.Path, steps: list[int]) -> None:
    """Moves the checkpoints of `steps` instead of deleting them, in case only the read failed."""
    directory = workdir / layout.DAMAGED_CHECKPOINTS
    for step in steps:
        directory.mkdir(exist_ok=True)
        # On an object store, the destination's parent exists only if it contains a file.
        (directory / "README.txt").write_text("Checkpoints that failed verification on resume.\n")
        candidates = (directory / f"{step}.{index}" for index in itertools.count())
        destination = next(path for path in candidates if not path.exists())
        (workdir / layout.CHECKPOINTS / str(step)).rename(destination)
        logger.warning(f"The checkpoint of step {step} was moved to {destination}.")


class Checkpointer:
    """Keeps the latest `keep_count` checkpoints, and the one with the best validation PSNR."""

    def __init__(self, workdir: epath.Path, keep_count: int) -> None:
        policies = ocp.training.preservation_policies
        best = policies.BestN(
            get_metric_fn=_get_best_metric, n=1, keep_checkpoints_without_metrics=False
        )
        policy = policies.AnyPreservationPolicy([policies.LatestN(keep_count), best])
        self._directory = workdir / layout.CHECKPOINTS
        self._pending_save: ocp.AsyncResponse[bool] | None = None
        with self._translate_errors():
            self._checkpointer = ocp.training.Checkpointer(
                self._directory, preservation_policy=policy
            )

    def is_best(self, scores: dict[str, float]) -> bool:
        """Returns whether `scores` exceed those of every saved checkpoint."""
        saved_scores = [entry.metrics for entry in self._checkpointer.checkpoints if entry.metrics]
        best_metric = max(map(_get_best_metric, saved_scores), default=-math.inf)
        return bool(scores) and _get_best_metric(scores) > best_metric

    def save(
        self, step: int, state: TrainState, hashes: dict[str, str], scores: dict[str, float]
    ) -> None:
        """Copies `state` to the host, and writes it with `hashes` and `scores` asynchronously."""
        with self._translate_errors():
            self._wait_for_save()
            self._pending_save = self._checkpointer.save_checkpointables_async(
                step,
                state.to_items(),
                force=True,
                metrics=scores or None,
                custom_metadata={layout.CHECKPOINT_HASHES: hashes},
            )

    def check_for_errors(self) -> None:
        """Raises `UserError` if a background save has failed. Does not wait for one in progress."""
        with self._translate_errors():
            if not self._checkpointer.is_saving_in_progress():
                self._wait_for_save()

    def close(self) -> None:
        with self._translate_errors(), closing(self._checkpointer):
            self._wait_for_save()

    def _wait_for_save(self) -> None:
        # Each save holds a thread and its event loop's file descriptors until `result` is called.
        pending_save, self._pending_save = self._pending_save, None
        if pending_save is not None:
            pending_save.result()

    def _translate_errors(self) -> AbstractContextManager[None]:
        return translate_write_errors(
            f"A checkpoint could not be written in {self._directory}",
            "Earlier checkpoints are kept, and the same command resumes from the last.",
        )
