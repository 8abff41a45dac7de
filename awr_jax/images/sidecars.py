"""Names the files that accompany an image or video: georeferencing, masks and flight logs."""

import re
from pathlib import Path
from typing import NamedTuple

# Statistics that GDAL caches in `.aux.xml`. They describe the pixels before restoring.
_STATISTICS = re.compile(rb'(?s)\s*(?:<Histograms>.*?</Histograms>|<MDI key="STATISTICS_.*?</MDI>)')


class Sidecar(NamedTuple):
    source: Path
    output: Path


def find_sidecars(source: Path, output: Path, is_video: bool = False) -> list[Sidecar]:
    """Returns the existing sidecars of `source`, each with its path beside `output`."""
    sidecars = []
    endings = zip(_list_endings(source, is_video), _list_endings(output, is_video), strict=True)
    for source_ending, output_ending in endings:
        # In the case of the suffix of `source` first, for case-insensitive file systems.
        cases = (str.upper, str.lower) if source.suffix.isupper() else (str.lower, str.upper)
        for apply_case in cases:
            path = source.with_name(source.stem + source_ending[0] + apply_case(source_ending[1]))
            if _is_file(path):
                name = output.stem + output_ending[0] + apply_case(output_ending[1])
                sidecars.append(Sidecar(path, output.with_name(name)))
                break
    return sidecars


def read_sidecar(path: Path) -> bytes:
    """Returns the content of the sidecar at `path` that is valid for the restored file."""
    content = path.read_bytes()
    return _STATISTICS.sub(b"", content) if path.name.lower().endswith(".aux.xml") else content


def _list_endings(path: Path, is_video: bool) -> list[tuple[str, str]]:
    """Returns what follows the stem in sidecar names: a fixed part, and one of either case."""
    if is_video:
        return [("", ".srt")]  # Drones log their position in it.
    suffix = path.suffix
    world_files = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    return [
        *(("", ending) for ending in (*world_files, ".prj", ".rpb", "_rpc.txt")),
        *((suffix, ending) for ending in (".aux.xml", ".msk")),
    ]


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Before Python 3.14, a name that is too long raises.
        return False
