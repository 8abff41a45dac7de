"""Scene content that resembles weather and must be preserved."""

import math
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from awr_jax.weather.image_ops import (
    Map,
    Planes,
    Rng,
    clip_to_unit,
    sample_bernoulli,
    sample_log_uniform,
    sample_smooth_noise,
    sample_tint,
    smooth_step,
    to_channel_array,
)

# Backdrops below this level get ripples, like water. Brighter ones with ripples look like fog.
WATER_LEVEL = 0.45
_CHARACTERS = list(3 * string.ascii_lowercase + string.ascii_uppercase + string.digits + ":-.,/")


def apply_low_key(rng: Rng, scene: Planes) -> Planes:
    """Darkens the midtones. Unlike low light, this keeps the highlights and adds no noise."""
    dimmed: Planes = rng.uniform(0.7, 1) * scene ** sample_log_uniform(rng, 1.3, 2.4)
    return dimmed


def apply_fade(rng: Rng, scene: Planes) -> Planes:
    """Raises the black level. Unlike haze, this keeps the saturation and the midtones."""
    luma, lift = scene.mean(0), rng.triangular(0, 0.11, 0.25)
    scene = clip_to_unit(luma + (1 + 2 * lift) * (scene - luma))
    scene **= 1 + rng.uniform(0, 3) * lift
    black = to_channel_array(sample_tint(rng, 0.15, 1.1 * lift))
    faded: Planes = black + (rng.triangular(0.75, 1, 1) - black) * scene
    return faded


def add_backdrop(rng: Rng, scene: Planes, level: float) -> Planes:
    """Adds a large smooth region of brightness `level`, like sky, a wall or calm water."""
    shape = scene.shape[1:]
    ramp = np.linspace(-1, 1, shape[0], dtype=np.float32)[:, None]
    outline = sample_smooth_noise(rng, shape, int(rng.integers(2, 6)))
    outline += rng.normal(-0.4, 0.4) * ramp + rng.uniform(0.1, 0.6) * scene[1]
    threshold = float(np.quantile(outline[::4, ::4], rng.uniform(0.1, 0.7)))
    color = level * np.exp(rng.normal(0, 0.1) * np.array([-1, 0, 1]) + rng.normal(0, 0.03, 3))
    shading = 1 + rng.uniform(0, 0.4) * (sample_smooth_noise(rng, shape, 2) - 0.5)
    if level < WATER_LEVEL:
        shading += rng.uniform(0, 0.6) * (scene[1, ::-1] - 0.5)
    mask = smooth_step(outline, threshold, sample_log_uniform(rng, 0.003, 0.03))
    return clip_to_unit(scene + mask * (to_channel_array(color) * shading - scene))


def sample_flat_scene(rng: Rng, size: int) -> Planes:
    """Returns a flat color or a slight gradient. Most are dark, as those resemble low light."""
    color = rng.uniform(-0.1, 1.1, 3 if sample_bernoulli(rng, 0.6) else 1) * np.ones(3)
    if sample_bernoulli(rng, 0.6):
        color = np.abs(color) ** sample_log_uniform(rng, 1, 5)
        color *= sample_log_uniform(rng, 0.006, 0.25) / (color.max() + 1e-6)
    scene = to_channel_array(color) * np.ones((size, size), np.float32)
    if sample_bernoulli(rng, 0.25):
        slope = to_channel_array(rng.normal(0, 0.08) + rng.normal(0, 0.03, 3))
        scene += slope * sample_smooth_noise(rng, (size, size), 1)
    return clip_to_unit(scene)


def sample_star_field(rng: Rng, size: int) -> Planes:
    """Returns a night sky with a vertical gradient, and stars of varied size and color."""
    sky = to_channel_array(np.exp(rng.normal((-0.5, -0.3, 0), 0.25)))
    ramp = np.linspace(1, sample_log_uniform(rng, 0.6, 3.5), size, dtype=np.float32)[:, None]
    scene = sample_log_uniform(rng, 0.01, 0.22) * sky * ramp * np.ones(size, np.float32)
    for _ in range(rng.integers(1, 4)):
        sigma = sample_log_uniform(rng, 0.4, 1.6)
        is_star = rng.random((size, size)) < sample_log_uniform(rng, 2e-4, 1e-2) / sigma**2
        peaks = is_star * rng.random((size, size), np.float32) ** rng.uniform(0.5, 3)
        stars = ndimage.gaussian_filter(peaks, sigma) * (2 * math.pi * sigma**2)
        scene += stars * to_channel_array(sample_tint(rng, 0.1, rng.uniform(0.5, 1.3)))
    return clip_to_unit(scene)


