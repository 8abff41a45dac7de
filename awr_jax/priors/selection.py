"""Priors for selective training, in which the target lacks only the weather that a prior names."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from awr_jax.priors.bank import load_bank
from awr_jax.priors.instructions import load_instruction_embeddings
from awr_jax.priors.parts import create_soft_prior, make_prior, mask_parts
from awr_jax.priors.prior import Prior
from awr_jax.weather_types import CLEAR, WEATHER_TYPES, Mixture

# The probability that a prior names an absent weather type. Rain and snow can be verified locally,
# so the network learns to tolerate false positives. Thin haze and dim light are ambiguous, so it
# learns to trust the prior.
_FALSE_POSITIVE_RATES = {"rain": 0.4, "snow": 0.4, "haze": 0.05, "lowlight": 0.04}
# The standard deviation of the noise on an instruction's embedding, which reduces memorization.
_INSTRUCTION_NOISE = 0.01


class Selection(NamedTuple):
    prior: Prior
    removal: dict[str, float]  # The fraction to remove of each weather type.


def sample_selection(rng: np.random.Generator, present: Mixture, dropout: float) -> Selection:
    """Returns a prior for an image under the weather `present`, and what it asks to remove.

    With probability `dropout` the prior names no weather, and everything is removed.
    """
    if rng.random() < dropout:
        prior = mask_parts(load_bank().draw_neutral(rng), rng.random(4) < 0.15)
        return Selection(prior, dict.fromkeys(WEATHER_TYPES, 1.0))
    # Instructions are learned mostly from mixtures, where the choice is visible in the target.
    is_instruction = rng.random() < (0.3 if len(present) > 1 else 0.1)
    named = _sample_named_types(rng, present, is_instruction)
    if is_instruction and rng.random() < 0.15:  # A request for all types but one.
        excluded_name = rng.choice(present if rng.random() < 0.7 else WEATHER_TYPES)
        named = tuple(name for name in WEATHER_TYPES if name != excluded_name)
    removal = {name: float(name in named) for name in WEATHER_TYPES}
    if is_instruction and named != (CLEAR,):
        return Selection(_sample_instruction_prior(rng, named, present), removal)
    if rng.random() < 0.3:
        keep_mask = rng.random(4) < (1, 0.5, 0.7, 0.7)
        return Selection(mask_parts(load_bank().draw(rng, named), keep_mask), removal)
    if rng.random() < 0.2:  # As from an uncertain classifier.
        removal[WEATHER_TYPES[rng.integers(len(WEATHER_TYPES))]] = rng.random()
    return Selection(create_soft_prior(_get_mixture_priors(), removal), removal)


def _sample_named_types(
    rng: np.random.Generator, present: Mixture, is_instruction: bool
) -> Mixture:
    omission_rate = 0.45 if is_instruction else 0.22 if len(present) > 1 else 0.07
    rates = dict.fromkeys(WEATHER_TYPES, 0.12) if is_instruction else _FALSE_POSITIVE_RATES
    factor = 2 if present == (CLEAR,) else 1
    return tuple(
        name
        for name in WEATHER_TYPES
        if rng.random() < (1 - omission_rate if name in present else factor * rates[name])
    ) or ((WEATHER_TYPES[rng.integers(len(WEATHER_TYPES))],) if is_instruction else (CLEAR,))


def _sample_instruction_prior(rng: np.random.Generator, named: Mixture, present: Mixture) -> Prior:
    """Returns an instruction to remove `named`. It overrides a weather part that says `present`."""
    prior = load_bank().draw(rng, present)
    embeddings = _get_instruction_embeddings(named)
    noise = _INSTRUCTION_NOISE * rng.standard_normal(embeddings.shape[1])
    instruction = embeddings[rng.integers(len(embeddings))] + noise
    weather, tags = (part if rng.random() < 0.15 else None for part in prior[:2])
    return make_prior(len(instruction), weather, tags, instruction)


@functools.cache
def _get_instruction_embeddings(named: Mixture) -> Float[np.ndarray, "instructions width"]:
    """Returns the generated instructions for `named`, and those written for the bank."""
    return np.stack(load_instruction_embeddings(named) + load_bank().list_instructions(named))


@functools.cache
def _get_mixture_priors() -> dict[str, Prior]:
    return load_bank().ready_made()
