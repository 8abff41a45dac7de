"""The flags that select the datasets of `awr train`, `awr eval` and `awr detect`."""

import argparse

from awr_jax.datasets.discovery import Dataset, Purpose, find_dataset, pair_directories
from awr_jax.errors import UserError
from awr_jax.input_pipeline.tfds_source import PREFIX, read_tfds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        action="append",
        default=[],
        metavar="DIR",
        help="a directory of pairs in any common layout or of clean photos, a pair list, or "
        "tfds:NAME[@SPLIT]; may repeat",
    )
    parser.add_argument("--input", metavar="DIR", help="a directory of degraded images")
    parser.add_argument("--target", metavar="DIR", help="the clean images for --input, by name")


def load_dataset(name: str, purpose: Purpose) -> Dataset:
    return read_tfds(name, purpose) if name.startswith(PREFIX) else find_dataset(name, purpose)


def load_datasets(arguments: argparse.Namespace, purpose: Purpose) -> list[Dataset]:
    """Returns the datasets that `arguments` select, in order. There is at least one."""
    if (arguments.input is None) != (arguments.target is None):
        raise UserError(
            f"--input and --target must be used together, got --input={arguments.input} and "
            f"--target={arguments.target}."
        )
    datasets = [load_dataset(name, purpose) for name in dict.fromkeys(arguments.data)]
    if arguments.input is not None:
        datasets.append(pair_directories(arguments.input, arguments.target))
    if not datasets:
        raise UserError("Select the images with --data, or with --input and --target.")
    return datasets
