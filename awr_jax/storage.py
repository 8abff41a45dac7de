"""Atomic writes, content digests and versioned manifests, on local and remote paths."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from etils import epath

from awr_jax.errors import UserError, require

OUTPUT_LOCK = ".awr-output.lock"
_PARTIAL_NAME = re.compile(r"\.partial-([0-9a-f]{12}-)?\d+(\..+)?")


@contextmanager
def write_atomically(path: epath.PathLike) -> Iterator[epath.Path]:
    """Yields a hidden temporary path, and renames it to `path` if the block succeeds."""
    path = epath.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A hash of the name, because a prefix could exceed the file system's limit on name length.
    name_hash = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:12]
    partial_path = path.with_name(f".partial-{name_hash}-{os.getpid()}{path.suffix}")
    try:
        yield partial_path
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)


@contextmanager
def lock_output_directory(directory: epath.PathLike) -> Iterator[None]:
    """Creates and locks `directory`, then removes the partial outputs of killed processes in it.

    Raises `UserError` if another command holds the lock. The operating system releases the lock
    on any exit. Object stores have no locks, so a remote `directory` is only cleaned.
    """
    import filelock  # It imports asyncio, which data loader workers do not need.

    epath.Path(directory).mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if not is_remote(directory):
            lock_path = Path(directory, OUTPUT_LOCK)
            try:
                stack.enter_context(filelock.FileLock(lock_path, blocking=False))
            except filelock.Timeout:
                raise UserError(
                    f"Another awr command is writing to {directory}. Wait for it, or choose "
                    "another output directory."
                ) from None
            if os.name == "posix":  # On Windows, filelock removes the file itself.
                stack.callback(lock_path.unlink, missing_ok=True)
        remove_partial_outputs(directory)
        yield


def remove_partial_outputs(directory: epath.PathLike) -> None:
    """Removes the temporary files and staging directories in `directory`, non-recursively.

    The caller must be the only writer: see `lock_output_directory`.
    """
    directory = epath.Path(directory)
    for path in directory.iterdir() if directory.exists() else ():  # A new remote one does not.
        if _PARTIAL_NAME.fullmatch(path.name):
            path.rmtree() if path.is_dir() else path.unlink(missing_ok=True)


@contextmanager
def create_staging_directory(directory: epath.PathLike) -> Iterator[epath.Path]:
    """Locks `directory` and yields a hidden subdirectory, which is removed after the block."""
    with lock_output_directory(directory):
        staging_directory = epath.Path(directory) / f".partial-{os.getpid()}"
        staging_directory.mkdir()
        try:
            yield staging_directory
        finally:
            with suppress(OSError):  # After a failure, Orbax's threads may still be writing.
                staging_directory.rmtree()


@contextmanager
def translate_write_errors(failure: str, advice: str) -> Iterator[None]:
    """Raises write errors as a `UserError` that starts with `failure` and ends with `advice`.

    This includes `ValueError`, which is how Orbax's TensorStore reports a full disk.
    """
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).partition(" [")[0]  # Drops TensorStore's source locations.
        raise UserError(f"{failure}: {reason}\nIs the disk full? {advice}") from error


def write_bytes(path: epath.PathLike, content: bytes) -> None:
    with write_atomically(path) as partial_path:
        partial_path.write_bytes(content)


def write_json(path: epath.PathLike, content: Mapping[str, Any]) -> None:
    write_bytes(path, json.dumps(content, indent=2).encode() + b"\n")


def read_manifest(path: epath.PathLike, max_version: int) -> dict[str, Any]:
    """Reads the JSON object at `path`, whose `format_version` must not exceed `max_version`."""
    try:
        manifest: dict[str, Any] = json.loads(epath.Path(path).read_bytes())
        version = int(manifest["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged, or is not one of awr's files: {error}") from error
    if version > max_version:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{max_version}. Upgrade awr-jax."
        )
    return manifest


def hash_file(path: epath.PathLike) -> str:
    """Returns the SHA-256 hex digest of the file at `path`."""
    with epath.Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_file_size(path: epath.PathLike) -> int:
    """Returns the size of the file at `path` in bytes.

    Use it instead of `epath.Path.stat`, which raises `KeyError` for a local file whose owner or
    group has no name, as on Docker and NFS mounts.
    """
    return epath.Path(path).stat().length if is_remote(path) else Path(path).stat().st_size


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: epath.PathLike) -> epath.Path:
    """Returns `path` as an absolute path, which Orbax requires. A remote path is unchanged."""
    return epath.Path(path) if is_remote(path) else epath.Path(path).expanduser().resolve()


def require_writable(paths: Iterable[epath.PathLike | None], overwrite: bool) -> None:
    """Raises `UserError` unless a file can be created at each of `paths`. None is ignored."""
    for path in map(epath.Path, filter(None, paths)):
        require(not path.is_dir(), f"{path} is a directory. Name a file.")
        require(overwrite or not path.exists(), f"{path} exists. Pass --overwrite to replace it.")
        ancestor = next((parent for parent in path.parents if parent.exists()), None)
        require(
            ancestor is None or ancestor.is_dir(),
            f"Cannot write {path}: {ancestor} is not a directory.",
        )
