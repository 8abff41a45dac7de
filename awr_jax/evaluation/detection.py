"""WeatherClean's Table 3: a detector's scores on degraded images and on their restorations."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from awr_jax.datasets.pairs import Pair, read_pair
from awr_jax.errors import require
from awr_jax.evaluation.annotations import AnnotatedImage, Box
from awr_jax.evaluation.coco import score_boxes
from awr_jax.evaluation.runs import Run
from awr_jax.evaluation.scoring import group_by_weather, iterate_restorations
from awr_jax.images.rgb import Rgb, read_rgb

Detect = Callable[[Rgb], Sequence[Box]]


def score_detection(
    pairs: Sequence[Pair],
    runs: Sequence[Run],
    detect: Detect,
    annotations: Mapping[Pair, AnnotatedImage] | None,
    classes: Collection[str],
    threshold: float,
) -> dict[str, Any]:
    """Scores `detect` on the inputs of `pairs` and on the outputs of `runs`.

    Without `annotations`, the ground truth is the detections on the targets that reach `threshold`.
    """
    has_targets = all(pair.target != pair.input for pair in pairs)
    cache: dict[bytes, list[Box]] = {}  # Many pairs have the same target.

    def detect_cached(image: Rgb) -> list[Box]:
        key = hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()
        if key not in cache:
            cache[key] = [box for box in detect(image) if box.label in classes]
        return cache[key]

    detections, ground_truth = [], []
    for pair in tqdm(pairs, "Detecting", leave=False, disable=None):
        degraded, *target = read_pair(pair) if has_targets else [read_rgb(pair.input)]
        if annotations:
            _check_image_size(pair, degraded, annotations[pair])
            true_boxes = [box for box in annotations[pair].boxes if box.label in classes]
        else:
            true_boxes = [box for box in detect_cached(target.pop()) if box.score >= threshold]
        ground_truth.append(true_boxes)
        restored = iterate_restorations(pair, degraded, [run.restore for run in runs])
        detections.append([*map(detect_cached, (degraded, *restored, *target))])
    require(
        any(ground_truth),
        f"No ground-truth box has a class in {sorted(classes)}, so there is nothing to score.",
    )
    names = ["input", *(run.name for run in runs), *["target"] * len(target)]

    def summarize_group(indices: Sequence[int]) -> dict[str, Any]:
        expected = [ground_truth[index] for index in indices]
        columns = zip(*(detections[index] for index in indices), strict=True)
        scores = [
            {"name": name, **score_boxes(actual, expected, threshold)}
            for name, actual in zip(names, columns, strict=True)
        ]
        return {"count": len(indices), "boxes": sum(map(len, expected)), "scores": scores}

    by_weather = {
        weather_type: summarize_group(indices)
        for weather_type, indices in group_by_weather(pairs).items()
    }
    return {**summarize_group(range(len(pairs))), "by_weather": by_weather}


def select_classes(
    requested: str | None,
    annotations: Mapping[Pair, AnnotatedImage] | None,
    detector_classes: set[str],
) -> set[str]:
    """Returns the comma-separated `requested` classes, or else the annotated ones, or else all.

    A class without annotations is not scored, as each of its boxes would be a false positive.
    """
    classes = detector_classes
    if requested:
        classes = {name.strip().lower() for name in requested.split(",")}
    elif annotations:
        classes = {box.label for entry in annotations.values() for box in entry.boxes}
    require(
        classes <= detector_classes,
        f"The detector does not know {', '.join(sorted(classes - detector_classes))}. Rename those "
        f"classes, or choose with --classes from: {', '.join(sorted(detector_classes))}.",
    )
    return classes


def _check_image_size(pair: Pair, image: Rgb, entry: AnnotatedImage) -> None:
    (expected_height, expected_width), (height, width) = entry.size, image.shape[:2]
    require(
        entry.size == (height, width),
        f"{pair.input} is {width}×{height} when upright, but its boxes are for an image of "
        f"{expected_width}×{expected_height}.",
    )
