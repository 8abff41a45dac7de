"""The step as a function."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from awr_jax.configs.loading import load_config
from awr_jax.input_pipeline.loader import create_batch_dataset, create_example_dataset
from awr_jax.input_pipeline.transforms import ExampleTransform
from awr_jax.training import sharding
from awr_jax.training.deterministic_step import create_deterministic_step
from awr_jax.training.state import create_train_state
from awr_jax.training.step import apply_gradients, train_step
from tests.training_processes import AWR_VIP, WEATHER_CLEAN, WITHOUT_PRIORS, build_train_argv


def create_config(settings):
    argv = build_train_argv("", "", settings)
    return load_config(argv[2], argv[7:])


def load_first_batch(config, photos):
    transform = ExampleTransform(config.data, config.model.prior.text_width)
    examples = create_example_dataset([tuple(sorted(photos.iterdir()))], transform, 0, 0)
    return next(iter(create_batch_dataset(examples, config.batch_size)))


@pytest.mark.parametrize("settings", [AWR_VIP, WEATHER_CLEAN], ids=["awr_vip", "weather_clean"])
def test_step_lowers_the_branch_of_each_platform(settings, photos):
    config = create_config(settings)
    step = jax.jit(functools.partial(train_step, config, jnp.bfloat16))
    state = jax.eval_shape(lambda: create_train_state(config))
    traced = step.trace(state, load_first_batch(config, photos), [])
    for platform in ("cpu", "cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "bf16" in text and "callback" not in text
        # Depthwise convolutions are shifted sums on a CPU, and grouped convolutions elsewhere.
        group_counts = set(re.findall(r"feature_group_count = (\d+)", text))
        assert bool(group_counts - {"1"}) == (platform != "cpu")


def test_micro_batches_and_shards_match_the_whole_batch(photos):
    settings = AWR_VIP | WITHOUT_PRIORS
    config = create_config(settings)
    batch = jax.device_put(load_first_batch(config, photos), sharding.get_data_sharding())
    state = jax.jit(create_train_state, static_argnums=0)(config)
    # Perturbed, because most gradients are zero at initialization.
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda p: p + rng.normal(0, 0.1, p.shape).astype("f"), jax.device_get(state.params)
    )
    state = jax.device_put(state._replace(params=params), sharding.get_replicated_sharding())

    def jit_step(count):
        split = dataclasses.replace(config, micro_batches=count)
        return jax.jit(functools.partial(train_step, split, jnp.float32))

    expected_state, expected_metrics = jit_step(1)(state, batch, [])
    for step in (
        jit_step(4),
        create_deterministic_step(create_config(settings | {"reproducibility.shards": 8})),
    ):
        stepped, metrics = step(state, batch, [])
        np.testing.assert_allclose(metrics, expected_metrics, rtol=1e-5)
        # Adam's first moment is a tenth of the gradient.
        moments = (
            jax.tree.leaves(result.optimizer[1][0].mu) for result in (stepped, expected_state)
        )
        for actual, expected in zip(*moments, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_the_moving_average_follows_its_definition():
    config = create_config({"ema": 0.3})
    state, expected = create_train_state(config, {"bias": jnp.ones(3)}), np.ones(3)
    step = jax.jit(functools.partial(apply_gradients, config))
    for decay in (1 / 10, 2 / 11, 3 / 12, 0.3, 0.3):
        state, _ = step(state, 0.0, {"bias": jnp.array([1.0, -2.0, 3.0])})
        expected = decay * expected + (1 - decay) * np.asarray(state.params["bias"])
        np.testing.assert_allclose(state.inference_params["bias"], expected, rtol=1e-6)
    assert np.abs(expected - state.params["bias"]).min() > 1e-4


def test_gpus_get_deterministic_ops_unless_they_are_switched_off(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    options = sharding.get_compiler_options(deterministic_ops=True)
    assert options == {"xla_gpu_deterministic_ops": True}
    assert jax.jit(jnp.negative, compiler_options=options)(1) == -1  # XLA refuses unknown names.
    assert not sharding.get_compiler_options(deterministic_ops=False)
