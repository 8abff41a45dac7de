"""The setting that chooses between XLA's kernels and the fused ones."""

import logging

import jax

from awr_jax.errors import require

logger = logging.getLogger(__name__)

KERNELS = ("xla", "fused")


def check_kernels(kernels: str) -> None:
    require(kernels in KERNELS, f"kernels must be {' or '.join(KERNELS)}, got {kernels!r}.")


def supports_fused_kernels() -> bool:
    """Returns whether the default device is a Hopper GPU."""
    return getattr(jax.local_devices()[0], "compute_capability", None) == "9.0"


def select_kernels(kernels: str) -> str:
    """Returns `kernels` if the default device supports them, and otherwise "xla"."""
    check_kernels(kernels)
    if kernels == "xla" or supports_fused_kernels():
        return kernels
    device = jax.local_devices()[0]
    logger.warning(f"The fused kernels need a Hopper GPU, so {device.device_kind} runs XLA's.")
    return "xla"
