"""`awr train-classifier`"""

import argparse

import numpy as np
import safetensors.numpy
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download

from awr_jax.datasets.discovery import find_dataset
from awr_jax.errors import require
from awr_jax.perception.classifier import ClassifierHead
from awr_jax.perception.mobilenet import REPOSITORY, convert_timm_weights
from awr_jax.storage import require_writable, write_bytes
from awr_jax.training.classifier import compute_labeled_features, train_classifier
from awr_jax.weather_types import WEATHER_TYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="CLEAN_DIR", help="photos without weather")
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="a .safetensors file")
    parser.add_argument("--val", metavar="CLEAN_DIR", help="other photos, to report accuracy on")
    parser.add_argument(
        "--backbone", metavar="FILE", help=f"a copy of model.safetensors from {REPOSITORY}"
    )
    for flag, default in (("--examples", 64_000), ("--workers", 0), ("--seed", 0)):
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"default: {default}"
        )
    parser.add_argument("--overwrite", action="store_true", help="replace the output file")


def run(arguments: argparse.Namespace) -> None:
    for name, minimum in (("examples", 1), ("workers", 0), ("seed", 0)):
        value = getattr(arguments, name)
        require(value >= minimum, f"--{name} must be at least {minimum}, got {value}.")
    require_writable([arguments.output], arguments.overwrite)
    photos = {}
    for directory in filter(None, (arguments.data, arguments.val)):
        photos[directory] = find_dataset(directory, "train").clean
        require(bool(photos[directory]), f"CLEAN_DIR must hold photos, got pairs in {directory}.")
    backbone_file = arguments.backbone or hf_hub_download(REPOSITORY, "model.safetensors")
    backbone = convert_timm_weights(safetensors.numpy.load_file(backbone_file))

    examples = compute_labeled_features(
        backbone, photos[arguments.data], arguments.examples, arguments.seed, arguments.workers
    )
    params = train_classifier(backbone, examples, arguments.seed)
    contiguous = {name: np.ascontiguousarray(array) for name, array in params.items()}
    write_bytes(arguments.output, safetensors.numpy.save(contiguous))
    print(f"Wrote {arguments.output}. Attach it to weights with `awr export --classifier`.")
    if arguments.val:
        examples = compute_labeled_features(
            backbone, photos[arguments.val], arguments.examples // 25 + 1, 0, arguments.workers
        )
        head_params = unflatten_dict(params, sep="/")["head"]
        detected = (
            np.asarray(ClassifierHead().apply({"params": head_params}, examples.features)) > 0
        )
        for name, actual, expected in zip(
            WEATHER_TYPES, detected.T, examples.labels.T, strict=True
        ):
            print(
                f"{name}: detected in {actual[expected].sum()} of {expected.sum()} examples with "
                f"it, and in {actual[~expected].sum()} of {(~expected).sum()} without"
            )
