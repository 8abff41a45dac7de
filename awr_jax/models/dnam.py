"""WeatherClean's Dynamic Noise Adjustment Module and its complexity factor (section 3.2)."""

import itertools
from functools import reduce
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from awr_jax.kernels.convolution import fused_conv_dense
from awr_jax.models.layers import Conv, Dense, get_statistic, to_grayscale
from awr_jax.models.padding import Features, Images, Validity

_WINDOW_SIZE = 5
_EPSILON = 1e-4


class Severity(NamedTuple):
    """Each training example's weather strength and PRNG key."""

    strength: Float[Array, " batch"]  # Negative where it is unknown.
    key: UInt32[Array, "batch 2"]


def _extract_neighbors(x: Features) -> list[Features]:
    """Returns a shifted copy of `x` for each position of the window, in row-major order."""
    _, height, width, _ = x.shape
    padding = (_WINDOW_SIZE // 2,) * 2
    padded = jnp.pad(x, ((0, 0), padding, padding, (0, 0)), "edge")
    offsets = itertools.product(range(_WINDOW_SIZE), repeat=2)
    return [padded[:, i : i + height, j : j + width] for i, j in offsets]


class Indicators(nn.Module):
    """Local contrast C, sharpness L and noise energy N of the grayscale image (Eq. 3–5)."""

    @nn.compact
    def __call__(self, images: Images, valid: Validity) -> Float[Array, "batch height width 3"]:
        luma = to_grayscale(images)
        window = _extract_neighbors(luma)
        high, low = reduce(jnp.maximum, window), reduce(jnp.minimum, window)
        contrast = (high - low) / (high + low + _EPSILON)

        center = len(window) // 2
        dx, dy = window[center + 1] - luma, window[center + _WINDOW_SIZE] - luma
        gradient = jnp.sqrt(reduce(jnp.add, _extract_neighbors(dx**2 + dy**2)))
        mean = reduce(jnp.add, window) / len(window)
        std = jnp.sqrt(reduce(jnp.add, [(value - mean) ** 2 for value in window]) / len(window))

        local = jnp.concatenate([gradient, std], -1)
        maxima = get_statistic(self, "maxima", lambda: valid.zero_padding(local).max((1, 2)))
        # Maxima that were measured on another view of the image can be too small.
        relative = jnp.minimum(local / (maxima[:, None, None] + _EPSILON), 1)
        return jnp.concatenate([contrast, 1 - relative[..., :1], relative[..., 1:]], -1)


def sample_training_prompt(wcaf: Features, severity: Severity) -> Features:
    """Returns a random mix of `wcaf` and two Gaussian noises with σ = `severity.strength`.

    The paper trains on the noise alone, which would leave Eq. 6 untrained. Half of the examples,
    and all of unknown strength, get `wcaf` alone, as in inference.
    """

    def mix_example(factor: Array, strength: Array, key_data: Array) -> Array:
        weight_key, noise_key = jax.random.split(jax.random.wrap_key_data(key_data))
        weight = jnp.maximum(jax.random.uniform(weight_key, minval=-1), 0) * (strength >= 0)
        noise = strength * jax.random.normal(noise_key, (2, *factor.shape)).sum(0)
        return weight * noise + (1 - weight) * factor

    return jax.vmap(mix_example)(wcaf, *severity)


class Dnam(nn.Module):
    """Concatenates projections of the image (32 channels) and the prompt (1), and maps them to 3.

    Without `use_activation`, the three layers are linear, and run as one convolution.
    """

    wcaf_scale: float = 1.0
    dtype: Any = jnp.float32
    use_activation: bool = False

    @nn.compact
    def __call__(self, images: Images, valid: Validity, severity: Severity | None) -> Images:
        indicators = Indicators(name="indicators")(images, valid)
        wcaf = jax.nn.sigmoid(Dense(1, name="wcaf")(indicators))  # Eq. 6
        if severity is None:
            prompt = self.wcaf_scale * wcaf
        else:
            prompt = sample_training_prompt(wcaf, severity)
        if not self.use_activation and not self.is_initializing():
            inputs = jnp.concatenate([images, prompt], -1).astype(self.dtype)
            params = self.variables["params"]
            convs = [params["image"], params["prompt"]]
            return fused_conv_dense(valid.zero_padding(inputs), convs, params["join"])
        projections = [
            Conv(32, name="image")(images.astype(self.dtype), valid),
            Conv(1, name="prompt")(prompt.astype(self.dtype), valid),
        ]
        x = jnp.concatenate(projections, -1)
        return Dense(3, name="join")(nn.gelu(x) if self.use_activation else x)
