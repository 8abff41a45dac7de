"""A small WeatherClean that trains in minutes on a CPU, with the three-term loss on small crops.

awr train --config weather_clean_tiny --data PAIRS --workdir runs/weather_clean_tiny
"""

from ml_collections import ConfigDict

from awr_jax.configs import weather_clean


def get_config() -> ConfigDict:
    config = weather_clean.get_config()
    config.update(epochs=0, steps=300, batch_size=4, checkpoint_every=100, validate_every=100)
    config.model.update(
        widths=(48, 48, 64, 64),
        heads=(1, 1, 2, 2),
        blocks=1,
        decoder_blocks=1,
        decoder_heads=2,
        queries=8,
    )
    config.data.update(crop=64, loss_crops=(32, 16), augmentation="scenes")
    config.optimizer.update(
        learning_rate=2e-3, schedule="cosine", halvings=(), warmup=0.05, b2=0.99, clip_norm=1.0
    )
    return config
