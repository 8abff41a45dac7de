import dataclasses
import os
from pathlib import Path

import jax
import numpy as np
import pytest
import skimage.data

from awr_jax.cli import main
from awr_jax.images.rgb import write_rgb
from awr_jax.priors.bank import load_bank
from awr_jax.serialization.export import export_weights
from awr_jax.serialization.weights import load_weights

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"


def pytest_configure(config):
    # One compilation cache for all tests and their subprocesses, separate from the user's.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".jax_cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    # JAX read the environment when this module imported it.
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip("the public sample images are not beside this checkout")
    return SHARED_DATA


@pytest.fixture
def awr(capsys):
    """Returns a function that runs a command in this process and returns (exit code, output)."""

    def run_command(*arguments):
        code = main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return code, captured.out + captured.err

    return run_command


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Six small clean photos. This and the following session fixtures are read-only."""
    directory, photo = tmp_path_factory.mktemp("photos"), skimage.data.astronaut()[::2, ::2]
    for index in range(6):
        top, left = index // 3 * 100, index % 3 * 80
        write_rgb(directory / f"{index}.png", np.array(photo[top : top + 48, left : left + 56]))
    return directory


@pytest.fixture(scope="session")
def pairs(photos, tmp_path_factory):
    """The photos with synthetic haze, in `input` and `target`."""
    directory = tmp_path_factory.mktemp("pairs")
    assert main(["synth", str(photos), "-o", str(directory), "--weather", "haze", "--basic"]) == 0
    return directory / "haze"


@pytest.fixture(scope="session")
def workdir(pairs, tmp_path_factory):
    """A finished run of the smoke config."""
    directory = tmp_path_factory.mktemp("run")
    assert (
        main(["train", "--config", "smoke", "--data", str(pairs), "--workdir", str(directory)]) == 0
    )
    return directory


@pytest.fixture(scope="session")
def export(workdir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    assert main(["export", str(workdir), "-o", str(directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def guided(workdir, tmp_path_factory):
    """Three exports, labeled as seeds 0 to 2 of one config, whose outputs depend on the prior."""
    directory, weights, bank = tmp_path_factory.mktemp("guided"), load_weights(workdir), load_bank()
    for seed in range(3):
        rng = np.random.default_rng(seed)
        perturbed = dataclasses.replace(
            weights,
            params=jax.tree.map(
                lambda x, rng=rng: x + rng.normal(0, 0.05, x.shape), weights.params
            ),
            text_encoder=bank.text_encoder,
            priors=bank.ready_made(),
            provenance={
                **weights.provenance,
                "config": weights.provenance["config"] | {"seed": seed},
            },
        )
        export_weights(perturbed, directory / f"seed-{seed}", compact=True)
    return sorted(directory.iterdir())
