"""AWR-VIP's Table 3: NAFNet without priors, with the data and hyperparameters of `awr_vip`.

awr train --config nafnet --data PAIRS --workdir runs/nafnet
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip
from awr_jax.configs.base import set_backbone
from awr_jax.models.nafnet import NafNet


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    set_backbone(config, NafNet())
    config.data.priors = "optional"
    return config
