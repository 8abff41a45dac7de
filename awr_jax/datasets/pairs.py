"""Degraded images with their clean targets."""

from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from etils import epath
from jaxtyping import Float

from awr_jax.errors import UserError
from awr_jax.images.rgb import Rgb, read_rgb, resize_image
from awr_jax.storage import get_file_size, hash_file

# RESIDE's indoor test targets have a border this wide, which their hazy versions lack.
_SOTS_BORDER = 10
_THUMBNAIL_SIZE = 16


@dataclass(frozen=True)
class Pair:
    name: str  # The input's relative path, unique in its dataset.
    input: epath.Path
    target: epath.Path
    scene: str  # Equal for all pairs whose targets have identical bytes.
    weather: str | None  # A weather type, or a mixture such as "rain,haze".


def read_pair(pair: Pair) -> tuple[Rgb, Rgb]:
    """Returns the input and the target of `pair`, at the same size."""
    degraded, target = read_rgb(pair.input), read_rgb(pair.target)
    height, width, _ = degraded.shape
    if target.shape[:2] == (height + 2 * _SOTS_BORDER, width + 2 * _SOTS_BORDER):
        target = target[_SOTS_BORDER:-_SOTS_BORDER, _SOTS_BORDER:-_SOTS_BORDER]
    if target.shape != degraded.shape:
        raise UserError(
            f"{pair.input} is {width}×{height}, but its target {pair.target} is "
            f"{target.shape[1]}×{target.shape[0]}. A pair must have one size."
        )
    return degraded, target


def find_first_copies(files: Iterable[epath.Path]) -> dict[epath.Path, epath.Path]:
    """Maps each of `files` to the first with identical bytes. Reads only files of equal size."""
    sizes = {file: get_file_size(file) for file in dict.fromkeys(files)}
    size_counts = Counter(sizes.values())
    first_by_hash: dict[str, epath.Path] = {}
    return {
        file: first_by_hash.setdefault(hash_file(file), file) if size_counts[size] > 1 else file
        for file, size in sizes.items()
    }


def find_shared_scenes(train_pairs: Sequence[Pair], validation_pairs: Sequence[Pair]) -> list[str]:
    """Returns the scenes of `validation_pairs` in `train_pairs`, even if resized or re-encoded."""
    if not train_pairs or not validation_pairs:
        return []
    scenes = {pair.target: pair.scene for pair in validation_pairs}
    train_thumbnails = _read_thumbnails({pair.target for pair in train_pairs})
    squared_norms = np.square(train_thumbnails).sum(axis=1)
    shared = set()
    for scene, thumbnail in zip(scenes.values(), _read_thumbnails(scenes), strict=True):
        nearest = train_thumbnails[np.argmin(squared_norms - 2 * train_thumbnails @ thumbnail)]
        # The threshold scales with the variance, so that dark or flat images stay distinct.
        variance = thumbnail.reshape(-1, 3).var(axis=0).mean()
        if np.square(nearest - thumbnail).mean() <= 0.01 * variance:
            shared.add(scene)
    return sorted(shared)


def _read_thumbnails(files: Iterable[epath.Path]) -> Float[np.ndarray, "files values"]:
    def read_thumbnail(file: epath.Path) -> Rgb:
        pixels = read_rgb(file, max_size=4 * _THUMBNAIL_SIZE)
        return resize_image(pixels, _THUMBNAIL_SIZE, _THUMBNAIL_SIZE).ravel()

    with ThreadPoolExecutor() as pool:
        return np.array(list(pool.map(read_thumbnail, files)), np.float32)
