"""One weather type's effect on an image, with all its random values already drawn."""

from collections.abc import Callable
from typing import NamedTuple

from awr_jax.weather.image_ops import Planes


class Effect(NamedTuple):
    apply: Callable[[Planes], Planes]
    # What a target retains when the effect is removed, such as fog too dense to invert.
    apply_residual: Callable[[Planes], Planes] = lambda scene: scene
