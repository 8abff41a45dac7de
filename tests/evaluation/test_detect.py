import json

import numpy as np
import pytest
import skimage.data
from scipy import ndimage

from awr_jax.evaluation import detector
from awr_jax.evaluation.annotations import Box
from awr_jax.evaluation.coco import score_boxes
from awr_jax.images.rgb import write_rgb
from awr_jax.priors_export.pretrained import get_cached_revision

DETR = "facebook/detr-resnet-50"
LEFT, RIGHT = (2, 4, 10, 20), (30, 4, 10, 20)


class BrightPatchDetector:
    """Labels every bright patch as a person, so it misses the patches that haze has dimmed."""

    def __init__(self, name):
        self.labels = {1: "person", 2: "car"}

    def __call__(self, image):
        patches = ndimage.find_objects(ndimage.label(image[..., 0] > 200)[0])
        return [
            Box("person", (x.start, y.start, x.stop - x.start, y.stop - y.start), 0.9)
            for y, x in patches
        ]


@pytest.fixture
def detect(awr, tmp_path, monkeypatch):
    """Two scenes of two people. The inputs dim one in each, and the outputs one in the second."""
    monkeypatch.setattr(detector, "Detector", BrightPatchDetector)
    monkeypatch.chdir(tmp_path)
    for directory, levels in (
        ("haze/input", (99, 99)),
        ("haze/target", (250, 251)),
        ("out", (250, 99)),
    ):
        for name, level in zip("ab", levels, strict=True):
            image = np.zeros((32, 48, 3), np.uint8)
            image[4:24, 2:12], image[4:24, 30:40] = 255, level
            write_rgb(tmp_path / directory / f"{name}.png", image)

    def run(*flags, images=("--data", "haze")):
        code, printed = awr("detect", *images, "--restored", "out", "--json", "s.json", *flags)
        return json.loads((tmp_path / "s.json").read_text()) if code == 0 else None, printed

    return run


def write_annotations(
    directory, *, names=("photos\\a.jpg", "b.JPG"), label="Person ", width=48, box=RIGHT
):
    coco = {
        "images": [
            {"id": index, "file_name": name, "width": width, "height": 32}
            for index, name in enumerate(names)
        ],
        "categories": [{"id": 7, "name": label}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 7, "bbox": box}],
    }
    (directory / "coco.json").write_text(json.dumps(coco), encoding="utf-8-sig")
    return "--annotations", "coco.json"


def get_column(summary, score):
    return {row["name"]: row[score] for row in summary["scores"]}


def test_targets_are_model_labeled_without_annotations(detect):
    summary, printed = detect()
    assert get_column(summary, "recall") == {"input": 0.5, "out": 0.75}
    assert get_column(summary, "precision") == {"input": 1, "out": 1}
    # COCO takes precision at 101 recalls, of which 51 and 76 are reached.
    assert get_column(summary, "map_50") == pytest.approx({"input": 51 / 101, "out": 76 / 101})
    assert "model-labelled" in printed and "model-labelled" in summary["labels"]


def test_annotations_replace_model_labels(detect, tmp_path):
    summary, printed = detect(*write_annotations(tmp_path))
    assert get_column(summary, "recall") == {"input": 0, "out": 1, "target": 1}
    assert get_column(summary, "precision") == {"input": 0, "out": 1 / 3, "target": 1 / 4}
    assert "model-labelled" not in printed


def test_annotated_images_need_no_targets(detect, tmp_path):
    summary, _ = detect(*write_annotations(tmp_path), images=("--input", "haze/input"))
    assert get_column(summary, "recall") == {"input": 0, "out": 1}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"names": ("a.jpg",)}, "no image named like haze/input/b.png"),
        ({"names": ("x/a.jpg", "y/a.jpg", "b.jpg")}, "several images"),
        ({"names": ()}, "not a COCO file"),
        ({"box": (1, 2, float("nan"), 4)}, "is not a box"),
        ({"label": "worker"}, "does not know worker"),
        ({"width": 96}, "boxes are for an image of 96×32"),
    ],
)
def test_invalid_annotations_are_rejected(detect, tmp_path, change, message):
    summary, printed = detect(*write_annotations(tmp_path, **change))
    assert summary is None and message in printed


def test_missing_ground_truth_is_an_error(detect):
    assert "nothing to score" in detect("--classes", "car")[1]
    assert "Give --annotations" in detect(images=("--input", "haze/input"))[1]


def test_box_scores_depend_on_iou_class_crowd_and_threshold():
    ground_truth = [
        [Box("person", LEFT), Box("car", RIGHT), Box("person", (50, 0, 40, 40), is_crowd=True)]
    ]
    detections = [
        Box("person", (2, 4, 10, 14.4), 0.9),  # An IoU of 0.72 passes five of the ten thresholds.
        Box("person", (55, 5, 9, 9), 0.95),  # Inside the crowd, so it is ignored.
        Box("dog", RIGHT, 0.8),
        Box("car", RIGHT, 0.1),
    ]
    assert score_boxes([detections], ground_truth, 0.7) == pytest.approx(
        {"precision": 0.5, "recall": 0.5, "map_50": 1, "map_50_95": 0.75}
    )
    assert list(score_boxes([[]], ground_truth, 0.7).values()) == [None, 0, 0, 0]
    assert list(score_boxes([[]], [[]], 0.7).values()) == [None] * 4


@pytest.mark.skipif(get_cached_revision(DETR) is None, reason="DETR has not been downloaded")
def test_detr_finds_the_astronaut(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    detections = detector.Detector(DETR)(skimage.data.astronaut())
    label, box, score, _ = max(detections, key=lambda box: box.score)
    assert (label, len(detections)) == ("person", 100) and score > 0.99
    assert box == pytest.approx((20, 15, 345, 497), abs=10)
