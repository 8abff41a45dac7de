"""Compares two runs: whether they are bit-identical, and if not, where and why they diverge."""

from typing import NamedTuple

from etils import epath

from awr_jax.errors import format_item_list, require
from awr_jax.serialization.layout import HASHES_LOG, METRICS_LOG
from awr_jax.storage import resolve_path
from awr_jax.training.run_manifest import Manifest, diff_manifests, read_run_manifest
from awr_jax.training.step_logs import Row, read_rows

_MAX_LISTED_ARRAYS = 12


class RunComparison(NamedTuple):
    identical: bool
    report: str


class _Run(NamedTuple):
    name: str
    manifest: Manifest
    hashes: dict[int, Row]
    last_step: int


def compare_runs(first_workdir: epath.PathLike, second_workdir: epath.PathLike) -> RunComparison:
    """Compares the logged hashes of the runs in `first_workdir` and `second_workdir`.

    Identical runs end at the same step, and agree there and at every other step that both hashed.
    """
    first, second = _read_run(first_workdir), _read_run(second_workdir)
    lines = [*_describe_first_mismatch(first, second), *_compare_last_steps(first, second)]
    identical = not lines
    if identical:
        step_count = len(first.hashes.keys() & second.hashes.keys())
        is_unfinished = any(r.last_step < r.manifest["config"]["steps"] for r in (first, second))
        lines.append(
            f"The runs are bit-identical up to step {first.last_step}"
            f"{' (unfinished)' if is_unfinished else ''}: every array agrees at the {step_count} "
            "steps that both hashed."
        )
    return RunComparison(identical, "\n".join([*lines, *_compare_manifests(first, second)]))


def _read_run(workdir: epath.PathLike) -> _Run:
    path = resolve_path(workdir)
    manifest = read_run_manifest(path)
    hashes = {row["step"]: row for row in read_rows(path / HASHES_LOG)}
    require(bool(hashes), f"{workdir} has logged no hashes, so it cannot be compared.")
    last_step = max([*hashes, *(row["step"] for row in read_rows(path / METRICS_LOG))])
    return _Run(str(workdir), manifest, hashes, last_step)


def _describe_first_mismatch(first: _Run, second: _Run) -> list[str]:
    last_match = ""
    for step in sorted(first.hashes.keys() & second.hashes.keys()):
        lines = []
        for tree_name in ("batch", "state"):
            left, right = first.hashes[step][tree_name], second.hashes[step][tree_name]
            if names := [name for name in left | right if left.get(name) != right.get(name)]:
                lines.append(
                    f"In the {tree_name}, {len(names)} of {len(left | right)} arrays differ:"
                    + format_item_list(names, _MAX_LISTED_ARRAYS)
                )
        if lines:
            return [f"The runs first differ at step {step}.{last_match}", *lines]
        last_match = f" They last agreed at step {step}."
    return []


def _compare_last_steps(first: _Run, second: _Run) -> list[str]:
    if first.last_step != second.last_step:
        return [
            f"{first.name} ends at step {first.last_step}, and {second.name} at step "
            f"{second.last_step}."
        ]
    return [
        f"{run.name} was interrupted at step {run.last_step}, which it did not hash."
        for run in (first, second)
        if run.last_step not in run.hashes
    ]


def _compare_manifests(first: _Run, second: _Run) -> list[str]:
    changes = diff_manifests(*(run.manifest | {"resumes": None} for run in (first, second)))
    lines = [
        f"From {first.name} to {second.name}, these differ:"
        + format_item_list(changes, len(changes))
        if changes
        else "Their configs, data, source, flags and versions are the same."
    ]
    return lines + [
        f"{run.name} was resumed at step {resume['step']} with:"
        + format_item_list(resume["changes"])
        for run in (first, second)
        for resume in run.manifest.get("resumes", [])
    ]
