"""One optimization step, as a pure function of the state and the batch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from einops import rearrange
from jaxtyping import Array, Float, Int

from awr_jax.input_pipeline.batch import Batch
from awr_jax.losses import restoration_loss
from awr_jax.models.registry import Params, get_compute_dtype
from awr_jax.models.vgg import VggWeights
from awr_jax.training import sharding
from awr_jax.training.config import TrainConfig
from awr_jax.training.optimizer import create_optimizer
from awr_jax.training.state import TrainState


class StepMetrics(NamedTuple):
    loss: Float[Array, ""]
    gradient_norm: Float[Array, ""]


TrainStep = Callable[[TrainState, Batch, VggWeights], tuple[TrainState, StepMetrics]]


def batch_loss(
    config: TrainConfig,
    dtype: Any,
    params: Params,
    batch: Batch,
    vgg: VggWeights,
    progress: Float[Array, ""] | float = 1.0,
) -> Float[Array, ""]:
    """Returns the mean loss of `batch`, summed over its crop sizes (WeatherClean's Eq. 13)."""
    model = config.model.create_model(dtype, kernels=config.kernels)
    kwargs = config.model.get_training_kwargs(batch.strength, batch.key)
    total = jnp.zeros(())
    for degraded, target in batch.crops:
        images = degraded / 255
        restored: Any = model.apply({"params": params}, images, batch.prior, **kwargs)
        total += restoration_loss(config.loss, vgg, restored, target / 255, dtype, progress).mean()
    return total


def train_step(
    config: TrainConfig, dtype: Any, state: TrainState, batch: Batch, vgg: VggWeights
) -> tuple[TrainState, StepMetrics]:
    """Returns `state` after one update on `batch`, with activations computed in `dtype`."""
    params = state.params
    if config.shard_state:  # FSDP: all-gather the parameters, so activations stay sharded by batch.
        params = jax.lax.with_sharding_constraint(params, sharding.get_replicated_sharding())
    compute_gradients: Callable[..., Any] = functools.partial(compute_mean_gradients, config, dtype)
    if config.kernels == "fused" and jax.device_count() > 1:  # XLA cannot partition those.
        compute_gradients = sharding.average_over_shards(compute_gradients, batch_index=2)
    return apply_gradients(config, state, *compute_gradients(params, state.step, batch, vgg))


def apply_gradients(
    config: TrainConfig, state: TrainState, loss: Float[Array, ""], gradients: Params
) -> tuple[TrainState, StepMetrics]:
    optimizer = create_optimizer(config.optimizer, config.steps)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    params, ema = optax.apply_updates(state.params, updates), None
    if config.ema:
        # The decay warms up, or the initial parameters would dominate the average.
        decay = jnp.minimum(config.ema, (1 + state.step) / (10 + state.step))
        ema = optax.incremental_update(params, state.ema, 1 - decay)
    metrics = StepMetrics(loss, _compute_norm(gradients))
    return TrainState(state.step + 1, params, optimizer_state, ema), metrics


def _compute_norm(tree: Params) -> Float[Array, ""]:
    """Returns the global L2 norm. On a GPU, each row sum fuses into the update of its array."""
    row_sums = [jnp.square(jnp.atleast_1d(leaf)).sum(-1).ravel() for leaf in jax.tree.leaves(tree)]
    # Without the barrier, XLA would launch a second reduction for each array.
    return jnp.sqrt(jax.lax.optimization_barrier(jnp.concatenate(row_sums)).sum())


def jit_train_step(config: TrainConfig, state: TrainState) -> TrainStep:
    """Returns the jitted `train_step`. It donates `state`, whose buffers are then invalid."""
    return jax.jit(
        functools.partial(train_step, config, get_compute_dtype()),
        donate_argnums=0,
        out_shardings=(
            sharding.infer_shardings(state, fsdp=config.shard_state),
            sharding.get_replicated_sharding(),
        ),
        compiler_options=sharding.get_compiler_options(config.reproducibility.deterministic_ops),
    )


def compute_mean_gradients(
    config: TrainConfig,
    dtype: Any,
    params: Params,
    step: Int[Array, ""],
    batch: Batch,
    vgg: VggWeights,
) -> tuple[Float[Array, ""], Params]:
    """Returns the loss of `batch` and its gradient, accumulated over `config.micro_batches`."""
    count, progress = config.micro_batches, step / max(config.steps, 1)

    def compute_gradients(micro_batch: Batch) -> tuple[Float[Array, ""], Params]:
        value_and_grad = jax.value_and_grad(batch_loss, argnums=2)
        loss, gradients = value_and_grad(config, dtype, params, micro_batch, vgg, progress)
        return loss, gradients

    def accumulate(total: Any, micro_batch: Batch) -> tuple[Any, None]:
        return jax.tree.map(lambda a, b: a + b / count, total, compute_gradients(micro_batch)), None

    if count == 1:
        return compute_gradients(batch)
    # Interleaved, so every micro-batch stays sharded over all devices.
    micro_batches = jax.tree.map(lambda x: rearrange(x, "(b m) ... -> m b ...", m=count), batch)
    zeros = (jnp.zeros(()), optax.tree.zeros_like(params))
    (loss, gradients), _ = jax.lax.scan(accumulate, zeros, micro_batches)
    return loss, gradients
