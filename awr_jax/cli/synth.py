"""`awr synth`"""

import argparse
import logging

from awr_jax.datasets.discovery import find_dataset
from awr_jax.errors import require
from awr_jax.storage import resolve_path
from awr_jax.weather.dataset_writer import write_paired_set
from awr_jax.weather_types import WEATHER_TYPES, parse_weather_types

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("clean", metavar="CLEAN_DIR", help="a directory of photos without weather")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--weather",
        default=",".join(WEATHER_TYPES),
        metavar="K,...",
        help="write a pair for each of these weather types (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N")
    parser.add_argument("--basic", action="store_true", help="use only WeatherClean's synthesis")
    parser.add_argument("--overwrite", action="store_true", help="replace pairs of the same names")


def run(arguments: argparse.Namespace) -> int:
    source, output = resolve_path(arguments.clean), resolve_path(arguments.output)
    weather_types = parse_weather_types(arguments.weather)
    require(
        not output.is_relative_to(source),
        f"--output {output} is inside CLEAN_DIR {source}. Choose another directory.",
    )
    dataset = find_dataset(source, "train")
    require(
        bool(dataset.clean),
        f"CLEAN_DIR must contain clean photos, not pairs. Found {dataset.description}",
    )
    logger.info(dataset.description)
    photos = {path: path.relative_to(source).with_suffix("").as_posix() for path in dataset.clean}
    result = write_paired_set(
        photos,
        output,
        weather_types,
        seed=arguments.seed,
        realistic=not arguments.basic,
        overwrite=arguments.overwrite,
    )
    for error in result.errors:
        logger.error(error)
    skipped = f", and skipped {result.skipped_count} up to date" if result.skipped_count else ""
    print(f"Wrote {result.written_count} pairs to {arguments.output}{skipped}")
    return 1 if result.errors else 0
