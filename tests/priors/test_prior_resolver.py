import argparse
import dataclasses
import subprocess
import sys

import numpy as np
import pytest

from awr_jax.cli import prior_flags
from awr_jax.errors import UserError
from awr_jax.images.rgb import read_rgb
from awr_jax.priors.description import Description
from awr_jax.priors.store import PriorStore
from awr_jax.priors_export.text_encoder import TextEncoder
from awr_jax.serialization.weights import Weights

WEATHER_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
from awr_jax.prior_resolver import PriorResolver
from awr_jax.priors.bank import load_bank
from awr_jax.priors.description import Description
from awr_jax.serialization.weights import Weights
weights = Weights(None, {}, load_bank().text_encoder, load_bank().ready_made())
print(PriorResolver(weights, Description("rain")).prior_for("any.png").global_mask)
PriorResolver(weights, Description(instruction="derain"))
"""


@pytest.fixture(scope="module")
def encoder(tiny_clip):
    return TextEncoder(tiny_clip)


@pytest.fixture(scope="module")
def weights(encoder):
    haze = Description("haze", instruction="remove the fog", local_instructions=("sky", "road"))
    return Weights(None, {}, encoder.name, {"haze": encoder.prior(haze)})


def create_resolver(weights, *flags):
    parser = argparse.ArgumentParser()
    prior_flags.add_arguments(parser)
    return prior_flags.create_prior_resolver(parser.parse_args(map(str, flags)), weights)


def test_no_flags_give_no_prior(weights):
    assert create_resolver(weights).prior_for("any.png") is None


def test_weather_gives_the_ready_made_prior_and_text_replace_its_parts(weights, encoder):
    np.testing.assert_equal(
        create_resolver(weights, "--weather", "Fog").prior_for(""), weights.priors["haze"]
    )
    resolver = create_resolver(
        weights, "--weather", "haze", "--tags", "car,, sky", "--local-instruction", "x"
    )
    expected = Description("haze", {}, ("car", "sky"), "remove the fog", ("x",))
    np.testing.assert_equal(resolver.prior_for(""), encoder.prior(expected))


def test_text_alone_leave_the_rest_unknown(weights):
    prior = create_resolver(weights, "--instruction", "less rain").prior_for("")
    assert prior.global_mask.tolist() == [False, False, True] and not prior.local_mask.any()


def test_a_flag_replaces_only_its_part_of_a_stored_prior(weights, encoder, exported, photos):
    photo = photos / "0.png"
    stored = PriorStore(exported).get(photo)
    np.testing.assert_equal(create_resolver(weights, "--priors", exported).prior_for(photo), stored)
    np.testing.assert_equal(
        create_resolver(weights, "--priors", exported, "--weather", "haze").prior_for(photo),
        stored._replace(weather=weights.priors["haze"].weather),
    )
    np.testing.assert_equal(
        create_resolver(weights, "--priors", exported, "--tags", "wires").prior_for(photo),
        stored._replace(tags=encoder.encode(["wires"])[0]),
    )


def test_auto_priors_equal_exported_ones(weights, exported, photos, tiny_config):
    photo, flags = photos / "2.png", ("--priors-config", tiny_config, "--weather", "haze")
    expected = PriorStore(exported).get(photo)._replace(weather=weights.priors["haze"].weather)
    resolver = create_resolver(weights, "--auto-priors", *flags)
    np.testing.assert_equal(resolver.prior_for(photo), expected)
    np.testing.assert_equal(resolver.prior_for_pixels(read_rgb(photo)), expected)


def test_invalid_arguments_are_reported(weights, exported):
    with pytest.raises(UserError, match="at most 8"):
        create_resolver(weights, *["--local-instruction", "x"] * 9)
    with pytest.raises(UserError, match="only with --auto-priors"):
        create_resolver(weights, "--vlm", "some/model")
    with pytest.raises(UserError, match="trained without priors"):
        create_resolver(Weights(None, {}), "--instruction", "derain")
    with pytest.raises(UserError, match="trained with other/model"):
        create_resolver(Weights(None, {}, "other/model"), "--priors", exported)
    with pytest.raises(UserError, match="image files only"):
        create_resolver(weights, "--priors", exported).prior_for_pixels(
            np.zeros((8, 8, 3), np.uint8)
        )


def test_weather_needs_no_pytorch_and_text_say_what_to_install():
    run = subprocess.run(
        [sys.executable, "-c", WEATHER_WITHOUT_TORCH], capture_output=True, text=True
    )
    assert run.stdout == "[ True False  True]\n"
    assert "UserError" in run.stderr and "awr-jax[priors]" in run.stderr


@pytest.mark.parametrize(("instruction", "weather"), [("defog it", "rain"), ("fix it", "haze")])
def test_selective_weights_read_an_instruction_without_pytorch(
    weights, monkeypatch, instruction, weather
):
    selective = dataclasses.replace(weights, provenance={"config": {"data": {"selective": True}}})
    monkeypatch.delattr("awr_jax.prior_resolver.require_priors_extra")
    resolver = create_resolver(selective, "--weather", weather, "--instruction", instruction)
    np.testing.assert_equal(resolver.prior_for(""), weights.priors["haze"])
