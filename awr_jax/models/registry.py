"""The interface that every model shares.

A model maps `(images, prior, extent=None)` to images. Images are NHWC, RGB and float in [0, 1], of
any size; the output has the same size and is not clipped. Its config has `prior`,
`default_tile_size`, `create_model` and `get_training_kwargs`. `backbone.BackboneConfig` provides
all of this for a plain Flax module.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from awr_jax.errors import require
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.backbone import BackboneConfig
from awr_jax.models.weather_clean import WeatherCleanConfig
from awr_jax.priors.prior import unknown_prior

type ModelConfig = AwrVipConfig | WeatherCleanConfig | BackboneConfig
type Network = nn.Module
type Params = dict[str, Any]


def get_compute_dtype() -> Any:
    """Returns bfloat16 on accelerators and float32 on a CPU. Parameters are always float32."""
    return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def init_params(config: ModelConfig, key: jax.Array) -> Params:
    """Returns the initial parameters of the model that `config` describes, drawn from `key`."""
    params: Params = _init_model_params(config.create_model(), config.prior.text_width, key)
    return params


def get_param_shapes(config: ModelConfig) -> Params:
    """Returns the shape and dtype of each parameter of the model that `config` describes."""
    key = jax.eval_shape(jax.random.key, 0)
    shapes: Params = _init_model_params.eval_shape(
        config.create_model(), config.prior.text_width, key
    )
    return shapes


# Cached by the model, because the same config can resolve to edited user code later in a process.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _init_model_params(model: Network, text_width: int, key: jax.Array) -> Params:
    prior = unknown_prior(text_width, batch=(1,))
    variables = model.init(key, jnp.zeros((1, 1, 1, 3)), prior)
    require(
        list(variables) == ["params"],
        f"The only variable collection of a model must be params, got {list(variables)}.",
    )
    return dict(variables["params"])
