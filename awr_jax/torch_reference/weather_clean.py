"""WeatherClean in PyTorch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from awr_jax.models.weather_clean import WeatherCleanConfig
from awr_jax.priors.prior import Prior
from awr_jax.torch_reference.conditioning import (
    InstructionAttention,
    ModulatedNorm,
    PriorProjection,
)
from awr_jax.torch_reference.layers import (
    BlockSequence,
    Conv,
    LayerNorm,
    crop_to_input,
    pad_edges,
    pad_to_multiple,
    pixel_shuffle,
    pixel_unshuffle,
    to_grayscale,
)


def tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def compute_indicators(images: Tensor) -> Tensor:
    """Returns C, L and N of `images` over 5×5 windows (Eq. 3–5)."""

    def divide_by_max(x: Tensor) -> Tensor:
        return x / (x.amax((2, 3), keepdim=True) + 1e-4)

    luma = to_grayscale(images)
    padded, (height, width) = pad_edges(luma, 2), luma.shape[2:]
    high, low = F.max_pool2d(padded, 5, 1), -F.max_pool2d(-padded, 5, 1)
    dx, dy = padded[..., 2:-2, 3:-1] - luma, padded[..., 3:-1, 2:-2] - luma
    gradient = 5 * F.avg_pool2d(pad_edges(dx**2 + dy**2, 2), 5, 1).sqrt()
    # E[x²] − E[x]² would leave float32 rounding noise in flat regions, which the maximum amplifies.
    mean, variance = F.avg_pool2d(padded, 5, 1), torch.zeros_like(luma)
    for i, j in itertools.product(range(5), repeat=2):
        variance = variance + (padded[..., i : i + height, j : j + width] - mean) ** 2 / 25
    contrast = (high - low) / (high + low + 1e-4)
    indicators = [contrast, 1 - divide_by_max(gradient), divide_by_max(variance.sqrt())]
    return torch.stack([indicator[:, 0] for indicator in indicators], -1)


class Dnam(nn.Module):
    def __init__(self, use_activation: bool) -> None:
        super().__init__()
        self.use_activation = use_activation
        self.wcaf = nn.Linear(3, 1)
        self.image = Conv(3, 32)
        self.prompt = Conv(1, 1)
        self.join = nn.Linear(33, 3)

    def forward(self, images: Tensor, strength: Tensor | None) -> Tensor:
        prompt = self.wcaf(compute_indicators(images)).sigmoid()
        if strength is not None:
            strength = strength[:, None, None, None]
            weight = (2 * torch.rand_like(strength) - 1).clamp(min=0) * (strength >= 0)
            noise = strength * (torch.randn_like(prompt) + torch.randn_like(prompt))
            prompt = weight * noise + (1 - weight) * prompt
        x = torch.cat([self.image(images), self.prompt(prompt)], -1)
        return self.join(tanh_gelu(x) if self.use_activation else x)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, queries: Tensor, source: Tensor) -> Tensor:
        tensors = (self.query(queries), *self.key_value(source.flatten(1, 2)).chunk(2, -1))
        heads = [x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in tensors]
        return self.output(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, reduction: int, prior: PriorProjection) -> None:
        super().__init__()
        self.reduction = reduction
        self.attention_norm = ModulatedNorm(width, prior.summary_width)
        if reduction > 1:
            self.reduce = nn.Linear(reduction**2 * width, width)
            self.reduce_norm = LayerNorm(width)
        self.attention = Attention(width, heads)
        if prior.token_width:
            self.igca_norm = ModulatedNorm(width, prior.summary_width)
            self.igca = InstructionAttention(width, prior.token_width)
        self.ffn_norm = ModulatedNorm(width, prior.summary_width)
        self.ffn_in = nn.Linear(width, 2 * width)
        self.ffn_depthwise = Conv(2 * width, 2 * width, groups=2 * width)
        self.ffn_out = nn.Linear(2 * width, width)

    def forward(self, x: Tensor, summary: Tensor | None, tokens: Tensor | None) -> Tensor:
        y = source = self.attention_norm(x, summary)
        if self.reduction > 1:
            source = self.reduce_norm(self.reduce(pixel_unshuffle(y, self.reduction)))
        x = x + self.attention(y.flatten(1, 2), source).reshape(x.shape)
        if tokens is not None:
            x = x + self.igca(self.igca_norm(x, summary), tokens)
        return x + self.ffn_out(
            tanh_gelu(self.ffn_depthwise(self.ffn_in(self.ffn_norm(x, summary))))
        )


class Branch(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, blocks: list[EncoderBlock]) -> None:
        super().__init__()
        self.embed = Conv(inputs, width, 2 * stride - 1, stride)
        self.embed_norm = LayerNorm(width)
        self.blocks = BlockSequence(blocks)
        self.norm = LayerNorm(width)

    def forward(self, x: Tensor, *guidance: Tensor | None) -> Tensor:
        return self.norm(self.blocks(self.embed_norm(self.embed(x)), *guidance))


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attention_norm = LayerNorm(width)
        self.attention = Attention(width, heads)
        self.ffn_norm = LayerNorm(width)
        self.ffn_in = nn.Linear(width, 4 * width)
        self.ffn_out = nn.Linear(4 * width, width)

    def forward(self, queries: Tensor, source: Tensor) -> Tensor:
        queries = queries + self.attention(self.attention_norm(queries), source)
        return queries + self.ffn_out(tanh_gelu(self.ffn_in(self.ffn_norm(queries))))


class Tail(nn.Module):
    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        for stage, width in enumerate(widths):
            self.add_module(f"fuse_{stage}", ModulatedNorm(width, widths[-1]))
        for stage, (width, next_width) in enumerate(itertools.pairwise(widths)):
            self.add_module(f"tail_{stage}", Conv(next_width, width))
        self.head = Conv(widths[0], 48)

    def forward(self, stages: list[Tensor], task: Tensor) -> Tensor:
        *skips, x = (getattr(self, f"fuse_{index}")(y, task) for index, y in enumerate(stages))
        for stage in reversed(range(3)):
            x = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=2).permute(0, 2, 3, 1)
            x = tanh_gelu(getattr(self, f"tail_{stage}")(x)) + skips[stage]
        return pixel_shuffle(self.head(x), 4).to(self.head.weight.dtype).tanh()


class WeatherClean(nn.Module):
    def __init__(self, config: WeatherCleanConfig) -> None:
        super().__init__()
        self.config = config
        last_width = config.widths[-1]
        self.dnam = Dnam(config.dnam_activation) if config.dnam else None
        self.prior = PriorProjection(config.prior)
        for stage, (inputs, width) in enumerate(itertools.pairwise((3, *config.widths))):
            self._add_stage(stage, inputs, width)
        self.queries = nn.Parameter(torch.randn(config.queries, last_width))
        self.decoder = BlockSequence(
            DecoderBlock(last_width, config.decoder_heads) for _ in range(config.decoder_blocks)
        )
        self.decoder_norm = LayerNorm(last_width)
        self.tail = Tail(config.widths)

    def _add_stage(self, stage: int, inputs: int, width: int) -> None:
        stride, heads = (4, 2, 2, 2)[stage], self.config.heads[stage]
        blocks = [
            EncoderBlock(width, heads, (4, 2, 2, 1)[stage], self.prior)
            for _ in range(self.config.blocks)
        ]
        self.add_module(f"main_{stage}", Branch(inputs, width, stride, blocks))
        if self.config.intra_pt:
            block = EncoderBlock(width // 2, heads, (16, 8, 4, 2)[stage], self.prior)
            self.add_module(f"intra_{stage}", Branch(inputs, width // 2, stride // 2, [block]))
            self.add_module(f"merge_{stage}", nn.Linear(2 * width, width))

    def forward(self, images: Tensor, prior: Prior, strength: Tensor | None = None) -> Tensor:
        padded = pad_to_multiple(images, 32)
        x = padded if self.dnam is None else self.dnam(padded, strength)
        guidance, stages = self.prior(prior), []
        for stage in range(4):
            y = getattr(self, f"main_{stage}")(x, *guidance)
            if self.config.intra_pt:
                sub_patches = getattr(self, f"intra_{stage}")(x, *guidance)
                y = y + getattr(self, f"merge_{stage}")(pixel_unshuffle(sub_patches, 2))
            stages.append(x := y)

        queries = self.queries.to(x.dtype).expand(x.shape[0], -1, -1)
        task = self.decoder_norm(self.decoder(queries, x)).mean(1)
        return crop_to_input(padded + self.tail(stages, task), images)
