"""Reads the checkpoints of a run, and verifies every array against its stored hash."""

import hashlib
import json
import logging
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.serialization.layout import (
    BEST_CHECKPOINT_METRIC,
    CHECKPOINT_HASHES,
    CHECKPOINT_SCORES,
)

logger = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Any]  # Pytrees of NumPy arrays.
    scores: dict[str, float] | None  # None if this step was not validated.


def flatten_with_names(tree: Any) -> dict[str, Any]:
    """Returns each leaf of `tree` under its slash-separated key path."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def hash_arrays(tree: Any) -> dict[str, str]:
    """Returns a hash of the bytes of each array in `tree`, under its key path."""
    return {
        name: hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:16]
        for name, array in flatten_with_names(tree).items()
    }


def check_shapes(stored_tree: Any, model_tree: Any) -> None:
    """Raises `UserError` if the names or shapes in `stored_tree` differ from `model_tree`'s."""
    actual, expected = (
        {name: leaf.shape for name, leaf in flatten_with_names(tree).items()}
        for tree in (stored_tree, model_tree)
    )
    for name in sorted(expected | actual):
        require(
            expected.get(name) == actual.get(name),
            f"The weights do not match the configured model: {name} has shape {actual.get(name)} "
            f"in the weights and {expected.get(name)} in the model.",
        )


def list_checkpoint_steps(directory: epath.Path) -> list[int]:
    """Returns the steps of the checkpoints in `directory`, valid or not, in descending order."""
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def rank_checkpoint_steps(directory: epath.Path) -> list[int]:
    """Returns the steps of the validated checkpoints in `directory`, best first."""
    metrics = {}
    for step in list_checkpoint_steps(directory):
        try:
            scores = _read_scores(directory / str(step)) or {}
        except ValueError as error:
            logger.warning(f"The scores of {directory / str(step)} are damaged: {error}")
            continue
        if not math.isnan(metric := scores.get(BEST_CHECKPOINT_METRIC, math.nan)):
            metrics[step] = metric
    return sorted(metrics, key=metrics.__getitem__, reverse=True)


def load_latest_valid_checkpoint(
    directory: epath.Path, steps: list[int], shapes: dict[str, Any]
) -> Checkpoint:
    """Returns the items named in `shapes`, from the first of `steps` that passes verification."""
    for step in steps:
        try:
            checkpoint = _load_checkpoint(directory / str(step), shapes)
        except Exception as error:  # Orbax and TensorStore share no narrower type.
            cause = error.__cause__ or error  # Orbax wraps every read failure in a handler error.
            reason = str(cause).strip().partition("\n")[0][:200]
            logger.warning(f"The checkpoint {directory / str(step)} is damaged: {reason}")
        else:
            check_shapes(checkpoint.items, shapes)  # Orbax does not check them for NumPy arrays.
            return checkpoint
    raise UserError(
        f"{directory} has no valid checkpoint for the configured model among steps {steps}."
    )


def _load_checkpoint(path: epath.Path, shapes: dict[str, Any]) -> Checkpoint:
    # A template of NumPy arrays makes loading independent of the devices that saved them.
    template = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
    # Each host reads independently, because Orbax's barriers would block on a host that failed.
    context = ocp.Context()
    context.multiprocessing.primary_host = jax.process_index()
    context.multiprocessing.active_processes = {jax.process_index()}
    with context:
        metadata = ocp.checkpointables_metadata(path)
        if metadata.commit_timestamp_nsecs is None:  # Orbax ignores missing metadata.
            raise ValueError("its metadata is missing or unreadable.")
        items = ocp.load_checkpointables(path, template)
    if expected_hashes := (metadata.custom_metadata or {}).get(CHECKPOINT_HASHES):
        for name, actual in hash_arrays(items).items():
            if actual != expected_hashes[name]:
                raise ValueError(f"{name} has hash {actual}, expected {expected_hashes[name]}.")
    return Checkpoint(int(path.name), items, _read_scores(path))


def _read_scores(checkpoint_path: epath.Path) -> dict[str, float] | None:
    path = checkpoint_path / CHECKPOINT_SCORES
    return json.loads(path.read_bytes()) if path.exists() else None
