"""The locked base config. Its fields and defaults are those of `TrainConfig`."""

import dataclasses

import flax.linen as nn
from ml_collections import ConfigDict

from awr_jax.models.backbone import BackboneConfig
from awr_jax.models.registry import ModelConfig
from awr_jax.training.config import TrainConfig


def base_config(model: ModelConfig | nn.Module) -> ConfigDict:
    """Returns the default config for `model`, which is a model config or a Flax backbone."""
    if isinstance(model, nn.Module):
        model = BackboneConfig.from_module(model)
    return ConfigDict(dataclasses.asdict(TrainConfig(model=model))).lock()


def set_backbone(config: ConfigDict, backbone: nn.Module) -> None:
    """Replaces the model of `config` with the Flax module `backbone`."""
    config.model = base_config(backbone).model
