"""WeatherClean as in the paper.

awr train --config weather_clean --data PAIRS --workdir runs/weather_clean
"""

from ml_collections import ConfigDict

from awr_jax.configs.base import base_config
from awr_jax.models.weather_clean import WeatherCleanConfig


def get_config() -> ConfigDict:
    config = base_config(WeatherCleanConfig(dnam_activation=True))
    config.epochs = 500
    config.data.augmentation = "paper"
    config.data.loss_crops = (128, 64)
    config.data.weather.kinds = ("rain", "snow", "haze")
    config.data.weather.shares = (1.0, 1.0, 1.0)
    config.data.weather.realistic = False
    config.loss.update(psnr=0.0, smooth_l1=1.0, perceptual=0.04)
    config.optimizer.update(learning_rate=2e-4, schedule="halving", halvings=(100 / 500, 150 / 500))
    return config
