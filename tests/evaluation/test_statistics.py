import numpy as np
import pytest
from scipy import stats

from awr_jax.evaluation.runs import Run, group_seeds
from awr_jax.evaluation.statistics import compute_paired_interval, compute_welch_interval

FIRST, SECOND = np.random.default_rng(0).normal(25, 3, (2, 12))


def test_paired_interval_matches_scipy():
    expected = stats.ttest_rel(FIRST, SECOND).confidence_interval()
    assert compute_paired_interval(FIRST - SECOND, np.arange(12)) == pytest.approx(expected)


def test_repeated_scenes_do_not_narrow_paired_interval():
    repeated = compute_paired_interval(np.tile(FIRST - SECOND, 10), np.tile(np.arange(12), 10))
    assert repeated == pytest.approx(compute_paired_interval(FIRST - SECOND, np.arange(12)))


def test_welch_interval_matches_scipy():
    expected = stats.ttest_ind(FIRST[:3], SECOND[:5], equal_var=False).confidence_interval()
    assert compute_welch_interval(FIRST[:3], SECOND[:5]) == pytest.approx(expected)
    assert compute_welch_interval(np.ones(3), np.zeros(3)) == (1, 1)


def test_one_scene_or_one_seed_gives_no_interval():
    assert compute_paired_interval(FIRST, np.zeros(12)) is None
    assert compute_welch_interval(FIRST[:1], SECOND) is None


def create_run(name, seed, *, priors="none", step=8, data="a", **config):
    provenance = {"config": {"seed": seed, "steps": 8, "log_every": 1} | config}
    return Run(name, None, priors, "", provenance | {"step": step, "data_digest": data})


@pytest.mark.parametrize(
    ("other", "names"),
    [
        (create_run("r/1/x", 1), ["r/*/x"]),
        (create_run("r/1/x", 1, log_every=5), ["r/*/x"]),
        (create_run("copy", 0), ["r/0/x", "copy"]),
        (create_run("longer", 1, steps=9), ["r/0/x", "longer"]),
        (create_run("unfinished", 1, step=4), ["r/0/x", "unfinished"]),
        (create_run("other_data", 1, data="b"), ["r/0/x", "other_data"]),
        (create_run("oracle", 1, priors="an oracle"), ["r/0/x", "oracle"]),
        (Run("outputs", None, "none"), ["r/0/x", "outputs"]),
    ],
)
def test_runs_are_grouped_only_if_seed_alone_differs(other, names):
    assert [method.name for method in group_seeds([create_run("r/0/x", 0), other])] == names


def test_method_names_are_unique():
    runs = [
        create_run("a", 0),
        create_run("b", 1),
        create_run("c", 0, steps=9),
        create_run("d", 1, steps=9),
    ]
    assert [method.name for method in group_seeds(runs)] == ["a + b", "c + d"]
