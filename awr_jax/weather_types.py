"""The weather types, their accepted spellings, and mixtures of them."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from awr_jax.errors import require


class WeatherType(NamedTuple):
    name: str
    adjective: str | None  # As in "rainy weather". None for a lighting condition.
    aliases: tuple[str, ...]


WEATHER_TABLE = (
    WeatherType("rain", "rainy", ("rainy",)),
    WeatherType("snow", "snowy", ("snowy",)),
    WeatherType("haze", "hazy", ("hazy", "fog", "foggy")),
    WeatherType("lowlight", None, ()),
)
WEATHER_TYPES = tuple(row.name for row in WEATHER_TABLE)
CLEAR = "clear"
SPELLINGS = {spelling: row.name for row in WEATHER_TABLE for spelling in (row.name, *row.aliases)}

type Mixture = tuple[str, ...]  # Weather types in the order of `WEATHER_TYPES`, or `(CLEAR,)`.

MIXTURES: tuple[Mixture, ...] = (
    (CLEAR,),
    *(
        mixture
        for count in range(1, len(WEATHER_TYPES) + 1)
        for mixture in itertools.combinations(WEATHER_TYPES, count)
    ),
)


def parse_weather_type(text: str) -> str:
    """Returns the weather type, or `CLEAR`, that `text` spells. Case and separators are ignored."""
    spelling = re.sub(r"[-_\s]", "", text.lower())
    require(
        spelling in (*SPELLINGS, CLEAR),
        f"Unknown weather {text!r}. Choose from {', '.join(WEATHER_TYPES)} and {CLEAR}.",
    )
    return SPELLINGS.get(spelling, CLEAR)


def parse_weather_types(text: str) -> tuple[str, ...]:
    """Returns the distinct types in the comma-separated `text`, in the order of `WEATHER_TYPES`."""
    names = {parse_weather_type(item) for item in text.split(",")}
    return tuple(name for name in (*WEATHER_TYPES, CLEAR) if name in names)


def list_detected_weather(probabilities: Mapping[str, float]) -> Mixture:
    """Returns the weather types whose probability exceeds 0.5, or `(CLEAR,)`."""
    return tuple(name for name in WEATHER_TYPES if probabilities.get(name, 0) > 0.5) or (CLEAR,)


def compute_mixture_weights(fractions: Mapping[str, float]) -> dict[Mixture, float]:
    """Returns each mixture's nonzero probability if `fractions` are independent probabilities."""
    weights = {
        mixture: math.prod(
            fractions.get(name, 0) if name in mixture else 1 - fractions.get(name, 0)
            for name in WEATHER_TYPES
        )
        for mixture in MIXTURES
    }
    return {mixture: weight for mixture, weight in weights.items() if weight > 0}
