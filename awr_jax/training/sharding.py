"""The device mesh, and the shardings of the train state and the batches."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from awr_jax.errors import require

DATA_AXIS = "data"


def check_batch_divisible(batch_size: int, micro_batches: int, shards: int) -> None:
    """Raises `UserError` unless `batch_size` divides over the devices or `shards`."""
    device_count = jax.device_count()
    require(
        shards % device_count == 0,
        f"reproducibility.shards is {shards}, which does not divide over {device_count} devices.",
    )
    shard_count = shards or device_count
    require(
        batch_size % (shard_count * micro_batches) == 0,
        f"batch_size {batch_size} does not divide over {shard_count} "
        f"{'shards' if shards else 'devices'} and {micro_batches} micro-batches. Make it a "
        f"multiple of {shard_count * micro_batches}.",
    )


def create_mesh() -> Mesh:
    # Sorted by host, because each host loads a contiguous range of the batch's rows.
    devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices), (DATA_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding() -> NamedSharding:
    return NamedSharding(create_mesh(), PartitionSpec())


def get_data_sharding(axis: int = 0) -> NamedSharding:
    return NamedSharding(create_mesh(), PartitionSpec(*[None] * axis, DATA_AXIS))


def average_over_shards(function: Callable[..., Any], batch_index: int) -> Callable[..., Any]:
    """Returns the mean of `function` over each device's shard of the argument at `batch_index`."""

    def call_on_shards(*arguments: Any) -> Any:
        specs = [PartitionSpec()] * len(arguments)
        specs[batch_index] = PartitionSpec(DATA_AXIS)
        return jax.shard_map(
            lambda *shards: jax.lax.pmean(function(*shards), DATA_AXIS),
            mesh=create_mesh(),
            in_specs=tuple(specs),
            out_specs=PartitionSpec(),
            check_vma=False,
        )(*arguments)

    return call_on_shards


def infer_shardings(tree: Any, fsdp: bool) -> Any:
    """Returns a sharding for each array of `tree`.

    Arrays are replicated or, with `fsdp`, split along the longest axis that the device count
    divides.
    """
    replicated = get_replicated_sharding()

    def infer_sharding(array: jax.Array) -> NamedSharding:
        sizes = [size for size in array.shape if size % jax.device_count() == 0]
        return get_data_sharding(array.shape.index(max(sizes))) if fsdp and sizes else replicated

    return jax.tree.map(infer_sharding, tree)


def shard_arrays[Tree](tree: Tree, fsdp: bool) -> Tree:
    """Copies `tree`, which every host holds in full, to the devices as `infer_shardings` says."""
    # Not `jax.device_put`, which would compare the arrays across hosts.
    sharded_tree: Tree = jax.tree.map(
        lambda array, sharding: jax.make_array_from_callback(
            array.shape, sharding, np.asarray(array).__getitem__
        ),
        tree,
        infer_shardings(tree, fsdp),
    )
    return sharded_tree


def to_host[Tree](tree: Tree) -> Tree:
    """Returns `tree` as complete NumPy arrays on every host."""
    host_tree: Tree = jax.device_get(
        jax.tree.map(
            lambda array: array if array.is_fully_replicated else process_allgather(array, True),
            tree,
        )
    )
    return host_tree


def get_compiler_options(deterministic_ops: bool) -> dict[str, bool]:
    """Returns XLA's options. On a GPU, `deterministic_ops` excludes atomics and autotuning."""
    is_enabled = deterministic_ops and jax.default_backend() == "gpu"
    return {"xla_gpu_deterministic_ops": True} if is_enabled else {}
