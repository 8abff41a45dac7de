"""The JAX implementation of a row: the programs that `awr train` and `Restorer` run."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from awr_jax.inference.restorer import Restorer
from awr_jax.models.registry import get_compute_dtype
from awr_jax.serialization.weights import Weights
from awr_jax.training import sharding
from awr_jax.training.state import create_train_state
from awr_jax.training.step import jit_train_step
from benchmarks.inputs import random_vgg
from benchmarks.workloads import Program, Workload, sample_pixels


def create_program(workload: Workload) -> Program:
    """Compiles `workload` and runs it once."""
    call = {
        "train": _create_train_call,
        "infer": _create_inference_call,
        "restorer": _create_restorer_call,
    }[workload.task](workload)
    first_result = np.asarray(call())
    device = jax.local_devices()[0]
    return Program(
        call,
        jax.block_until_ready,
        first_result if workload.task == "train" else sample_pixels(first_result),
        f"jax {jax.__version__}, {np.dtype(get_compute_dtype())}",
        None if device.platform == "cpu" else lambda: device.memory_stats()["peak_bytes_in_use"],
    )


def _create_train_call(workload: Workload) -> Callable[[], jax.Array]:
    config = workload.config
    state = jax.jit(create_train_state, static_argnums=0)(config, workload.create_params())
    state = sharding.shard_arrays(state, fsdp=config.shard_state)
    batch = jax.device_put(workload.create_batch(), sharding.get_data_sharding())
    vgg = jax.device_put(
        random_vgg() if config.loss.perceptual else [], sharding.get_replicated_sharding()
    )
    update = jit_train_step(config, state)

    def run_step() -> jax.Array:
        nonlocal state
        state, metrics = update(state, batch, vgg)
        return metrics.loss

    return run_step


def _create_inference_call(workload: Workload) -> Callable[[], jax.Array]:
    batch = workload.create_batch()
    images = batch.crops[0].degraded / np.float32(255)
    arguments = jax.device_put(({"params": workload.create_params()}, images, batch.prior))
    model = workload.config.model.create_model(get_compute_dtype(), kernels=workload.kernels)
    return functools.partial(jax.jit(model.apply), *arguments)


def _create_restorer_call(workload: Workload) -> Callable[[], np.ndarray]:
    restorer = Restorer(
        Weights(workload.config.model, workload.create_params()), kernels=workload.kernels
    )
    frame = workload.create_batch().crops[0].degraded[0]
    return lambda: restorer(frame)[None]
