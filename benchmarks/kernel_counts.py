"""Compiles rows of the speed benchmark for an H100, and counts kernel launches and memory traffic.

It needs JAX's CUDA plugin (the `cuda` extra), but no GPU. Nothing is autotuned or executed.
"""

import collections
import functools
import math
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from awr_jax.training.state import create_train_state
from awr_jax.training.step import train_step
from benchmarks.inputs import random_vgg
from benchmarks.workloads import Workload

# XLA's GpuTargetConfigProto for an H100 SXM, as text.
_H100_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 20 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 84978434048 memory_bandwidth: 3352320000000
}
"""
_COMPUTATION = re.compile(r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?(?P<name>%\S+) = (?P<shape>.*?) (?P<opcode>[a-z-]+)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)$",
    re.MULTILINE,
)
_LAUNCH_OPCODES = ("fusion", "custom-call", "copy")


class KernelCounts(NamedTuple):
    launches: int
    byte_count: int  # Operands plus results. An upper bound, as a sliced operand counts whole.


def compile_for_h100(workload: Workload) -> str:
    """Returns the optimized HLO of `workload` in bfloat16."""
    config, batch = workload.config, workload.create_batch()
    state = jax.eval_shape(functools.partial(create_train_state, config))
    if workload.task == "train":
        function = functools.partial(train_step, config, jnp.bfloat16)
        arguments = state, batch, random_vgg() if config.loss.perceptual else []
    else:
        function = config.model.create_model(jnp.bfloat16, kernels=config.kernels).apply
        images = jax.ShapeDtypeStruct((*workload.shapes[0], 3), jnp.float32)
        arguments = {"params": state.params}, images, batch.prior
    topology = topologies.get_topology_desc(
        "", "cuda", target_config=_H100_TARGET, topology="1x1x1"
    )
    sharding = jax.sharding.make_single_device_sharding(topology.devices[0])
    shapes = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding), arguments
    )
    return jax.jit(function).lower(*shapes).compile().as_text()


def count_kernels(hlo: str) -> KernelCounts:
    """Counts the kernels that `hlo` launches, with each loop body multiplied by its trip count."""
    computations = dict(_COMPUTATION.findall(hlo))
    totals = collections.Counter()

    def add_computation(name: str, repeats: int) -> None:
        instructions = list(_INSTRUCTION.finditer(computations[name]))
        sizes = {match["name"]: _count_bytes(match["shape"]) for match in instructions}
        for match in instructions:
            if match["opcode"] == "while":
                trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)', match["attributes"])
                body = re.search(r"body=(%[\w.-]+)", match["attributes"])
                add_computation(body[1], repeats * int(trip_count[1]))
            elif match["opcode"] in _LAUNCH_OPCODES:
                buffers = [match["name"], *re.findall(r"%[\w.-]+", match["operands"])]
                totals.update(launches=repeats, byte_count=repeats * sum(map(sizes.get, buffers)))

    add_computation("ENTRY", 1)
    return KernelCounts(totals["launches"], totals["byte_count"])


def _count_bytes(shape: str) -> int:
    """Returns the size of the numeric arrays in the HLO `shape`, such as `(bf16[8,4], s32[])`."""
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", dimensions)))
        for bits, dimensions in re.findall(r"\b(?:bf|f|s|u)(\d+)\[([\d,]*)\]", shape)
    )
