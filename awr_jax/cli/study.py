"""`awr study`: runs `awr train` for each variant and seed, and then one `awr eval`."""

import argparse
import dataclasses
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from flax.traverse_util import flatten_dict

from awr_jax.cli import data_flags, main
from awr_jax.configs.loading import list_config_names, load_config
from awr_jax.errors import require
from awr_jax.evaluation.page import PAGE
from awr_jax.priors.store import PriorStore
from awr_jax.storage import require_writable
from awr_jax.training.config import TrainConfig

# Each study is named after the paper's full config. Its variants are in the order of the paper's
# table, and are compared with the first.
STUDIES = {
    "awr_vip": {
        "full": "awr_vip",
        "no_local": "awr_vip_no_local",
        "no_instruction": "awr_vip_no_instruction",
        "no_weather": "awr_vip_no_weather",
        "baseline": "awr_vip_baseline",
        "blur": "awr_vip_blur",
    },
    "weather_clean": {
        "baseline": "weather_clean_baseline",
        "dnam": "weather_clean_dnam",
        "dnam_mcl": "weather_clean",
    },
}
_FIELD_OVERRIDE = re.compile(r"[\w.]+=")


class Variant(NamedTuple):
    name: str
    config_name: str  # A named config or a file.
    overrides: list[str]  # --config.FIELD=VALUE flags.
    config: TrainConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "study", nargs="?", choices=STUDIES, help="AWR-VIP's Table 4, or WeatherClean's Table 1"
    )
    parser.add_argument(
        "--variant",
        action="append",
        nargs="+",
        default=[],
        metavar=("NAME", "CONFIG|FIELD=VALUE"),
        help="a name, then its config if not --config, and the fields that it changes; may repeat",
    )
    for flag, help_text in (("--data", "the data to train on"), ("--test", "the pairs to score")):
        parser.add_argument(
            flag, action="append", required=True, metavar="DIR", help=f"{help_text}; may repeat"
        )
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument("--config", metavar="NAME_OR_FILE", help="the config that variants change")
    parser.add_argument("--priors", metavar="DIR", help="for the training and the test inputs")
    seeds = parser.add_mutually_exclusive_group()
    seeds.add_argument(
        "--seeds", type=int, default=3, metavar="N", help="seeds 0 to N-1 (default: %(default)s)"
    )
    seeds.add_argument(
        "--seed", type=int, action="extend", nargs="+", metavar="S", help="exactly these seeds"
    )
    parser.add_argument("--dry-run", action="store_true", help="only print the commands")
    parser.add_argument("--overwrite", action="store_true", help="replace the scores and report")
    parser.epilog = "--config.FIELD=VALUE changes every variant. The same command again resumes."
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> int:
    require(arguments.seeds > 0, f"--seeds must be positive, got {arguments.seeds}.")
    seeds = arguments.seed or range(arguments.seeds)
    require(min(seeds) >= 0, f"--seed must be >= 0, got {min(seeds)}.")
    variants = _parse_variants(arguments)
    output_directory = epath.Path(arguments.output)
    scores_file = output_directory / "scores.json"

    train_flags = {}
    for variant in variants:
        flags = ["--config", variant.config_name, *variant.overrides]
        if arguments.priors and variant.config.model.prior.used:
            flags += ["--priors", arguments.priors]
        for seed in seeds:
            workdir = str(output_directory / variant.name / f"seed-{seed}")
            train_flags[workdir] = [*flags, f"--config.seed={seed}"]
    train = ["train", *_repeat_flag("--data", arguments.data)]
    train += _repeat_flag("--code", arguments.code)
    commands = [[*train, "--workdir", workdir, *flags] for workdir, flags in train_flags.items()]

    # A config file may define a backbone, which loading the weights then needs.
    config_files = [v.config_name for v in variants if v.config_name not in list_config_names()]
    evaluate = ["eval", *_repeat_flag("--data", arguments.test), "--weights", *train_flags]
    evaluate += _repeat_flag("--code", list(dict.fromkeys([*arguments.code, *config_files])))
    evaluate += _select_test_priors(variants, arguments.priors, bool(arguments.study))
    evaluate += ["--json", str(scores_file), "--report", str(output_directory)]
    commands.append(evaluate + ["--overwrite"] * arguments.overwrite)

    if not arguments.dry_run:
        require_writable([scores_file, output_directory / PAGE], arguments.overwrite)
        _check_test_data(arguments.test, arguments.priors)
    for command in commands:
        print(shlex.join(["awr", *command]), flush=True)
        if not arguments.dry_run and (exit_code := main(command)):
            return exit_code
    return 0


