"""Identifies the inputs and their targets in a directory tree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from etils import epath

from awr_jax.datasets.file_matching import match_targets
from awr_jax.datasets.name_patterns import (
    Role,
    get_directory_role,
    get_file_role,
    infer_weather_type,
)
from awr_jax.errors import UserError, format_item_list
from awr_jax.images.file_search import fold_name

_ADVICE = (
    "If these are pairs, pass their directories as --input and --target. If they are all clean "
    "photos, "
)


class MissingTargets(UserError):
    """Images that are named like degraded inputs have no targets."""


class FileSet(NamedTuple):
    """Some of the files under one directory."""

    directory: epath.Path
    files: Sequence[epath.Path]


class PairGroup(NamedTuple):
    """The pairs of one input directory."""

    input_directory: epath.Path
    target_directory: epath.Path
    matches: dict[epath.Path, epath.Path]  # Maps each input to its target.


def search_pairs(directory: epath.Path, files: Sequence[epath.Path]) -> Iterator[PairGroup]:
    """Yields the pairs among `files`, at any depth under `directory`.

    Raises `UserError` if the files are partly paired, or their roles are ambiguous.
    """
    top_level_files, children = _split_top_level(FileSet(directory, files))
    roles = {child.directory: _infer_role(child) for child in children}
    targets = [child for child in children if roles[child.directory] == "target"]
    inputs = [child for child in children if roles[child.directory] == "input"]
    if targets and not inputs:  # RainDrop's inputs are in "data", which elsewhere has no role.
        inputs = [child for child in children if fold_name(child.directory.name) == "data"]
    if marked := [file for file in top_level_files if get_file_role(file.stem) == "input"]:
        inputs.append(FileSet(directory, marked))
    marked = [file for file in top_level_files if get_file_role(file.stem) == "target"]
    if marked and inputs and not targets:
        targets = [FileSet(directory, marked)]

    if inputs and not targets:
        raise create_missing_targets_error(inputs[0].files)
    if inputs and len(targets) > 1:
        raise UserError(
            f"More than one directory could contain the targets for {inputs[0].directory}. Choose "
            f"with --input and --target:{format_item_list([each.directory for each in targets])}"
        )
    if inputs:
        yield from pair_file_sets(inputs, targets[0])
    unpaired = []
    for child in children:
        if child not in inputs and child not in targets and roles[child.directory] != "map":
            groups = list(search_pairs(*child))
            unpaired += [] if groups else [child]
            yield from groups
    if not inputs and unpaired and (targets or _have_equal_stems(unpaired)):
        directories = format_item_list([child.directory for child in unpaired + targets])
        raise UserError(
            f"These directories look like pairs, but their names do not identify the inputs. "
            f"{_ADVICE}pass each as a separate --data:{directories}"
        )


def pair_file_sets(inputs: Sequence[FileSet], targets: FileSet) -> list[PairGroup]:
    """Matches `inputs` with the same subdirectory of `targets`, or else with its top level."""
    candidates = _group_by_subdirectory(targets)
    groups = []
    for input_set in inputs:
        matches: dict[epath.Path, epath.Path] = {}
        for subdirectory, files in _group_by_subdirectory(input_set).items():
            matches |= match_targets(files, candidates.get(subdirectory) or candidates.get((), []))
        groups.append(PairGroup(input_set.directory, targets.directory, matches))
    matched = {target for group in groups for target in group.matches.values()}
    # Many-to-one datasets such as RESIDE include targets that have no input.
    is_one_to_one = len(matched) == sum(len(group.matches) for group in groups)
    if is_one_to_one and (unmatched := [file for file in targets.files if file not in matched]):
        raise UserError(
            f"These targets have no input of a matching name:{format_item_list(unmatched)}"
        )
    return groups


def create_missing_targets_error(files: Sequence[epath.Path]) -> MissingTargets:
    return MissingTargets(
        "These images are named like degraded inputs, but have no targets. As clean photos, they "
        f"would train the model to keep the weather. {_ADVICE}rename them or their "
        f"directory:{format_item_list(files)}"
    )


def _infer_role(file_set: FileSet) -> Role | None:
    """Returns the role of `file_set`, or None if it contains whole pairs, as rain/{input,gt}."""
    if infer_weather_type([file_set.directory.name]):
        names = {name for parts in _group_by_subdirectory(file_set) for name in parts}
        file_roles = {get_file_role(file.stem) for file in file_set.files}
        if "target" in map(get_directory_role, names) or file_roles >= {"input", "target"}:
            return None
    return get_directory_role(file_set.directory.name)


def _have_equal_stems(file_sets: Sequence[FileSet]) -> bool:
    stems = [sorted(fold_name(file.stem) for file in file_set.files) for file_set in file_sets]
    return len(stems) == 2 and stems[0] == stems[1] and len(stems[0]) > 1


def _split_top_level(file_set: FileSet) -> tuple[list[epath.Path], list[FileSet]]:
    """Returns the files directly in `file_set.directory`, and those under each subdirectory."""
    children: dict[tuple[str, ...], list[epath.Path]] = defaultdict(list)
    for subdirectory, files in _group_by_subdirectory(file_set).items():
        children[subdirectory[:1]] += files
    top_level_files = children.pop((), [])
    return top_level_files, [
        FileSet(file_set.directory / name, files) for (name,), files in children.items()
    ]


def _group_by_subdirectory(file_set: FileSet) -> dict[tuple[str, ...], list[epath.Path]]:
    depth = len(file_set.directory.parts)
    subdirectories = defaultdict(list)
    for file in file_set.files:
        subdirectories[file.parts[depth:-1]].append(file)
    return dict(subdirectories)
