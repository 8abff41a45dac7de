"""Maps the input paths of `awr restore` to output paths."""

import functools
import logging
import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from awr_jax.errors import UserError, format_item_list
from awr_jax.images.encoding import FORMATS
from awr_jax.images.file_search import IMAGE_SUFFIXES, find_files, fold_name
from awr_jax.images.sidecars import Sidecar, find_sidecars
from awr_jax.inference.output_manifest import OutputManifest

logger = logging.getLogger(__name__)

VIDEO_FORMATS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".ts")
_VIDEO_SUFFIXES = (*VIDEO_FORMATS, ".mpg", ".mpeg", ".wmv", ".flv", ".3gp")
_MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *_VIDEO_SUFFIXES)
_UNSUPPORTED_SUFFIXES = (
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".raf", ".orf", ".rw2", ".pef"),
    *(".srw", ".3fr", ".iiq", ".gpr", ".x3f", ".raw"),
    *(".jp2", ".j2k", ".jpx", ".jpf", ".jxl", ".jxr", ".exr", ".hdr", ".psd", ".tga", ".qoi"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".pfm", ".pcx", ".dds", ".dcm", ".fits", ".heics", ".avifs"),
    *(".ecw", ".sid", ".ntf", ".img", ".vrt", ".insp"),
    *(".mxf", ".ogv", ".vob", ".asf", ".dv", ".3g2", ".y4m", ".insv", ".360", ".h264", ".hevc"),
)


class Job(NamedTuple):
    media_type: Literal["photo", "video"]
    source: Path
    output: Path
    sidecars: tuple[Sidecar, ...]


class JobPlan(NamedTuple):
    jobs: list[Job]
    unsupported_files: list[Path]  # Images and videos in formats that cannot be read.


def plan_jobs(
    paths: Sequence[Path],
    output_directory: Path,
    file_format: str | None = None,
    is_excluded: Callable[[Path], bool] = lambda path: False,
) -> JobPlan:
    """Mirrors `paths` in `output_directory`. No output is an input or has two sources.

    `is_excluded` filters the files that are found in directories.
    """
    suffix = None if file_format is None else _parse_format(file_format)
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"-o must be a directory, but {output_directory} is a file.")
    names: dict[Path, Path] = {}
    for path in paths:
        for source, name in _find_sources(path, output_directory, is_excluded).items():
            names.setdefault(Path(os.path.abspath(source)), name)  # noqa: PTH100 (keeps links)
    if unsupported_files := [path for path in names if path.suffix.lower() not in _MEDIA_SUFFIXES]:
        logger.warning(
            "These files are in unsupported formats. Convert or develop them first:%s",
            format_item_list(unsupported_files),
        )
        names = {
            path: name for path, name in names.items() if path.suffix.lower() in _MEDIA_SUFFIXES
        }
    if not names:
        raise UserError(f"There are no images or videos in:{format_item_list(paths)}")
    if len(set(names.values())) < len(names):
        common_root = os.path.commonpath(list(names))
        logger.info(
            "Some inputs share a name, so the outputs mirror the tree under %s.", common_root
        )
        names = {source: source.relative_to(common_root) for source in names}

    jobs = []
    for source, name in _assign_unique_names(names, suffix).items():
        output, is_video = output_directory / name, _is_video(source)
        sidecars = tuple(find_sidecars(source, output, is_video))
        jobs.append(Job("video" if is_video else "photo", source, output, sidecars))
    inputs = {job.source.resolve() for job in jobs}
    if collisions := [job.output for job in jobs if job.output.resolve() in inputs]:
        raise UserError(
            f"These inputs would be overwritten. Choose another -o:{format_item_list(collisions)}"
        )
    return JobPlan(jobs, unsupported_files)


def _parse_format(file_format: str) -> str:
    suffix = "." + file_format.lower().removeprefix(".")
    if suffix not in (*FORMATS, *VIDEO_FORMATS):
        choices = ", ".join(choice[1:] for choice in (*FORMATS, *VIDEO_FORMATS))
        raise UserError(f"--format must be one of {choices}, got {file_format!r}.")
    return suffix


def _find_sources(
    path: Path, output_directory: Path, is_excluded: Callable[[Path], bool]
) -> dict[Path, Path]:
    """Returns the images and videos at `path`, each with its path in `output_directory`."""
    suffixes = (*_MEDIA_SUFFIXES, *_UNSUPPORTED_SUFFIXES)
    if path.is_file():
        if path.suffix.lower() in suffixes:
            return {path: Path(path.name)}
        if path.suffix.lower() != ".srt":  # A shell's * also matches other files.
            logger.warning("Ignored %s, which is not named as an image or a video.", path)
        return {}
    resolved_output = output_directory.resolve()
    if path.resolve() == resolved_output:
        raise UserError(f"{output_directory} is both the input and the output. Choose another -o.")
    files = [Path(file) for file in find_files(path, suffixes) if not is_excluded(Path(file))]
    if not path.resolve().is_relative_to(resolved_output):
        files = [
            file for file in files if not file.parent.resolve().is_relative_to(resolved_output)
        ]
    return {file: file.relative_to(path) for file in _exclude_earlier_outputs(files, path)}


def _exclude_earlier_outputs(files: Sequence[Path], input_directory: Path) -> list[Path]:
    """Removes the `files` that a restore into a subdirectory of `input_directory` wrote."""
    load_manifest = functools.cache(OutputManifest)

    def is_output(file: Path) -> bool:
        subdirectories = file.parents[: len(file.relative_to(input_directory).parts) - 1]
        return any(load_manifest(directory).find_row(file) for directory in subdirectories)

    inputs = [file for file in files if not is_output(file)]
    if output_count := len(files) - len(inputs):
        logger.info("Ignored earlier outputs under %s: %d.", input_directory, output_count)
    return inputs


def _assign_unique_names(names: dict[Path, Path], suffix: str | None) -> dict[Path, Path]:
    """Applies `suffix` to `names`, and makes them unique on case-insensitive file systems."""
    target_names = {source: _apply_format(name, suffix) for source, name in names.items()}
    counts = Counter(fold_name(str(name)) for name in target_names.values())
    used_names: set[str] = set()
    unique_names = {}
    for source, name in target_names.items():
        candidate = name
        if name != names[source] and counts[fold_name(str(name))] > 1:
            candidate = name.with_name(source.name + name.suffix)
        number = 1
        while fold_name(str(candidate)) in used_names or (
            candidate != name and fold_name(str(candidate)) in counts
        ):
            number += 1
            candidate = name.with_stem(f"{name.stem}-{number}")
        if candidate != name:
            logger.info("%s is written as %s, to avoid a name collision.", source, candidate)
        used_names.add(fold_name(str(candidate)))
        unique_names[source] = candidate
    return unique_names


def _apply_format(name: Path, suffix: str | None) -> Path:
    writable, default = (VIDEO_FORMATS, ".mkv") if _is_video(name) else (tuple(FORMATS), ".png")
    if suffix in writable:
        return name.with_suffix(suffix)
    return name if name.suffix.lower() in writable else name.with_suffix(default)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES
