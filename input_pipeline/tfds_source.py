"""Reads `tfds:NAME[@SPLIT]`, a prepared TFDS dataset in ArrayRecord files, without TensorFlow.

Each image gets a path object that reads from its record, so other modules handle only paths.
"""

import functools
import io
import threading
from typing import IO, Any
from urllib.parse import quote, unquote

from etils import epath
from etils.epath.stat_utils import StatResult

from awr_jax.datasets.discovery import Dataset, Purpose
from awr_jax.datasets.pairs import Pair
from awr_jax.errors import UserError, require
from awr_jax.priors.tfrecord import Example

PREFIX = "tfds:"
INPUT, TARGET, CLEAN = "input", "target", "image"

_DEFAULT_SPLITS = {"train": ("train",), "test": ("validation", "test")}
_read_lock = threading.Lock()  # TFDS opens its readers lazily, which is not thread-safe.


def import_tfds() -> Any:
    try:
        import tensorflow_datasets
    except ImportError as error:
        raise UserError("TFDS needs an extra: pip install 'awr-jax[tfds]'.") from error
    return tensorflow_datasets


@epath.register_path_cls
class RecordPath(epath.Path):  # type: ignore[misc]
    """An image in a record. The parts are dataset, split, record index, feature and file name."""

    def __str__(self) -> str:
        return f"{PREFIX}//{'/'.join(self.parts)}"

    def resolve(self, strict: bool = False) -> "RecordPath":
        return self

    def read_bytes(self) -> bytes:
        name, split, index, feature, _ = map(unquote, self.parts)
        return _read_record(name, split, int(index))[feature]

    def open(self, mode: str = "rb", *_: Any, **__: Any) -> IO[Any]:
        return io.BytesIO(self.read_bytes())

    def stat(self) -> StatResult:
        return StatResult(is_directory=False, length=len(self.read_bytes()), mtime=0)


def read_tfds(spec: str, purpose: Purpose) -> Dataset:
    """Returns the dataset that `spec` names. `purpose` selects the split if `spec` has none.

    The features `input` and `target` make pairs, and `image` makes clean photos.
    """
    from awr_jax import distributed  # It imports JAX, which `awr eval --restored` does not need.

    name, _, split = spec.removeprefix(PREFIX).partition("@")
    info = _load_builder(name).info
    split = split or next((each for each in _DEFAULT_SPLITS[purpose] if each in info.splits), "")
    require(
        split.partition("[")[0] in info.splits,
        f"Name one of the splits of {PREFIX}{name} after an @: {', '.join(info.splits)}. "
        f"Got {split=}.",
    )
    features = set(info.features.keys())
    is_paired = features >= {INPUT, TARGET}
    require(
        is_paired or CLEAN in features,
        f"{spec} needs the features {INPUT} and {TARGET}, or {CLEAN}, but has {sorted(features)}.",
    )
    name = ":".join(info.full_name.rsplit("/", 1))  # Pins the version for the Grain workers.

    def read_labels(index: int) -> list[str]:
        record = _read_record(name, split, index)
        file_name, scene, weather = (
            record.get(key, b"").decode(errors="replace") for key in ("name", "scene", "weather")
        )
        file_name = file_name or str(index)
        return [file_name, scene or file_name, weather]

    def create_path(index: int, feature: str, file_name: str) -> epath.Path:
        parts = (name, split, str(index), feature)
        return RecordPath(*(quote(part, safe=":") for part in parts), file_name.rpartition("/")[2])

    def create_pair(index: int, file_name: str, scene: str, weather: str) -> Pair:
        paths = create_path(index, INPUT, file_name), create_path(index, TARGET, scene)
        return Pair(file_name, *paths, scene, weather or None)

    indices = range(len(_open_source(name, split)))
    rows = distributed.map_across_hosts(read_labels, indices, "Listing", threads=1)
    require(bool(rows), f"{spec} contains no images.")
    summary = f"{PREFIX}{name}@{split}: {len(rows)} {'pairs' if is_paired else 'clean photos'}"
    if is_paired:
        return Dataset(tuple(create_pair(index, *rows[index]) for index in indices), (), summary)
    photos = tuple(create_path(index, CLEAN, rows[index][0]) for index in indices)
    return Dataset((), photos, summary)


def get_dataset_directory(spec: str) -> epath.Path:
    """Returns the directory with the files of the dataset that `spec` names."""
    return epath.Path(_load_builder(spec.removeprefix(PREFIX).partition("@")[0]).data_dir)


@functools.cache
def _load_builder(name: str) -> Any:
    """Loads the dataset `name` from its files. `tfds.builder` could query the network."""
    tfds = import_tfds()
    from tensorflow_datasets.core.read_only_builder import builder_from_files

    try:
        builder = builder_from_files(name)
    except ValueError as error:
        raise UserError(
            f"No prepared TFDS dataset is named {name!r} in {tfds.core.constants.DATA_DIR}. Set "
            "TFDS_DATA_DIR to the directory that contains it, or create it with `awr pack`."
        ) from error
    require(
        builder.info.file_format == tfds.core.FileFormat.ARRAY_RECORD,
        f"{PREFIX}{name} has file_format={builder.info.file_format}. Build it with "
        "--file_format=array_record.",
    )
    return builder


@functools.cache
def _open_source(name: str, split: str) -> Any:
    raw_bytes = import_tfds().decode.DeserializeMethod.RAW_BYTES  # TFDS's parser needs TensorFlow.
    try:
        return _load_builder(name).as_data_source(split, deserialize_method=raw_bytes)
    except (ValueError, AssertionError) as error:
        raise UserError(f"Cannot read {PREFIX}{name}@{split}: {error}") from error


@functools.lru_cache(maxsize=32)  # A pair's two images are read consecutively.
def _read_record(name: str, split: str, index: int) -> dict[str, bytes]:
    """Returns the bytes features of record `index`, without decoding them."""
    with _read_lock:
        source = _open_source(name, split)
        try:
            features = Example.FromString(source[index]).features.feature
        except (RuntimeError, IndexError) as error:
            raise UserError(
                f"Record {index} of {PREFIX}{name}@{split} is damaged or missing: {error}"
            ) from error
    values = {key: feature.bytes_list.value for key, feature in features.items()}
    return {key: value[0] for key, value in values.items() if value}
