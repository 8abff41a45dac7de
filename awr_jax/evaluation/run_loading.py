"""Turns weights and output directories into runs that restore each pair under its prior."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from awr_jax.datasets.file_matching import match_outputs
from awr_jax.datasets.pairs import Pair
from awr_jax.errors import format_item_list, require
from awr_jax.evaluation.overlap import find_trained_pairs
from awr_jax.evaluation.runs import Run
from awr_jax.images.rgb import read_rgb
from awr_jax.prior_resolver import PriorResolver
from awr_jax.priors.description import Description
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.priors.store import PriorStore
from awr_jax.storage import hash_file

if TYPE_CHECKING:
    from awr_jax.serialization.weights import Weights

logger = logging.getLogger(__name__)

_PERCEPTION = "built-in perception: the weights' classifier, on each input"


class RunSource(NamedTuple):
    name: str
    is_weights: bool  # False for a directory of restored images.


@dataclasses.dataclass(frozen=True)
class PriorOptions:
    """Selects the priors. The fields follow the flags of `awr eval`."""

    overrides: Description
    store_directory: str | None
    auto_priors: bool
    oracle: bool
    no_prior: bool
    create_resolver: Callable[["Weights"], PriorResolver]  # Applies the first three fields.


def load_runs(
    sources: Sequence[RunSource], pairs: Sequence[Pair], options: PriorOptions
) -> list[Run]:
    """Returns a run for each distinct entry of `sources`, in order."""
    sources = list(dict.fromkeys(sources))
    prior_source = _describe_prior_options(options, pairs)
    weights_names = [source.name for source in sources if source.is_weights]
    require(
        bool(weights_names) or not prior_source,
        f"Priors steer --weights, not --restored, got priors: {prior_source}.",
    )
    weights_runs = (
        _load_weights_runs(weights_names, pairs, options, prior_source) if weights_names else {}
    )
    return [
        weights_runs[name] if is_weights else _load_directory_run(name, pairs)
        for name, is_weights in sources
    ]


def _describe_prior_options(options: PriorOptions, pairs: Sequence[Pair]) -> str:
    """Validates `options`, and describes the priors that they select: "" for the default."""
    sources = []
    if options.store_directory:
        sources.append("exported from the inputs by `awr priors`")
    if options.auto_priors:
        sources.append("perceived in the inputs by --auto-priors")
    if overrides := [
        f"{field.replace('_', ' ')} {value!r}"
        for field, value in dataclasses.asdict(options.overrides).items()
        if value
    ]:
        caveat = " (an oracle, where that is the true type)" if options.overrides.weather else ""
        sources.append(f"given for every image: {', '.join(overrides)}{caveat}")
    description = "; ".join(sources)
    if not (options.oracle or options.no_prior):
        return description
    require(
        not description,
        f"{'--oracle' if options.oracle else '--no-prior'} sets the whole prior, so it goes with "
        f"no other steering, got priors: {description}.",
    )
    if options.no_prior:
        return "none"
    unlabeled = [pair.name for pair in pairs if not pair.weather]
    require(
        not unlabeled,
        "--oracle needs each image's weather type. Pass --weather, or keep these images in a "
        f"directory named after their weather:{format_item_list(unlabeled)}",
    )
    return "an oracle: the ready-made prior of each image's true weather type"


def _load_directory_run(directory: str, pairs: Sequence[Pair]) -> Run:
    outputs = dict(zip(pairs, match_outputs(pairs, directory), strict=True))
    priors = "unknown, as the images were restored elsewhere"
    return Run(directory, lambda pair, _: read_rgb(outputs[pair]), priors)


def _load_weights_runs(
    names: Sequence[str], pairs: Sequence[Pair], options: PriorOptions, prior_source: str
) -> dict[str, Run]:
    # Imported here, so that scoring a directory does not import JAX.
    from awr_jax.evaluation.protocol import ProtocolRestorer
    from awr_jax.serialization.weights import load_weights

    require(
        not options.auto_priors or len(names) == 1,
        f"--auto-priors takes one --weights, got {len(names)}. To compare weights, export the "
        "priors once with `awr priors`, and pass --priors.",
    )
    weights_by_name = {name: load_weights(name) for name in names}
    # A baseline that takes no priors may be compared with weights that do.
    steered_names = [name for name in names if weights_by_name[name].text_encoder] or names
    store = PriorStore(options.store_directory) if options.store_directory else None
    if store:
        store.require(pair.input for pair in pairs)
    get_digest = functools.cache(hash_file)

    def create_run(name: str, weights: "Weights") -> Run:
        logger.info(f"Weights: {weights.description}")
        is_steered = name in steered_names
        get_prior = _create_prior_getter(weights, options) if is_steered else lambda _: None
        source = prior_source if is_steered else ""
        if weights.classifier is not None and (not source or _leaves_weather_open(options)):
            source = "; ".join(filter(None, [_PERCEPTION, source]))
        source = source or "none"
        if weights.text_encoder and source == "none" and not _has_prior_dropout(weights.provenance):
            logger.warning(f"{name} always had priors in training. Pass --priors or --oracle.")
        restorer = ProtocolRestorer(weights)
        return Run(
            name,
            lambda pair, image: restorer(image, prior=get_prior(pair)),
            source,
            description="" if weights.description == name else weights.description,
            provenance=weights.provenance,
            store=store if is_steered else None,
            describe_inference=restorer.describe_inference,
            trained_on=find_trained_pairs(pairs, weights.provenance, get_digest),
        )

    return {name: create_run(name, weights) for name, weights in weights_by_name.items()}


def _create_prior_getter(
    weights: "Weights", options: PriorOptions
) -> Callable[[Pair], Prior | None]:
    """Returns a function from a pair to its prior, where None selects the restorer's default."""
    resolver = options.create_resolver(weights)
    if options.no_prior:
        return lambda _: unknown_prior(weights.config.prior.text_width)
    if options.oracle:
        return lambda pair: weights.prior_for(str(pair.weather))
    return lambda pair: resolver.prior_for(pair.input)


def _leaves_weather_open(options: PriorOptions) -> bool:
    """Returns whether `options` give at most tags and local instructions, so perception runs."""
    has_source = (
        options.store_directory or options.auto_priors or options.oracle or options.no_prior
    )
    return not (has_source or options.overrides.weather or options.overrides.instruction)


def _has_prior_dropout(provenance: Mapping[str, Any]) -> bool:
    return bool(provenance.get("config", {}).get("data", {}).get("prior_dropout", True))
