"""Builds a prior from some of its parts, and replaces parts of one."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float

from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.weather_types import compute_mixture_weights

GLOBAL_PARTS = ("weather", "tags", "instruction")

type Embedding = Float[np.ndarray, " width"]


def make_prior(
    width: int,
    weather: Embedding | None = None,
    tags: Embedding | None = None,
    instruction: Embedding | None = None,
    local: Sequence[Embedding] = (),
) -> Prior:
    """Returns one image's prior, with the omitted parts masked."""
    prior = unknown_prior(width)
    for part, embedding in enumerate((weather, tags, instruction)):
        if embedding is not None:
            prior[part][:] = embedding
            prior.global_mask[part] = True
    for row, embedding in enumerate(local):
        prior.local[row] = embedding
    prior.local_mask[: len(local)] = True
    return prior


def override_prior(base: Prior, overrides: Prior) -> Prior:
    """Returns `base` with each unmasked part of `overrides`. The local ones count as one part."""
    parts = {
        name: getattr(overrides, name)
        for name, present in zip(GLOBAL_PARTS, overrides.global_mask, strict=True)
        if present
    }
    if overrides.local_mask.any():
        parts |= {"local": overrides.local, "local_mask": overrides.local_mask}
    return base._replace(global_mask=base.global_mask | overrides.global_mask, **parts)


def mask_parts(prior: Prior, keep_mask: Bool[np.ndarray, "4"]) -> Prior:
    """Masks the parts where `keep_mask` is false: weather, tags, instruction, then local."""
    return prior._replace(
        global_mask=prior.global_mask & keep_mask[:3], local_mask=prior.local_mask & keep_mask[3]
    )


def create_soft_prior(priors: Mapping[str, Prior], fractions: Mapping[str, float]) -> Prior:
    """Returns a weather-only prior that asks to remove `fractions` of each weather type.

    It interpolates the weather embeddings of `priors`, which has an entry for every mixture.
    """
    embedding = np.sum(
        [
            weight * priors[",".join(mixture)].weather
            for mixture, weight in compute_mixture_weights(fractions).items()
        ],
        axis=0,
    )
    return make_prior(len(embedding), weather=embedding)
