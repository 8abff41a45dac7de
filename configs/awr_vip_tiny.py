"""A small AWR-VIP that trains in minutes on a CPU.

awr train --config awr_vip_tiny --data PAIRS --workdir runs/awr_vip_tiny
"""

from ml_collections import ConfigDict

from awr_jax.configs.base import base_config
from awr_jax.models.awr_vip import AwrVipConfig


def get_config() -> ConfigDict:
    model = AwrVipConfig(
        widths=(24, 48, 64),
        encoder_blocks=(1, 1),
        middle_blocks=2,
        decoder_blocks=(1, 1),
        stem=2,
        igca_from_level=1,
        gain=True,
        blur_scalar=True,
    )
    config = base_config(model)
    config.update(steps=600, checkpoint_every=300, validate_every=300)
    config.data.crop = 64
    # With a higher ceiling, examples without weather keep a short run at the identity function.
    config.loss.update(psnr_ceiling=25.0, psnr_ramp=20.0)
    config.optimizer.update(
        algorithm="muon", learning_rate=8e-3, warmup=0.03, b2=0.99, clip_norm=10.0
    )
    return config
