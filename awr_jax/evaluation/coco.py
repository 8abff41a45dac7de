"""Scores boxes with pycocotools, the reference implementation of COCO's metrics."""

import contextlib
import io
from collections.abc import Sequence

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from awr_jax.evaluation.annotations import Box

BoxesByImage = Sequence[Sequence[Box]]


def score_boxes(
    detections: BoxesByImage, ground_truth: BoxesByImage, threshold: float
) -> dict[str, float | None]:
    """Returns precision, recall and mAP. A score whose denominator is zero is None.

    Precision and recall pool all classes at IoU 0.5, for the `detections` that reach `threshold`.
    """
    labels = sorted({box.label for boxes in (*detections, *ground_truth) for box in boxes})
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        scorer = COCOeval(_to_coco(ground_truth, labels), _to_coco(detections, labels), "bbox")
        scorer.params.areaRng, scorer.params.maxDets = [[0, np.inf]], [100]
        scorer.evaluate()
        scorer.accumulate()
    match_count = detection_count = object_count = 0
    for image in filter(None, scorer.evalImgs):  # Row 0 of each array is for IoU 0.5.
        is_counted = (np.array(image["dtScores"]) >= threshold) & ~image["dtIgnore"][0]
        match_count += (image["dtMatches"][0][is_counted] > 0).sum()
        detection_count += is_counted.sum()
        object_count += (image["gtIgnore"] == 0).sum()
    curves = scorer.eval["precision"]  # Axis 0 is the IoU. A class without objects has -1.
    return {
        "precision": float(match_count / detection_count) if detection_count else None,
        "recall": float(match_count / object_count) if object_count else None,
        "map_50": float(curves[0][curves[0] >= 0].mean()) if object_count else None,
        "map_50_95": float(curves[curves >= 0].mean()) if object_count else None,
    }


def _to_coco(images: BoxesByImage, labels: Sequence[str]) -> COCO:
    indexed_boxes = [(image_id, box) for image_id, boxes in enumerate(images) for box in boxes]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": category_id} for category_id in range(len(labels))],
        "annotations": [
            {
                "id": box_id,
                "image_id": image_id,
                "category_id": labels.index(box.label),
                "bbox": list(box.bounds),
                "area": box.bounds[2] * box.bounds[3],
                "score": box.score,
                "iscrowd": box.is_crowd,
            }
            # IDs start at 1, because pycocotools reads a match with ID 0 as no match.
            for box_id, (image_id, box) in enumerate(indexed_boxes, start=1)
        ],
    }
    coco.createIndex()
    return coco
