"""The manifest `run.json`, which identifies a run and determines whether a command resumes it."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from awr_jax import distributed
from awr_jax.config_parsing import RUNTIME_ONLY_FIELDS, from_dict
from awr_jax.errors import format_item_list, require
from awr_jax.evaluation.overlap import TRAINED_IMAGES_KEY, encode_trained_images
from awr_jax.input_pipeline.data_index import write_index
from awr_jax.input_pipeline.sources import TrainingData
from awr_jax.priors.bank import load_bank
from awr_jax.serialization import layout
from awr_jax.serialization.weights import DEFAULT_WEIGHTS, Weights
from awr_jax.storage import read_manifest, write_json
from awr_jax.training.checkpointer import list_committed_steps
from awr_jax.training.config import TrainConfig
from awr_jax.training.environment import describe_environment
from awr_jax.training.lock import lock_workdir
from awr_jax.training.step_logs import read_rows

logger = logging.getLogger(__name__)

Manifest = dict[str, Any]

# The entries that must be unchanged for a run to resume.
_DEFINING_KEYS = ("config", "text_encoder", "data_digest", "data", "init")
# The config fields that are exempt. `validation_share` takes effect only through the data digest.
_MUTABLE_FIELDS = (*RUNTIME_ONLY_FIELDS, "shard_state", "validation_share")
_MAX_LISTED_CHANGES = 20


def get_text_encoder(config: TrainConfig, data: TrainingData) -> str | None:
    """Returns the name of the text encoder whose priors the run trains on, if any."""
    if not config.model.prior.used:
        return None
    if data.prior_store is not None:
        return data.prior_store.text_encoder
    return load_bank().text_encoder if config.data.priors == "bank" else None


@contextlib.contextmanager
def claim_workdir(
    workdir: epath.Path,
    config: TrainConfig,
    data: TrainingData,
    init: Weights | None,
    overwrite: bool = False,
) -> Iterator[Callable[[], None]]:
    """Locks `workdir`, and records a new run in it or checks that it contains this run.

    Yields a function that raises `UserError` on the primary host if the lock has been lost.
    """
    run = {
        "config": _to_json_value(config),
        "text_encoder": get_text_encoder(config, data),
        "data_digest": data.digest,
        "data": dict(data.contents),
        "init": init and init.network_digest,
    }
    primary_run, *other_runs = distributed.gather_from_hosts(run)
    for host, other_run in enumerate(other_runs, start=1):
        changes = _diff_defining_entries(primary_run, other_run)
        require(
            not changes,
            f"Hosts 0 and {host} were given different runs:"
            + format_item_list(changes, _MAX_LISTED_CHANGES),
        )

    with contextlib.ExitStack() as stack:
        check_lock: Callable[[], None] = lambda: None  # noqa: E731

        def lock_and_record() -> None:
            nonlocal check_lock
            check_lock = stack.enter_context(lock_workdir(workdir))
            _write_manifest(workdir, run, data, init, overwrite)
            write_index(workdir / layout.DATA_INDEX, data.index)

        distributed.run_on_primary_host(lock_and_record)
        require(
            all(distributed.gather_from_hosts((workdir / layout.RUN_MANIFEST).exists())),
            f"--workdir {workdir} must be on storage that all hosts share.",
        )
        yield check_lock


def read_run_manifest(workdir: epath.Path) -> Manifest:
    """Returns the manifest of `workdir`, with defaults for config fields that it predates."""
    path = workdir / layout.RUN_MANIFEST
    require(path.exists(), f"{workdir} is not a work directory: it has no {path.name}.")
    manifest = read_manifest(path, layout.RUN_VERSION)
    return manifest | {"config": _to_json_value(from_dict(TrainConfig, manifest["config"]))}


def read_resumable_manifest(workdir: epath.Path, overwrite: bool = False) -> Manifest | None:
    """Returns the manifest of `workdir`, or None if a new run may replace what is there.

    A run is kept if it has a checkpoint after step 0 or, without `overwrite`, has logged a step.
    """
    if not (workdir / layout.RUN_MANIFEST).exists():
        return None
    manifest = read_run_manifest(workdir)
    if _has_trained_checkpoint(workdir, manifest):
        return manifest
    is_retained = not overwrite and any(
        row["step"] for row in read_rows(workdir / layout.METRICS_LOG)
    )
    return manifest if is_retained else None


def diff_manifests(first: Manifest, second: Manifest) -> list[str]:
    """Returns each entry that differs between `first` and `second`, as "name: old → new"."""
    old, new = flatten_dict(first, sep="."), flatten_dict(second, sep=".")
    return [
        f"{name}: {old.get(name)} → {new.get(name)}"
        for name in sorted((old | new).keys() - {TRAINED_IMAGES_KEY})
        if old.get(name) != new.get(name)
    ]


def _has_trained_checkpoint(workdir: epath.Path, manifest: Manifest) -> bool:
    steps = list_committed_steps(workdir)
    return any(steps) or manifest["config"]["steps"] in steps


def _write_manifest(
    workdir: epath.Path, run: Manifest, data: TrainingData, init: Weights | None, overwrite: bool
) -> None:
    environment = describe_environment()
    manifest = read_resumable_manifest(workdir, overwrite)
    if manifest is None:
        _remove_replaced_run(workdir)
        manifest = {"format_version": layout.RUN_VERSION, **run, **environment}
    else:
        if init and _succeeds_pretrained(init, manifest["init"]) and list_committed_steps(workdir):
            run, init = run | {"init": manifest["init"]}, None
        _check_same_run(workdir, manifest, run)
        resumes = _record_resume(workdir, manifest, run, environment)
        manifest = manifest | run | {"resumes": resumes}
    if TRAINED_IMAGES_KEY not in manifest:
        digests = (
            digest
            for source in data.sources
            for entry in source.entries
            for digest in entry.file_digests
        )
        manifest[TRAINED_IMAGES_KEY] = encode_trained_images(
            digests, init.provenance if init else {}
        )
    write_json(workdir / layout.RUN_MANIFEST, manifest)


def _succeeds_pretrained(init: Weights, digest: str | None) -> bool:
    """Returns whether `init` is the pretrained weights, and an earlier release's had `digest`.

    The same `--init` name then denotes other weights, which a run with a checkpoint does not read.
    """
    is_pretrained = init.description == DEFAULT_WEIGHTS
    return is_pretrained and digest is not None and digest == init.provenance.get("init")


def _check_same_run(workdir: epath.Path, manifest: Manifest, run: Manifest) -> None:
    changes = _diff_defining_entries(run | manifest, run)
    advice = (
        "To continue from its weights with these changes, pass it as --init with a new --workdir."
        if _has_trained_checkpoint(workdir, manifest)
        else "It has logs, but no checkpoint after step 0. Pass --overwrite to replace it."
    )
    require(
        not changes,
        f"{workdir} contains a different run:{format_item_list(changes, _MAX_LISTED_CHANGES)}\n"
        + advice,
    )


def _record_resume(
    workdir: epath.Path, manifest: Manifest, run: Manifest, environment: Manifest
) -> list[dict[str, Any]]:
    """Warns if `environment` differs from the run's first, and returns the updated `resumes`."""
    first_environment = {name: manifest.get(name, value) for name, value in environment.items()}
    changes = diff_manifests(first_environment, environment)
    if manifest["config"]["shard_state"] != run["config"]["shard_state"]:
        changes.append(f"shard_state is now {run['config']['shard_state']}")
    resumes: list[dict[str, Any]] = manifest.get("resumes", [])
    if changes and changes != (resumes[-1]["changes"] if resumes else []):
        step = max(list_committed_steps(workdir), default=0)
        resumes = [*resumes, {"step": step, "changes": changes}]
    if run["config"]["reproducibility"]["shards"]:
        changes = [change for change in changes if not change.startswith("devices")]
    if changes:
        logger.warning(
            "The resumed run may not be bit-identical to an uninterrupted run, because of:"
            + format_item_list(changes)
        )
    return resumes


