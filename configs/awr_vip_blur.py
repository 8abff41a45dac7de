"""AWR-VIP's section 4.6: the blur scalar joins the global prior.

awr train --config awr_vip_blur --data PAIRS --priors PRIORS --workdir runs/awr_vip_blur
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip


def get_config() -> ConfigDict:
    config = awr_vip.get_config()
    config.model.blur_scalar = True
    return config
