"""AWR-VIP's Algorithm 1: selects the top-scoring tags, without redundant ones."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from awr_jax.priors.prior import MAX_LOCAL

_MIN_INDEX_DISTANCE = 50


def select_primary_tags(
    scores: Float[np.ndarray, " vocabulary"], is_redundant: Callable[[int, int], bool]
) -> list[int]:
    """Returns vocabulary indices by descending `scores`. A dropped tag cannot drop another."""
    selected: list[int] = []
    for tag in np.argsort(-scores, kind="stable")[:MAX_LOCAL].tolist():
        if not any(is_redundant(tag, other) for other in selected):
            selected.append(tag)
    return selected


def is_near_in_vocabulary(tag: int, other: int) -> bool:
    """Applies the paper's rule. DAPE's vocabulary is nearly sorted, so "rain" drops "railroad"."""
    return abs(tag - other) < _MIN_INDEX_DISTANCE
