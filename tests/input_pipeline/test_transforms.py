import dataclasses

import numpy as np
import pytest
from etils import epath

from awr_jax.errors import UserError
from awr_jax.images.rgb import read_rgb
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.transforms import ExampleTransform
from awr_jax.priors.bank import load_bank
from awr_jax.weather.sampling import WeatherConfig

CONFIG = DataConfig(
    crop=16,
    augmentation="paper",
    weather=WeatherConfig(kinds=("haze",), shares=(1.0,), realistic=False),
)


def sample_examples(photos, config, count):
    transform, path = ExampleTransform(config, 768), epath.Path(photos / "0.png")
    return [transform(path, np.random.default_rng(seed)) for seed in range(count)]


def test_paper_augmentation_only_crops_flips_and_rotates(photos):
    windows = np.lib.stride_tricks.sliding_window_view(read_rgb(photos / "0.png"), (16, 16, 3))
    for example in sample_examples(photos, CONFIG, 10):
        target = example.crops[0].target
        variants = [np.rot90(image, k) for image in (target, target[::-1]) for k in range(4)]
        assert any((windows == variant).all((-1, -2, -3)).any() for variant in variants)


def test_selective_target_is_the_input_unless_the_prior_names_its_weather(photos):
    config = dataclasses.replace(CONFIG, priors="bank", selective=True, prior_dropout=0.0)
    names = {prior.weather.tobytes(): name for name, prior in load_bank().ready_made().items()}
    outcomes = {
        ("haze" in name, bool((example.crops[0].target != example.crops[0].degraded).any()))
        for example in sample_examples(photos, config, 200)
        if (name := names.get(example.prior.weather.tobytes())) and not example.prior.global_mask[2]
    }
    assert outcomes == {(True, True), (False, False)}


def test_invalid_fields_are_reported_with_their_values():
    with pytest.raises(UserError, match=r"data\.selective .* got True"):
        DataConfig(selective=True)
    with pytest.raises(UserError, match=r"data\.loss_crops .* got \(512,\)"):
        DataConfig(loss_crops=(512,))
