"""Detects corrupted and non-finite parameters."""

import hashlib
import json
from typing import Any

import numpy as np

from awr_jax.errors import require
from awr_jax.models.registry import Params
from awr_jax.serialization.checkpoint_reader import flatten_with_names, hash_arrays


def hash_params(params: Params) -> str:
    """Returns one SHA-256 of the names and bytes of all arrays in `params`."""
    return hashlib.sha256(json.dumps(hash_arrays(params), sort_keys=True).encode()).hexdigest()


def check_finite(tree: Any, description: str) -> None:
    """Raises `UserError` if an array in `tree` contains NaN or infinity."""
    for name, array in flatten_with_names(tree).items():
        count = np.size(array) - np.count_nonzero(np.isfinite(array))
        require(not count, f"{description} must be finite, but {name} has {count} NaN or inf.")
