"""Describes what affects a run's bits besides its config and data: code, libraries and devices."""

import importlib.metadata
import os
import platform
from pathlib import Path
from typing import Any

import jax

import awr_jax
from awr_jax.storage import hash_file

THREADS_VARIABLE = "PJRT_NPROC"

_LIBRARIES = (
    *("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain"),
    *("numpy", "scipy", "pillow", "pyvips"),
)
_ENVIRONMENT_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "NVIDIA_TF32_OVERRIDE")
_JAX_OPTIONS = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)


def describe_environment() -> dict[str, Any]:
    """Returns the entries of `run.json` for the versions, devices, flags and source files."""
    device = jax.devices()[0]
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    flags = {name: os.environ.get(name) for name in _ENVIRONMENT_VARIABLES}
    flags |= {name: jax.config.values.get(name) for name in _JAX_OPTIONS}
    return {
        "versions": {
            "awr-jax": awr_jax.__version__,
            "python": platform.python_version(),
            **versions,
            "backend": device.client.platform_version,
        },
        "devices": describe_devices(),
        "cpu_threads": count_cpu_threads() if device.platform == "cpu" else None,
        "flags": flags,
        "source": _hash_source_files(),
    }


def describe_devices() -> str:
    """Returns the device and host counts, as in "16 × NVIDIA H100 on 2 hosts"."""
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"{devices} on {jax.process_count()} hosts" if jax.process_count() > 1 else devices


def count_usable_cores() -> int:
    """Returns the size of this process's CPU affinity mask, or else the number of cores."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_cpu_threads() -> int:
    """Returns the size of XLA's CPU thread pool, which determines how it partitions reductions."""
    requested_count = os.environ.get(THREADS_VARIABLE) or os.environ.get("NPROC")
    return max(int(requested_count or count_usable_cores()), jax.local_device_count())


def _hash_source_files() -> dict[str, str]:
    root = Path(awr_jax.__file__).parent
    # `os.walk` follows the symlinked packages of a checkout, which `rglob` would skip.
    files = (
        Path(directory, name)
        for directory, _, names in os.walk(root, followlinks=True)
        for name in names
        if name.endswith((".py", "bank.npz"))
    )
    return {file.relative_to(root).as_posix(): hash_file(file)[:12] for file in sorted(files)}
