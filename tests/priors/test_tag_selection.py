"""Algorithm 1 on cases derived from the paper's pseudocode."""

import numpy as np
import pytest

from awr_jax.priors_export.tag_selection import is_near_in_vocabulary, select_primary_tags


@pytest.mark.parametrize(
    ("ranked", "expected"),
    [
        # 149 and 51 are 49 from 100. 150 and 50 are 50 from it, and the test is strict.
        ([100, 149, 51, 150, 50, 101, 102, 103], [100, 150, 50]),
        # 100 drops 140, which then cannot drop 180. 180 drops 220, and 260 stays.
        ([100, 140, 180, 220, 260, 300, 340, 380], [100, 180, 260, 340]),
        # The top 8 are selected first: the ninth does not replace a dropped tag.
        ([0, 1, 2, 3, 4, 5, 6, 7, 900], [0]),
        # The higher score takes precedence at any index, and determines the order.
        ([730, 700, 10, 400, 0, 420, 999, 950], [730, 10, 400, 999]),
        ([800, 700, 600, 500, 400, 300, 200, 100, 0], [800, 700, 600, 500, 400, 300, 200, 100]),
    ],
)
def test_paper_rule_drops_nearby_indices(ranked, expected):
    scores = np.zeros(1000)
    scores[ranked] = np.linspace(0.9, 0.1, len(ranked))
    assert select_primary_tags(scores, is_near_in_vocabulary) == expected


def test_ties_prefer_the_lower_index():
    assert select_primary_tags(np.array([0.2, 0.5, 0.5]), lambda *_: False) == [1, 2, 0]
