"""Two views of bounded size that represent a large image, and the tone map fitted to them.

Streaks and flakes need full resolution, while haze and darkness need the whole scene. So tiles take
their statistics from a mosaic of full-resolution patches, and their output is matched in tone to
the restoration of a downscaled image. Haze alone needs no tiles: the input itself is matched. An
image within `VIEW_SIZE` equals both of its views, so the result is continuous in the image's size.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from awr_jax.inference.pixels import Mask, ReadWindow
from awr_jax.inference.tiling import Image, Tile

VIEW_SIZE = 512
_MIN_VIEW_SIZE = 192  # A panorama is downscaled anisotropically, to keep this much context.
_PATCHES_PER_AXIS = 4
_FILTER_SIZE = 11  # Of the guided filter, in pixels of the downscaled image.
_FILTER_EPSILON = 1e-4  # Regions of lower variance are shifted rather than scaled.
# The downscaled image hides fine rain, so its restoration retains about this much of rain's light.
_DOWNSCALED_ERROR = 0.015
_TILE_FADE_RATIO = 0.25  # Tiles fade out as the other weather falls below this ratio to the haze.

type View = Float[Array, "view view channels"]


class Placement(NamedTuple):
    """Maps a tile to the downscaled image, along each axis. It is traced, to compile once."""

    start: Float[np.ndarray, "2"]
    core_start: Float[np.ndarray, "2"]  # The tile's pixels that are not nearer to another's center.
    core_stop: Float[np.ndarray, "2"]
    scale: Float[np.ndarray, "2"]
    view_size: Float[np.ndarray, "2"]


class PassWeights(NamedTuple):
    """The contributions of the network's two passes. A pass with a weight of 0 is skipped."""

    tiles: float = 1.0  # Blends from the input to the restored tiles.
    tone: float = 1.0  # Scales the correction of the tiles' tone.


def get_pass_weights(fractions: Mapping[str, float] | None) -> PassWeights:
    """Returns the weights for removing `fractions` of each weather type, or unknown weather."""
    if not fractions:
        return PassWeights()
    # Low light needs the tiles too, for its noise.
    local = max(fractions["rain"], fractions["snow"], fractions["lowlight"])
    threshold = _TILE_FADE_RATIO * fractions["haze"]
    return PassWeights(
        tiles=local / threshold if local < threshold else 1.0,
        tone=max(fractions["haze"], fractions["lowlight"]),
    )


def get_downscaled_size(height: int, width: int) -> tuple[int, int]:
    scale = min(VIEW_SIZE / max(height, width), 1)
    view_height, view_width = (
        max(round(size * scale), min(size, _MIN_VIEW_SIZE)) for size in (height, width)
    )
    return view_height, view_width


def get_placement(tile: Tile, height: int, width: int) -> Placement:
    start, stop, overlap_before, overlap_after = np.array(tile, np.float32).T
    view_size = np.array(get_downscaled_size(height, width), np.float32)
    scale = view_size / np.array((height, width), np.float32)
    return Placement(start, overlap_before / 2, stop - start - overlap_after / 2, scale, view_size)


def read_mosaic(read_window: ReadWindow, height: int, width: int) -> tuple[Image, Mask]:
    """Returns the central patches of a grid's cells, joined into one image, and its mask."""

    def get_slices(size: int) -> list[slice]:
        if size <= VIEW_SIZE:
            return [slice(0, size)]
        length = VIEW_SIZE // _PATCHES_PER_AXIS
        centers = (np.arange(_PATCHES_PER_AXIS) + 0.5) * size / _PATCHES_PER_AXIS
        return [slice(start, start + length) for start in map(round, centers - length / 2)]

    pixel_rows, mask_rows = [], []
    for rows in get_slices(height):
        patches = [read_window(rows, columns) for columns in get_slices(width)]
        pixel_rows.append(np.hstack([pixels for pixels, _ in patches]))
        mask_rows.append(
            [np.ones(pixels.shape[:2], bool) if mask is None else mask for pixels, mask in patches]
        )
    return np.vstack(pixel_rows), np.block(mask_rows)


