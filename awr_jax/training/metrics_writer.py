"""Averages the steps' metrics, and writes them to `metrics.jsonl`, TensorBoard and the terminal."""

import io
import logging
import time
from collections.abc import Callable
from typing import SupportsFloat

import jax
import numpy as np
from etils import epath
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from awr_jax import distributed
from awr_jax.serialization.layout import METRICS_LOG, TENSORBOARD
from awr_jax.storage import is_remote
from awr_jax.training.divergence import check_metrics_finite
from awr_jax.training.step import StepMetrics
from awr_jax.training.step_logs import Row, append_row
from awr_jax.training.validation import ValidationResult

logger = logging.getLogger(__name__)

type MetricsCallback = Callable[[dict[str, float], int], object]

_STATUS_INTERVAL_SECONDS = 60  # Between status lines, when there is no terminal for a progress bar.


class MetricsAccumulator:
    """Collects the metrics of consecutive steps without waiting for the devices.

    `schedule` maps the number of completed steps to the next step's learning rate.
    """

    def __init__(self, batch_size: int, schedule: Callable[[int], SupportsFloat]) -> None:
        self._batch_size, self._schedule = batch_size, schedule
        self._metrics: list[StepMetrics] = []
        self._flush_time, self._wait_seconds = time.monotonic(), 0.0

    def add(self, metrics: StepMetrics) -> None:
        self._metrics.append(metrics)

    def flush(self, step: int, wait_seconds: float) -> Row:
        """Returns the row for `step`, with the means since the previous row.

        `wait_seconds` is the total time for which this host has waited for data.
        """
        values, self._metrics = np.array(jax.device_get(self._metrics)), []
        check_metrics_finite(values, step)
        now = time.monotonic()
        elapsed_seconds = now - self._flush_time
        wait_fraction = (wait_seconds - self._wait_seconds) / elapsed_seconds
        self._flush_time, self._wait_seconds = now, wait_seconds
        return {
            "step": step,
            **dict(zip(StepMetrics._fields, values.mean(axis=0).tolist(), strict=True)),
            "learning_rate": float(f"{float(self._schedule(max(step - 1, 0))):.6g}"),
            "images_per_second": float(f"{len(values) * self._batch_size / elapsed_seconds:.5g}"),
            "data_wait": round(max(distributed.gather_from_hosts(wait_fraction)), 4),
        }


class MetricsWriter:
    """Writes on the primary host only. Every host must call `write`, to receive its errors."""

    def __init__(
        self,
        workdir: epath.Path,
        start_step: int,
        total_steps: int,
        callback: MetricsCallback | None,
    ) -> None:
        # A deferred import: tensorboardX imports PyTorch if it is installed, which takes seconds.
        from tensorboardX import SummaryWriter, record_writer

        if is_remote(workdir):
            record_writer.register_writer_factory(str(workdir).partition(":")[0], _RemoteEventFile)
        self._callback, self._logged_protocol = callback, ""
        is_primary = distributed.is_primary_host()
        self._path, self._total_steps = workdir / METRICS_LOG, total_steps
        self._summary_writer = SummaryWriter(
            str(workdir / TENSORBOARD), purge_step=start_step + 1, write_to_disk=is_primary
        )
        self._progress_bar = tqdm(
            desc="Training",
            initial=start_step,
            total=total_steps,
            unit="step",
            mininterval=1,
            disable=None if is_primary else True,  # None disables it unless there is a terminal.
        )
        self._status_time, self._status_step = time.monotonic(), start_step

    def advance_progress(self) -> None:
        self._progress_bar.update()

    def write(self, row: Row, validation: ValidationResult) -> None:
        """Writes `row` with the scores and sample images of `validation`."""
        row = row | {f"val_{name}": score for name, score in validation.scores.items()}
        distributed.run_on_primary_host(lambda: self._write_on_primary_host(row, validation))

    def close(self) -> None:
        self._progress_bar.close()
        self._summary_writer.close()

    def _write_on_primary_host(self, row: Row, validation: ValidationResult) -> None:
        step = row["step"]
        append_row(self._path, row, durable="fingerprint" in row)
        scalars = {name: value for name, value in row.items() if isinstance(value, float)}
        for name, value in scalars.items():
            self._summary_writer.add_scalar(name, value, step)
        if self._callback:
            self._callback(scalars, step)
        for index, sample in enumerate(validation.samples):
            tag = f"input_output_target/{index}"
            self._summary_writer.add_image(tag, sample, step, dataformats="HWC")
        self._show_status(step, f"loss {row['loss']:.4g}, {row['images_per_second']:.0f} images/s")
        if validation.scores:
            with logging_redirect_tqdm([logging.getLogger("awr_jax")]):
                if validation.protocol != self._logged_protocol:
                    self._logged_protocol = validation.protocol
                    logger.info(f"Validation protocol: {validation.protocol}.")
                logger.info(f"Step {step}: validation PSNR {row['val_psnr']:.2f} dB")

    def _show_status(self, step: int, status: str) -> None:
        self._progress_bar.set_postfix_str(status, refresh=False)
        elapsed_seconds = time.monotonic() - self._status_time
        if self._progress_bar.disable and elapsed_seconds > _STATUS_INTERVAL_SECONDS:
            seconds_per_step = elapsed_seconds / (step - self._status_step)
            remaining_time = tqdm.format_interval((self._total_steps - step) * seconds_per_step)
            logger.info(f"Step {step} of {self._total_steps}: {status}, {remaining_time} left")
            self._status_time, self._status_step = time.monotonic(), step


class _RemoteEventFile:
    """A TensorBoard event file on an object store, and tensorboardX's factory for such files.

    With tensorboardX's own, one failed upload ends the writer thread, and training then blocks.
    """

    def __init__(self, path: str) -> None:
        self._path, self._buffer = epath.Path(path), io.BytesIO()

    @classmethod
    def open(cls, path: str) -> "_RemoteEventFile":
        return cls(path)

    @staticmethod
    def directory_check(path: str) -> None:
        """Does nothing, because an object store needs no directories."""

    def write(self, data: bytes) -> None:
        self._buffer.write(data)

    def flush(self) -> None:
        try:
            self._path.write_bytes(self._buffer.getvalue())
        except Exception as error:  # The next flush uploads these events again.
            logger.warning(f"{self._path} could not be written: {error}")

    def close(self) -> None:
        """Does nothing, because tensorboardX flushes before it closes."""
