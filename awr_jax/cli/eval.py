"""`awr eval`: scores weights or directories of restored images."""

import argparse
import importlib.util

from etils import epath

from awr_jax.cli import evaluation_flags
from awr_jax.errors import require
from awr_jax.evaluation.inputs import find_small_images
from awr_jax.evaluation.niqe import BLOCK_SIZE, create_niqe_metric
from awr_jax.evaluation.page import PAGE
from awr_jax.evaluation.report import write_gallery, write_report
from awr_jax.evaluation.scoring import FIDELITY, Metric, score_each
from awr_jax.evaluation.statistics import summarize_runs
from awr_jax.evaluation.tables import format_summary
from awr_jax.storage import require_writable, write_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    evaluation_flags.add_arguments(parser)
    parser.add_argument("--lpips", action="store_true", help="add LPIPS, with the lpips extra")
    parser.add_argument(
        "--niqe", action="store_true", help="add NIQE, which photos without targets always get"
    )
    parser.add_argument(
        "--niqe-model", metavar="FILE", help="add NIQE, with this pristine model (.mat or .npz)"
    )
    parser.add_argument("--json", metavar="FILE", help="also write every score to this file")
    parser.add_argument("--report", metavar="DIR", help=f"also write a page, DIR/{PAGE}")
    parser.add_argument("--overwrite", action="store_true", help="replace those two files")


def run(arguments: argparse.Namespace) -> None:
    page = arguments.report and epath.Path(arguments.report) / PAGE
    require_writable([arguments.json, page], arguments.overwrite)
    pairs, has_targets = evaluation_flags.parse_pairs(arguments)
    metrics = _select_metrics(arguments, has_targets)
    dataset_names = [*arguments.data, *filter(None, [arguments.input])]
    # Pairs are a benchmark, so an image that is too small is an error there.
    skipped = set() if has_targets else find_small_images(pairs, BLOCK_SIZE)
    if len(skipped) == len(pairs):
        require(
            page and not arguments.json,
            f"The images in {', '.join(dataset_names)} are under {BLOCK_SIZE} pixels high or wide, "
            "too small for NIQE, and the other scores need targets. Name those with --input and "
            "--target, or pass --report without --json to see the images alone.",
        )
        write_gallery(page, dataset_names, evaluation_flags.parse_runs(arguments, pairs), pairs)
    else:
        runs = evaluation_flags.parse_runs(arguments, pairs)
        scored = [pair for pair in pairs if pair not in skipped]
        restores = [run.restore for run in runs]
        results = dict(zip(runs, score_each(scored, restores, metrics), strict=True))
        summary = summarize_runs(results, metrics)
        summary |= {"data": dataset_names, "skipped": sorted(pair.name for pair in skipped)}
        print(format_summary(summary))
        if arguments.json:
            write_json(arguments.json, summary)
        if page:
            write_report(page, results, summary)
    if page:
        print(f"Report: {page}")


def _select_metrics(arguments: argparse.Namespace, has_targets: bool) -> list[Metric]:
    metrics = [FIDELITY] if has_targets else []
    if arguments.lpips:
        require(has_targets, "--lpips needs targets. Name them with --input and --target.")
        require(
            all(map(importlib.util.find_spec, ("torchmetrics", "torchvision"))),
            "--lpips needs TorchMetrics and torchvision: pip install 'awr-jax[lpips]'",
        )
        from awr_jax.evaluation.lpips import create_lpips_metric

        metrics.append(create_lpips_metric())
    if arguments.niqe or arguments.niqe_model or not has_targets:
        metrics.append(create_niqe_metric(arguments.niqe_model))
    return metrics
