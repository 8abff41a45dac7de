"""`awr detect`: measures whether restoring helps an object detector."""

import argparse
import importlib.util

from awr_jax.cli import evaluation_flags
from awr_jax.errors import require
from awr_jax.evaluation.annotations import read_annotations
from awr_jax.evaluation.tables import build_detection_table
from awr_jax.storage import require_writable, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    evaluation_flags.add_arguments(parser)
    parser.add_argument(
        "--detector",
        default="facebook/detr-resnet-50",
        metavar="NAME",
        help="a transformers model or directory (default: %(default)s)",
    )
    parser.add_argument(
        "--annotations", metavar="FILE", help="COCO boxes; else the detector labels the targets"
    )
    parser.add_argument("--classes", metavar="A,B", help="score only these, such as person")
    parser.add_argument(
        "--threshold",
        type=float,
        default=0.7,
        metavar="X",
        help="the score from which a box counts for precision and recall, and as a model's label "
        "(default: %(default)s)",
    )
    parser.add_argument("--json", metavar="FILE", help="also write the scores to this file")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing --json file")


def run(arguments: argparse.Namespace) -> None:
    threshold = arguments.threshold
    require(0 < threshold < 1, f"--threshold must be between 0 and 1, got {threshold}.")
    require(
        all(map(importlib.util.find_spec, ("pycocotools", "torch", "transformers"))),
        "Detection needs PyTorch and pycocotools: pip install 'awr-jax[detect]'",
    )
    require_writable([arguments.json], arguments.overwrite)
    pairs, has_targets = evaluation_flags.parse_pairs(arguments)
    require(
        has_targets or arguments.annotations,
        f"The {len(pairs)} images have no targets for the detector to label. Give --annotations.",
    )
    annotations = read_annotations(arguments.annotations, pairs) if arguments.annotations else None
    runs = evaluation_flags.parse_runs(arguments, pairs)

    from awr_jax.evaluation.detection import score_detection, select_classes
    from awr_jax.evaluation.detector import Detector

    detector = Detector(arguments.detector)
    detector_classes = set(detector.labels.values())
    classes = select_classes(arguments.classes, annotations, detector_classes)
    summary = score_detection(pairs, runs, detector, annotations, classes, threshold)
    labels = f"model-labelled: the detector's boxes on the clean targets, from score {threshold}"
    notes = {
        "detector": f"{arguments.detector}, frozen",
        "classes": (
            "all of the detector's" if classes == detector_classes else ", ".join(sorted(classes))
        ),
        "labels": arguments.annotations or labels,
        "priors": "; ".join(dict.fromkeys(run.priors for run in runs)),
        "inference": "; ".join(dict.fromkeys(run.describe_inference() for run in runs)),
        "protocol": f"pycocotools; precision and recall at IoU 0.5, from score {threshold}",
    }
    print(build_detection_table(summary))
    print("\n".join(f"{name.capitalize()}: {note}" for name, note in notes.items()))
    if arguments.json:
        write_json(arguments.json, summary | notes)
