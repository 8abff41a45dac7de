"""`awr priors`: exports text priors for every image under a directory."""

import argparse
import re
from contextlib import nullcontext

from awr_jax.cli.prior_flags import add_model_arguments, load_model_settings
from awr_jax.errors import require
from awr_jax.priors_export.export import LISTING, export_priors
from awr_jax.storage import lock_output_directory
from awr_jax.weather_types import CLEAR, WEATHER_TYPES, parse_weather_types


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", metavar="DIR", help="the images, searched recursively")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--config",
        default="default",
        metavar="NAME_OR_FILE",
        help="'paper', or a TOML file of weather types, definitions, prompts and models",
    )
    add_model_arguments(parser)
    parser.add_argument("--text-encoder", metavar="NAME", help="a SigLIP (the default) or a CLIP")
    parser.add_argument(
        "--synthetic",
        nargs="?",
        const=",".join((*WEATHER_TYPES, CLEAR)),
        metavar="K,...",
        help="the images are clean: describe each under these weather types (default: all)",
    )
    parser.add_argument(
        "--shard", default="0/1", metavar="I/N", help="export one of N shards, numbered from 0 or 1"
    )
    parser.add_argument(
        "--batch-size", type=int, default=4, metavar="N", help="images per batch (default: 4)"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the existing priors")


def run(arguments: argparse.Namespace) -> int:
    synthetic = () if arguments.synthetic is None else parse_weather_types(arguments.synthetic)
    settings = load_model_settings(arguments, arguments.config)
    shard_index, shard_count = _parse_shard(arguments.shard)
    # Shards write to one directory concurrently, so they neither lock nor clean it.
    with lock_output_directory(arguments.output) if shard_count == 1 else nullcontext():
        counts = export_priors(
            arguments.images,
            arguments.output,
            settings,
            synthetic=synthetic,
            shard=(shard_index, shard_count),
            batch_size=arguments.batch_size,
            overwrite=arguments.overwrite,
        )
    print(
        f"Priors in {arguments.output}: {counts.exported} exported, {counts.skipped} already "
        f"present, {counts.unreadable} unreadable. {LISTING} lists their text."
    )
    return 1 if counts.unreadable else 0


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    index, count = map(int, match.groups()) if match else (0, 0)
    require(count > 0 and index <= count, f"--shard takes I/N, such as 2/4, got {text!r}.")
    return index % count, count
