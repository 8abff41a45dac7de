"""Writes clean photos and their synthetic weather as a paired dataset."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from etils import epath
from tqdm import tqdm

from awr_jax import __version__
from awr_jax.errors import UserError, require
from awr_jax.images.rgb import check_readable, read_rgb, write_rgb
from awr_jax.storage import (
    hash_file,
    lock_output_directory,
    read_manifest,
    remove_partial_outputs,
    require_writable,
    write_json,
)
from awr_jax.weather.rendering import add_weather
from awr_jax.weather.sampling import WeatherConfig

MANIFEST = ".awr-synth.json"
_FORMAT_VERSION = 1
_MAX_THREADS = 4  # Each needs about 100 bytes per pixel.


class SynthesisResult(NamedTuple):
    written_count: int
    skipped_count: int  # Pairs that an earlier run wrote.
    errors: list[UserError | OSError]  # One for each unreadable photo.


class _Job(NamedTuple):
    photo: epath.Path
    weather_type: str
    name: str  # The weather type and the photo's name, as in "rain/site/0001".
    cache_key: str  # A hash of everything that determines the pair.
    outputs: tuple[epath.Path, ...]  # The input and the target.


def write_paired_set(
    photos: Mapping[epath.Path, str],
    output_directory: epath.Path,
    weather_types: Sequence[str],
    *,
    seed: int = 0,
    realistic: bool = True,
    overwrite: bool = False,
) -> SynthesisResult:
    """Writes `TYPE/input/NAME.png` and `TYPE/target/NAME.png` for `photos`, a map to their names.

    A pair's random draws depend only on `seed`, its weather type and its name. Without
    `overwrite`, pairs that were written from the same photo and settings are skipped.
    """
    config = WeatherConfig(realistic=realistic, retouch_targets=False)
    for name, count in Counter(name.lower() for name in photos.values()).items():
        require(count == 1, f"{count} photos would be written as {name}.png. Rename them.")
    errors: list[UserError | OSError] = []

    def plan_jobs(photo: epath.Path) -> list[_Job]:
        try:
            check_readable(photo)  # So that an unreadable photo keeps its existing pairs.
            settings = json.dumps([hash_file(photo), seed, realistic, __version__])
        except (UserError, OSError) as error:
            errors.append(error)
            return []
        cache_key, name = hashlib.sha256(settings.encode()).hexdigest()[:16], photos[photo]
        return [
            _Job(
                photo,
                weather_type,
                f"{weather_type}/{name}",
                cache_key,
                tuple(
                    output_directory / weather_type / role / f"{name}.png"
                    for role in ("input", "target")
                ),
            )
            for weather_type in weather_types
        ]

    def write_pairs(jobs: Sequence[_Job]) -> int:
        if pending := [job for job in jobs if not all(path.exists() for path in job.outputs)]:
            clean = read_rgb(pending[0].photo)
        for job in pending:
            entropy = hashlib.sha256(os.fsencode(f"{seed}/{job.name}")).digest()
            rng = np.random.default_rng(list(entropy))
            rendered = add_weather(rng, clean, (job.weather_type,), config)
            for path, pixels in zip(job.outputs, rendered[:2], strict=True):
                write_rgb(path, pixels)
        return len(pending)

    with (
        lock_output_directory(output_directory),
        ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool,
    ):
        jobs_by_photo = list(pool.map(plan_jobs, photos))
        jobs = [job for photo_jobs in jobs_by_photo for job in photo_jobs]
        _prepare_outputs(output_directory / MANIFEST, jobs, overwrite)
        counts = pool.map(write_pairs, jobs_by_photo)
        written_count = sum(tqdm(counts, "Synthesizing", len(photos), leave=False, disable=None))
    return SynthesisResult(written_count, len(jobs) - written_count, sorted(errors, key=str))


def _prepare_outputs(manifest: epath.Path, jobs: Sequence[_Job], overwrite: bool) -> None:
    """Records `jobs` in `manifest`, such that any existing output of a job is up to date.

    Outputs that `overwrite` replaces are deleted first. Otherwise a run that resumes after a kill
    could not distinguish them from new ones.
    """
    cache_keys = read_manifest(manifest, _FORMAT_VERSION)["pairs"] if manifest.exists() else {}
    new_jobs = [job for job in jobs if overwrite or cache_keys.get(job.name) != job.cache_key]
    new_outputs = [path for job in new_jobs for path in job.outputs]
    require_writable(new_outputs, overwrite)
    for path in new_outputs:
        path.unlink(missing_ok=True)
    for directory in {path.parent for job in jobs for path in job.outputs}:
        if directory.exists():
            remove_partial_outputs(directory)
    cache_keys |= {job.name: job.cache_key for job in jobs}
    write_json(manifest, {"format_version": _FORMAT_VERSION, "pairs": cache_keys})
