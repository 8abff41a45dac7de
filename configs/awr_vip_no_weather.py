"""AWR-VIP's Table 4: without the weather type.

awr train --config awr_vip_no_weather --data PAIRS --priors PRIORS --workdir runs/awr_vip_no_weather
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    config.model.prior.weather = False
    return config
