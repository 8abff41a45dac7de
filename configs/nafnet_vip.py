"""AWR-VIP's Table 3: NAFNet with AWR-VIP's priors.

awr train --config nafnet_vip --data PAIRS --priors PRIORS --workdir runs/nafnet_vip
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip
from awr_jax.configs.base import set_backbone
from awr_jax.models.conditioning import PriorConfig
from awr_jax.models.nafnet import NafNet


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    set_backbone(config, NafNet(prior_config=PriorConfig()))
    return config
