"""The flags that supply a prior, and those that select the models that extract one."""

import argparse
from typing import TYPE_CHECKING

from awr_jax.errors import require
from awr_jax.prior_resolver import PriorResolver
from awr_jax.priors.description import Description
from awr_jax.priors.store import PriorStore
from awr_jax.priors_export.settings import (
    PERCEIVERS,
    TAGGERS,
    ExportSettings,
    load_auto_settings,
    load_settings,
)
from awr_jax.weather_types import CLEAR, WEATHER_TYPES

if TYPE_CHECKING:  # Spares `awr priors` the import of JAX.
    from awr_jax.serialization.weights import Weights

_MODEL_FLAGS = (
    *("vlm", "perceiver", "text_encoder"),
    *("tagger", "vocabulary", "ram_checkpoint", "dape_checkpoint"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("steering", "Each flag overrides its part of the prior.")
    group.add_argument(
        "--weather",
        default="",
        metavar="K",
        help=f"what to remove: {', '.join(WEATHER_TYPES)}, {CLEAR}, or a mixture: rain,haze",
    )
    group.add_argument("--tags", default="", metavar="A,B", help="what the image shows")
    group.add_argument("--instruction", default="", metavar="TEXT", help="for the whole image")
    group.add_argument(
        "--local-instruction",
        action="append",
        default=[],
        metavar="TEXT",
        help="for one thing in the image; may repeat, up to 8 times",
    )
    source = group.add_mutually_exclusive_group()
    source.add_argument("--priors", metavar="DIR", help="priors that `awr priors` exported")
    source.add_argument("--auto-priors", action="store_true", help="extract priors with PyTorch")
    models = parser.add_argument_group("models for --auto-priors")
    models.add_argument("--priors-config", metavar="NAME_OR_FILE", help="see `awr priors --config`")
    add_model_arguments(models)


def add_model_arguments(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--vlm",
        metavar="NAME",
        help="an image-text-to-text model or directory, or 'none' (default: LLaVA-1.5 7B for "
        "`awr priors`, none for --auto-priors)",
    )
    parser.add_argument("--perceiver", choices=PERCEIVERS, help="which model names the weather")
    parser.add_argument("--tagger", choices=TAGGERS)
    parser.add_argument("--vocabulary", metavar="FILE", help="the tags to choose from, one a line")
    parser.add_argument("--ram-checkpoint", metavar="FILE", help="for DAPE")
    parser.add_argument("--dape-checkpoint", metavar="FILE", help="for DAPE")


def load_model_settings(arguments: argparse.Namespace, config: str) -> ExportSettings:
    return load_settings(config, **_get_model_flags(arguments))


def create_prior_resolver(arguments: argparse.Namespace, weights: "Weights") -> PriorResolver:
    description = Description.typed(
        arguments.weather, arguments.tags, arguments.instruction, arguments.local_instruction
    )
    if arguments.auto_priors:
        settings = load_auto_settings(arguments.priors_config, **_get_model_flags(arguments))
        return PriorResolver(weights, description, settings)
    model_flags = _get_model_flags(arguments) | {"priors_config": arguments.priors_config}
    for name, value in model_flags.items():
        require(not value, f"--{name.replace('_', '-')} {value} works only with --auto-priors.")
    return PriorResolver(
        weights, description, PriorStore(arguments.priors) if arguments.priors else None
    )


def _get_model_flags(arguments: argparse.Namespace) -> dict[str, str]:
    return {name: value for name in _MODEL_FLAGS if (value := getattr(arguments, name, None))}
