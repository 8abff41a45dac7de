"""Work directories, exports, priors and restore outputs of release 0.1.0 keep working."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from awr_jax.images.rgb import read_rgb
from awr_jax.priors.store import PriorStore
from awr_jax.serialization.weights import load_weights

FIXTURES = Path(__file__).parent / "fixtures" / "format_v1"
RELEASED_PRETRAINED_DIGEST = "cbd3c41aa0ac5fc8c6bc68cf17427f293b36820b63ded15414d7ccec90cc95f1"
TRAIN_FLAGS = (
    *("--config", "smoke", "--data", "pairs", "--priors", "priors", "--workdir", "workdir"),
    *("--config.model.prior.hidden_width=2", "--config.data.crop=16"),
    *("--config.keep_checkpoints=1", "--config.data.validation_share=0"),
    "--config.optimizer.learning_rate=0.02",
)
RESTORE_CASES = {
    "restored": ("--weights", "export", "--priors", "priors"),
    "restored_without_priors": ("--weights", "export"),
    "restored_weather_clean": ("--weights", "export_weather_clean"),
}


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_v1"))


def read_losses(path):
    return [json.loads(line)["loss"] for line in Path(path).read_text().splitlines()]


def test_interrupted_run_resumes_with_the_losses_of_the_release(awr):
    code, output = awr("train", *TRAIN_FLAGS)
    assert code == 0, output
    assert "Resuming from step 1" in output
    expected = read_losses("uninterrupted_metrics.jsonl")
    assert read_losses("workdir/metrics.jsonl") == pytest.approx(expected, rel=1e-3)


def test_work_directory_exports(awr):
    code, output = awr("export", "workdir", "-o", "new_export", "--compact")
    assert code == 0, output
    assert "step 1 of 8" in output


def test_priors_open_with_every_record():
    store = PriorStore("priors")
    assert len(store.keys()) == 3
    assert np.linalg.norm(store.get("pairs/input/0.png").weather) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("name", RESTORE_CASES)
def test_restored_pixels_are_within_one_level_of_the_release(awr, name):
    code, output = awr("restore", "pairs/input", "-o", "actual", *RESTORE_CASES[name])
    assert code == 0, output
    for index in range(3):
        degraded, expected, actual = (
            read_rgb(f"{directory}/{index}.png").astype(int)
            for directory in ("pairs/input", name, "actual")
        )
        assert np.abs(expected - degraded).max() > 5
        assert np.abs(actual - expected).max() <= 1


@pytest.mark.parametrize("name", RESTORE_CASES)
def test_outputs_of_the_release_are_skipped(awr, name):
    code, output = awr("restore", "pairs/input", "-o", name, *RESTORE_CASES[name])
    assert code == 0, output
    assert "Skipped 3" in output


def test_fine_tunes_of_the_release_can_identify_the_pretrained_weights():
    weights = load_weights()
    assert RELEASED_PRETRAINED_DIGEST in (weights.network_digest, weights.provenance["init"])
