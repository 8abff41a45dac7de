"""Finds image files in a directory tree."""

import os
import unicodedata
from collections.abc import Collection, Iterator

from etils import epath

from awr_jax.errors import UserError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
TIFF_SUFFIXES = (".tif", ".tiff")
HEIF_SUFFIXES = (".heic", ".heif", ".hif")
IMAGE_SUFFIXES = (
    *(*JPEG_SUFFIXES, *TIFF_SUFFIXES, *HEIF_SUFFIXES),
    *(".png", ".apng", ".webp", ".gif", ".bmp", ".avif"),
)

# Created by archivers, network drives and Windows.
_SYSTEM_DIRECTORIES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def find_images(directory: epath.PathLike) -> list[epath.Path]:
    """Returns the sorted paths of all non-hidden images under `directory`."""
    return find_files(directory, IMAGE_SUFFIXES)


def find_files(directory: epath.PathLike, suffixes: Collection[str]) -> list[epath.Path]:
    """Returns the sorted non-hidden files under `directory` with one of `suffixes`, in any case."""
    directory = epath.Path(directory)
    if not directory.is_dir():
        raise UserError(
            f"{directory} {'is not a directory' if directory.exists() else 'does not exist'}."
        )
    matches = (
        path for path in _walk_files(directory, frozenset()) if path.suffix.lower() in suffixes
    )
    return sorted(matches, key=lambda path: path.parts)


def fold_name(name: str) -> str:
    """Normalizes `name` as case-insensitive, Unicode-normalizing file systems do."""
    return unicodedata.normalize("NFC", name).casefold()


def _walk_files(directory: epath.Path, ancestors: frozenset[str]) -> Iterator[epath.Path]:
    """Yields the files under `directory`, following symbolic links unless they form a cycle."""
    real_path = os.path.realpath(directory)
    if real_path in ancestors:
        return
    _, subdirectories, files = next(directory.walk(on_error=_raise_error))
    yield from (directory / name for name in files if not name.startswith("."))
    for name in subdirectories:
        if not name.startswith(".") and name not in _SYSTEM_DIRECTORIES:
            yield from _walk_files(directory / name, ancestors | {real_path})


def _raise_error(error: OSError) -> None:
    raise error
