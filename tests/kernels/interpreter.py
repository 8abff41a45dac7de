"""Runs Mosaic GPU kernels on the CPU, in JAX's interpreter."""

from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call, shared_memory
from jax.experimental.pallas import mosaic_gpu as plgpu

_read_buffer = shared_memory.GPUSharedMemory.get_buffer_content


def _read_with_zero_fill(memory, key, access, *args, **kwargs):
    """Reads zeros at negative coordinates, as TMA does. The interpreter would wrap around."""
    if any(isinstance(index, int) and index < 0 for index in access.range):
        return None, *_read_buffer(memory, key, type(access)(()), *args, **kwargs)[1:]
    paddings = [(max(-index.start, 0), 0) for index in access.range if isinstance(index, slice)]
    if not np.any(paddings):
        return _read_buffer(memory, key, access, *args, **kwargs)
    clipped = tuple(
        slice(max(index.start, 0), index.stop, index.step) if isinstance(index, slice) else index
        for index in access.range
    )
    values, *others = _read_buffer(memory, key, type(access)(clipped), *args, **kwargs)
    return None if values is None else np.pad(values, paddings), *others


def run_in_interpreter(function, *arguments):
    """Returns `function(*arguments)`, and asserts that its last kernel had no data race."""
    with (
        mock.patch.object(
            shared_memory.GPUSharedMemory, "get_buffer_content", _read_with_zero_fill
        ),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        result = jax.block_until_ready(jax.jit(function)(*arguments))
    assert not interpret_pallas_call.get_races().races_found
    return result
