"""WeatherClean with AWR-VIP's priors plugged in, as in that paper's Table 3.

awr train --config weather_clean_vip --data PAIRS --priors PRIORS --workdir runs/weather_clean_vip
"""

from ml_collections import ConfigDict

from awr_jax.configs import weather_clean


def get_config() -> ConfigDict:
    config = weather_clean.get_config()
    config.model.prior.update(weather=True, tags=True, instruction=True, local=True)
    config.data.priors = "required"
    return config
