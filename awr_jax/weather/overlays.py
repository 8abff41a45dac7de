"""Bars, boxes and captions that lie on top of the weather, and say nothing about it."""

import math

import numpy as np

from awr_jax.weather.hard_negatives import render_text
from awr_jax.weather.image_ops import (
    Map,
    Pixels,
    Rng,
    sample_bernoulli,
    sample_log_uniform,
    to_pixels,
    to_planes,
)


def add_overlay(rng: Rng, *images: Pixels) -> list[Pixels]:
    """Draws the same random overlay on each of the square `images`."""
    size = len(images[0])
    level = float(rng.choice((0, 1, rng.integers(40) / 255), p=(0.65, 0.2, 0.15)))
    render = (_render_bars, _render_bars, _render_corners, _render_caption, _render_caption)
    opacity, ink = render[rng.integers(len(render))](rng, size)
    color = level + ink * (1 - 2 * level)
    return [to_pixels(planes + opacity * (color - planes)) for planes in map(to_planes, images)]


def _render_bars(rng: Rng, size: int) -> tuple[Map, Map]:
    """Returns the opacity of a letterbox, a pillarbox or a frame, and an empty text mask."""
    opacity = np.zeros((size, size), np.float32)
    width = math.ceil(sample_log_uniform(rng, 0.003, 0.22) * size)
    for view in ((opacity,), (opacity.T,), (opacity, opacity.T))[rng.integers(3)]:
        view[:width] = 1
        view[size - width * sample_bernoulli(rng, 0.8) :] = 1
    return opacity, np.zeros_like(opacity)


def _render_corners(rng: Rng, size: int) -> tuple[Map, Map]:
    """Returns the opacity of the area outside a rotated or circular image, and no text."""
    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    angle = rng.uniform(0, 2 * math.pi)
    u, v = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
    distance = (u, np.maximum(abs(u), abs(v)), np.hypot(u, v))[rng.integers(3)]
    opacity = (distance > rng.uniform(0.7, 1.2)).astype(np.float32)
    return opacity, np.zeros_like(opacity)


def _render_caption(rng: Rng, size: int) -> tuple[Map, Map]:
    """Returns the opacity of a timestamp, with or without a box, and the mask of its text."""
    text = render_text(rng, size, line_count=1)
    rows, columns = np.nonzero(text)
    if not len(rows) or sample_bernoulli(rng, 0.3):
        return text, np.full_like(text, sample_bernoulli(rng, 0.7))
    opacity, margin = np.zeros_like(text), rng.integers(1, 8)
    top, left = max(rows.min() - margin, 0), max(columns.min() - margin, 0)
    opacity[top : rows.max() + margin, left : columns.max() + margin] = 1
    return opacity, text
