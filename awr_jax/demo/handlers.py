"""Restores and describes the demo's photos, independently of the page."""

import contextlib
import functools
import logging
import logging.handlers
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from awr_jax.errors import require
from awr_jax.images.decoding import get_field, open_image, translate_read_errors
from awr_jax.images.file_search import IMAGE_SUFFIXES
from awr_jax.images.readers import read_preview
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.inference.job_runner import JobResult, Options, restore_files
from awr_jax.inference.jobs import plan_jobs
from awr_jax.inference.restorer import Restorer
from awr_jax.prior_resolver import PriorResolver
from awr_jax.priors.description import Description
from awr_jax.priors_export.settings import MAX_READ_SIZE, ExportSettings
from awr_jax.weather_types import list_detected_weather

if TYPE_CHECKING:
    from awr_jax.priors_export.extractor import Extractor

MAX_MEGAPIXELS = 64  # A small file may hold a huge image.
_PREVIEW_SIZE = 1600


class JobCancelled(Exception):
    """Aborts a restoration whose result is no longer needed."""


class RestoredPhoto(NamedTuple):
    previews: tuple[Rgb, Rgb]  # The input and the output, downscaled.
    result: JobResult
    weather: tuple[str, ...]  # Empty if the weights have no classifier.
    warnings: list[str]


class Handlers:
    """Writes results under `directory`. The models in `settings` load at the first `describe`."""

    def __init__(self, restorer: Restorer, settings: ExportSettings, directory: Path) -> None:
        self.restorer, self._settings, self._directory = restorer, settings, directory
        # One restoration and one description at a time bound the memory use.
        self._restore_lock, self._describe_lock = threading.Lock(), threading.Lock()
        self._is_closed = False

    def restore(
        self, photo: Path, description: Description, amount: float, cancelled: threading.Event
    ) -> RestoredPhoto:
        """Restores `photo` as `awr restore` does. Raises `JobCancelled` once `cancelled` is set."""

        def check_cancelled() -> None:
            if cancelled.is_set() or self._is_closed:
                raise JobCancelled

        _check_photo(photo)
        with self._restore_lock, _capture_warnings() as records:
            check_cancelled()
            priors = PriorResolver(self.restorer.weights, description)
            self.restorer.on_tile = check_cancelled
            output_directory = Path(tempfile.mkdtemp(dir=self._directory))
            jobs = plan_jobs([photo], output_directory).jobs
            options = Options(amount=amount)
            [result] = restore_files(jobs, output_directory, self.restorer, priors, options)
            require(result.status != "failed", result.message)
            before = read_preview(photo, _PREVIEW_SIZE)
            after = read_preview(result.job.output, _PREVIEW_SIZE)
            weather = result.weather
            # A steered restoration skips perception, but the page shows it all the same.
            if not weather and (probabilities := self.restorer.perceive(before)):
                weather = list_detected_weather(probabilities)
            check_cancelled()
            warnings = [record.getMessage() for record in records]
            return RestoredPhoto((before, after), result, weather, warnings)

    def describe(self, photo: Path) -> Description:
        """Returns the weather, tags and instructions that the models perceive in `photo`."""
        _check_photo(photo)
        with self._describe_lock:
            return self._extractor.describe([read_rgb(photo, max_size=MAX_READ_SIZE)])[0]

    def close(self) -> None:
        """Cancels the running restoration and waits for it, so that it writes no more files."""
        self._is_closed = True
        with self._restore_lock:
            pass

    @functools.cached_property
    def _extractor(self) -> "Extractor":
        from awr_jax.priors_export.extractor import Extractor

        return Extractor(self._settings)


def _check_photo(photo: Path) -> None:
    require(
        photo.suffix.lower() in IMAGE_SUFFIXES,
        f"The demo takes photos ({', '.join(IMAGE_SUFFIXES)}), got {photo}. For a video, use "
        "`awr restore`.",
    )
    with translate_read_errors(photo):
        image = open_image(photo)
    megapixels = image.width * image.height * get_field(image, "n-pages", 1) / 1e6
    require(
        megapixels <= MAX_MEGAPIXELS,
        f"{photo} has {megapixels:.0f} million pixels, and the demo takes up to {MAX_MEGAPIXELS}. "
        "Use `awr restore`.",
    )


@contextlib.contextmanager
def _capture_warnings() -> Iterator[list[logging.LogRecord]]:
    """Yields the list that collects the package's warnings until the block ends."""
    logger, handler = logging.getLogger("awr_jax"), logging.handlers.BufferingHandler(sys.maxsize)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
