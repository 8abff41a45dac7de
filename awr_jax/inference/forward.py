"""The compiled functions of `Restorer`. Pixels are transferred in their own dtype."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from awr_jax.images.color import get_max_value
from awr_jax.inference import global_context
from awr_jax.inference.global_context import PassWeights, Placement, View
from awr_jax.models.layers import GIVEN_STATISTICS, HISTORY, STATISTICS
from awr_jax.models.padding import Extent
from awr_jax.models.registry import Params
from awr_jax.priors.prior import Prior

type Statistics = dict[str, Any]
type Pixels = Shaped[Any, "height width 3"]
type TileMask = Bool[Any, "height width"] | None


class Conditioning(NamedTuple):
    prior: Prior
    # The input is multiplied by this and the correction is divided by it, so a dark image can be
    # restored as a normally exposed one and stay dark.
    exposure_gain: float = 1.0


class History(NamedTuple):
    """The statistics of a video's previous frame, and their weight in the moving average."""

    statistics: Statistics
    weight: float
    mosaic_weight: float = 0.0  # The weight for a large frame's mosaic. At 1, its pass is skipped.


@functools.partial(jax.jit, static_argnums=0)
def restore_view(
    model: nn.Module,
    params: Params,
    history: History | None,
    pixels: Pixels,
    extent: Extent,
    conditioning: Conditioning,
) -> tuple[Pixels, Statistics]:
    """Restores `pixels` in one pass, and returns the statistics that it measured."""
    variables = {"params": params}
    if history is not None:
        # The weight takes each statistic's shape, so that a scan can slice both alike.
        variables[HISTORY] = jax.tree.map(
            lambda previous: (previous, jnp.full_like(previous, history.weight)), history.statistics
        )
    restored, statistics = _apply_model(model, variables, pixels, extent, conditioning)
    return _from_unit(restored, pixels.dtype), statistics


@functools.partial(jax.jit, static_argnums=(0, 7))
def restore_tile(
    model: nn.Module,
    params: Params,
    statistics: Statistics,
    pixels: Pixels,
    extent: Extent,
    conditioning: Conditioning,
    weight: float,
    dtype: Any,
) -> Pixels:
    """Returns a tile as `dtype`, moved by `weight` towards its restoration under `statistics`."""
    variables = {"params": params, GIVEN_STATISTICS: statistics}
    restored, _ = _apply_model(model, variables, pixels, extent, conditioning)
    return _from_unit(weight * restored + (1 - weight) * _to_unit(pixels), dtype)


@jax.jit
def accumulate_downscaled(sums: View, pixels: Pixels, mask: TileMask, placement: Placement) -> View:
    return sums + global_context.downscale_tile(_to_unit(pixels), mask, placement)


@jax.jit
def fit_tone_map(sums: View, target: Pixels, weights: PassWeights) -> View:
    return global_context.fit_tone_map(sums, _to_unit(target), weights)


@functools.partial(jax.jit, static_argnums=3)
def match_tone(pixels: Pixels, tone_map: View, placement: Placement, dtype: Any) -> Pixels:
    return _from_unit(global_context.apply_tone_map(_to_unit(pixels), tone_map, placement), dtype)


def _apply_model(
    model: nn.Module,
    variables: dict[str, Any],
    pixels: Pixels,
    extent: Extent,
    conditioning: Conditioning,
) -> tuple[Float[Array, "height width 3"], Statistics]:
    image, (prior, gain) = _to_unit(pixels), conditioning
    exposed = jnp.minimum(image * gain, 1)
    images, priors = jax.tree.map(lambda array: array[None], (exposed, prior))
    restored, state = model.apply(variables, images, priors, extent, mutable=STATISTICS)
    return image + (restored[0] - exposed) / gain, dict(state.get(STATISTICS, {}))


def _to_unit(pixels: Pixels) -> Float[Array, "height width 3"]:
    return jnp.asarray(pixels, jnp.float32) / get_max_value(pixels.dtype)


def _from_unit(values: Float[Array, "height width 3"], dtype: Any) -> Pixels:
    max_value = get_max_value(jnp.dtype(dtype))
    scaled = jnp.clip(values, 0, 1) * max_value
    return (scaled if max_value == 1 else jnp.round(scaled)).astype(dtype)
