"""Copies batches to the devices in the background, and measures how long the devices wait."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import grain
import jax
import numpy as np

from awr_jax.errors import UserError
from awr_jax.input_pipeline.batch import Batch
from awr_jax.input_pipeline.loader import start_iterator

_BUFFER_SIZE = 2


class BatchPrefetcher:
    """Iterates over `batches` as global arrays with `sharding`. `close` stops the data workers.

    Attributes:
        wait_seconds: The total time for which `next` blocked while this host's devices were idle.
    """

    def __init__(self, batches: grain.IterDataset, sharding: jax.sharding.Sharding) -> None:
        def copy_to_devices(batch: Batch) -> Batch:
            # `np.array` copies out of Grain's shared memory, which JAX would keep mapped past exit.
            local_batch = jax.tree.map(np.array, batch)
            global_batch: Batch = jax.make_array_from_process_local_data(sharding, local_batch)
            return global_batch

        # `ThreadPrefetchIterDataset` would start the workers one after another. Its iterator can
        # wrap one whose workers are already starting in parallel.
        self._iterator = grain.experimental.ThreadPrefetchDatasetIterator(
            start_iterator(batches.map(copy_to_devices)), _BUFFER_SIZE
        )
        self._peeked_batch: Batch | None = None
        self._executor = ThreadPoolExecutor(1)
        self._step_end_time: Future[float] | None = None
        self.wait_seconds = 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch, self._peeked_batch = self.peek(), None
        return batch

    def peek(self) -> Batch:
        """Returns the next batch without consuming it."""
        if self._peeked_batch is not None:
            return self._peeked_batch
        start_time = time.monotonic()
        try:
            batch: Batch = next(self._iterator)
        except RuntimeError as error:
            if "terminated unexpectedly" not in str(error):  # Grain has no exception type for it.
                raise
            raise UserError(
                "A data worker died, possibly because memory or /dev/shm is full. Resume with a "
                "lower --config.data.workers."
            ) from error
        if self._step_end_time and self._step_end_time.done():
            idle_start_time = max(start_time, self._step_end_time.result())
            self.wait_seconds += time.monotonic() - idle_start_time
        self._peeked_batch = batch
        return batch

    def track_step(self, output: jax.Array) -> None:
        """Records when `output`, a result of the latest step, becomes ready. Does not block."""
        self._step_end_time = self._executor.submit(_get_ready_time, output)

    def close(self) -> None:
        self._iterator.close()
        self._executor.shutdown(wait=False, cancel_futures=True)


def _get_ready_time(array: jax.Array) -> float:
    array.block_until_ready()
    return time.monotonic()
