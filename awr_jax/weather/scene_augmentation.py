"""Clean scenes for synthesis: random crops of a photo, with hard negatives."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from awr_jax.weather import hard_negatives
from awr_jax.weather.image_ops import (
    Pixels,
    Planes,
    Rng,
    clip_to_unit,
    raise_to_power,
    sample_bernoulli,
    sample_log_uniform,
    to_channel_array,
    to_pixels,
    to_planes,
)
from awr_jax.weather_types import CLEAR, Mixture

_GENERATORS = (
    *(hard_negatives.sample_flat_scene,) * 2,
    hard_negatives.sample_star_field,
    hard_negatives.sample_document,
)


class _HardNegatives(NamedTuple):
    """The probability of each hard negative."""

    generated_scene: float = 0
    fine_structure: float = 0
    grading: float = 0
    backdrop: float = 0
    backdrop_levels: tuple[float, float] = (0.05, 1)


def sample_scene(
    rng: Rng, photo: Pixels, size: int, weather_types: Mixture, with_negatives: bool = True
) -> Pixels:
    """Returns a `size` × `size` scene from `photo`, on which to render `weather_types`."""
    odds = _get_hard_negatives(weather_types) if with_negatives else _HardNegatives()
    if sample_bernoulli(rng, odds.generated_scene):
        return to_pixels(_GENERATORS[rng.integers(len(_GENERATORS))](rng, size))
    is_dark = "lowlight" in weather_types
    scene = _sample_photo_scene(rng, photo, size, is_dark)
    if sample_bernoulli(rng, odds.fine_structure):
        scene = hard_negatives.add_fine_structure(rng, scene)
    if is_dark:
        scene = _normalize_exposure(scene)
    elif weather_types == ("haze",) and sample_bernoulli(rng, 0.2):
        scene **= rng.uniform(1, 1.5)  # Haze hides how deep the sun's shadows are.
    if sample_bernoulli(rng, odds.backdrop):
        level = rng.uniform(*odds.backdrop_levels)
        scene = hard_negatives.add_backdrop(rng, scene, level)
        if level >= hard_negatives.WATER_LEVEL:  # A faded scene before it would look like fog.
            return to_pixels(scene)
    if sample_bernoulli(rng, odds.grading):
        is_low_key = sample_bernoulli(rng, 0.35)
        scene = (hard_negatives.apply_low_key if is_low_key else hard_negatives.apply_fade)(
            rng, scene
        )
    return to_pixels(scene)


def _get_hard_negatives(weather_types: Mixture) -> _HardNegatives:
    # Removing low light or haze determines the tone, so those scenes get no tonal grading.
    if "lowlight" in weather_types:
        return _HardNegatives(fine_structure=0.12, backdrop=0.12, backdrop_levels=(0, 0.3))
    if "haze" in weather_types:
        return _HardNegatives(fine_structure=0.12, backdrop=0.2, backdrop_levels=(0.6, 0.95))
    if weather_types == (CLEAR,):
        return _HardNegatives(generated_scene=0.22, fine_structure=0.3, grading=0.35, backdrop=0.2)
    return _HardNegatives(fine_structure=0.12, grading=0.15, backdrop=0.04)


def _sample_photo_scene(rng: Rng, photo: Pixels, size: int, is_dark: bool) -> Planes:
    """Gives dark scenes a wider field and more contrast, from which exposure can be inferred.

    Hazy scenes get the same crops as clear ones, or the network would detect haze by the crop.
    """
    crops = [_sample_crop(rng, photo, size, 0.75 if is_dark else 0.55) for _ in range(1 + is_dark)]
    crop = Image.fromarray(max(crops, key=lambda crop: crop[::8, ::8].std()))
    # A box filter does the integer part of the downscaling, in half the time.
    scene = np.asarray(crop.resize((size, size), Image.Resampling.BICUBIC, reducing_gap=1))
    scene = scene[:, ::-1] if sample_bernoulli(rng, 0.5) else scene
    if sample_bernoulli(rng, 0.15):  # Rarely, because fog and rain depend on gravity's direction.
        scene = np.rot90(scene, int(rng.integers(4)))
    return _jitter_colors(rng, scene)


def _sample_crop(rng: Rng, photo: Pixels, size: int, wide_probability: float) -> Pixels:
    """Returns a crop, from the whole of `photo` down to a detail that is smaller than `size`."""
    short_size = min(photo.shape[:2])
    if sample_bernoulli(rng, wide_probability):
        crop_size = short_size * rng.uniform(0.65, 1.2)
    elif sample_bernoulli(rng, 0.12):
        crop_size = size * sample_log_uniform(rng, 0.35, 1)
    else:
        crop_size = sample_log_uniform(rng, min(size, 0.7 * short_size), 0.7 * short_size)
    stretch = sample_log_uniform(rng, 0.85, 1.3)
    height = int(np.clip(crop_size / stretch, 1, photo.shape[0]))
    width = int(np.clip(crop_size * stretch, 1, photo.shape[1]))
    top, left = rng.integers((photo.shape[0] - height + 1, photo.shape[1] - width + 1))
    return photo[top : top + height, left : left + width]


def _jitter_colors(rng: Rng, crop: Pixels) -> Planes:
    """Varies hue, saturation and gamma, so that the network cannot memorize its photos."""
    scene = to_planes(crop, gamma=sample_log_uniform(rng, 0.8, 1.25))
    if sample_bernoulli(rng, 0.12):
        scene = scene[rng.permutation(3)]
    luma = scene.mean(0)
    saturation = 0 if sample_bernoulli(rng, 0.04) else sample_log_uniform(rng, 0.6, 1.35)
    gains = to_channel_array(np.exp(rng.normal(0, 0.04 * saturation, 3) + rng.normal(0, 0.06)))
    return clip_to_unit((luma + saturation * (scene - luma)) * gains)


def _normalize_exposure(scene: Planes) -> Planes:
    """Gives `scene` a standard exposure, since a dark input does not reveal the original one.

    The highlights set it rather than the mean, so that white walls stay brighter than dark wood.
    """
    highlight = float(np.quantile(scene[:, ::4, ::4].max(0), 0.97))
    scene = clip_to_unit(scene * np.clip(0.88 / (highlight + 1e-6), 1, 1.6))
    mean = float(np.clip(scene.mean(), 0.05, 0.4))
    return raise_to_power(scene, max(math.log(0.4) / math.log(mean), 0.7))
