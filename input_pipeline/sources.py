"""Splits datasets into training sources and validation images, and checks every file."""

import dataclasses
import hashlib
import logging
import math
import os
from collections.abc import Mapping, Sequence

from awr_jax import distributed
from awr_jax.datasets.discovery import Dataset
from awr_jax.datasets.pairs import Pair, find_first_copies, find_shared_scenes, read_pair
from awr_jax.errors import require
from awr_jax.images.rgb import check_readable
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.data_index import DataIndex, IndexEntry, Item, Source
from awr_jax.priors.store import PriorStore
from awr_jax.storage import hash_file
from awr_jax.weather_types import parse_weather_types

logger = logging.getLogger(__name__)

_MAX_VALIDATION_SCENES = 32


@dataclasses.dataclass(frozen=True)
class TrainingData:
    index: DataIndex
    prior_store: PriorStore | None
    digest: str  # Of the content and order of everything that is trained on.
    contents: Mapping[str, str]  # A readable summary, to show where the data of two runs differ.

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.index.sources

    @property
    def validation(self) -> Source:
        return self.index.validation


def prepare_data(
    config: DataConfig,
    datasets: Sequence[Dataset],
    validation: Dataset | None = None,
    prior_store: PriorStore | None = None,
) -> TrainingData:
    """Checks every image of `datasets` and `validation`, and returns them as input for `train`.

    Without `validation`, whole scenes of each dataset are held out.
    """
    check_data_config(config, len(datasets), prior_store)
    index = index_datasets(datasets, validation, config.validation_share)
    return create_training_data(config, index, prior_store)


def check_data_config(config: DataConfig, source_count: int, store: PriorStore | None) -> None:
    """Raises `UserError` if `config` does not fit `source_count` sources and the priors `store`."""
    require(
        len(config.weights) in (0, source_count),
        f"data.weights has {len(config.weights)} entries for {source_count} sources.",
    )
    require(
        store is not None or config.priors != "required",
        "data.priors is 'required'. Export the priors with `awr priors`, and pass --priors.",
    )


def index_datasets(
    datasets: Sequence[Dataset], validation: Dataset | None, validation_fraction: float
) -> DataIndex:
    """Decodes and hashes every image, so that an invalid file is reported before training.

    Without `validation`, `validation_fraction` of each dataset's scenes are held out.
    """
    sources: list[Sequence[Item]] = []
    validation_items: list[Item] = list(validation.pairs or validation.clean) if validation else []
    for dataset in datasets:
        logger.info(dataset.description)
        if dataset.clean:
            logger.info("  These are taken as clean targets, and get synthetic weather.")
        train_split, validation_split = split_validation(
            dataset.pairs or dataset.clean, 0 if validation else validation_fraction
        )
        sources.append(train_split)
        validation_items += validation_split
    train_items = [item for source in sources for item in source]
    digests = iter(
        distributed.map_across_hosts(check_item, train_items + validation_items, "Checking")
    )
    *train_sources, validation_source = (
        Source([IndexEntry.from_item(item, next(digests)) for item in items])
        for items in (*sources, validation_items)
    )
    if shared_scenes := distributed.run_on_primary_host(
        lambda: find_shared_scenes(_select_pairs(train_items), _select_pairs(validation_items))
    ):
        logger.warning(
            f"{len(shared_scenes)} validation scenes are also trained on: "
            + ", ".join(shared_scenes[:5])
        )
    return DataIndex(tuple(train_sources), validation_source)


def create_training_data(
    config: DataConfig, index: DataIndex, prior_store: PriorStore | None
) -> TrainingData:
    """Checks that `prior_store` covers `index`, and computes the data digest. Reads no image."""
    digests = [entry.digest for source in index.sources for entry in source.entries]
    logger.info(f"Training on {len(digests)} images, and validating on {len(index.validation)}.")
    contents = {
        f"source_{number}": _describe_source(source)
        for number, source in enumerate(index.sources, start=1)
    }
    if prior_store is not None:
        entries = [x for source in (*index.sources, index.validation) for x in source.entries]
        prior_store.add_image_hashes((x.input, x.file_digests[0]) for x in entries)
        prior_store.require(x.input for x in entries if x.target)
        weather_types = sorted({parse_weather_types(name)[0] for name in config.weather.kinds})
        prior_store.require((x.input for x in entries if not x.target), weather_types)
        digests.append(prior_store.digest)
        record_count = len(prior_store.keys())
        contents["priors"] = f"{record_count} records (content {prior_store.digest[:12]})"
    digest = _hash_repr((digests, [len(source) for source in index.sources]))
    return TrainingData(index, prior_store, digest, contents)


def split_validation(
    items: Sequence[Item], fraction: float
) -> tuple[Sequence[Item], Sequence[Item]]:
    """Returns the training and validation `items`, with `fraction` of the scenes in the second.

    Scenes are chosen by the hashes of their names, so the split is the same for every seed.
    """
    originals = find_first_copies(item for item in items if not isinstance(item, Pair))
    names = [item.scene if isinstance(item, Pair) else originals[item].name for item in items]
    scenes = sorted(set(names), key=lambda name: hashlib.sha256(os.fsencode(name)).digest())
    scene_count = min(math.ceil(fraction * len(scenes)), _MAX_VALIDATION_SCENES, len(scenes) - 1)
    held_out = set(scenes[:scene_count])
    return (
        tuple(item for item, name in zip(items, names, strict=True) if name not in held_out),
        tuple(item for item, name in zip(items, names, strict=True) if name in held_out),
    )


def check_item(item: Item) -> str:
    """Decodes `item`, which raises `UserError` for an invalid file, and returns its digest."""
    if isinstance(item, Pair):
        read_pair(item)
        return hash_file(item.input) + hash_file(item.target)
    check_readable(item)
    return hash_file(item)


def _select_pairs(items: Sequence[Item]) -> list[Pair]:
    return [item for item in items if isinstance(item, Pair)]


def _describe_source(source: Source) -> str:
    content = _hash_repr([entry.digest for entry in source.entries])[:12]
    if labels := [entry.weather for entry in source.entries if entry.target]:
        return f"{len(source)} pairs (content {content}, weather labels {_hash_repr(labels)[:12]})"
    return f"{len(source)} clean photos (content {content})"


def _hash_repr(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
