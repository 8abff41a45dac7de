"""Reads each image's ground-truth boxes from a COCO file."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from etils import epath

from awr_jax.datasets.pairs import Pair
from awr_jax.errors import UserError, require
from awr_jax.images.file_search import fold_name


class Box(NamedTuple):
    label: str  # In lower case.
    bounds: tuple[float, float, float, float]  # Left, top, width and height, in pixels.
    score: float = 1.0
    is_crowd: bool = False


class AnnotatedImage(NamedTuple):
    file: PureWindowsPath  # This class accepts both path separators.
    size: tuple[int, int]  # Height and width.
    boxes: list[Box]


def read_annotations(path: epath.PathLike, pairs: Sequence[Pair]) -> dict[Pair, AnnotatedImage]:
    """Matches `pairs` to the entries of `path` by the stem of the input, or else of the target."""
    try:
        entries = _parse_coco(json.loads(epath.Path(path).read_bytes()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} is not a COCO file with images, categories and annotations. "
            f"{type(error).__name__}: {error}"
        ) from error
    by_stem = defaultdict(list)
    for entry in entries:
        by_stem[fold_name(entry.file.stem)].append(entry)

    def find_entry(pair: Pair) -> AnnotatedImage:
        for image in (pair.input, pair.target):
            if matches := by_stem[fold_name(image.stem)]:
                if len(matches) > 1:
                    matches = [entry for entry in matches if _has_parent(image, entry.file.parent)]
                require(len(matches) == 1, f"{path} has several images named like {image}.")
                return matches[0]
        raise UserError(f"{path} has no image named like {pair.input}, or like its target.")

    return {pair: find_entry(pair) for pair in pairs}


def _parse_coco(coco: Mapping[str, Any]) -> list[AnnotatedImage]:
    labels = {category["id"]: category["name"].strip().lower() for category in coco["categories"]}
    images = {
        image["id"]: AnnotatedImage(
            PureWindowsPath(image["file_name"]), (int(image["height"]), int(image["width"])), []
        )
        for image in coco["images"]
    }
    for annotation in coco["annotations"]:
        left, top, width, height = map(float, annotation["bbox"])
        if not math.isfinite(left + top + width + height) or min(width, height) < 0:
            raise ValueError(
                f"bbox {annotation['bbox']} is not a box's left, top, width and height"
            )
        is_crowd = bool(int(annotation.get("iscrowd", 0)))
        box = Box(labels[annotation["category_id"]], (left, top, width, height), is_crowd=is_crowd)
        images[annotation["image_id"]].boxes.append(box)
    return list(images.values())


def _has_parent(image: epath.Path, directory: PureWindowsPath) -> bool:
    return bool(image.parent.parts[-len(directory.parts) :] == directory.parts)
