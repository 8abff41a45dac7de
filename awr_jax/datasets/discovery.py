"""Finds a dataset: pairs in any common directory layout, a pair list, or clean photos."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from etils import epath

from awr_jax.datasets.name_patterns import (
    get_directory_role,
    get_file_role,
    infer_split,
    infer_weather_type,
)
from awr_jax.datasets.pair_list import PairRow, read_pair_list
from awr_jax.datasets.pair_search import (
    FileSet,
    PairGroup,
    create_missing_targets_error,
    pair_file_sets,
    search_pairs,
)
from awr_jax.datasets.pairs import Pair, find_first_copies
from awr_jax.errors import UserError, format_item_list
from awr_jax.images.file_search import find_images
from awr_jax.storage import resolve_path

Purpose = Literal["train", "test"]


@dataclass(frozen=True)
class Dataset:
    """Either pairs, or clean photos for synthetic weather."""

    pairs: tuple[Pair, ...]
    clean: tuple[epath.Path, ...]
    description: str  # A summary for the user of the included and the skipped files.


def find_dataset(path: epath.PathLike, purpose: Purpose) -> Dataset:
    """Returns the dataset in the directory or pair list `path`, in the splits for `purpose`."""
    path = epath.Path(path)
    if path.exists() and not path.is_dir():
        rows, notes = read_pair_list(path)
        return _create_paired_dataset(path, rows, {row.target: row.name for row in rows}, notes)

    files, notes = _select_splits(path, _require_images(path), purpose)
    groups = list(search_pairs(path, files))
    if not groups:
        if get_directory_role(path.resolve().name) == "input":
            raise create_missing_targets_error(files)
        summary = f"{path}: {_format_count(len(files), 'clean photo')}, without targets"
        return Dataset((), tuple(files), "\n  ".join([summary, *notes]))

    paired = {file for group in groups for match in group.matches.items() for file in match}
    if unpaired := [file for file in files if file not in paired]:
        count = _format_count(len(unpaired), "unpaired image")
        notes.append(f"Skipped {count}, such as {unpaired[0]}")
    return _merge_groups(path, path, groups, notes)


def pair_directories(input_directory: epath.PathLike, target_directory: epath.PathLike) -> Dataset:
    """Pairs the images of `input_directory` and `target_directory`, which may be nested."""
    directories = [resolve_path(directory) for directory in (input_directory, target_directory)]
    if directories[0] == directories[1]:
        raise UserError(
            f"--input and --target are both {input_directory}. For one directory, use --data."
        )
    inputs, targets = (FileSet(directory, _require_images(directory)) for directory in directories)
    inputs, targets = _exclude_nested(inputs, targets), _exclude_nested(targets, inputs)
    return _merge_groups(inputs.directory, targets.directory, pair_file_sets([inputs], targets), [])


def _exclude_nested(outer: FileSet, inner: FileSet) -> FileSet:
    """Removes the files of `inner` and auxiliary maps from `outer`, if it contains `inner`."""
    if not inner.directory.is_relative_to(outer.directory):
        return outer
    nested = set(inner.files)
    files = [
        file for file in outer.files if file not in nested and get_file_role(file.stem) != "map"
    ]
    if not files:
        raise UserError(f"{outer.directory} contains no images outside {inner.directory}.")
    return FileSet(outer.directory, files)


def _require_images(directory: epath.Path) -> list[epath.Path]:
    if not (files := find_images(directory)):
        raise UserError(f"{directory} contains no images.")
    return files


def _select_splits(
    root: epath.Path, files: list[epath.Path], purpose: Purpose
) -> tuple[list[epath.Path], list[str]]:
    """Returns the `files` in the splits for `purpose`, and a note for each skipped split."""
    depth = len(root.parts)
    splits = {}  # Maps each subdirectory to its innermost split and that split's directory.
    for parts in {file.parts[depth:-1] for file in files}:
        for end, name in enumerate(parts, start=1):
            if split := infer_split(name):
                splits[parts] = split, root.joinpath(*parts[:end])
                if split == "test":
                    break
    if purpose == "train":
        excluded = {"validation", "test"}
    elif any(split == "test" for split, _ in splits.values()):
        excluded = {"train", "validation"}
    else:
        excluded = {"train"}

    skipped = {parts: entry for parts, entry in splits.items() if entry[0] in excluded}
    skipped_splits = sorted(set(skipped.values()))
    selected = [file for file in files if file.parts[depth:-1] not in skipped]
    if not selected:
        raise UserError(
            f"{root} contains nothing to {purpose} on, only other splits. To use one, pass its "
            f"directory:{format_item_list([directory for _, directory in skipped_splits])}"
        )
    return selected, [f"Skipped the {split} split {path}" for split, path in skipped_splits]


def _merge_groups(
    input_root: epath.Path, target_root: epath.Path, groups: Sequence[PairGroup], notes: list[str]
) -> Dataset:
    """Returns one dataset of `groups`, with pair names relative to `input_root`."""
    ancestor_names = list(_iterate_ancestor_names(input_root))
    rows, scene_names = [], {}
    for group in groups:
        is_flat = group.input_directory == group.target_directory
        for file, target in group.matches.items():
            parts = file.parts[len(input_root.parts) :]
            # A file name is a label only in a flat layout: RainDrop's 1_rain shows lens droplets.
            stems = [file.stem] if is_flat else []
            weather = infer_weather_type([*stems, *reversed(parts[:-1]), *ancestor_names])
            rows.append(PairRow("/".join(parts), file, target, weather))
            scene_names[target] = "/".join(target.parts[len(target_root.parts) :])
    summaries = [
        f"{len(group.matches)} in {group.input_directory} → {group.target_directory}"
        for group in groups
    ]
    return _create_paired_dataset(input_root, rows, scene_names, summaries + notes)


def _iterate_ancestor_names(directory: epath.Path) -> Iterator[str]:
    """Yields the names from `directory` up to the dataset's root, such as input, train, Rain13K."""
    for name in reversed(directory.resolve().parts):
        yield name
        if not infer_split(name) and not get_directory_role(name):
            return


def _create_paired_dataset(
    source: epath.Path,
    rows: Sequence[PairRow],
    scene_names: dict[epath.Path, str],
    notes: list[str],
) -> Dataset:
    """Returns the dataset of `rows`. Identical targets share one of `scene_names`."""
    first_copies = find_first_copies(scene_names)
    pairs = tuple(
        Pair(row.name, row.input, row.target, scene_names[first_copies[row.target]], row.weather)
        for row in rows
    )
    label_counts = Counter(pair.weather or "unlabeled" for pair in pairs)
    scene_count = len(set(first_copies.values()))
    summary = (
        f"{source}: {_format_count(len(pairs), 'pair')} of {_format_count(scene_count, 'scene')} "
        f"({', '.join(f'{count} {label}' for label, count in sorted(label_counts.items()))})"
    )
    return Dataset(pairs, (), "\n  ".join([summary, *notes]))


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
