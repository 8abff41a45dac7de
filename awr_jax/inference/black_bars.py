"""Finds letterbox and pillarbox bars, whose black would tell the network that there is no haze."""

import numpy as np

from awr_jax.images.color import get_max_value
from awr_jax.inference.tiling import Image

# In 8-bit levels. Compression leaves some noise in a bar, and blurs its edge.
_MAX_BAR_MEAN, _MAX_BAR_LEVEL, _MIN_PICTURE_LEVEL = 6, 24, 40
_EDGE_WIDTH = 2


def find_picture(image: Image) -> tuple[slice, slice]:
    """Returns the rows and columns of `image` inside its black bars."""
    top, bottom = _measure_bar(image), _measure_bar(image[::-1])
    rows = slice(top, len(image) - bottom)
    columns = image[rows].swapaxes(0, 1)
    return rows, slice(_measure_bar(columns), len(columns) - _measure_bar(columns[::-1]))


def _measure_bar(lines: Image) -> int:
    """Returns the number of leading black `lines`, or 0 unless they end at a straight edge."""
    level = get_max_value(lines.dtype) / 255
    for index, line in enumerate(lines[: len(lines) * 2 // 5]):
        if line.mean() > _MAX_BAR_MEAN * level or line.max() > _MAX_BAR_LEVEL * level:
            # Bars on the other axis may cover the ends of the line.
            center = slice(len(line) // 4, len(line) - len(line) // 4)
            picture = lines[index + _EDGE_WIDTH, center].max(-1)
            return index if np.quantile(picture, 0.1) > _MIN_PICTURE_LEVEL * level else 0
    return 0