def downscale_tile(
    pixels: Float[Array, "height width 3"],
    mask: Bool[Array, "height width"] | None,
    placement: Placement,
) -> View:
    """Returns a tile's weighted sums for the downscaled image. Channel 4 holds the weights."""
    rows, columns = (
        _get_interpolation_weights(placement, axis, size) * _get_core_mask(placement, axis, size)
        for axis, size in enumerate(pixels.shape[:2])
    )

    def resample(values: Float[Array, "height width channels"]) -> View:
        return jnp.einsum("hwc,hy,wx->yxc", values, rows, columns, precision="highest")

    if mask is None:
        return jnp.dstack([resample(pixels), jnp.outer(rows.sum(0), columns.sum(0))])
    return resample(jnp.dstack([pixels * mask[..., None], mask]))


@jax.jit
def normalize_sums(sums: View) -> View:
    """Returns the downscaled image, from the total of `downscale_tile` over its tiles."""
    return sums[..., :3] / jnp.maximum(sums[..., 3:], 1e-6)


def fit_tone_map(output_sums: View, target: View, weights: PassWeights) -> View:
    """Returns local gains and offsets that map the tiles' downscaled output to `target`.

    It is the guided filter of He, Sun and Tang, regularized towards a gain of 1 rather than 0.
    For restored tiles, a difference within `_DOWNSCALED_ERROR` is attenuated. For the input, the
    offsets include the filter's residual, so that the map is exact at a scale of 1.
    """
    is_valid = (output_sums[..., 3:] > 0).astype(jnp.float32)

    def box_sum(values: View) -> View:
        for window in ((_FILTER_SIZE, 1, 1), (1, _FILTER_SIZE, 1)):
            values = lax.reduce_window(values, 0.0, lax.add, window, (1, 1, 1), "SAME")
        return values

    def local_mean(values: View) -> View:
        return box_sum(values * is_valid) / jnp.maximum(box_sum(is_valid), 1)

    output = normalize_sums(output_sums)
    change = target - output
    error_ratio = jnp.mean(local_mean(change) ** 2, where=is_valid > 0) / _DOWNSCALED_ERROR**2
    change *= 1 + weights.tiles * (weights.tone * error_ratio**2 / (1 + error_ratio**2) - 1)
    output_mean, change_mean = local_mean(output), local_mean(change)
    covariance = local_mean(output * change) - output_mean * change_mean
    slope = covariance / (local_mean(output**2) - output_mean**2 + _FILTER_EPSILON)
    slope, offset = local_mean(slope), local_mean(change_mean - slope * output_mean)
    # It holds the network's grid artifacts, so it fades with the area that a pixel covers.
    residual = is_valid * (change - slope * output - offset) / jnp.maximum(output_sums[..., 3:], 1)
    return jnp.dstack([1 + slope, offset + (1 - weights.tiles) * residual])


def apply_tone_map(
    pixels: Float[Array, "height width 3"], tone_map: View, placement: Placement
) -> Float[Array, "height width 3"]:
    def upscale(values: View) -> Float[Array, "height width 3"]:
        for axis in (1, 0):
            position = _get_positions(placement, axis, pixels.shape[axis])
            index = position.astype(int)
            before, after = (values.take(index + step, axis, mode="clip") for step in (0, 1))
            values = before + jnp.expand_dims(position - index, (1 - axis, 2)) * (after - before)
        return values

    return pixels * upscale(tone_map[..., :3]) + upscale(tone_map[..., 3:])


def _get_positions(placement: Placement, axis: int, size: int) -> Float[Array, " size"]:
    """Returns the coordinates of a tile's pixels in the downscaled image."""
    position = (placement.start[axis] + jnp.arange(size) + 0.5) * placement.scale[axis] - 0.5
    return jnp.clip(position, 0, placement.view_size[axis] - 1)


def _get_interpolation_weights(
    placement: Placement, axis: int, size: int
) -> Float[Array, "size view"]:
    """Returns the linear weights between a tile's pixels and the downscaled image's."""
    position = _get_positions(placement, axis, size)
    return jnp.maximum(1 - jnp.abs(position[:, None] - jnp.arange(VIEW_SIZE)), 0)


def _get_core_mask(placement: Placement, axis: int, size: int) -> Bool[Array, "size 1"]:
    index = jnp.arange(size)[:, None]
    return jnp.logical_and(placement.core_start[axis] <= index, index < placement.core_stop[axis])
