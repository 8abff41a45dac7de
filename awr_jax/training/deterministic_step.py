"""The step for `reproducibility.shards`, which is bit-identical for any device count.

The batch is split into a fixed number of shards. In each round, every device computes the gradient
of one shard, and then sums one slice of that round's gradients in shard order.

The gradient and the update are single-device programs that each device runs separately. One program
under `shard_map` would not do: XLA optimizes it differently for one device than for several, which
changes the rounding. The multi-device programs here only transfer and add.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from awr_jax.input_pipeline.batch import Batch
from awr_jax.models.registry import Params, get_compute_dtype
from awr_jax.models.vgg import VggWeights
from awr_jax.training import sharding
from awr_jax.training.config import TrainConfig
from awr_jax.training.state import TrainState
from awr_jax.training.step import StepMetrics, TrainStep, apply_gradients, compute_mean_gradients

# The loss followed by the gradient, padded to a multiple of the shard count.
FlatGradient = Float[Array, " values"]


def create_deterministic_step(config: TrainConfig) -> TrainStep:
    """Returns a train step that sums the gradients of `reproducibility.shards` shards in order."""
    shard_count = config.reproducibility.shards
    round_count = shard_count // jax.device_count()
    options = sharding.get_compiler_options(config.reproducibility.deterministic_ops)
    replicated, sharded = sharding.get_replicated_sharding(), sharding.get_data_sharding()

    @functools.partial(jax.jit, compiler_options=options)
    def compute_gradient(
        params: Params, step: Int[Array, ""], shard: Batch, vgg: VggWeights
    ) -> FlatGradient:
        gradient, _ = ravel_pytree(
            compute_mean_gradients(config, get_compute_dtype(), params, step, shard, vgg)
        )
        return jnp.pad(gradient, (0, -gradient.size % shard_count))

    @functools.partial(jax.jit, compiler_options=options)
    def update_state(state: TrainState, total: FlatGradient) -> tuple[TrainState, StepMetrics]:
        template, unravel = ravel_pytree((jnp.zeros(()), state.params))
        return apply_gradients(config, state, *unravel(total[: template.size] / shard_count))

    @functools.partial(jax.jit, out_shardings=sharded)
    def split_into_rounds(batch: Batch) -> list[Batch]:
        leaves, treedef = jax.tree.flatten(batch)
        rounds = zip(*(jnp.split(leaf, round_count) for leaf in leaves), strict=True)
        return [jax.tree.unflatten(treedef, round_leaves) for round_leaves in rounds]

    add_round = jax.jit(
        jax.shard_map(_add_round, mesh=sharded.mesh, in_specs=sharded.spec, out_specs=sharded.spec)
    )
    all_gather = jax.jit(lambda total: total, out_shardings=replicated)

    def train_step(
        state: TrainState, batch: Batch, vgg: VggWeights
    ) -> tuple[TrainState, StepMetrics]:
        total = None
        for shards in split_into_rounds(batch):
            gradients = _run_per_device(
                compute_gradient, sharded, state.params, state.step, shards, vgg
            )
            if total is None:
                total = jnp.zeros(gradients.size // jax.device_count(), device=sharded)
            total = add_round(total, gradients)
        state, metrics = _run_per_device(update_state, replicated, state, all_gather(total))
        return state, metrics

    return train_step


def _add_round(total: FlatGradient, gradient: FlatGradient) -> FlatGradient:
    """Adds this device's slice of every device's `gradient` to `total`, in device order."""
    slices = lax.all_to_all(gradient.reshape(-1, total.size), sharding.DATA_AXIS, 0, 0)
    total, _ = lax.scan(lambda partial_sum, row: (partial_sum + row, None), total, slices)
    return total


def _run_per_device(
    function: Callable[..., Any], output_sharding: NamedSharding, *arguments: Any
) -> Any:
    """Calls `function` on each local device's shard of `arguments`, and returns global arrays."""
    leaves, treedef = jax.tree.flatten(arguments)
    shards = [{shard.device: shard.data for shard in leaf.addressable_shards} for leaf in leaves]
    outputs = [
        function(*jax.tree.unflatten(treedef, [by_device[device] for by_device in shards]))
        for device in output_sharding.mesh.local_devices
    ]

    def create_global_array(*local_arrays: Array) -> Array:
        shape = local_arrays[0].shape
        if not output_sharding.is_fully_replicated:
            shape = (shape[0] * jax.device_count(), *shape[1:])
        return jax.make_array_from_single_device_arrays(shape, output_sharding, list(local_arrays))

    return jax.tree.map(create_global_array, *outputs)
