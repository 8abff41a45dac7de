"""Runs restore jobs. A failure stops no other job, and a rerun skips finished ones."""

import hashlib
import logging
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
from etils import epath
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from awr_jax.errors import UserError, require
from awr_jax.images.decoding import convert_depth
from awr_jax.images.encoding import TIFF, get_format
from awr_jax.images.image_file import ImageFile, check_frame_support, read_image_file
from awr_jax.images.readers import is_raster, open_raster, read_preview
from awr_jax.images.rgb import Rgb
from awr_jax.images.sidecars import find_sidecars, read_sidecar
from awr_jax.inference.change_meter import Change, ChangeMeter
from awr_jax.inference.file_restorer import FileRestorer, Options, Writer, open_video
from awr_jax.inference.jobs import Job
from awr_jax.inference.output_manifest import OutputManifest, Row
from awr_jax.inference.restorer import Restorer
from awr_jax.priors.prior import Prior
from awr_jax.storage import hash_file, lock_output_directory

__all__ = ["JobResult", "Options", "PriorSource", "restore_files"]

logger = logging.getLogger(__name__)


class PriorSource(Protocol):
    def prior_for(self, path: epath.Path, /) -> Prior | None: ...

    def prior_for_pixels(self, pixels: Rgb, /) -> Prior | None: ...


class JobResult(NamedTuple):
    job: Job
    status: Literal["restored", "unchanged", "failed"]
    weather: tuple[str, ...] = ()
    mean_change: float | None = None
    message: str = ""  # The error of a failed job.
    is_skipped: bool = False  # An earlier run wrote the output, and the other fields are its.


def restore_files(
    jobs: Sequence[Job],
    output_directory: Path,
    restorer: Restorer,
    priors: PriorSource,
    options: Options,
) -> list[JobResult]:
    """Runs the `jobs` that `plan_jobs` returned for `output_directory`, and logs each failure."""
    with (
        lock_output_directory(output_directory),
        tqdm(total=len(jobs), unit="file", disable=None) as progress,
        logging_redirect_tqdm([logging.getLogger("awr_jax")] if not progress.disable else []),
    ):
        directories = {job.output.parent.resolve() for job in jobs} - {output_directory.resolve()}
        for directory in filter(Path.is_dir, directories):
            with lock_output_directory(directory):  # Removes a killed run's partial files.
                pass
        file_restorer = FileRestorer(restorer, options)
        manifest = OutputManifest(output_directory)
        return _JobRunner(file_restorer, priors, options, manifest, progress).run_jobs(jobs)


class _Task(NamedTuple):
    """A job whose input is open. It has an `image_file`, a `writer` or a `current_row`."""

    cache_key: str
    sidecar_digests: list[str]
    prior: Prior | None
    image_file: ImageFile | None = None
    writer: Writer | None = None  # Streams a video or GeoTIFF through the network.
    current_row: Row | None = None  # The manifest's row, if the output is up to date.


