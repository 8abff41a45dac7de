"""Seeded inputs and parameters. An initialized model is the identity, which would hide bugs."""

import math
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from awr_jax.models.registry import Params
from awr_jax.models.vgg import VggWeights
from awr_jax.priors.prior import MAX_LOCAL, Prior


def random_normal(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def random_images(*shape: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).random((*shape, 3), np.float32)


def random_params(module: nn.Module, *arguments: Any) -> Params:
    """Returns nonzero parameters for `module(*arguments)` that keep activations near 1."""
    rng = np.random.default_rng(0)

    def sample_leaf(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        std = 0.3  # Larger biases would dominate the image and make all pixels similar.
        if path[-1].key == "kernel":
            std = (math.prod(leaf.shape[:-1]) if leaf.ndim == 4 else leaf.shape[-2]) ** -0.5
        return np.float32(rng.normal(path[-1].key == "scale", std, leaf.shape))

    shapes = jax.eval_shape(module.init, jax.random.key(0), *arguments)
    return jax.tree.map_with_path(sample_leaf, shapes["params"])


def random_prior(batch: int, width: int) -> Prior:
    """Returns a prior in which each component and slot is masked for every second image."""
    texts = [random_normal(batch, width, seed=seed) / math.sqrt(width) for seed in range(3)]
    mask = np.indices((batch, MAX_LOCAL)).sum(0) % 2 == 0
    return Prior(
        *texts, mask[:, :3], random_normal(batch, MAX_LOCAL, width) / math.sqrt(width), mask
    )


def random_vgg() -> VggWeights:
    """Returns random VGG weights, so that timing the perceptual loss needs no download."""
    stages = (
        [(3, 64), (64, 64)],
        [(64, 128), (128, 128)],
        [(128, 256), (256, 256), (256, 256)],
    )
    return [
        [
            (
                random_normal(3, 3, inputs, width) / math.sqrt(4.5 * inputs),
                random_normal(width) / 10,
            )
            for inputs, width in stage
        ]
        for stage in stages
    ]
