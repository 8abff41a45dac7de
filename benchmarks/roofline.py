"""The roofline bound of a row: the time that its arithmetic or memory traffic needs."""

import functools
import timeit
from collections.abc import Callable

import jax
import jax.numpy as jnp

from awr_jax.models.registry import get_compute_dtype
from benchmarks.workloads import Workload


@functools.cache
def count_operations(workload: Workload) -> tuple[int, int]:
    """Returns the MACs and values transferred. A training step counts as three forward passes."""
    from benchmarks.cost import count_forward_cost  # Keeps PyTorch out of the JAX workers.

    config, training = workload.config, workload.task == "train"
    loss, passes = (config.loss, 3) if training else (None, 1)
    costs = [count_forward_cost(config.model, shape, loss) for shape in workload.shapes]
    return passes * sum(cost.macs for cost in costs), passes * sum(cost.values for cost in costs)


def compute_roofline_ms(workload: Workload) -> float:
    """Returns the roofline bound of `workload` on the default device."""
    return 1000 * max(
        amount / throughput
        for amount, throughput in zip(
            count_operations(workload), measure_peak_throughput(), strict=True
        )
    )


@functools.cache
def measure_peak_throughput() -> tuple[float, float]:
    """Returns MACs per second of a large matmul, and values per second of an in-place update."""
    size, length = (1536, 2**26) if jax.default_backend() == "cpu" else (8192, 2**29)
    matrix, vector = (
        jnp.zeros((size, size), get_compute_dtype()),
        jnp.zeros(length, get_compute_dtype()),
    )
    matmul_seconds = _time_function(lambda x: x @ x, matrix)
    return size**3 / matmul_seconds, 2 * length / _time_function(lambda x: x + 1, vector)


def _time_function(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    compiled, call_count = jax.jit(function, donate_argnums=0), 5

    def run_calls() -> None:
        nonlocal x
        for _ in range(call_count):
            x = compiled(x)
        x.block_until_ready()

    return min(timeit.repeat(run_calls, number=1, repeat=4)) / call_count
