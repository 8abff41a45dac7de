"""The Grain pipeline. A batch is a function of (seed, step) for any host and worker count."""

import functools
import multiprocessing
import os
import signal
import threading
from collections.abc import Sequence
from multiprocessing import resource_tracker

import grain
import jax
import numpy as np

from awr_jax.input_pipeline.batch import Batch
from awr_jax.input_pipeline.data_index import Source
from awr_jax.input_pipeline.transforms import ExampleTransform

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_MAX_STEPS = 2**31


def create_example_dataset(
    sources: Sequence[Source], transform: ExampleTransform, order_seed: int, synthesis_seed: int
) -> grain.MapDataset:
    """Returns the infinite global sequence of examples that `transform` makes from `sources`.

    `order_seed` reshuffles each source every epoch, and `synthesis_seed` seeds `transform`.
    """
    datasets = []
    for index, source in enumerate(sources):
        shuffle_seed = np.random.SeedSequence((order_seed, index)).generate_state(2).item(0)
        transform_seed = np.random.SeedSequence((synthesis_seed, index)).generate_state(2).item(1)
        shuffled = grain.MapDataset.source(source).shuffle(seed=shuffle_seed).repeat()
        datasets.append(shuffled.random_map(transform, seed=transform_seed))
    weights = transform.config.weights or [len(source) for source in sources]
    return grain.MapDataset.mix(datasets, list(weights))


def create_batch_dataset(
    examples: grain.MapDataset, batch_size: int, start_step: int = 0, worker_count: int = 0
) -> grain.IterDataset:
    """Returns this host's rows of each global batch from `start_step` on, as NumPy arrays.

    The dataset has no last step, because Grain leaks the shared memory of a last batch.
    """
    local_batch_size = batch_size // jax.process_count()
    first_row = jax.process_index() * local_batch_size
    rows = range(first_row, first_row + local_batch_size)
    batches = grain.MapDataset.source(range(start_step, _MAX_STEPS)).map(
        functools.partial(_load_batch, examples, batch_size, rows)
    )
    # Reader threads would only contend for the GIL. The worker processes provide the parallelism.
    dataset = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    if not worker_count:
        return dataset
    options = grain.MultiprocessingOptions(num_workers=worker_count, per_worker_buffer_size=2)
    return dataset.mp_prefetch(options, worker_init_fn=_exit_with_parent)


def start_iterator(dataset: grain.IterDataset) -> grain.DatasetIterator:
    """Returns an iterator over `dataset`, and starts its workers with SIGINT and SIGTERM blocked.

    Schedulers signal every process of a job, but the trainer needs its workers until it has saved.
    """
    resource_tracker.ensure_running()  # Starting it later would unblock the signals.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        iterator = iter(dataset)
        iterator.start_prefetch()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return iterator


def _exit_with_parent(worker_index: int, worker_count: int) -> None:
    """Ends this worker when its parent ends. Grain's workers would outlive a killed trainer."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def _load_batch(examples: grain.MapDataset, batch_size: int, rows: range, step: int) -> Batch:
    local_examples = [examples[step * batch_size + row] for row in rows]
    batch: Batch = jax.tree.map(lambda *leaves: np.stack(leaves), *local_examples)
    return batch
