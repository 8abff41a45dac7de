"""Reads a pair list: a table with the columns `input`, `target` and optionally `weather`."""

import csv
import io
from collections.abc import Sequence
from typing import NamedTuple

from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.images.file_search import IMAGE_SUFFIXES
from awr_jax.storage import is_remote
from awr_jax.weather_types import CLEAR, parse_weather_types

_COLUMNS = ("input", "target", "weather")
_DELIMITERS = "\t;, "

type _Table = list[tuple[int, list[str]]]  # The line number and the cells of each nonempty row.


class PairRow(NamedTuple):
    name: str
    input: epath.Path
    target: epath.Path
    weather: str | None


def read_pair_list(file: epath.Path) -> tuple[list[PairRow], list[str]]:
    """Returns the rows of `file`, and a note for the user if rows are commented out.

    Relative paths start from the directory of `file`. A header may reorder the columns.
    """
    table, delimiter = _read_table(file)
    columns = list(_COLUMNS)
    for index, (_, cells) in enumerate(table):
        if {"input", "target"} <= {cell.lower() for cell in cells} and cells[0][:1] != "#":
            columns, table = [cell.lower() for cell in cells], table[index + 1 :]
            break
    rows: dict[epath.Path, PairRow] = {}
    commented_lines = []
    for line_number, cells in table:
        if _is_comment(cells[0], file.parent):
            commented_lines += [line_number] if _has_two_image_paths(cells) else []
            continue
        try:
            row = _parse_row(_label_cells(cells, columns, delimiter), file.parent)
            require(rows.setdefault(row.input, row) is row, f"{row.name} is listed twice.")
        except UserError as error:
            raise UserError(f"{file}, line {line_number}: {error}") from error
    require(bool(rows), f"{file} lists no pairs.")
    notes = [
        f"Rows commented out with #: {len(commented_lines)}, from line {line_number}"
        for line_number in commented_lines[:1]
    ]
    return list(rows.values()), notes


def _read_table(file: epath.Path) -> tuple[_Table, str]:
    """Returns the rows of `file`, and the delimiter that splits the most rows into two paths."""
    try:
        text = file.read_bytes().decode("utf-8-sig")
        tables = [(_split_rows(text, mark), mark) for mark in _DELIMITERS if mark in text + ","]
    except (UnicodeDecodeError, csv.Error) as error:
        raise UserError(
            f"{file} is neither a directory nor a pair list saved as UTF-8 CSV: {error}"
        ) from error
    return max(tables, key=lambda candidate: _score_table(candidate[0]))


def _split_rows(text: str, delimiter: str) -> _Table:
    reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line_number, cells) for line_number, cells in rows if any(cells)]


def _score_table(table: _Table) -> tuple[int, int]:
    """Counts the rows of `table` with two image paths and, to break a tie, with two cells."""
    rows = [cells for _, cells in table if len(cells) > 1]
    return sum(map(_has_two_image_paths, rows)), len(rows)


def _has_two_image_paths(cells: Sequence[str]) -> bool:
    return sum(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells) > 1


def _is_comment(first_cell: str, directory: epath.Path) -> bool:
    """Returns whether `first_cell` starts with `#`, and is not a file such as `#1.png`."""
    is_image_path = first_cell.lower().endswith(IMAGE_SUFFIXES)
    return first_cell.startswith("#") and not (
        is_image_path and _locate_file(first_cell, directory).exists()
    )


def _label_cells(cells: list[str], columns: list[str], delimiter: str) -> dict[str, str]:
    """Maps `columns` to `cells`. A final weather label may contain `delimiter` without quotes."""
    labeled = dict(zip(columns, cells, strict=False))
    if extra_cells := list(filter(None, cells[len(columns) :])):
        require(
            columns[-1] == "weather",
            f"the row has {len(cells)} cells, but the columns are {', '.join(columns)}.",
        )
        separator = " " if delimiter == " " else ","
        labeled["weather"] = separator.join(filter(None, [labeled["weather"], *extra_cells]))
    return labeled


def _parse_row(cells: dict[str, str], directory: epath.Path) -> PairRow:
    name, target, label = (cells.get(column, "") for column in _COLUMNS)
    require(
        bool(name and target),
        f"expected two paths, as in rainy/1.png,clean/1.png, got input={name!r}, {target=}.",
    )
    paths = [_locate_file(path, directory) for path in (name, target)]
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Paths start from the list's directory.")
    mixture = parse_weather_types(label) if label else ()
    require(
        CLEAR not in mixture or len(mixture) == 1,
        f"weather cannot combine {CLEAR} with another type, got {label!r}.",
    )
    return PairRow(name.replace("\\", "/"), paths[0], paths[1], ",".join(mixture) or None)


def _locate_file(cell: str, directory: epath.Path) -> epath.Path:
    path = cell.replace("\\", "/")
    return epath.Path(path) if is_remote(path) else directory / path
