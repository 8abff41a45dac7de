"""AWR-VIP's Table 4 at a small scale, for a CPU. Its priors name the true weather type.

awr study awr_vip --config awr_vip_study --data CLEAN_PHOTOS --test PAIRS -o study
"""

from ml_collections import ConfigDict

from awr_jax.configs import quickstart


def get_config() -> ConfigDict:
    config = quickstart.get_config()
    config.update(steps=300, checkpoint_every=10_000)
    config.model.update(
        widths=(16, 32), encoder_blocks=(1,), decoder_blocks=(1,), blur_scalar=False
    )
    config.data.update(crop=48, priors="bank", prior_dropout=0.0)
    return config
