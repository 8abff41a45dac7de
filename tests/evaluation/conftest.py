import json
import shutil

import numpy as np
import pytest

from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.priors import tfrecord
from awr_jax.priors.bank import load_bank
from awr_jax.priors.description import Description
from awr_jax.priors.record import Key, Record, serialize_record
from awr_jax.priors.store import FORMAT_VERSION, MANIFEST, PriorStore, hash_manifest
from awr_jax.storage import hash_file, write_json


@pytest.fixture
def evaluate(awr, tmp_path):
    """Runs `awr eval`, and returns its JSON and what it printed."""

    def run(*arguments):
        code, printed = awr("eval", *arguments, "--json", tmp_path / "scores.json", "--overwrite")
        assert code == 0, printed
        return json.loads((tmp_path / "scores.json").read_text()), printed

    return run


@pytest.fixture
def pairs_copy(pairs, tmp_path):
    """A copy of `pairs` that a test may modify."""
    return shutil.copytree(pairs, tmp_path / "haze")


@pytest.fixture(scope="session")
def halfway(pairs, tmp_path_factory):
    """Another tool's outputs: the mean of each input and its target, which gains 6 dB."""
    directory = tmp_path_factory.mktemp("halfway")
    for file in (pairs / "input").iterdir():
        images = [read_rgb(file), read_rgb(pairs / "target" / file.name)]
        write_rgb(directory / file.name, np.mean(images, axis=0).round().astype(np.uint8))
    return directory


@pytest.fixture(scope="session")
def store(pairs, tmp_path_factory):
    """Priors for the pairs' inputs, as `awr priors` stores them, but drawn from the bank."""
    directory, bank = tmp_path_factory.mktemp("store"), load_bank()
    manifest = {
        "format_version": FORMAT_VERSION,
        "width": bank.width,
        "settings": {"text_encoder": bank.text_encoder},
    }
    write_json(directory / MANIFEST, manifest)
    with (directory / "priors-0.tfrecord").open("wb") as records:
        for index, file in enumerate(sorted((pairs / "input").iterdir())):
            description = Description("haze", tags=("sky",), instruction=f"<b>keep</b> {index}")
            prior = bank.draw(np.random.default_rng(index), ("haze",))
            key = Key(hash_file(file), "")
            record = Record(key, file.name, hash_manifest(manifest), description, prior)
            records.write(tfrecord.frame_record(serialize_record(record)))
    return PriorStore(directory)
