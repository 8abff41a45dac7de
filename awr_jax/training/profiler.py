"""Writes a JAX profiler trace of a range of steps."""

import logging
import tempfile
from pathlib import Path

import jax
from etils import epath

from awr_jax import distributed
from awr_jax.storage import write_bytes
from awr_jax.training.state import TrainState

logger = logging.getLogger(__name__)


class StepProfiler:
    """Traces `steps` on the primary host, and writes the trace under `output_directory`."""

    def __init__(self, output_directory: epath.Path, steps: range) -> None:
        self._output_directory = output_directory
        self._steps = steps if distributed.is_primary_host() else range(0)
        # XLA writes only to local paths.
        self._trace_directory: tempfile.TemporaryDirectory[str] | None = None

    def begin_step(self, step: int, state: TrainState) -> None:
        """Starts or stops the trace if `step` is a boundary. `state` is the input of `step`."""
        if (step in self._steps) == (self._trace_directory is not None):
            return
        jax.block_until_ready(state)
        if step in self._steps:
            self._trace_directory = tempfile.TemporaryDirectory()
            jax.profiler.start_trace(self._trace_directory.name)
        else:
            self.close()

    def close(self) -> None:
        trace_directory, self._trace_directory = self._trace_directory, None
        if trace_directory is None:
            return
        with trace_directory as root:
            jax.profiler.stop_trace()
            for file in filter(Path.is_file, Path(root).rglob("*")):
                write_bytes(self._output_directory / file.relative_to(root), file.read_bytes())
        logger.info(f"Wrote the trace to {self._output_directory}.")
