"""Collects the images that `awr eval` and `awr detect` score into one list of pairs."""

import dataclasses
import logging
import os
from collections.abc import Callable, Sequence

from etils import epath

from awr_jax.datasets.discovery import Dataset
from awr_jax.datasets.name_patterns import get_directory_role
from awr_jax.datasets.pair_search import MissingTargets
from awr_jax.datasets.pairs import Pair, find_first_copies
from awr_jax.errors import format_item_list, require
from awr_jax.images.decoding import open_image, translate_read_errors
from awr_jax.images.file_search import find_images

logger = logging.getLogger(__name__)


def collect_evaluation_pairs(
    data: Sequence[str],
    input_directory: str | None,
    target_directory: str | None,
    load_datasets: Callable[[], Sequence[Dataset]],
) -> tuple[list[Pair], bool]:
    """Returns the pairs to score, and whether they have targets.

    `load_datasets` loads the data sets that the other arguments name. A photo without a target
    is returned as a pair whose `target` is its `input`.
    """
    if input_directory and not (target_directory or data):
        return _wrap_photos(find_images(input_directory), [input_directory]), False
    try:
        datasets = load_datasets()
    except MissingTargets:  # Such as a directory named "rain", which training must reject.
        photos = [file for directory in data for file in find_images(directory)]
        if input_directory or any(
            get_directory_role(file.parent.name) == "target" for file in photos
        ):
            raise  # Only some of the pairs lack their targets.
        return _wrap_photos(photos, data), False
    for dataset in datasets:
        logger.info(dataset.description)
    unpaired = [dataset.description for dataset in datasets if not dataset.pairs]
    if len(unpaired) == len(datasets):
        return _wrap_photos([photo for dataset in datasets for photo in dataset.clean], data), False
    require(
        not unpaired,
        "Some --data sets have targets and some have none. Score these separately:"
        + format_item_list(unpaired),
    )
    return _merge_datasets(datasets), True


def find_small_images(pairs: Sequence[Pair], min_size: int) -> set[Pair]:
    """Returns the `pairs` whose input is under `min_size` high or wide. It reads only headers."""
    small_pairs = set()
    for pair in pairs:
        with translate_read_errors(pair.input):
            header = open_image(pair.input)
        if min(header.height, header.width) < min_size:
            small_pairs.add(pair)
    return small_pairs


def _wrap_photos(photos: Sequence[epath.Path], directories: Sequence[str]) -> list[Pair]:
    require(bool(photos), f"There are no images in {', '.join(directories)}.")
    names = _get_relative_names(photos)
    return [Pair(name, path, path, name, None) for name, path in zip(names, photos, strict=True)]


def _merge_datasets(datasets: Sequence[Dataset]) -> list[Pair]:
    """Returns the distinct pairs, with names and scenes that are unique across `datasets`."""
    if len(datasets) == 1:
        return list(datasets[0].pairs)
    by_input = {pair.input.resolve(): pair for dataset in datasets for pair in dataset.pairs}
    pairs = list(by_input.values())
    names = _get_relative_names([pair.input for pair in pairs])
    scenes = find_first_copies(pair.target for pair in pairs)
    return [
        dataclasses.replace(pair, name=name, scene=str(scenes[pair.target]))
        for name, pair in zip(names, pairs, strict=True)
    ]


def _get_relative_names(files: Sequence[epath.Path]) -> list[str]:
    """Returns the paths of `files` relative to their deepest common directory."""
    paths = [(file.parent.resolve() / file.name).parts for file in files]
    depth = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    return ["/".join(path[depth:]) for path in paths]
