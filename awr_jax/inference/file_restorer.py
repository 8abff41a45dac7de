"""Restores one image, GeoTIFF or video, and writes it or a copy of an unchanged input."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from awr_jax import __version__
from awr_jax.errors import require
from awr_jax.images.color import Rgb
from awr_jax.images.encoding import FORMATS
from awr_jax.images.image_file import ImageFile, Mask, encode_image_file, warn_dropped_features
from awr_jax.images.readers import open_raster
from awr_jax.inference.change_meter import Change, ChangeMeter
from awr_jax.inference.jobs import Job
from awr_jax.inference.restorer import Restorer
from awr_jax.inference.temporal_smoothing import DEFAULT_SMOOTHING
from awr_jax.priors.prior import Prior

if TYPE_CHECKING:
    from awr_jax.video.transcoding import Video

type Writer = Callable[[Path], Change]  # Writes a job's output to a temporary path.


@dataclass(frozen=True)
class Options:
    restorer_key: str = ""  # Identifies the weights and every setting of the restorer.
    amount: float = 1.0
    smoothing: float = DEFAULT_SMOOTHING
    strip_metadata: bool = False
    overwrite: bool = False


class FileRestorer:
    def __init__(self, restorer: Restorer, options: Options) -> None:
        self._restorer, self._options = restorer, options
        self._note = {
            "Software": f"awr-jax {__version__}",
            "Processing": "Restored by a neural network",
            "Model": type(restorer.weights.config).__name__.removesuffix("Config"),
            "WeightsDigest": restorer.weights.digest,
            "Amount": f"{options.amount:g}",
        }

    def restore_image(self, job: Job, image_file: ImageFile, prior: Prior | None) -> Writer:
        """Restores `image_file`. The returned function encodes it, and may run in any thread."""
        meter = ChangeMeter()

        def restore_frame(rgb: Rgb, *, mask: Mask | None) -> Rgb:
            result = self._restorer.restore(
                rgb, prior=prior, amount=self._options.amount, mask=mask
            )
            meter.add_pixels(rgb, result.pixels, mask)
            meter.add_weather(result.probabilities)
            return result.pixels

        restored = replace(image_file.map_rgb(restore_frame), note=self._note)
        change = meter.get_change()
        output = restored if change.status == "restored" else image_file
        if self._options.strip_metadata:
            output = output.without_metadata()

        def write_image(path: Path) -> Change:
            if not self._copy_if_unchanged(job, change, path):
                path.write_bytes(encode_image_file(output, job.output))
            return change

        return write_image

    def write_raster(self, job: Job, prior: Prior | None, path: Path) -> Change:
        """Restores the GeoTIFF of `job` to `path`, window by window."""
        meter = ChangeMeter()
        with open_raster(job.source) as raster:
            result = self._restorer.restore_windows(
                raster.read_window,
                raster.height,
                raster.width,
                prior=prior,
                amount=self._options.amount,
            )
            meter.add_weather(result.probabilities)

            def measure_strips() -> Iterator[tuple[slice, Rgb]]:
                for rows, restored in result.bands:
                    rgb, mask = raster.read_window(rows, slice(None))
                    meter.add_pixels(rgb, restored, mask)
                    yield rows, restored

            raster.write(path, measure_strips(), self._note, self._options.strip_metadata)
            return self._finish_streaming(job, meter, [], path)

    def write_video(self, job: Job, video: "Video", prior: Prior | None, path: Path) -> Change:
        """Restores `video` to `path`, frame by frame."""
        from awr_jax.video.transcoding import write_video

        meter, options = ChangeMeter(), self._options
        stream = self._restorer.stream(prior, smoothing=options.smoothing, amount=options.amount)

        def restore_frame(rgb: Rgb, seconds: float) -> Rgb:
            restored = stream(rgb, seconds)
            meter.add_pixels(rgb, restored)
            meter.add_weather(stream.probabilities)
            return restored

        dropped = write_video(
            video, path, restore_frame, note=self._note, strip_metadata=options.strip_metadata
        )
        return self._finish_streaming(job, meter, dropped, path)

    def _finish_streaming(
        self, job: Job, meter: ChangeMeter, dropped_features: list[str], path: Path
    ) -> Change:
        """Replaces the file at `path` with its input if that turned out to be unchanged."""
        change = meter.get_change()
        if not self._copy_if_unchanged(job, change, path):
            warn_dropped_features(job.output, dropped_features)
        return change

    def _copy_if_unchanged(self, job: Job, change: Change, path: Path) -> bool:
        """Copies the input to `path` if `change` and the options allow. Returns whether it did."""
        suffixes = job.source.suffix.lower(), job.output.suffix.lower()
        has_same_format = len({FORMATS.get(suffix, suffix) for suffix in suffixes}) == 1
        if change.status == "restored" or self._options.strip_metadata or not has_same_format:
            return False
        shutil.copyfile(job.source, path)
        return True


def open_video(path: Path) -> "Video":
    require(
        importlib.util.find_spec("av") is not None,
        f"{path} is a video. Run: pip install 'awr-jax[video]'",
    )
    from awr_jax.video import transcoding

    return transcoding.open_video(path)
