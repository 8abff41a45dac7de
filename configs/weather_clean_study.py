"""WeatherClean's Table 1 at a small scale, for a CPU. It omits the perceptual loss.

awr study weather_clean --config weather_clean_study --data CLEAN_PHOTOS --test PAIRS -o study
"""

from ml_collections import ConfigDict

from awr_jax.configs import weather_clean_tiny


def get_config() -> ConfigDict:
    config = weather_clean_tiny.get_config()
    config.update(checkpoint_every=10_000)
    config.model.dnam_activation = False  # As measured in docs/studies.md.
    config.data.validation_share = 0.0
    config.loss.perceptual = 0.0
    return config
