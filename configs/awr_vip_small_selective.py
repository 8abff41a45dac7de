"""Fine-tunes the small AWR-VIP to remove only the weather that its prior names.

It is the last stage of the pretrained weights, and is sized for a CPU. See docs/model-card.md.

awr train --config awr_vip_small_selective --init awr-vip-small --data CLEAN_PHOTOS --workdir run
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip_small

_FREQUENCIES = {
    "rain": 0.27,
    "snow": 0.06,
    "haze": 0.18,
    "lowlight": 0.1,
    "clear": 0.115,
    "rain,haze": 0.075,
    "snow,haze": 0.075,
    "rain,snow": 0.02,
    "rain,lowlight": 0.025,
    "snow,lowlight": 0.02,
    "haze,lowlight": 0.04,
    "rain,snow,haze": 0.005,
    "rain,haze,lowlight": 0.007,
    "snow,haze,lowlight": 0.004,
    "rain,snow,lowlight": 0.002,
    "rain,snow,haze,lowlight": 0.002,
}


def get_config() -> ConfigDict:
    config = awr_vip_small.get_config()
    config.update(steps=1600, seed=4, batch_size=8, ema=0.99)
    config.update(log_every=20, checkpoint_every=200, validate_every=100_000)
    config.data.update(selective=True, prior_dropout=0.17, cache_gigabytes=0.5)
    config.data.weather.update(kinds=tuple(_FREQUENCIES), shares=tuple(_FREQUENCIES.values()))
    config.loss.update(psnr_ceiling=45.0, psnr_ramp=8.0, edges=0.25)
    config.optimizer.update(learning_rate=5e-4, warmup=0.02)
    config.reproducibility.update(deterministic_ops=False, hash_every=4000)
    return config
