"""AWR-VIP's Table 4: without the local instructions, and so without IGCA.

awr train --config awr_vip_no_local --data PAIRS --priors PRIORS --workdir runs/awr_vip_no_local
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    config.model.prior.local = False
    return config
