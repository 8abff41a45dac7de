"""A prior as text, and the exact texts that are encoded for it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from awr_jax.errors import require
from awr_jax.priors.parts import Embedding, make_prior
from awr_jax.priors.prior import MAX_LOCAL, Prior
from awr_jax.weather_types import WEATHER_TABLE, parse_weather_types

_ADJECTIVES = {row.name: row.adjective for row in WEATHER_TABLE}


@dataclasses.dataclass(frozen=True)
class Description:
    """The texts that Algorithm 2 or a user supplies for an image. An empty part is unknown."""

    weather: str = ""  # A weather type, or a mixture such as "rain,haze".
    probabilities: Mapping[str, float] = dataclasses.field(default_factory=dict)
    tags: tuple[str, ...] = ()
    instruction: str = ""
    local_instructions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        count = len(self.local_instructions)
        require(
            count <= MAX_LOCAL, f"local_instructions takes at most {MAX_LOCAL} texts, got {count}."
        )

    @classmethod
    def typed(cls, weather: str, tags: str, instruction: str, local: Sequence[str]) -> Self:
        """Parses user input. `weather` and `tags` are comma-separated; blanks are dropped."""
        return cls(
            weather=",".join(parse_weather_types(weather)) if weather else "",
            tags=tuple(filter(None, map(str.strip, tags.split(",")))),
            instruction=instruction.strip(),
            local_instructions=tuple(filter(None, map(str.strip, local))),
        )

    def encode(self, embed: Callable[[str], Embedding], width: int) -> Prior:
        """Runs lines 16 and 17 of Algorithm 2, with a separate embedding for each global text."""
        return make_prior(
            width,
            weather=embed(format_weather_text(self.weather.split(","))) if self.weather else None,
            tags=embed(", ".join(self.tags)) if self.tags else None,
            instruction=embed(self.instruction) if self.instruction else None,
            local=[embed(text) for text in self.local_instructions if text],
        )


def format_weather_text(weather_types: Sequence[str]) -> str:
    """Returns the text to encode, such as "rainy and hazy weather in low light"."""
    adjectives = list(filter(None, (_ADJECTIVES.get(name, name) for name in weather_types)))
    phrases = [f"{' and '.join(adjectives)} weather"] if adjectives else []
    return " in ".join(phrases + ["low light"] * ("lowlight" in weather_types))
