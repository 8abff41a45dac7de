"""The flags with which `awr eval` and `awr detect` name the images and the runs to score."""

import argparse
import functools
from collections.abc import Sequence

from awr_jax.cli import data_flags, prior_flags
from awr_jax.datasets.pairs import Pair
from awr_jax.evaluation.inputs import collect_evaluation_pairs
from awr_jax.evaluation.run_loading import PriorOptions, RunSource, load_runs
from awr_jax.evaluation.runs import Run
from awr_jax.priors.description import Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    data_flags.add_arguments(parser)
    # Both flags extend one list, which keeps their order: the first run is the reference.
    for flag, metavar, help_text in (
        ("--weights", "W", "exports, work directories or pretrained weights (the default)"),
        ("--restored", "DIR", "directories of any tool's outputs"),
    ):
        parser.add_argument(
            flag,
            dest="runs",
            action="extend",
            nargs="+",
            default=[],
            type=functools.partial(RunSource, is_weights=flag == "--weights"),
            metavar=metavar,
            help=f"{help_text}; several are compared with the first",
        )
    prior = parser.add_mutually_exclusive_group()
    prior.add_argument(
        "--oracle", action="store_true", help="give the network each image's true weather type"
    )
    prior.add_argument(
        "--no-prior",
        action="store_true",
        help="give the network the unknown prior, instead of the built-in perception's",
    )
    prior_flags.add_arguments(parser)


def parse_pairs(arguments: argparse.Namespace) -> tuple[list[Pair], bool]:
    """Returns the pairs that `arguments` name, and whether they have targets."""
    load_datasets = functools.partial(data_flags.load_datasets, arguments, "test")
    return collect_evaluation_pairs(
        arguments.data, arguments.input, arguments.target, load_datasets
    )


def parse_runs(arguments: argparse.Namespace, pairs: Sequence[Pair]) -> list[Run]:
    """Returns the runs that `arguments` name, or else the run of the pretrained weights."""
    sources = arguments.runs
    if not sources or any(source.is_weights for source in sources):
        # Imported here, so that scoring a directory does not import JAX.
        from awr_jax.cli.process_setup import use_compilation_cache
        from awr_jax.serialization.weights import DEFAULT_WEIGHTS

        use_compilation_cache()
        sources = sources or [RunSource(DEFAULT_WEIGHTS, is_weights=True)]
    options = PriorOptions(
        overrides=Description.typed(
            arguments.weather, arguments.tags, arguments.instruction, arguments.local_instruction
        ),
        store_directory=arguments.priors,
        auto_priors=arguments.auto_priors,
        oracle=arguments.oracle,
        no_prior=arguments.no_prior,
        create_resolver=functools.partial(prior_flags.create_prior_resolver, arguments),
    )
    return load_runs(sources, pairs, options)
