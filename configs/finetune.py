"""A short run at a low learning rate, to fine-tune trained weights on your images.

awr train --config finetune --init awr-vip-small --data PAIRS --workdir runs/finetune
"""

from ml_collections import ConfigDict

from awr_jax.configs import awr_vip_small


def get_config() -> ConfigDict:
    config = awr_vip_small.get_config()
    config.update(steps=500, batch_size=8, log_every=50, checkpoint_every=250, validate_every=250)
    config.data.update(crop=96, validation_share=0.05)
    config.loss.psnr_ramp = 0.0
    config.optimizer.update(learning_rate=1e-3, warmup=0.05)
    return config
