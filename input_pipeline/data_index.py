"""The list of a run's checked images. It is stored so that a resume reads no image."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import fsspec
from etils import epath

import awr_jax
from awr_jax import distributed
from awr_jax.datasets.pair_list import read_pair_list
from awr_jax.datasets.pairs import Pair
from awr_jax.images.file_search import IMAGE_SUFFIXES
from awr_jax.input_pipeline.tfds_source import PREFIX, RecordPath, get_dataset_directory
from awr_jax.serialization.layout import DATA_INDEX_VERSION
from awr_jax.storage import is_remote, write_bytes

type Item = Pair | epath.Path  # A path is a clean photo, which gets synthetic weather.

_SHA256_LENGTH = 64


class IndexEntry(NamedTuple):
    digest: str  # The SHA-256 of the input, followed by that of the target.
    input: str
    target: str = ""  # This and the following fields are empty for a clean photo.
    name: str = ""
    scene: str = ""
    weather: str | None = None

    @classmethod
    def from_item(cls, item: Item, digest: str) -> Self:
        if isinstance(item, Pair):
            return cls(
                digest, str(item.input), str(item.target), item.name, item.scene, item.weather
            )
        return cls(digest, str(item))

    def to_item(self) -> Item:
        if not self.target:
            return _parse_path(self.input)
        paths = _parse_path(self.input), _parse_path(self.target)
        return Pair(self.name, *paths, self.scene, self.weather)

    @property
    def file_digests(self) -> list[str]:
        starts = range(0, len(self.digest), _SHA256_LENGTH)
        return [self.digest[start : start + _SHA256_LENGTH] for start in starts]


@dataclasses.dataclass(frozen=True)
class Source:
    """The items of `entries`, created on access because paths are slow to build and pickle."""

    entries: list[IndexEntry]

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Item:
        return self.entries[index].to_item()


@dataclasses.dataclass(frozen=True)
class DataIndex:
    sources: tuple[Source, ...]
    validation: Source
    signature: str | None = None  # From `compute_signature`. An index without one is not stored.


def compute_signature(locations: Sequence[str], settings: Any) -> str:
    """Returns a hash of `settings` and of the names, sizes and times of the files in `locations`.

    A location is a directory, a pair list or a TFDS dataset. Every host must call this function.
    """

    def hash_metadata() -> str:
        files = [sorted(_stat_location(location)) for location in locations]
        return hashlib.sha256(
            json.dumps([awr_jax.__version__, settings, files]).encode()
        ).hexdigest()

    # A set, so that with shared storage the signature does not depend on the host count.
    return "".join(sorted(set(distributed.run_on_all_hosts(hash_metadata))))


def read_index(path: epath.Path, signature: str) -> DataIndex | None:
    """Returns the index at `path`, or None if any host finds it missing, damaged or stale."""
    index = None
    if _has_signature(path, signature):
        try:
            lines = path.read_bytes().splitlines()[1]
            *sources, validation = (Source([*map(IndexEntry._make, x)]) for x in json.loads(lines))
            index = DataIndex(tuple(sources), validation)
        except (ValueError, TypeError, IndexError):
            pass
    return index if all(distributed.gather_from_hosts(index is not None)) else None


def write_index(path: epath.Path, index: DataIndex) -> None:
    """Writes `index` to `path`, unless it has no signature."""
    if index.signature is not None:
        entries = [source.entries for source in (*index.sources, index.validation)]
        write_bytes(path, _encode_header(index.signature) + json.dumps(entries).encode() + b"\n")


def _has_signature(path: epath.Path, signature: str) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return bool(file.readline() == _encode_header(signature))


def _encode_header(signature: str) -> bytes:
    header = {"format_version": DATA_INDEX_VERSION, "signature": signature}
    return json.dumps(header).encode() + b"\n"


def _parse_path(text: str) -> epath.Path:
    record = text.removeprefix(f"{PREFIX}//")
    return epath.Path(text) if record == text else RecordPath(record)


def _stat_location(location: str) -> Iterator[tuple[str, str]]:
    """Yields the path and the metadata of each file that determines the dataset at `location`."""
    if location.startswith(PREFIX):
        yield from _stat_directory(str(get_dataset_directory(location)), suffixes=("",))
    elif (path := epath.Path(location)).is_dir():
        # The absolute path, because weather labels are inferred from the names of its parents.
        yield location if is_remote(location) else os.path.realpath(location), ""
        yield from _stat_directory(str(path), IMAGE_SUFFIXES)
    elif path.exists():
        rows, _ = read_pair_list(path)
        files = [str(file) for row in rows for file in (row.input, row.target)]
        yield from ((file, _stat_file(file)) for file in (str(path), *files))


def _stat_directory(directory: str, suffixes: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if is_remote(directory):
        file_system, root = fsspec.url_to_fs(directory)
        for name, info in file_system.find(root, detail=True).items():
            if name.lower().endswith(suffixes):
                yield name, _format_object_info(info)
        return
    visited = set()
    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # Another symbolic link to it, or a cycle.
            subdirectories.clear()
            yield parent, real_path
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        files = (f"{parent}/{name}" for name in names if name.lower().endswith(suffixes))
        yield from ((file, _stat_file(file)) for file in files)


def _stat_file(path: str) -> str:
    if is_remote(path):
        file_system, name = fsspec.url_to_fs(path)
        return _format_object_info(file_system.info(name))
    try:
        stat = os.stat(path)  # noqa: PTH116  (a `Path` for each file would double the time)
    except OSError as error:  # A broken link, for example. It matters only if the file is used.
        return str(error.errno)
    # The change time also reveals a replacement that preserves the modification time.
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _format_object_info(info: dict[str, Any]) -> str:
    return f"{info['size']} {info.get('etag') or info.get('ETag')}"