class _JobRunner:
    def __init__(
        self,
        file_restorer: FileRestorer,
        priors: PriorSource,
        options: Options,
        manifest: OutputManifest,
        progress: tqdm,
    ) -> None:
        self._file_restorer, self._priors, self._options = file_restorer, priors, options
        self._manifest, self._progress = manifest, progress
        self._results: dict[Job, JobResult] = {}

    def run_jobs(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Restores one image while the next is read and the previous is written."""
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reads = (reader.submit(self._open_job, job) for job in jobs)
            next_read = next(reads, None)
            pending_write: Future[None] | None = None
            for job in jobs:
                assert next_read is not None
                read, next_read = next_read, next(reads, None)
                if (task := read.result()) is None:
                    continue
                with self._catch_failure(job):
                    write_output = task.writer
                    if task.image_file is not None:
                        restore_image = self._file_restorer.restore_image
                        write_output = restore_image(job, task.image_file, task.prior)
                    if pending_write is not None:
                        pending_write.result()
                    task = task._replace(image_file=None)
                    if task.writer is None:
                        pending_write = writer.submit(self._finish_job, job, task, write_output)
                    else:  # In this thread, where Ctrl-C interrupts it.
                        self._finish_job(job, task, write_output)
            if pending_write is not None:
                pending_write.result()
        return [self._results[job] for job in jobs]

    def _open_job(self, job: Job) -> _Task | None:
        """Reads the input and the prior of `job`. Returns None if that fails."""
        with self._catch_failure(job):
            if job.media_type == "video":
                video = open_video(job.source)
                prior = self._priors.prior_for_pixels(
                    convert_depth(video.get_first_rgb(), np.uint8)
                )
                task = self._create_task(job, prior, self._options.smoothing)
                writer = partial(self._file_restorer.write_video, job, video, prior)
                return task if task.current_row else task._replace(writer=writer)

            task = self._create_task(job, self._priors.prior_for(epath.Path(job.source)))
            if task.current_row:
                return task
            if not is_raster(job.source):
                image_file = read_image_file(job.source)
                check_frame_support(image_file, job.output)
                return task._replace(image_file=image_file)
            if get_format(job.output) is TIFF:
                return task._replace(
                    writer=partial(self._file_restorer.write_raster, job, task.prior)
                )
            with open_raster(job.source) as raster:
                return task._replace(image_file=raster.read_image_file())
        return None

    def _create_task(self, job: Job, prior: Prior | None, *extra_settings: float) -> _Task:
        """Looks up the output of `job`. Raises `UserError` if it may not be replaced."""
        options = self._options
        # Stored keys must stay valid, so a new setting is added only where it is not the default.
        amount = () if options.amount == 1 else (("amount", options.amount),)
        settings = options.restorer_key, options.strip_metadata, *extra_settings, *amount
        digest = hashlib.sha256(repr((hash_file(job.source), settings)).encode())
        for part in prior or ():
            digest.update(np.asarray(part).tobytes())
        # GDAL merges a TIFF's sidecars into the output.
        sidecars = job.sidecars if job.media_type == "photo" and is_raster(job.source) else ()
        sidecar_digests = [hash_file(sidecar.source) for sidecar in sidecars]
        task = _Task(digest.hexdigest(), sidecar_digests, prior)

        row = self._manifest.find_row(job.output, task.cache_key)
        if row and row.get("sidecars", sidecar_digests) == sidecar_digests:
            return task._replace(current_row=row)
        self._require_replaceable(job.output)
        return task

    def _finish_job(self, job: Job, task: _Task, write_output: Writer | None) -> None:
        """Writes the output with `write_output` unless it is up to date, then its sidecars."""
        with self._catch_failure(job):
            if task.current_row:
                change = self._get_recorded_change(job, task.current_row)
            else:
                assert write_output is not None
                with self._manifest.record_output(job.output, task.cache_key) as (path, row):
                    change = write_output(path)
                    row |= change._asdict() | {"sidecars": task.sidecar_digests}
            if self._options.strip_metadata:
                self._remove_sidecars(job)
            else:
                self._copy_sidecars(job)
            self._add_result(JobResult(job, *change, is_skipped=bool(task.current_row)))

    def _get_recorded_change(self, job: Job, row: Row) -> Change:
        """Returns the change in `row`. For a row of release 0.1.0, measures and records it."""
        if "status" in row:
            return Change(row["status"], tuple(row["weather"]), row["mean_change"])
        change = Change("restored")
        with suppress(UserError):  # A video.
            before, after = (read_preview(path, sys.maxsize) for path in (job.source, job.output))
            if before.shape == after.shape:
                meter = ChangeMeter()
                meter.add_pixels(before, after)
                change = meter.get_change()
        self._manifest.append_row(row | change._asdict())
        return change

    def _copy_sidecars(self, job: Job) -> None:
        for source, output in job.sidecars:
            cache_key = hash_file(source)
            if source.resolve() == output.resolve() or self._manifest.find_row(output, cache_key):
                continue
            self._require_replaceable(output)
            with self._manifest.record_output(output, cache_key) as (path, _):
                path.write_bytes(read_sidecar(source))

    def _remove_sidecars(self, job: Job) -> None:
        """Removes the sidecars that an earlier run copied, and names any others."""
        for path, _ in find_sidecars(job.output, job.output, job.media_type == "video"):
            if self._options.overwrite and self._manifest.find_row(path):
                path.unlink()
            else:
                logger.warning("%s may hold positions. Delete it before you publish.", path)

    def _require_replaceable(self, output: Path) -> None:
        require(
            self._options.overwrite or not output.exists(),
            f"{output} exists, and is not the result of this input, these weights and these "
            "options. Pass --overwrite to replace it.",
        )

    @contextmanager
    def _catch_failure(self, job: Job) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError, MemoryError) as error:
            message = str(error) or repr(error)
            if str(job.source) not in message and str(job.output) not in message:
                message = f"{job.source}: {message}"
            logger.error("%s", message)
            self._add_result(JobResult(job, "failed", message=message))

    def _add_result(self, result: JobResult) -> None:
        self._results[result.job] = result
        self._progress.update()
