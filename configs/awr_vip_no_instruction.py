"""AWR-VIP's Table 4: without the global instruction.

awr train --config awr_vip_no_instruction --data PAIRS --priors PRIORS --workdir runs/no_instruction
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    config.model.prior.instruction = False
    return config
