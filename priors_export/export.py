"""Exports the priors of a directory of images. An interrupted export resumes."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from etils import epath
from tqdm import tqdm

from awr_jax.errors import UserError, require
from awr_jax.images.file_search import find_images
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.priors import tfrecord
from awr_jax.priors.record import Key, Record, parse_record_header, serialize_record
from awr_jax.priors.store import FORMAT_VERSION, MANIFEST, RECORD_FILES, PriorStore, hash_manifest
from awr_jax.priors_export.dependencies import require_priors_extra
from awr_jax.priors_export.settings import MAX_READ_SIZE, ExportSettings, load_settings
from awr_jax.storage import hash_file, read_manifest, write_atomically, write_bytes, write_json

if TYPE_CHECKING:
    from awr_jax.priors_export.extractor import Extractor

logger = logging.getLogger(__name__)

LISTING = "priors.jsonl"
_BATCH_DIRECTORY_PREFIX = ".unfinished-priors"


class Job(NamedTuple):
    key: Key
    file: epath.Path
    name: str


class ExportCounts(NamedTuple):
    exported: int
    skipped: int  # Records that an earlier run wrote.
    unreadable: int


def export_priors(
    image_directory: epath.PathLike,
    output_directory: epath.PathLike,
    settings: ExportSettings,
    *,
    synthetic: Sequence[str] = (),
    shard: tuple[int, int] = (0, 1),
    batch_size: int = 4,
    overwrite: bool = False,
) -> ExportCounts:
    """Writes the records that `output_directory` lacks: one per image and `synthetic` weather type.

    `shard` is an index and a count. Each batch is saved in a file, and a shard's files are merged
    at the end. Batch boundaries ignore saved batches, so a resumed export is bit-identical to an
    uninterrupted one.
    """
    output, (shard_index, shard_count) = epath.Path(output_directory), shard
    require(batch_size > 0, f"--batch-size must be > 0, got {batch_size}.")
    require(
        not overwrite or shard_count == 1,
        f"--overwrite with {shard_count} shards would delete the other shards' records. Choose a "
        "new output directory.",
    )
    jobs = _list_jobs(epath.Path(image_directory), synthetic)
    shard_jobs = list({job.key: job for job in jobs}.values())[shard_index::shard_count]
    batch_directory = output / f"{_BATCH_DIRECTORY_PREFIX}-{shard_index}-of-{shard_count}"
    merged_keys: Set[Key] = set()
    saved_keys: Set[Key] = set()
    if not overwrite and _list_output_files(output):
        settings = _reconcile_settings(output, settings)
        merged_keys = PriorStore(output).keys()
        saved_keys = {key for key, _ in _read_batches(batch_directory)}

    pending = [job for job in shard_jobs if job.key not in merged_keys]
    batches = [
        [job for job in pending[start : start + batch_size] if job.key not in saved_keys]
        for start in range(0, len(pending), batch_size)
    ]
    exported_count, pending_count = 0, sum(map(len, batches))
    skipped_count = len(shard_jobs) - pending_count
    if pending_count:
        require_priors_extra()
        from awr_jax.priors_export.extractor import Extractor

        extractor = Extractor(settings)
        if overwrite:  # After the models load, so that a mistyped model name deletes nothing.
            for path in _list_output_files(output):
                path.rmtree() if path.is_dir() else path.unlink()
        manifest = {
            "format_version": FORMAT_VERSION,
            "width": extractor.encoder.width,
            "settings": settings.to_manifest(),
        }
        write_json(output / MANIFEST, manifest)
        with tqdm(total=len(shard_jobs), initial=skipped_count, unit="image") as progress:
            for index, batch in enumerate(batches):
                if records := _extract_records(extractor, batch, hash_manifest(manifest)):
                    _write_batch(batch_directory, index, records)
                exported_count += len(records)
                progress.update(len(batch))

    _merge_batches(batch_directory, output, merged_keys)
    if (output / MANIFEST).exists():
        _write_listing(PriorStore(output), jobs)
    return ExportCounts(exported_count, skipped_count, pending_count - exported_count)


def _list_jobs(directory: epath.Path, synthetic: Sequence[str]) -> list[Job]:
    files = find_images(directory)
    require(bool(files), f"{directory} contains no images.")
    hashes = map(hash_file, tqdm(files, "Hashing", delay=3, leave=False, disable=None))
    return [
        Job(Key(image_hash, weather_type), file, file.relative_to(directory).as_posix())
        for file, image_hash in zip(files, hashes, strict=True)
        for weather_type in synthetic or [""]
    ]


def _reconcile_settings(output: epath.Path, settings: ExportSettings) -> ExportSettings:
    """Returns the settings that resume `output`, or raises `UserError` if `settings` cannot."""
    advice = "Choose another output directory, or pass --overwrite."
    require((output / MANIFEST).exists(), f"{output} has prior files but no {MANIFEST}. {advice}")
    stored = read_manifest(output / MANIFEST, FORMAT_VERSION)["settings"]
    settings = _keep_legacy_paper_prompts(settings, stored)
    requested = json.loads(json.dumps(settings.to_manifest()))
    differences = [
        f"\n  {name}: stored {stored.get(name)!r:.200}, requested {requested.get(name)!r:.200}"
        for name in requested | stored
        if requested.get(name) != stored.get(name)
    ]
    require(
        not differences,
        f"The priors in {output} were exported with other settings. {advice}{''.join(differences)}",
    )
    return settings


def _keep_legacy_paper_prompts(
    settings: ExportSettings, stored: Mapping[str, Any]
) -> ExportSettings:
    """Resumes an export of release 0.1.0, whose `paper` config had the default prompts."""
    default = load_settings()
    paper = load_settings("paper", tagger=default.tagger)
    legacy_prompts = {
        name: getattr(default, name)
        for name in ("weather_prompt", "global_prompt")
        if getattr(settings, name) == getattr(paper, name)
        and stored.get(name) == getattr(default, name)
    }
    if legacy_prompts:
        logger.warning(
            f"Keeping the stored {' and '.join(legacy_prompts)}. Pass --overwrite to export "
            "everything with the prompts of --config paper."
        )
    return dataclasses.replace(settings, **legacy_prompts)


def _list_output_files(output: epath.Path) -> list[epath.Path]:
    patterns = (RECORD_FILES, f"{_BATCH_DIRECTORY_PREFIX}-*", LISTING, MANIFEST)
    return [path for pattern in patterns for path in output.glob(pattern)]


def _extract_records(
    extractor: "Extractor", batch: Sequence[Job], manifest_hash: str
) -> list[Record]:
    """Returns a record for each job in `batch`. Logs and skips unreadable images."""
    images = {}
    for job in batch:
        try:
            images[job] = _read_model_input(job)
        except UserError as error:
            logger.warning("%s", error)
    descriptions = extractor.describe(list(images.values())) if images else []
    return [
        Record(job.key, job.name, manifest_hash, description, extractor.encoder.prior(description))
        for job, description in zip(images, descriptions, strict=True)
    ]


def _read_model_input(job: Job) -> Rgb:
    """Returns the image of `job`, with any synthetic weather seeded by `job.key`."""
    if not job.key.weather_type:
        return read_rgb(job.file, max_size=MAX_READ_SIZE)
    from awr_jax.weather.rendering import add_weather

    # Renders at the models' input size, because downscaling would erase thin streaks.
    clean = read_rgb(job.file, max_size=MAX_READ_SIZE // 2)
    rng = np.random.default_rng(int(_hash_keys([job.key]), 16))
    return add_weather(rng, clean, (job.key.weather_type,)).degraded


def _write_batch(directory: epath.Path, index: int, records: Sequence[Record]) -> None:
    name = f"{index:08}-{_hash_keys([record.key for record in records])}.tfrecord"
    framed = (tfrecord.frame_record(serialize_record(record)) for record in records)
    write_bytes(directory / name, b"".join(framed))


def _read_batches(directory: epath.Path) -> Iterator[tuple[Key, bytes]]:
    for file in sorted(directory.glob("[0-9]*.tfrecord")):
        for _, payload in tfrecord.scan_records(file):
            yield parse_record_header(payload)[0], payload


def _merge_batches(directory: epath.Path, output: epath.Path, merged_keys: Set[Key]) -> None:
    """Moves the records in `directory`, except `merged_keys`, into one file in `output`."""
    if keys := [key for key, _ in _read_batches(directory) if key not in merged_keys]:
        name = RECORD_FILES.replace("*", _hash_keys(keys))
        with write_atomically(output / name) as partial, partial.open("wb") as file:
            for key, payload in _read_batches(directory):
                if key not in merged_keys:
                    file.write(tfrecord.frame_record(payload))
    if directory.exists():
        directory.rmtree()


def _write_listing(store: PriorStore, jobs: Sequence[Job]) -> None:
    """Writes a row for each of `jobs`, duplicates included, and for other records in `store`."""
    stored_keys = store.keys()
    keys = {(store.read(key).path, key.weather_type): key for key in stored_keys}
    keys |= {(job.name, job.key.weather_type): job.key for job in jobs if job.key in stored_keys}
    with write_atomically(store.directory / LISTING) as partial, partial.open("w") as file:
        for (name, weather_type), key in sorted(keys.items()):
            row = {"path": name} | ({"synthetic": weather_type} if weather_type else {})
            file.write(json.dumps(row | dataclasses.asdict(store.read(key).description)) + "\n")


def _hash_keys(keys: Sequence[Key]) -> str:
    return hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12]
