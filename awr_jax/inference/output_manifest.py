"""Records the cache key, digest and measured change of each file in an output directory."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from awr_jax.errors import require
from awr_jax.storage import hash_file, write_atomically

MANIFEST_NAME = ".awr-restore.jsonl"
FORMAT_VERSION = 1

type Row = dict[str, Any]  # "name", "recipe" (the cache key), "digest", and optional keys.


class OutputManifest:
    """An append-only log. A row is written before its file is renamed, so a kill loses none."""

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._path = output_directory / MANIFEST_NAME
        self._rows: defaultdict[str, list[Row]] = defaultdict(list)
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            if row := self._parse_row(line):
                self._rows[str(row["name"])].append(row)

    def find_row(self, output: Path, cache_key: str | None = None) -> Row | None:
        """Returns the latest row that matches the content of `output`, and `cache_key` if any."""
        rows = self._rows.get(self._get_name(output), [])
        rows = [row for row in reversed(rows) if cache_key in (None, row["recipe"])]
        if not rows or not output.is_file():
            return None
        digest = hash_file(output)
        return next((row for row in rows if row["digest"] == digest), None)

    def append_row(self, row: Row) -> None:
        with self._path.open("a") as file:
            # The newline comes first, to end a row that a full disk truncated.
            file.write("\n" + json.dumps({"format_version": FORMAT_VERSION, **row}))
        self._rows[row["name"]].append(row)

    @contextmanager
    def record_output(self, output: Path, cache_key: str) -> Iterator[tuple[Path, Row]]:
        """Yields a temporary path and its row. On success, it is recorded and becomes `output`."""
        row = {"name": self._get_name(output), "recipe": cache_key}
        with write_atomically(output) as partial_path:
            yield Path(partial_path), row
            self.append_row(row | {"digest": hash_file(partial_path)})

    def _get_name(self, output: Path) -> str:
        return output.relative_to(self._output_directory).as_posix()

    def _parse_row(self, line: bytes) -> Row | None:
        """Returns None for a damaged `line`. Its file is not skipped, and needs --overwrite."""
        try:
            row: Row = json.loads(line)
            version = int(row["format_version"])
        except (ValueError, KeyError, TypeError):
            return None
        require(
            version <= FORMAT_VERSION,
            f"{self._path} has format version {version}, from a newer release. Upgrade awr-jax.",
        )
        return row if row.keys() >= {"name", "recipe", "digest"} else None
