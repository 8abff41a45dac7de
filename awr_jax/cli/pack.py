"""`awr pack`"""

import argparse
import logging
import signal

from awr_jax.datasets.discovery import find_dataset
from awr_jax.input_pipeline.tfds_builder import pack_dataset

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DIR", help="pairs, a pair list or clean photos")
    parser.add_argument("--name", required=True, help="then train with --data tfds:NAME")
    parser.add_argument("--val", metavar="DIR", help="becomes the validation split")
    parser.add_argument(
        "-o", "--output", metavar="DIR", help="default: $TFDS_DATA_DIR, or ~/tensorflow_datasets"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace a dataset of this name")


def run(arguments: argparse.Namespace) -> None:
    splits = {"train": find_dataset(arguments.data, "train")}
    if arguments.val:
        splits["validation"] = find_dataset(arguments.val, "test")
    for dataset in splits.values():
        logger.info(dataset.description)
    # As an exception, SIGTERM removes the partial shards.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        directory = pack_dataset(arguments.name, splits, arguments.output, arguments.overwrite)
    except KeyboardInterrupt:
        logger.error(f"Interrupted while packing {arguments.name}. Run the command again.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    variable = f"TFDS_DATA_DIR={directory.parent.parent}"
    print(f"Packed into {directory}. Train with {variable} and --data tfds:{arguments.name}")
