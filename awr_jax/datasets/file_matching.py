"""Matches files by name, never by position in a listing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import PurePosixPath

from etils import epath

from awr_jax.datasets.name_patterns import strip_role_marker
from awr_jax.datasets.pairs import Pair
from awr_jax.errors import UserError, format_item_list
from awr_jax.images.file_search import find_images, fold_name


def match_targets(
    inputs: Sequence[epath.Path], targets: Sequence[epath.Path]
) -> dict[epath.Path, epath.Path]:
    """Maps each of `inputs` to one of `targets`.

    The strictest rule that matches any input must match all of them. Otherwise an input `a_1`
    whose target is missing would silently get the target `a`.
    """
    by_stem = _index_by_stem(targets, fold_name)
    by_unmarked_stem = _index_by_stem(targets, strip_role_marker)

    def match_prefix(stem: str) -> list[epath.Path]:
        return next(filter(None, map(by_unmarked_stem.get, _iterate_prefixes(stem))), [])

    rules: list[Callable[[str], list[epath.Path]]] = [
        lambda stem: by_stem.get(fold_name(stem), []),
        lambda stem: by_unmarked_stem.get(strip_role_marker(stem), []),
        match_prefix,
    ]
    for rule in rules:
        matches = {file: rule(file.stem) for file in inputs}
        if any(matches.values()):
            break
    if unmatched := [file for file, candidates in matches.items() if not candidates]:
        details = f"\nThe targets are:{format_item_list(targets)}" if targets else ""
        raise UserError(
            f"These inputs have no target of a matching name:{format_item_list(unmatched)}{details}"
        )
    return {file: _require_single_match(file, candidates) for file, candidates in matches.items()}


def match_outputs(pairs: Sequence[Pair], directory: epath.PathLike) -> list[epath.Path]:
    """Returns the image in `directory` that another tool wrote for each of `pairs`.

    Its stem is the input's, the input's with a suffix (`1_restored`), or the target's.
    """
    directory = epath.Path(directory)
    files = find_images(directory)
    by_stem = _index_by_stem(files, fold_name)
    by_prefix = _index_by_stem(files, lambda stem: re.sub(r"[-_][a-z]+$", "", fold_name(stem)))
    matches = {pair: by_stem.get(fold_name(pair.input.stem), []) for pair in pairs}
    if not any(matches.values()):
        matches = {pair: by_prefix.get(fold_name(pair.input.stem), []) for pair in pairs}
    if not any(matches.values()):
        matches = {pair: by_stem.get(fold_name(pair.target.stem), []) for pair in pairs}
    if missing := [pair.name for pair, candidates in matches.items() if not candidates]:
        raise UserError(f"{directory} has no image for these inputs:{format_item_list(missing)}")

    outputs = [_select_closest_path(pair, matches[pair], directory) for pair in pairs]
    pair_by_output: dict[epath.Path, Pair] = {}
    for pair, output in zip(pairs, outputs, strict=True):
        if (other := pair_by_output.setdefault(output, pair)).input != pair.input:
            raise UserError(
                f"{output} could be the output for {other.input} or for {pair.input}. "
                f"Put an image for each in {directory}, under the dataset's subdirectories."
            )
    return outputs


def _select_closest_path(pair: Pair, candidates: list[epath.Path], root: epath.Path) -> epath.Path:
    """Returns the candidate whose directories under `root`, then name, best match `pair.name`."""
    expected = set(PurePosixPath(pair.name).parts[:-1])

    def score_similarity(file: epath.Path) -> tuple[int, int, bool]:
        actual = set(file.relative_to(root).parts[:-1])
        return len(actual & expected), -len(actual - expected), file.name == pair.input.name

    best_score = max(map(score_similarity, candidates))
    closest = [file for file in candidates if score_similarity(file) == best_score]
    return _require_single_match(pair.input, closest)


def _require_single_match(file: epath.Path, candidates: list[epath.Path]) -> epath.Path:
    """Returns the only one of `candidates`, or the only one with the exact name of `file`."""
    candidates = [other for other in candidates if other.name == file.name] or candidates
    if len(candidates) > 1:
        raise UserError(
            f"{file} matches more than one image. Keep one of:{format_item_list(candidates)}"
        )
    return candidates[0]


def _iterate_prefixes(stem: str) -> Iterator[str]:
    """Yields `stem` without its trailing parameters, longest first: 0001_0.8_0.2 and 1x2."""
    stem = strip_role_marker(stem)
    ends = [match.start() for match in re.finditer(r"[-_ ]|(?<=\d)x\d$", stem)]
    return (stem[:end] for end in reversed(ends))


def _index_by_stem(
    files: Iterable[epath.Path], normalize: Callable[[str], str]
) -> dict[str, list[epath.Path]]:
    index = defaultdict(list)
    for file in files:
        index[normalize(file.stem)].append(file)
    return dict(index)
