"""The report of `awr restore`: what changed in each file, as a page and as CSV."""

import csv
import io
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from tqdm import tqdm

from awr_jax.errors import UserError
from awr_jax.evaluation.page import PAGE, Picture, encode_preview, write_page
from awr_jax.images.file_search import IMAGE_SUFFIXES
from awr_jax.images.readers import read_preview
from awr_jax.images.rgb import Rgb, resize_image
from awr_jax.storage import write_bytes

_CSV = "report.csv"
_PREVIEWS = "previews"
_PREVIEW_NAME = re.compile(r"\d+-(thumbnail|input|output|difference)\.jpg")
_PREVIEW_SIZE, _THUMBNAIL_SIZE = 1024, 256
_PREVIEW_THREADS = 4  # Each may hold a whole decoded image.
# The difference map's color at each absolute difference. One scale serves every file.
_COLOR_SCALE = {
    0: (0, 0, 0),
    8: (70, 20, 120),
    24: (200, 50, 90),
    48: (250, 150, 30),
    96: (255, 255, 190),
}


class FileChange(NamedTuple):
    name: str  # The output's path, relative to the output directory.
    source: Path
    output: Path
    status: Literal["restored", "unchanged", "failed"]
    weather: tuple[str, ...] = ()  # Empty if the weights have no classifier.
    mean_change: float | None = None  # The mean absolute difference, in 8-bit levels.
    message: str = ""  # The error of a failed file.


class _Row(NamedTuple):
    change: FileChange
    id: str
    thumbnail: str  # A relative URI, or "" for a file without previews.
    previews: list[str]  # The URIs of the input, the output and the difference map.


def list_report_files(directory: Path) -> list[Path]:
    """Returns the files in `directory` that mark an existing report."""
    return [directory / PAGE, directory / _CSV]


def write_restore_report(
    directory: Path, changes: Sequence[FileChange], weights_description: str
) -> Path:
    """Writes or replaces the report of `changes` in `directory`, and returns its page."""
    changes = sorted(map(_hide_paths, changes), key=_get_sort_key)
    for stale in (directory / _PREVIEWS).glob("*.jpg"):
        if _PREVIEW_NAME.fullmatch(stale.name):
            stale.unlink()
    with ThreadPoolExecutor(_PREVIEW_THREADS) as pool:
        pending = pool.map(lambda item: _write_previews(directory, *item), enumerate(changes))
        rows = list(tqdm(pending, "Writing the report", len(changes), leave=False, disable=None))
    write_bytes(directory / _CSV, _format_csv(changes))
    write_page(
        directory / PAGE,
        "restore_report.html",
        rows=rows,
        weights=weights_description,
        csv_name=_CSV,
        max_change=max((change.mean_change or 0 for change in changes), default=0),
        pictures=[Picture("input", ""), Picture("output", "")],
        color_scale=_COLOR_SCALE,
        preview_size=_PREVIEW_SIZE,
    )
    return directory / PAGE


def _get_sort_key(change: FileChange) -> tuple[float, str]:
    """Orders by decreasing change, with unknown changes last."""
    return 1 if change.mean_change is None else -change.mean_change, change.name


def _hide_paths(change: FileChange) -> FileChange:
    """Replaces the absolute paths in an error message, because reports are sent to others."""
    message = change.message.replace(str(change.source), change.source.name)
    return change._replace(message=message.replace(str(change.output), change.name))


def _write_previews(directory: Path, index: int, change: FileChange) -> _Row:
    row = _Row(change, f"file-{index}", "", [])
    if change.status == "failed" or change.source.suffix.lower() not in IMAGE_SUFFIXES:
        return row
    try:
        before = read_preview(change.source, _PREVIEW_SIZE)
        after = read_preview(change.output, _PREVIEW_SIZE)
    except (UserError, OSError):  # The file was moved or replaced during the run.
        return row
    after = resize_image(after, *before.shape[:2])

    def write_preview(role: str, pixels: Rgb, max_size: int = _PREVIEW_SIZE) -> str:
        uri = f"{_PREVIEWS}/{index}-{role}.jpg"
        write_bytes(directory / uri, encode_preview(pixels, max_size))
        return uri

    input_uri = write_preview("input", before)
    output_uri = input_uri if np.array_equal(before, after) else write_preview("output", after)
    difference_uri = write_preview("difference", _render_difference(before, after))
    return row._replace(
        thumbnail=write_preview("thumbnail", after, _THUMBNAIL_SIZE),
        previews=[input_uri, output_uri, difference_uri],
    )


def _render_difference(before: Rgb, after: Rgb) -> Rgb:
    """Colors each pixel by its absolute difference, averaged over R, G and B."""
    channel_sums = np.abs(before.astype(np.int16) - after).sum(axis=2)
    levels = np.arange(3 * 255 + 1) / 3
    channels = zip(*_COLOR_SCALE.values(), strict=True)
    palette = np.stack([np.interp(levels, list(_COLOR_SCALE), values) for values in channels], 1)
    colored: Rgb = palette.round().astype(np.uint8)[channel_sums]
    return colored


def _format_csv(changes: Sequence[FileChange]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS)
    writer.writerow(["name", "status", "weather", "mean_change", "message"])
    writer.writerows(
        [
            _escape_formula(change.name),
            change.status,
            ",".join(change.weather),
            None if change.mean_change is None else round(float(change.mean_change), 2),
            _escape_formula(change.message),
        ]
        for change in changes
    )
    # Excel reads UTF-8 only after a byte order mark.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _escape_formula(text: str) -> str:
    """Prefixes an apostrophe if a spreadsheet would evaluate `text`, or if it starts with one."""
    return f"'{text}" if re.match(r"['\t\r\n]|\s*[-=+@＝＋－＠]", text) else text
