"""A small, fast AWR-VIP for any weather, from clean photos alone. See docs/model-card.md.

awr train --config awr_vip_small --data CLEAN_PHOTOS --workdir runs/awr_vip_small
"""

from ml_collections import ConfigDict

from awr_jax.configs.base import base_config
from awr_jax.models.awr_vip import AwrVipConfig


def get_config() -> ConfigDict:
    model = AwrVipConfig(
        widths=(48, 96, 160, 256),
        encoder_blocks=(2, 2, 3),
        middle_blocks=5,
        decoder_blocks=(2, 2, 3),
        stem=2,
        igca_from_level=3,
        gain=True,
    )
    config = base_config(model)
    config.update(steps=10_000, batch_size=32, ema=0.995, log_every=200, checkpoint_every=2000)
    config.data.update(crop=192, priors="bank", prior_dropout=0.6, validation_share=0.0)
    config.loss.update(psnr_ceiling=42.0, psnr_ramp=22.0)
    config.optimizer.update(algorithm="muon", b2=0.99, weight_decay=0.03, clip_norm=10.0)
    config.optimizer.update(learning_rate=3e-3, schedule="linear", final_rate=1e-5, warmup=0.02)
    return config
