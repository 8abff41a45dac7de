"""Prepares the process for PyTorch, without importing it."""

import importlib.util
import os

from awr_jax.errors import require


def require_priors_extra() -> None:
    require(
        all(map(importlib.util.find_spec, ("torch", "transformers", "sentencepiece"))),
        "Encoding text and perceiving images need PyTorch: pip install 'awr-jax[priors]'",
    )


def disable_gpu_preallocation() -> None:
    """Makes JAX allocate GPU memory on demand, unless the user has configured that.

    By default JAX reserves 75% of the GPU, which leaves too little for a PyTorch model. JAX reads
    the variable when its backend starts, so call this before the first array is created.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
