"""AWR-VIP as in the paper. The base has its hyperparameters: Adam, 1e-3 to 1e-7, 200k steps.

awr train --config awr_vip --data PAIRS --priors PRIORS --workdir runs/awr_vip
"""

from ml_collections import ConfigDict

from awr_jax.configs.base import base_config
from awr_jax.models.awr_vip import AwrVipConfig


def get_config() -> ConfigDict:
    config = base_config(AwrVipConfig())
    config.data.augmentation = "paper"
    config.data.priors = "required"
    config.data.prior_dropout = 0.0
    config.data.weather.kinds = ("rain", "snow", "haze")
    config.data.weather.shares = (1.0, 1.0, 1.0)
    return config
