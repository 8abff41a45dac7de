"""AWR-VIP with `kernels="fused"`, against its plain blocks."""

import dataclasses
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from awr_jax.errors import UserError
from awr_jax.kernels.attention import cudnn_attention, dot_product_attention
from awr_jax.kernels.selection import select_kernels
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.conditioning import NO_PRIOR, PriorConfig
from awr_jax.models.layers import GIVEN_STATISTICS, HISTORY, STATISTICS
from awr_jax.models.weather_clean import WeatherCleanConfig
from benchmarks.inputs import random_images, random_params, random_prior
from tests.assertions import assert_close, quick_jit

# No kernel supports these widths, so the same tile functions run on whole arrays, in float32.
CONFIG = AwrVipConfig(
    widths=(24, 8),
    encoder_blocks=(1,),
    middle_blocks=2,
    decoder_blocks=(1,),
    prior=PriorConfig(text_width=8, hidden_width=8),
    igca_from_level=1,
)
INPUTS = random_images(2, 6, 10), random_prior(2, 8), np.array([(6, 10), (3, 5)])


def test_gradients_and_statistics_match_the_plain_blocks():
    def differentiate(kernels):
        def compute_loss(params):
            model = CONFIG.create_model(kernels=kernels)
            restored, state = model.apply({"params": params}, *INPUTS, mutable=STATISTICS)
            return jnp.sin(restored).sum(), (restored, state)

        return quick_jit(jax.grad(compute_loss, has_aux=True))(params)

    params = random_params(CONFIG.create_model(), *INPUTS)
    assert_close(differentiate("fused"), differentiate("xla"), 1e-4)


@pytest.mark.parametrize(("collection", "prior"), [(GIVEN_STATISTICS, None), (HISTORY, NO_PRIOR)])
def test_given_statistics_and_history_are_used(collection, prior):
    config, inputs = dataclasses.replace(CONFIG, prior=prior or CONFIG.prior), INPUTS[:2]
    plain, fused = (config.create_model(kernels=kernels) for kernels in ("xla", "fused"))
    variables = {"params": random_params(plain, *inputs)}
    _, state = jax.eval_shape(lambda: plain.apply(variables, *inputs, mutable=STATISTICS))

    def create_statistic(shape):
        value = np.float32(np.sin(np.arange(shape.size))).reshape(shape.shape)
        return (value, np.full_like(value, 0.5)) if collection == HISTORY else value

    variables[collection] = jax.tree.map(create_statistic, state[STATISTICS])
    assert_close(*(quick_jit(model.apply)(variables, *inputs) for model in (fused, plain)), 1e-4)


LOWER_STEP = """
import functools, sys
import jax, jax.numpy as jnp, numpy as np
from awr_jax.training import sharding
from awr_jax.training.state import create_train_state
from awr_jax.training.step import train_step
from benchmarks.workloads import Workload

average = sharding.average_over_shards(lambda scale, x: scale * x.max(), batch_index=1)
assert jax.jit(average)(10.0, np.arange(4.0)) == 10 * (1 + 3) / 2
workload = Workload("awr_vip", "train", ((4, 256, 256),), "fused")
state = jax.eval_shape(functools.partial(create_train_state, workload.config))
batch = jax.device_put(workload.create_batch(), sharding.get_data_sharding())
step = jax.jit(functools.partial(train_step, workload.config, jnp.bfloat16))
print(step.trace(state, batch, []).lower(lowering_platforms=("cuda",)).as_text())
"""


def test_training_step_lowers_for_cuda_under_a_data_mesh(pytestconfig):
    process = subprocess.run(
        [sys.executable, "-c", LOWER_STEP],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    shapes = re.findall(r"@mosaic_gpu.* : \(tensor<(\d+)x(\d+)x", process.stdout)
    assert set(shapes) == {("2", str(256 >> level)) for level in range(5)}


def test_weather_clean_uses_cudnn_attention_only_when_fused():
    config = WeatherCleanConfig()
    assert config.create_model(kernels="fused").attention_fn is cudnn_attention
    assert config.create_model().attention_fn is dot_product_attention


@pytest.mark.parametrize(("capability", "expected"), [("9.0", "fused"), ("8.0", "xla")])
def test_fused_kernels_are_selected_only_on_hopper(monkeypatch, capability, expected):
    device = type("Device", (), {"compute_capability": capability, "device_kind": "GPU"})
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert (select_kernels("fused"), select_kernels("xla")) == (expected, "xla")
    with pytest.raises(UserError, match="kernels must be xla or fused, got 'triton'"):
        select_kernels("triton")
