"""A depthwise convolution of any odd size and stride, for inference."""

import itertools

import jax.numpy as jnp
from jaxtyping import Array, Float

type Features = Float[Array, "batch height width channels"]


def strided_depthwise_conv(
    x: Features, kernel: Float[Array, "size size channels"], stride: int
) -> Features:
    """Computes it as shifted multiply-adds, because XLA:CPU's grouped convolution is slow."""
    (_, height, width, _), radius = x.shape, len(kernel) // 2
    padded = jnp.pad(x, ((0, 0), (radius, radius), (radius, radius), (0, 0)))
    terms = [
        padded[:, i : i + height : stride, j : j + width : stride] * kernel[i, j]
        for i, j in itertools.product(range(len(kernel)), repeat=2)
    ]
    return sum(terms[1:], terms[0])