def sample_document(rng: Rng, size: int) -> Planes:
    """Returns a page or a slide of text, at any contrast down to that of a faint scan."""
    paper = rng.uniform(0.75, 1) if sample_bernoulli(rng, 0.75) else rng.uniform(0, 0.25)
    ink = paper + math.copysign(sample_log_uniform(rng, 0.12, 0.9), 0.5 - paper)
    mask = render_text(rng, size, line_count=int(rng.integers(3, 30)))
    paper_color = to_channel_array(sample_tint(rng, 0.03, paper))
    return clip_to_unit(paper_color + mask * (ink - paper_color))


def render_text(rng: Rng, size: int, line_count: int) -> Map:
    """Returns the coverage mask of `line_count` lines of random words at a random position."""
    font_size = sample_log_uniform(rng, 8, 24)
    line_height, canvas = font_size * rng.uniform(1.1, 1.9), Image.new("L", (size, size))
    left, top = rng.random(2) * (size / 3, max(size - line_count * line_height, 0))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
    for y in np.arange(top, size, line_height)[:line_count]:
        lengths = rng.integers(2, 9, rng.integers(2, 8))
        line = " ".join("".join(rng.choice(_CHARACTERS, length)) for length in lengths)
        draw.text((left, y), line, 255, font)
    return np.asarray(canvas, np.float32) / 255


def add_fine_structure(rng: Rng, scene: Planes) -> Planes:
    """Adds wires, a mesh, rows of small parts or lettering, in one random color."""
    size = scene.shape[1]
    render = (_render_wires, _render_wires, _render_mesh, _render_bolts, _render_lettering)
    mask = render[rng.integers(len(render))](rng, size)
    color = to_channel_array(rng.triangular(0, 1, 1) + rng.normal(0, 0.03, 3))
    return clip_to_unit(scene + mask * (color - scene))


def _rotate_coordinates(size: int, angle: float) -> tuple[Map, Map]:
    """Returns each pixel's coordinates along and across the direction `angle`."""
    axis = np.arange(size, dtype=np.float32) - size / 2
    sine, cosine = math.sin(angle), math.cos(angle)
    return axis[:, None] * cosine + axis * sine, axis * cosine - axis[:, None] * sine


def _render_wires(rng: Rng, size: int) -> Map:
    """Renders cables, rails or painted lines, which are as thin as rain but unbroken."""
    heading, spread = rng.uniform(0, math.pi), rng.uniform(0, 0.1)
    mask: Map = np.zeros((size, size), np.float32)
    for _ in range(int(sample_log_uniform(rng, 1, 12))):
        along, across = _rotate_coordinates(size, heading + rng.normal(0, spread))
        curve = rng.uniform(-0.5, 0.5) * size + rng.normal(0, spread) * along**2 / size
        mask = np.maximum(mask, sample_log_uniform(rng, 0.7, 2) - np.abs(across - curve))
    return np.minimum(mask, 1)


def _render_mesh(rng: Rng, size: int) -> Map:
    """Renders a fence, a net or a grille: two periodic sets of lines."""
    period, half_width = sample_log_uniform(rng, 6, 48), sample_log_uniform(rng, 0.6, 1.8)
    heading = rng.choice((0, math.pi / 4, rng.uniform(0, math.pi)))
    skew = rng.normal(0, 0.35) * sample_bernoulli(rng, 0.5)
    first, second = (
        np.abs(_rotate_coordinates(size, angle)[1] % period - period / 2)
        for angle in (heading, heading + math.pi / 2 + skew)
    )
    mask: Map = half_width - np.minimum(first, second)
    # Some have no antialiasing, as in graphics and in sharpened photos.
    coverage: Map = np.clip(mask if sample_bernoulli(rng, 0.75) else 1e3 * mask - 3e2, 0, 1)
    return coverage


def _render_bolts(rng: Rng, size: int) -> Map:
    """Renders rows of bolts, rivets or lamps, which are as small as snow but evenly spaced."""
    radius = sample_log_uniform(rng, 1, 5)
    period, mask = radius * rng.uniform(3.5, 10), np.zeros((size, size), np.float32)
    along, across = _rotate_coordinates(size, rng.uniform(0, math.pi))
    for offset in (rng.uniform(-0.45, 0.45, rng.integers(1, 6)) * size).tolist():
        mask = np.maximum(mask, radius - np.hypot(along % period - period / 2, across - offset))
    return np.minimum(mask, 1)


def _render_lettering(rng: Rng, size: int) -> Map:
    return render_text(rng, size, line_count=int(rng.integers(1, 4)))
