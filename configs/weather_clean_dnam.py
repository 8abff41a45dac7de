"""WeatherClean's Table 1: with DNAM, but without the multi-scale crop loss.

awr train --config weather_clean_dnam --data PAIRS --workdir runs/weather_clean_dnam
"""

from ml_collections import ConfigDict

from awr_jax.configs import weather_clean


def get_config() -> ConfigDict:
    config = weather_clean.get_config()
    config.data.loss_crops = ()
    return config
