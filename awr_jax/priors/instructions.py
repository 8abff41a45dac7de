"""Generated instructions that name the weather to remove, for selective training."""

import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from awr_jax.priors.parts import Embedding
from awr_jax.weather_types import WEATHER_TYPES, Mixture

PHRASES_FILE = Path(__file__).with_name("instructions.toml")
EMBEDDINGS_FILE = Path(__file__).with_name("instructions.npz")


def load_instruction_embeddings(removed: Mixture) -> list[Embedding]:
    """Returns the embeddings of the stored requests to remove exactly the types in `removed`."""
    with np.load(EMBEDDINGS_FILE) as stored:
        return list(stored["embeddings"][stored["labels"] == ",".join(removed)].astype(np.float32))


def generate_instructions(count: int, seed: int = 0) -> dict[str, Mixture]:
    """Returns `count` distinct instructions, each with the weather types that it removes."""
    phrases = tomllib.loads(PHRASES_FILE.read_text(encoding="utf-8"))
    rng = np.random.default_rng(seed)
    instructions = dict.fromkeys(phrases["neutral"], WEATHER_TYPES)
    while len(instructions) < count:
        text, removed = _sample_instruction(rng, phrases)
        instructions[text] = tuple(name for name in WEATHER_TYPES if name in removed)
    return instructions


def _sample_instruction(rng: np.random.Generator, phrases: dict[str, Any]) -> tuple[str, list[str]]:
    def choose_phrase(options: list[str]) -> str:
        return options[rng.integers(len(options))]

    def sample_clause(names: list[str]) -> str:
        if len(names) > 1 and "lowlight" not in names and rng.random() < 0.6:
            nouns = " and ".join(choose_phrase(phrases[name]["nouns"]) for name in names)
            return choose_phrase(phrases["remove_verbs"]).format(nouns)
        return " and ".join(
            choose_phrase(phrases[name]["remove"])
            if rng.random() < (0.8 if name == "lowlight" else 0.25)
            else choose_phrase(phrases["remove_verbs"]).format(
                choose_phrase(phrases[name]["nouns"])
            )
            for name in names
        )

    names = rng.permutation(WEATHER_TYPES).tolist()
    removed = names[: rng.choice((1, 2, 3), p=(0.66, 0.3, 0.04))]
    template = choose_phrase(phrases["remove_templates"])
    return template.format(remove=sample_clause(removed)), removed
