"""A bank of encoded texts, from which synthetic weather gets priors without a VLM."""

import functools
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from awr_jax.priors.description import Description, format_weather_text
from awr_jax.priors.parts import Embedding, make_prior
from awr_jax.priors.prior import MAX_LOCAL, Prior
from awr_jax.weather_types import MIXTURES, Mixture

TEXTS_FILE = Path(__file__).with_name("bank.toml")
EMBEDDINGS_FILE = Path(__file__).with_name("bank.npz")
FORMAT_VERSION = 1

_DEFAULT_LOCAL_COUNT = 4


class Choices(NamedTuple):
    """The texts that may describe one mixture, for each part of a prior."""

    weather: list[str]
    tags: list[str]
    instructions: list[str]
    local: list[str]


class PriorBank:
    def __init__(self, text_encoder: str, embeddings: Mapping[str, Embedding]) -> None:
        self.text_encoder = text_encoder
        self.width = len(next(iter(embeddings.values())))
        self.embeddings = embeddings
        self._choices = list_bank_choices()

    def draw(self, rng: np.random.Generator, weather_types: Mixture) -> Prior:
        """Returns a prior of random texts that describe `weather_types`."""
        return self._sample_prior(rng, self._choices[weather_types])

    def draw_neutral(self, rng: np.random.Generator) -> Prior:
        """Returns a prior of random texts that name no weather."""
        table = _load_tables()["any"]
        return self._sample_prior(
            rng, Choices([], table["tags"], table["instructions"], table["local"])
        )

    def list_instructions(self, weather_types: Mixture) -> list[Embedding]:
        """Returns the embeddings of the global instructions that name exactly `weather_types`."""
        table = _load_tables().get(",".join(weather_types), {})
        return [self.embeddings[text] for text in table.get("instructions", [])]

    def ready_made(self) -> dict[str, Prior]:
        """Returns the default prior of every mixture, by its comma-separated name."""
        priors = {}
        for name in map(",".join, MIXTURES):
            table = _load_tables().get(name, {"instructions": [""], "local": []})
            priors[name] = Description(
                weather=name,
                instruction=table["instructions"][0],
                local_instructions=tuple(table["local"][:_DEFAULT_LOCAL_COUNT]),
            ).encode(self.embeddings.__getitem__, self.width)
        return priors

    def _sample_prior(self, rng: np.random.Generator, choices: Choices) -> Prior:
        def sample_embedding(texts: list[str]) -> Embedding:
            return self.embeddings[texts[rng.integers(len(texts))]]

        return make_prior(
            self.width,
            weather=sample_embedding(choices.weather) if choices.weather else None,
            tags=sample_embedding(choices.tags),
            instruction=sample_embedding(choices.instructions),
            local=[sample_embedding(choices.local) for _ in range(1 + rng.integers(MAX_LOCAL))],
        )


@functools.cache
def load_bank() -> PriorBank:
    with np.load(EMBEDDINGS_FILE) as stored:
        embeddings = stored["embeddings"].astype(np.float32)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
        by_text = dict(zip(stored["texts"].tolist(), embeddings, strict=True))
        return PriorBank(str(stored["text_encoder"]), by_text)


def list_bank_choices() -> dict[Mixture, Choices]:
    """Returns the texts of every mixture. A mixture also uses its components' local ones."""
    tables, choices = _load_tables(), {}
    neutral = tables["any"]
    for mixture in MIXTURES:
        table = tables.get(",".join(mixture), {})
        components = [tables[name] for name in tables if set(name.split(",")) <= set(mixture)]
        choices[mixture] = Choices(
            weather=table.get("weather", [format_weather_text(mixture)]),
            tags=neutral["tags"],
            instructions=table.get("instructions", []) + neutral["instructions"],
            local=[text for component in (*components, neutral) for text in component["local"]],
        )
    return choices


@functools.cache
def _load_tables() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads(TEXTS_FILE.read_text(encoding="utf-8"))
