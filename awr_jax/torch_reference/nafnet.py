"""NAFNet in PyTorch."""

import itertools

from torch import Tensor, nn

from awr_jax.models import nafnet
from awr_jax.priors.prior import Prior
from awr_jax.torch_reference.awr_vip import WeatherBlock
from awr_jax.torch_reference.conditioning import PriorProjection
from awr_jax.torch_reference.layers import (
    BlockSequence,
    Conv,
    crop_to_input,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
)


class NafNet(nn.Module):
    def __init__(self, config: nafnet.NafNet) -> None:
        super().__init__()
        self.level_count = len(config.encoder_blocks)
        self.prior = PriorProjection(config.prior_config)
        self.stem = Conv(3, config.widths[0])
        for level, (width, next_width) in enumerate(itertools.pairwise(config.widths)):
            self._add_blocks(f"encoder_{level}", width, config.encoder_blocks[level])
            self.add_module(f"down_{level}", nn.Linear(4 * width, next_width))
            self.add_module(f"up_{level}", nn.Linear(next_width, 4 * width, bias=False))
            self._add_blocks(f"decoder_{level}", width, config.decoder_blocks[level])
        self._add_blocks("middle", config.widths[-1], config.middle_blocks)
        self.head = Conv(config.widths[0], 3)

    def _add_blocks(self, name: str, width: int, count: int) -> None:
        widths = (width, self.prior.summary_width, self.prior.token_width)
        self.add_module(name, BlockSequence(WeatherBlock(*widths) for _ in range(count)))

    def forward(self, images: Tensor, prior: Prior, strength: Tensor | None = None) -> Tensor:
        padded, guidance = pad_to_multiple(images, 2**self.level_count), self.prior(prior)
        x, skips = self.stem(padded), []
        for level in range(self.level_count):
            skips.append(self.get_submodule(f"encoder_{level}")(x, *guidance))
            x = self.get_submodule(f"down_{level}")(pixel_unshuffle(skips[-1], 2))
        x = self.get_submodule("middle")(x, *guidance)
        for level in reversed(range(self.level_count)):
            x = pixel_shuffle(self.get_submodule(f"up_{level}")(x), 2) + skips[level]
            x = self.get_submodule(f"decoder_{level}")(x, *guidance)
        return crop_to_input(padded + self.head(x), images)
