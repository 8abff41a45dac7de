"""AWR-VIP's Table 4: the baseline, with neither the global nor the local prior.

awr train --config awr_vip_baseline --data PAIRS --workdir runs/awr_vip_baseline
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    config.model.prior.update(weather=False, tags=False, instruction=False, local=False)
    config.data.priors = "optional"
    return config
