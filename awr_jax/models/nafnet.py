"""NAFNet (Chen et al., "Simple Baselines for Image Restoration", 2022), as a plain backbone."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from awr_jax.kernels.convolution import pixel_shuffle, pixel_unshuffle
from awr_jax.models.awr_vip import WeatherBlock, check_unet_sizes
from awr_jax.models.conditioning import NO_PRIOR, PriorConfig, PriorProjection
from awr_jax.models.layers import Conv, Dense, scan_blocks
from awr_jax.models.padding import Features, Images, Validity
from awr_jax.priors.prior import Prior


class NafNet(nn.Module):
    """A UNet with additive skips. The defaults are the published 17.1M-parameter model.

    Without priors, `WeatherBlock` is NAFNet's block. `prior_config` modulates its LayerNorms and
    adds IGCA, which gives the row "NAFNet *" of AWR-VIP's Table 3.
    """

    widths: tuple[int, ...] = (32, 64, 128, 256, 512)  # Finest first; the last is the middle's.
    encoder_blocks: tuple[int, ...] = (1, 1, 1, 28)
    middle_blocks: int = 1
    decoder_blocks: tuple[int, ...] = (1, 1, 1, 1)  # Finest first.
    prior_config: PriorConfig = NO_PRIOR
    dtype: Any = jnp.float32

    default_tile_size = 1280

    def __post_init__(self) -> None:
        check_unet_sizes(self.widths, self.encoder_blocks, self.middle_blocks, self.decoder_blocks)
        super().__post_init__()

    @property
    def size_multiple(self) -> int:
        return 1 << len(self.encoder_blocks)

    @nn.compact
    def __call__(self, images: Images, prior: Prior, valid: Validity) -> Images:
        guidance = PriorProjection(self.prior_config, name="prior")(prior)

        def apply_blocks(x: Features, count: int, name: str) -> Features:
            y: Features = scan_blocks(WeatherBlock, count)(name=name)(x, guidance, valid)[0]
            return y

        x = Conv(self.widths[0], name="stem")(images.astype(self.dtype), valid)
        skips = []
        for level, count in enumerate(self.encoder_blocks):
            skips.append(apply_blocks(x, count, f"encoder_{level}"))
            # A 2×2 convolution with stride 2.
            x = Dense(self.widths[level + 1], name=f"down_{level}")(pixel_unshuffle(skips[-1], 2))
        x = apply_blocks(x, self.middle_blocks, "middle")
        for level, count in reversed(list(enumerate(self.decoder_blocks))):
            x = Dense(4 * self.widths[level], use_bias=False, name=f"up_{level}")(x)
            x = apply_blocks(pixel_shuffle(x, 2) + skips[level], count, f"decoder_{level}")
        return images + Conv(3, kernel_init=nn.initializers.zeros, name="head")(x, valid)
