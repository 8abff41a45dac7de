"""`awr export`"""

import argparse
import dataclasses

from awr_jax.serialization.export import export_weights
from awr_jax.serialization.weights import load_classifier, load_weights


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workdir", metavar="WORKDIR", help="a work directory, or other weights")
    parser.add_argument("-o", "--output", required=True, metavar="DIR")
    parser.add_argument(
        "--checkpoint",
        metavar="best|latest|STEP",
        help="best has the highest validation PSNR; default: latest",
    )
    parser.add_argument(
        "--compact", action="store_true", help="store float16, and omit the StableHLO"
    )
    parser.add_argument("--onnx", action="store_true", help="also write model.onnx")
    parser.add_argument(
        "--weather", metavar="TYPE", help="fix this prior in the graphs; default: the unknown prior"
    )
    parser.add_argument(
        "--classifier", metavar="FILE", help="include a classifier from `awr train-classifier`"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier export")


def run(arguments: argparse.Namespace) -> None:
    weights = load_weights(arguments.workdir, checkpoint=arguments.checkpoint)
    if arguments.classifier:
        weights = dataclasses.replace(weights, classifier=load_classifier(arguments.classifier))
    export_weights(
        weights,
        arguments.output,
        compact=arguments.compact,
        onnx=arguments.onnx,
        weather=arguments.weather,
        overwrite=arguments.overwrite,
    )
    print(f"Exported {weights.description} to {arguments.output}")
