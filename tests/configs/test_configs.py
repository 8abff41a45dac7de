import dataclasses
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import skimage.data

from awr_jax.config_parsing import from_dict
from awr_jax.configs.loading import list_config_names, load_config
from awr_jax.errors import UserError
from awr_jax.losses import LossConfig, restoration_loss
from awr_jax.training.config import TrainConfig
from awr_jax.training.optimizer import OptimizerConfig, get_learning_rate


@pytest.mark.parametrize("name", list_config_names())
def test_every_config_builds_and_accepts_any_step_count(name):
    config = load_config(name, ["--config.steps=3"])
    assert isinstance(config, TrainConfig)
    assert config.resolve_epochs(1000).steps == 3
    assert all(get_learning_rate(config.optimizer, 3, step) > 0 for step in range(3))


def test_flag_values_are_parsed_as_the_field_type():
    flags = [
        "--config.steps=1e3",
        "--config.model.gain",
        "true",
        "--config.data.loss_crops=16",
        "--config.ema=0",
    ]
    config = load_config("smoke", flags)
    assert (config.steps, config.model.gain, config.data.loss_crops) == (1000, True, (16,))
    assert (type(config.steps), type(config.ema)) == (int, float)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.stpes=3", "no field stpes. Did you mean steps"),
        ("--config.steps=many", "steps takes a value like 8"),
        ("--config.steps=2.5", "steps takes a value like 8"),
        ("--config.model.gain=7", "gain takes a value like False"),
        ("--config.model.widths=(8.5,16)", "widths takes a value like"),
        ("--config.batch_size=0", "batch_size must be"),
        ("--config.model.widths=8,16,32", "model.widths"),
        ("--config.loss.psnr=-1", "loss.psnr=-1.0"),
        ("--config.loss.psnr=0", "at least one > 0"),
        ("--config.loss.custom=charbonnier", "MODULE:NAME, got 'charbonnier'"),
        ("--config.loss.custom=absent:loss", "'absent:loss' is not loaded"),
        ("--config.model.name=unet", "got 'unet'"),
        ("--steps=3", "--config.FIELD=VALUE"),
    ],
)
def test_invalid_flag_is_reported(flag, message):
    with pytest.raises(UserError, match=message):
        load_config("smoke", [flag])


def test_config_file_cannot_add_fields(tmp_path):
    file = tmp_path / "experiment.py"
    source = """
from awr_jax.configs import smoke
def get_config():
    config = smoke.get_config()
    config.{} = 5
    return config
"""
    file.write_text(source.format("steps"))
    assert load_config(str(file)).steps == 5
    file.write_text(source.format("stpes"))
    with pytest.raises(UserError, match="stpes"):
        load_config(str(file))


@pytest.mark.parametrize("name", ["awr_vip", "awr_vip_baseline", "weather_clean_dnam"])
def test_resumed_run_keeps_the_values_of_release_0_1_0(name):
    config = load_config(name)
    stored = dataclasses.asdict(config)
    assert config.data.augmentation == "paper"
    assert load_config(name, resumed_config=stored) == config

    del stored["data"]["augmentation"]
    stored["model"].pop("dnam_activation", None)
    resumed = load_config(name, resumed_config=stored)
    assert resumed == from_dict(TrainConfig, stored)
    assert resumed.data.augmentation == "scenes"
    assert load_config(name, resumed_config=dataclasses.asdict(resumed)) == resumed
    flags = ["--config.data.augmentation=paper"]
    assert load_config(name, flags, resumed_config=stored).data.augmentation == "paper"


def test_learning_rate_schedules_match_the_papers():
    cosine = load_config("awr_vip")
    learning_rates = [
        float(get_learning_rate(cosine.optimizer, cosine.steps, step))
        for step in (0, 100_000, 200_000)
    ]
    assert learning_rates == pytest.approx([1e-3, 5.0005e-4, 1e-7], rel=1e-4)

    halving = load_config("weather_clean").resolve_epochs(80)
    assert halving.steps == 5000
    learning_rates = [
        float(get_learning_rate(halving.optimizer, 5000, 10 * epoch))
        for epoch in (99, 100, 149, 150, 499)
    ]
    assert learning_rates == pytest.approx([2e-4, 1e-4, 1e-4, 5e-5, 5e-5])


def test_warmup_is_a_fraction_of_the_run():
    config = OptimizerConfig(learning_rate=1.0, schedule="halving", warmup=0.1)
    learning_rates = [float(get_learning_rate(config, 40, step)) for step in range(5)]
    assert learning_rates == pytest.approx([0.25, 0.5, 0.75, 1, 1])


def train_dehazing_coefficient(loss_config, clear_fraction, step_count=100):
    """Trains a one-parameter model from 0, the identity, toward 1, which removes the haze exactly.

    Like an untrained network, it applies the same correction to clear and hazy examples.
    """
    target = np.stack([skimage.data.coffee()[::40, ::40] / np.float32(255)] * 2)
    degraded = np.stack([target[0], 0.6 * target[1] + 0.3])
    correction = (degraded - 0.3) / 0.6 - degraded
    optimizer = optax.adam(0.01)

    def compute_loss(coefficient, progress):
        restored = degraded + coefficient * correction
        losses = restoration_loss(loss_config, [], restored, target, progress=progress)
        return losses @ jnp.array([clear_fraction, 1 - clear_fraction])

    def update_coefficient(carry, progress):
        coefficient, state = carry
        update, state = optimizer.update(jax.grad(compute_loss)(coefficient, progress), state)
        return (coefficient + update, state), None

    initial = (jnp.zeros(()), optimizer.init(jnp.zeros(())))
    (coefficient, _), _ = jax.lax.scan(update_coefficient, initial, jnp.linspace(0, 1, step_count))
    return float(coefficient)


def test_training_from_scratch_escapes_the_identity_despite_clear_examples():
    cases = set()
    for name in set(list_config_names()) - {"smoke"}:
        is_fine_tuning = "--init" in importlib.import_module(f"awr_jax.configs.{name}").__doc__
        config = load_config(name)
        fractions = dict(zip(config.data.weather.kinds, config.data.weather.shares, strict=True))
        if "clear" in fractions and not is_fine_tuning:
            cases.add((config.loss, fractions["clear"] / sum(fractions.values())))
    assert cases
    for loss_config, clear_fraction in cases:
        assert train_dehazing_coefficient(loss_config, clear_fraction) > 0.5, loss_config
    # The control: without a low initial `psnr_ceiling`, training stays at the identity.
    assert train_dehazing_coefficient(LossConfig(psnr_ceiling=42.0), clear_fraction) < 0.1
