"""AWR-VIP in PyTorch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.priors.prior import Prior
from awr_jax.torch_reference.conditioning import (
    InstructionAttention,
    ModulatedNorm,
    PriorProjection,
)
from awr_jax.torch_reference.layers import (
    BlockSequence,
    Conv,
    crop_to_input,
    pad_edges,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
    to_grayscale,
)


def simple_gate(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return first * second


def compute_blur_scalar(images: Tensor) -> Tensor:
    """Returns b = 1 / (Var(ΔI) + ε) of `images` (Eq. 1)."""
    stencil = images.new_tensor([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]])
    laplacian = F.conv2d(pad_edges(to_grayscale(images), 1), stencil)
    return 1 / (laplacian.var((2, 3), correction=0) + 1e-6)


class WeatherBlock(nn.Module):
    def __init__(self, width: int, summary_width: int, token_width: int) -> None:
        super().__init__()
        self.sca_norm = ModulatedNorm(width, summary_width)
        self.sca_in = nn.Linear(width, 2 * width)
        self.sca_depthwise = Conv(2 * width, 2 * width, groups=2 * width)
        self.sca_attention = nn.Linear(width, width)
        self.sca_out = nn.Linear(width, width)
        self.sca_scale = nn.Parameter(torch.zeros(width))
        self.igca: InstructionAttention | None = None
        if token_width:
            self.igca_norm = ModulatedNorm(width, summary_width)
            self.igca = InstructionAttention(width, token_width)
            self.igca_scale = nn.Parameter(torch.zeros(width))
        self.ffn_norm = ModulatedNorm(width, summary_width)
        self.ffn_in = nn.Linear(width, 2 * width)
        self.ffn_out = nn.Linear(width, width)
        self.ffn_scale = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor, summary: Tensor | None, tokens: Tensor | None) -> Tensor:
        y = simple_gate(self.sca_depthwise(self.sca_in(self.sca_norm(x, summary))))
        y = self.sca_out(y * self.sca_attention(y.mean((1, 2), keepdim=True)))
        x = torch.addcmul(x, y, self.sca_scale.to(x.dtype))
        if self.igca is not None:
            y = self.igca(self.igca_norm(x, summary), tokens)
            x = torch.addcmul(x, y, self.igca_scale.to(x.dtype))
        y = self.ffn_out(simple_gate(self.ffn_in(self.ffn_norm(x, summary))))
        return torch.addcmul(x, y, self.ffn_scale.to(x.dtype))


class AwrVip(nn.Module):
    def __init__(self, config: AwrVipConfig) -> None:
        super().__init__()
        self.config = config
        widths, level_count = config.widths, len(config.encoder_blocks)
        self.prior = PriorProjection(config.prior, cues=int(config.blur_scalar))
        self.stem = Conv(3 * config.stem**2, widths[0])
        for level, (width, next_width) in enumerate(itertools.pairwise(widths)):
            self.add_module(
                f"encoder_{level}", self._create_blocks(level, config.encoder_blocks[level])
            )
            self.add_module(f"down_{level}", nn.Linear(4 * width, next_width))
            self.add_module(f"up_{level}", nn.Linear(next_width, 4 * width, bias=False))
            self.register_parameter(f"mix_{level}", nn.Parameter(torch.zeros(())))
            self.add_module(
                f"decoder_{level}", self._create_blocks(level, config.decoder_blocks[level])
            )
        self.middle = self._create_blocks(level_count, config.middle_blocks)
        self.head = Conv(widths[0], (6 if config.gain else 3) * config.stem**2)

    def _create_blocks(self, level: int, count: int) -> BlockSequence:
        token_width = self.prior.token_width if level >= self.config.igca_from_level else 0
        sizes = (self.config.widths[level], self.prior.summary_width, token_width)
        return BlockSequence(WeatherBlock(*sizes) for _ in range(count))

    def forward(self, images: Tensor, prior: Prior, strength: Tensor | None = None) -> Tensor:
        config, level_count = self.config, len(self.config.encoder_blocks)
        padded = pad_to_multiple(images, config.stem * 2**level_count)
        cues = [compute_blur_scalar(padded).log() / 10] if config.blur_scalar else []
        guidance = self.prior(prior, *cues)

        x, skips = self.stem(pixel_unshuffle(padded, config.stem)), []
        for level in range(level_count):
            skips.append(getattr(self, f"encoder_{level}")(x, *guidance))
            x = getattr(self, f"down_{level}")(pixel_unshuffle(skips[-1], 2))
        x = self.middle(x, *guidance)
        for level in reversed(range(level_count)):
            x = pixel_shuffle(getattr(self, f"up_{level}")(x), 2)
            weight = getattr(self, f"mix_{level}").sigmoid().to(x.dtype)
            x = getattr(self, f"decoder_{level}")(torch.lerp(x, skips[level], weight), *guidance)

        x = pixel_shuffle(self.head(x), config.stem).to(images.dtype)
        if config.gain:
            padded = padded * torch.exp(4 * torch.tanh(x[..., 3:] / 4))
        return crop_to_input(padded + x[..., :3], images)
