"""Random access to a directory that `awr priors` wrote."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import platformdirs
from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.priors import tfrecord
from awr_jax.priors.prior import Prior
from awr_jax.priors.record import Key, Record, parse_record, parse_record_header
from awr_jax.storage import hash_file, is_remote, read_manifest, write_atomically

FORMAT_VERSION = 1
MANIFEST = "priors.json"
RECORD_FILES = "priors-*.tfrecord"


class _RecordLocation(NamedTuple):
    file_name: str
    offset: int
    image_path: str


def hash_manifest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:16]


class PriorStore:
    """The priors in `directory`, keyed by image content.

    The constructor verifies every record and indexes its offset. Remote files are copied to the
    user's cache, so that a lookup makes no request. The store has no open file, so it can be
    pickled for the Grain workers.
    """

    def __init__(self, directory: epath.PathLike) -> None:
        self.directory = epath.Path(directory)
        require(
            (self.directory / MANIFEST).exists(),
            f"{self.directory} contains no priors: it has no {MANIFEST}. Run `awr priors`.",
        )
        manifest = read_manifest(self.directory / MANIFEST, FORMAT_VERSION)
        self._locations: dict[Key, _RecordLocation] = {}
        self._local_files: dict[str, epath.Path] = {}
        self._image_hashes: dict[str, str] = {}
        manifest_hash, record_hashes = hash_manifest(manifest), {}
        for file in sorted(self.directory.glob(RECORD_FILES)):
            file_name, file_hash = file.name, hashlib.sha256()
            for offset, payload in tfrecord.scan_records(file):
                key, image_path, stored_hash = parse_record_header(payload)
                if stored_hash != manifest_hash:
                    raise UserError(
                        f"{file} is stale: its models or prompts differ from those in "
                        f"{self.directory / MANIFEST}. Delete it, and run `awr priors` again."
                    )
                self._locations[key] = _RecordLocation(file_name, offset, image_path)
                record_hashes[key] = hashlib.sha256(payload).digest()
                file_hash.update(record_hashes[key])
            self._local_files[file_name] = (
                _copy_to_cache(file, file_hash.hexdigest()) if is_remote(file) else file
            )
        self.text_encoder: str = manifest["settings"]["text_encoder"]
        self.width: int = manifest["width"]
        self.digest = hashlib.sha256(b"".join(sorted(record_hashes.values()))).hexdigest()

    def keys(self) -> Set[Key]:
        return self._locations.keys()

    def read(self, key: Key) -> Record:
        file_name, offset, _ = self._locations[key]
        return parse_record(tfrecord.read_record_at(self._local_files[file_name], offset))

    def get(self, path: epath.PathLike, weather_type: str | None = None) -> Prior:
        """Returns the prior of the image `path`, under the synthetic `weather_type` if any."""
        key = self._compute_key(path, weather_type)
        if key not in self._locations:
            raise UserError(self._format_missing_error(path, key))
        return self.read(key).prior

    def add_image_hashes(self, hashes: Iterable[tuple[epath.PathLike, str]]) -> None:
        """Caches `hashes`, each a path and its `hash_file`, so that lookups do not read it."""
        self._image_hashes.update((os.fspath(path), value) for path, value in hashes)

    def require(
        self, paths: Iterable[epath.PathLike], weather_types: Sequence[str | None] = (None,)
    ) -> None:
        """Raises `UserError` unless each of `paths` has a record for each of `weather_types`."""
        keys = ((path, self._compute_key(path, name)) for path in paths for name in weather_types)
        if missing := [(path, key) for path, key in keys if key not in self._locations]:
            total = f" Missing records: {len(missing)}." if len(missing) > 1 else ""
            raise UserError(self._format_missing_error(*missing[0]) + total)

    def require_encoder(self, name: str | None) -> None:
        """Raises `UserError` unless `name`, the weights' text encoder, produced these priors."""
        require(
            name is not None,
            f"These weights were trained without priors, so they cannot use {self.directory}.",
        )
        require(
            name == self.text_encoder,
            f"{self.directory / MANIFEST} names the text encoder {self.text_encoder}, but the "
            f"weights were trained with {name}. Export again with --text-encoder {name}.",
        )

    def _compute_key(self, path: epath.PathLike, weather_type: str | None) -> Key:
        name = os.fspath(path)
        if name not in self._image_hashes:
            self._image_hashes[name] = hash_file(path)
        return Key(self._image_hashes[name], weather_type or "")

    def _format_missing_error(self, path: epath.PathLike, key: Key) -> str:
        weather_type = key.weather_type
        command = f"`awr priors{' --synthetic' if weather_type else ''}`"
        image = f"{path} under synthetic weather ({weather_type})" if weather_type else str(path)
        for other, (file_name, _, image_path) in self._locations.items():
            if other.weather_type == weather_type and f"/{path}".endswith(f"/{image_path}"):
                return (
                    f"The prior of {image} in {self.directory / file_name} is stale: it was "
                    f"exported from a different file of that name. Run {command} again."
                )
        return f"{self.directory} has no prior for {image}. Run {command} on its directory."


def _copy_to_cache(file: epath.Path, content_hash: str) -> epath.Path:
    """Returns a local copy of `file`. Naming it by `content_hash` keeps it from becoming stale."""
    copy = epath.Path(platformdirs.user_cache_path("awr-jax"), "priors", f"{content_hash}.tfrecord")
    if not copy.exists():
        with (
            write_atomically(copy) as partial,
            partial.open("wb") as destination,
            file.open("rb") as source,
        ):
            shutil.copyfileobj(source, destination)
    return copy
