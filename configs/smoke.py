"""Seconds of training, to check that everything runs. It needs no priors and no download.

awr train --config smoke --data PAIRS --workdir runs/smoke
"""

from ml_collections import ConfigDict

from awr_jax.configs.base import base_config
from awr_jax.models.awr_vip import AwrVipConfig


def get_config() -> ConfigDict:
    model = AwrVipConfig(
        widths=(8, 16), encoder_blocks=(1,), middle_blocks=1, decoder_blocks=(1,), igca_from_level=1
    )
    config = base_config(model)
    config.update(steps=8, batch_size=8, log_every=1, checkpoint_every=4)
    config.data.crop = 32
    return config
