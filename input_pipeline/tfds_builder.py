"""Packs datasets into TFDS ArrayRecord shards, without re-encoding the images."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from awr_jax import distributed
from awr_jax.datasets.discovery import Dataset
from awr_jax.errors import UserError, require
from awr_jax.input_pipeline.sources import check_item
from awr_jax.input_pipeline.tfds_source import CLEAN, INPUT, TARGET, import_tfds
from awr_jax.storage import create_staging_directory, resolve_path

_VERSION = "1.0.0"


def pack_dataset(
    name: str,
    splits: Mapping[str, Dataset],
    data_dir: epath.PathLike | None = None,
    overwrite: bool = False,
) -> epath.Path:
    """Writes `splits` as the TFDS dataset `name` in `data_dir`, and returns its directory.

    With `overwrite`, an existing dataset is replaced only once the new one is complete. Records
    keep the order of the files, so training on either is bit-identical.
    """
    require(
        re.fullmatch(r"[a-z][a-z0-9_]*", name) is not None,
        f"--name must have lowercase letters, digits and _, starting with a letter, got {name!r}.",
    )
    pair_counts = {split: len(dataset.pairs) for split, dataset in splits.items()}
    require(
        all(pair_counts.values()) or not any(pair_counts.values()),
        f"The splits must all be pairs or all be clean photos, got pair counts {pair_counts}.",
    )
    root = resolve_path(data_dir or import_tfds().core.constants.DATA_DIR) / name
    directory, backup = root / _VERSION, root / f".replaced-{_VERSION}"
    builder_class = _create_builder_class(name, splits)
    with create_staging_directory(root) as staging_directory:
        _resolve_backup(directory, backup)
        require(
            overwrite or not directory.exists(),
            f"{directory} exists. Pass --overwrite to replace it.",
        )
        items = [item for dataset in splits.values() for item in dataset.pairs or dataset.clean]
        distributed.map_across_hosts(check_item, items, "Checking")
        try:
            new_directory = _write_shards(builder_class, staging_directory)
        except (OSError, RuntimeError) as error:  # ArrayRecord raises the latter on a full disk.
            raise UserError(
                f"Cannot write {directory}: {error}\nIs the disk full? No dataset was replaced."
            ) from error
        try:
            if directory.exists():
                directory.rename(backup)
            new_directory.rename(directory)
        finally:
            _resolve_backup(directory, backup)
    return directory


def _resolve_backup(directory: epath.Path, backup: epath.Path) -> None:
    """Deletes `backup` if `directory` has replaced it, or else moves it back to `directory`."""
    if backup.exists():
        backup.rmtree() if directory.exists() else backup.rename(directory)


def _write_shards(builder_class: Any, data_dir: epath.Path) -> epath.Path:
    """Builds the dataset of `builder_class` in `data_dir`, and returns its directory."""
    tfds = import_tfds()
    tfds.display_progress_bar(sys.stderr.isatty())
    builder = builder_class(data_dir=data_dir, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return epath.Path(builder.data_dir)


def _create_builder_class(name: str, splits: Mapping[str, Dataset]) -> Any:
    tfds = import_tfds()
    is_paired = any(dataset.pairs for dataset in splits.values())
    images, labels = ((INPUT, TARGET), ("scene", "weather")) if is_paired else ((CLEAN,), ())
    features = {key: tfds.features.Image() for key in images}
    features |= {key: tfds.features.Text() for key in ("name", *labels)}

    class Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[name-defined, misc, call-arg]
        VERSION = tfds.core.Version(_VERSION)

        def _info(self) -> Any:
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features), disable_shuffling=True
            )

        def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
            return {split: self._generate_examples(dataset) for split, dataset in splits.items()}

        def _generate_examples(self, dataset: Dataset) -> Iterator[tuple[int, dict[str, Any]]]:
            return enumerate(_iterate_examples(dataset))

    Builder.name = name
    return Builder


def _iterate_examples(dataset: Dataset) -> Iterator[dict[str, Any]]:
    for photo in dataset.clean:
        yield {CLEAN: photo.read_bytes(), "name": os.fsencode(photo.name)}
    for pair in dataset.pairs:
        yield {
            INPUT: pair.input.read_bytes(),
            TARGET: pair.target.read_bytes(),
            "name": os.fsencode(pair.name),
            "scene": os.fsencode(pair.scene),
            "weather": pair.weather or "",
        }