def _parse_variants(arguments: argparse.Namespace) -> list[Variant]:
    """Returns the variants that `--variant` names, or else all of the paper's study."""
    paper_overrides = _diff_paper_variants(arguments.study) if arguments.study else {}
    specifications = arguments.variant or [[name] for name in paper_overrides]
    require(bool(specifications), f"Name a study ({', '.join(STUDIES)}), or pass --variant.")
    variants: list[Variant] = []
    for name, *values in specifications:
        fields = [value for value in values if _FIELD_OVERRIDE.match(value)]
        config_names = [value for value in values if value not in fields]
        config_names = config_names or [arguments.config or arguments.study]
        require(
            re.fullmatch(r"\w[\w.-]*", name) is not None and name not in ("scores.json", PAGE),
            f"--variant must start with a name of letters, digits, _, . and -, got {name!r}.",
        )
        require(
            len(config_names) == 1 and config_names[0] is not None,
            f"--variant {name} needs one config, after its name or from --config, got {values}.",
        )
        overrides = [*arguments.overrides, *paper_overrides.get(name, [])]
        overrides += [f"--config.{field}" for field in fields]
        variant = Variant(name, config_names[0], overrides, load_config(config_names[0], overrides))
        _check_distinct(variant, variants, arguments.study)
        variants.append(variant)
    return variants


def _diff_paper_variants(study: str) -> Mapping[str, list[str]]:
    """Returns the flags that turn the full config of `study` into each of its variants."""
    full_fields = _flatten_config(load_config(study))
    return {
        variant: [
            f"--config.{field}={value}"
            for field, value in _flatten_config(load_config(config_name)).items()
            if value != full_fields[field]
        ]
        for variant, config_name in STUDIES[study].items()
    }


def _check_distinct(variant: Variant, others: Sequence[Variant], study: str | None) -> None:
    advice = f" The config must enable and disable the same parts as {study}." if study else ""
    for other in others:
        require(
            other.name.casefold() != variant.name.casefold(),
            f"--variant names must differ, got {other.name} and {variant.name}.",
        )
        require(
            dataclasses.replace(other.config, seed=0)
            != dataclasses.replace(variant.config, seed=0),
            f"With {variant.config_name}, the variants {other.name} and {variant.name} are the "
            f"same.{advice}",
        )


def _select_test_priors(
    variants: Sequence[Variant], priors: str | None, is_paper_study: bool
) -> list[str]:
    """Returns the flags of `awr eval` that give the test images the priors that training had."""
    guided = [variant for variant in variants if variant.config.model.prior.used]
    if priors:
        require(bool(guided), f"This study's networks use no priors. Remove --priors {priors}.")
        return ["--priors", priors]
    needs_oracle = False
    for name, _, _, config in guided:
        if config.data.priors == "bank":
            needs_oracle |= is_paper_study or not config.data.prior_dropout
        else:
            require(
                not is_paper_study and config.data.priors != "required",
                f"The variant {name} needs priors. Make them with `awr priors`, and pass --priors.",
            )
    return ["--oracle"] * needs_oracle


def _check_test_data(directories: Sequence[str], priors: str | None) -> None:
    """Raises now the errors that scoring would raise after all the training."""
    store = PriorStore(priors) if priors else None
    for directory in directories:
        pairs = data_flags.load_dataset(directory, "test").pairs
        require(
            bool(pairs), f"--test {directory} has no targets. `awr synth` makes pairs of photos."
        )
        if store:
            store.require(pair.input for pair in pairs)


def _flatten_config(config: TrainConfig) -> dict[str, Any]:
    return dict(flatten_dict(dataclasses.asdict(config), sep="."))


def _repeat_flag(flag: str, values: Sequence[str]) -> list[str]:
    return [argument for value in values for argument in (flag, value)]
