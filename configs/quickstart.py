"""The config of `awr quickstart`: the tiny AWR-VIP on WeatherClean's basic rain, snow and fog."""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip_tiny


def get_config() -> ConfigDict:
    config = awr_vip_tiny.get_config()
    config.data.validation_share = 0.0
    config.loss.update(psnr_ceiling=45.0, psnr_ramp=0.0)  # This weather has no clear examples.
    config.data.weather.update(
        kinds=("rain", "snow", "haze"), shares=(1.0, 1.0, 1.0), realistic=False
    )
    return config
