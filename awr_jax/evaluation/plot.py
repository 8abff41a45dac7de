"""Lays out scatter plots of each image's PSNR gain against its input PSNR, on shared axes."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from awr_jax.datasets.pairs import Pair

Decibels = Float[np.ndarray, " images"]


class Axis(NamedTuple):
    ticks: list[float]  # Round numbers. The first and the last are the limits of the axis.

    @classmethod
    def from_range(cls, low: float, high: float) -> "Axis":
        span = max(high - low, 0.5)
        step = next(step for step in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50) if span <= 6 * step)
        first, last = math.floor(low / step), math.floor(high / step) + 1
        return cls([round(index * step, 1) for index in range(first, last + 1)])

    def normalize(self, value: float) -> float:
        """Maps `value` to its position on the axis, from 0 to 1."""
        return (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])


class Point(NamedTuple):
    pair: Pair
    input: float
    gain: float


class Plot(NamedTuple):
    name: str
    x: Axis
    y: Axis
    points: list[Point]


def build_gain_plots(
    pairs: Sequence[Pair], inputs: Decibels, gains: Mapping[str, Decibels]
) -> list[Plot]:
    """Returns a plot for each method in `gains`. The y axis includes zero, to show any losses."""
    all_gains = np.concatenate([[0], *gains.values()])
    x = Axis.from_range(inputs.min(), inputs.max())
    y = Axis.from_range(all_gains.min(), all_gains.max())
    return [
        Plot(name, x, y, list(map(Point, pairs, inputs.tolist(), method_gains.tolist())))
        for name, method_gains in gains.items()
    ]