def _remove_replaced_run(workdir: epath.Path) -> None:
    """Removes the step-0 checkpoint and the TensorBoard events of a run that is being replaced."""
    if not (workdir / layout.RUN_MANIFEST).exists():
        names = (layout.CHECKPOINTS, layout.METRICS_LOG, layout.HASHES_LOG)
        require(
            not any((workdir / name).exists() for name in names),
            f"{workdir} contains checkpoints or metrics that awr did not write. Choose another "
            "--workdir.",
        )
        return
    logger.info(f"The run in {workdir} has no checkpoint after step 0. Starting again.")
    for directory in (workdir / layout.CHECKPOINTS / "0", workdir / layout.TENSORBOARD):
        if directory.exists():
            directory.rmtree()


def _diff_defining_entries(first: Manifest, second: Manifest) -> list[str]:
    changes = diff_manifests(
        *({key: run[key] for key in _DEFINING_KEYS} for run in (first, second))
    )
    return [change for change in changes if not _is_mutable_field(change.partition(":")[0])]


def _is_mutable_field(name: str) -> bool:
    return name.startswith("config.") and name.rpartition(".")[2] in _MUTABLE_FIELDS


def _to_json_value(config: TrainConfig) -> Any:
    """Returns `config` as JSON decodes it, with lists for tuples."""
    return json.loads(json.dumps(dataclasses.asdict(config)))
