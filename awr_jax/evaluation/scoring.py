"""Scores restorations, and averages the scores over all images and by weather type."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from awr_jax.datasets.pairs import Pair, read_pair
from awr_jax.errors import require
from awr_jax.images.rgb import Rgb, read_rgb
from awr_jax.metrics import PROTOCOL, SSIM_WINDOW, Scores, compute_scores

# Returns the restoration of a pair, from the pair and its decoded input.
Restore = Callable[[Pair, Rgb], Rgb]


class Metric(NamedTuple):
    name: str
    compute: Callable[[Rgb, Rgb], Mapping[str, float]]  # Of an image and its target, by score name.
    protocol: str
    min_size: int  # The smallest height and width that it can score.
    needs_target: bool = True


FIDELITY = Metric(
    "SSIM", lambda image, target: compute_scores(image, target)._asdict(), PROTOCOL, SSIM_WINDOW
)


class Result(NamedTuple):
    pair: Pair
    input: Mapping[str, float]
    restored: Mapping[str, float]


def iterate_restorations(pair: Pair, degraded: Rgb, restores: Sequence[Restore]) -> Iterator[Rgb]:
    """Yields the output of each of `restores`, and checks that it has the size of `degraded`."""
    for restore in restores:
        restored = restore(pair, degraded)
        require(
            restored.shape == degraded.shape,
            f"The restoration of {pair.name} is {restored.shape[1]}×{restored.shape[0]}, but its "
            f"input is {degraded.shape[1]}×{degraded.shape[0]}. Images are not resized to match.",
        )
        yield restored


def score_each(
    pairs: Sequence[Pair], restores: Sequence[Restore], metrics: Sequence[Metric] = (FIDELITY,)
) -> list[list[Result]]:
    """Returns the results of each of `restores`. Each pair is read, and its input scored, once."""

    def apply_metrics(image: Rgb, target: Rgb) -> dict[str, float]:
        return {
            name: score
            for metric in metrics
            for name, score in metric.compute(image, target).items()
        }

    needs_target = any(metric.needs_target for metric in metrics)
    results: list[list[Result]] = [[] for _ in restores]
    with ThreadPoolExecutor() as pool:
        for pair in tqdm(pairs, "Scoring", leave=False, disable=None):
            degraded, target = read_pair(pair) if needs_target else (read_rgb(pair.input),) * 2
            height, width, _ = degraded.shape
            for metric in metrics:
                require(
                    min(height, width) >= metric.min_size,
                    f"{pair.input} is {width}×{height}, and {metric.name} needs at least "
                    f"{metric.min_size}×{metric.min_size} pixels.",
                )
            input_scores = pool.submit(apply_metrics, degraded, target)
            outputs = iterate_restorations(pair, degraded, restores)
            output_scores = pool.map(apply_metrics, outputs, repeat(target))
            for run_results, scores in zip(results, output_scores, strict=True):
                run_results.append(Result(pair, input_scores.result(), scores))
    return results


def summarize_results(
    results: Sequence[Result], priors: str, metrics: Sequence[Metric] = (FIDELITY,)
) -> dict[str, Any]:
    """Returns one run's part of `awr eval --json`. `priors` describes the source of the priors."""
    groups = group_by_weather([result.pair for result in results])
    return {
        **_summarize_group(results),
        "protocol": "; ".join(metric.protocol for metric in metrics),
        "priors": priors,
        "by_weather": {
            weather_type: _summarize_group([results[index] for index in indices])
            for weather_type, indices in groups.items()
        },
        "by_image": [
            {"name": result.pair.name, "weather": result.pair.weather, **_summarize_group([result])}
            for result in results
        ],
    }


def group_by_weather(pairs: Sequence[Pair]) -> dict[str, list[int]]:
    """Returns the indices of each weather type's `pairs`. Unlabeled pairs are omitted."""
    return {
        weather_type: [index for index, pair in enumerate(pairs) if pair.weather == weather_type]
        for weather_type in sorted({pair.weather for pair in pairs if pair.weather})
    }


def mean_scores(scores: Sequence[Scores]) -> dict[str, float]:
    """Returns the mean of each field of `scores`."""
    return average_scores([row._asdict() for row in scores])


def average_scores(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns the mean of each key of `rows`."""
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _summarize_group(results: Sequence[Result]) -> dict[str, Any]:
    return {
        "count": len(results),
        "input": average_scores([result.input for result in results]),
        "restored": average_scores([result.restored for result in results]),
    }
