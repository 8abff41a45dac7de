"""WeatherClean's Table 1: the baseline, with neither DNAM nor the multi-scale crop loss.

awr train --config weather_clean_baseline --data PAIRS --workdir runs/weather_clean_baseline
"""

from ml_collections import ConfigDict

from awr_jax.configs import weather_clean_dnam


def get_config() -> ConfigDict:
    config = weather_clean_dnam.get_config()
    config.model.dnam = False
    return config
