"""Runs to score, and the methods that they form when only their seeds differ."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from awr_jax.config_parsing import RUNTIME_ONLY_FIELDS
from awr_jax.evaluation.scoring import Restore
from awr_jax.priors.store import PriorStore


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One set of weights, or one directory of outputs."""

    name: str
    restore: Restore
    priors: str  # Describes the source of the priors.
    description: str = ""
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    store: PriorStore | None = None
    # Called after scoring, because the text depends on the image sizes.
    describe_inference: Callable[[], str] = lambda: "unknown, as the images were restored elsewhere"
    trained_on: Sequence[str] = ()  # The names of the scored pairs that were training data.


class Method(NamedTuple):
    name: str
    runs: list[Run]


def group_seeds(runs: Sequence[Run]) -> list[Method]:
    """Groups the `runs` that share a config, data set and step, and have distinct seeds."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            if all(_differ_only_in_seed(run, other) for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    patterns = [_build_name_pattern([run.name for run in group]) for group in groups]
    return [
        Method(name if patterns.count(name) == 1 else " + ".join(run.name for run in group), group)
        for name, group in zip(patterns, groups, strict=True)
    ]


def _differ_only_in_seed(first: Run, second: Run) -> bool:
    if "config" not in first.provenance or "config" not in second.provenance:
        return False
    seeds = {run.provenance["config"]["seed"] for run in (first, second)}
    return len(seeds) == 2 and _get_method_key(first) == _get_method_key(second)


def _get_method_key(run: Run) -> list[Any]:
    config = _remove_fields(run.provenance["config"], ("seed", *RUNTIME_ONLY_FIELDS))
    return [config, run.priors, *map(run.provenance.get, ("data_digest", "init", "step"))]


def _remove_fields(config: Mapping[str, Any], fields: Sequence[str]) -> dict[str, Any]:
    return {
        field: _remove_fields(value, fields) if isinstance(value, Mapping) else value
        for field, value in config.items()
        if field not in fields
    }


def _build_name_pattern(names: Sequence[str]) -> str:
    """Returns a glob for `names`, such as runs/seed-* for runs/seed-0 and runs/seed-1."""
    if len(names) == 1:
        return names[0]
    prefix = os.path.commonprefix(names)  # noqa: RUF071
    suffix = os.path.commonprefix([name[len(prefix) :][::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{prefix}*{suffix}"
