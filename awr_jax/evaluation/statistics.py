"""Compares methods: means and deviations over seeds, and differences from the first method."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped
from scipy.special import stdtrit

from awr_jax.evaluation.runs import Method, Run, group_seeds
from awr_jax.evaluation.scoring import Metric, Result, group_by_weather, summarize_results

Interval = tuple[float, float]
ScoreMatrix = Float[np.ndarray, "seeds images"]
Scenes = Shaped[np.ndarray, " images"]

_CONFIDENCE_LEVEL = 0.95


def summarize_runs(
    results: Mapping[Run, Sequence[Result]], metrics: Sequence[Metric]
) -> dict[str, Any]:
    """Returns the scores in `awr eval --json`. The top-level keys describe the first run."""
    summaries = [
        {
            "name": run.name,
            "inference": run.describe_inference(),
            "trained_on": list(run.trained_on),
            **summarize_results(run_results, run.priors, metrics),
        }
        for run, run_results in results.items()
    ]
    if len(summaries) == 1:
        return summaries[0]
    methods = compare_methods(group_seeds(list(results)), results)
    return summaries[0] | {"runs": summaries, "methods": methods}


def compare_methods(
    methods: Sequence[Method], results: Mapping[Run, Sequence[Result]]
) -> list[dict[str, Any]]:
    """Returns the `methods` entry of `awr eval --json`."""
    reference_results = results[methods[0].runs[0]]
    pairs = [result.pair for result in reference_results]
    scenes = np.array([pair.scene for pair in pairs])

    def gather_scores(method: Method, name: str, indices: Sequence[int]) -> ScoreMatrix:
        return np.array([[results[run][i].restored[name] for i in indices] for run in method.runs])

    def compute_statistics(method: Method, indices: Sequence[int]) -> dict[str, Any]:
        statistics = {}
        for name in reference_results[0].restored:
            scores = gather_scores(method, name, indices)
            statistics[name] = _summarize_seeds(scores)
            if method is not methods[0]:
                reference = gather_scores(methods[0], name, indices)
                statistics[name] |= _summarize_difference(scores, reference, scenes[list(indices)])
        return statistics

    return [
        {
            "name": method.name,
            "priors": method.runs[0].priors,
            "runs": [run.name for run in method.runs],
            **compute_statistics(method, range(len(pairs))),
            "by_weather": {
                weather_type: compute_statistics(method, indices)
                for weather_type, indices in group_by_weather(pairs).items()
            },
        }
        for method in methods
    ]


def compute_paired_interval(
    differences: Float[np.ndarray, " images"], scenes: Scenes
) -> Interval | None:
    """Returns Student's interval for the mean of `differences`, clustered by `scenes`.

    Data sets such as RESIDE have ten hazy versions of each scene. Treating them as independent
    would make the interval up to three times too narrow.
    """
    mean = differences.mean()
    residual_sums = np.bincount(np.unique(scenes, return_inverse=True)[1], differences - mean)
    if (count := len(residual_sums)) < 2:
        return None
    variance = count / (count - 1) * np.square(residual_sums).sum() / len(differences) ** 2
    return _compute_t_interval(mean, variance, count - 1)


def compute_welch_interval(
    scores: Float[np.ndarray, " seeds"], reference: Float[np.ndarray, " reference_seeds"]
) -> Interval | None:
    """Returns Welch's interval for the mean of `scores` minus the mean of `reference`."""
    counts = np.array([len(scores), len(reference)])
    if counts.min() < 2:
        return None
    variances = np.array([scores.var(ddof=1), reference.var(ddof=1)]) / counts
    variance = variances.sum()
    degrees_of_freedom = variance**2 / (variances**2 / (counts - 1)).sum() if variance else 1
    return _compute_t_interval(scores.mean() - reference.mean(), variance, degrees_of_freedom)


def _compute_t_interval(mean: float, variance: float, degrees_of_freedom: float) -> Interval:
    half_width = stdtrit(degrees_of_freedom, (1 + _CONFIDENCE_LEVEL) / 2) * variance**0.5
    return float(mean - half_width), float(mean + half_width)


def _summarize_seeds(scores: ScoreMatrix) -> dict[str, Any]:
    deviation = float(scores.mean(axis=1).std(ddof=1)) if len(scores) > 1 else None
    return {"mean": float(scores.mean()), "sd": deviation}


def _summarize_difference(
    scores: ScoreMatrix, reference: ScoreMatrix, scenes: Scenes
) -> dict[str, Any]:
    differences = scores.mean(axis=0) - reference.mean(axis=0)
    return {
        "difference": float(scores.mean() - reference.mean()),
        "interval_over_images": compute_paired_interval(differences, scenes),
        "interval_over_seeds": compute_welch_interval(scores.mean(axis=1), reference.mean(axis=1)),
    }
