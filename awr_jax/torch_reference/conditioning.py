"""The prior's projection, the modulated LayerNorm and IGCA (AWR-VIP, section 3.3)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from awr_jax.models.conditioning import PriorConfig
from awr_jax.priors.parts import GLOBAL_PARTS
from awr_jax.priors.prior import MAX_LOCAL, Prior
from awr_jax.torch_reference.layers import LayerNorm


class PriorProjection(nn.Module):
    def __init__(self, config: PriorConfig, cues: int = 0) -> None:
        super().__init__()
        hidden = config.hidden_width
        self.parts = [part for part in GLOBAL_PARTS if getattr(config, part)]
        self.summary_width = hidden if self.parts or cues else 0
        self.token_width = hidden if config.local else 0
        self.norm = LayerNorm(hidden, affine=False)
        for part in self.parts + ["local"] * config.local:
            shape = (MAX_LOCAL, hidden) if part == "local" else (hidden,)
            self.add_module(part, nn.Linear(config.text_width, hidden))
            self.register_parameter(f"unknown_{part}", nn.Parameter(torch.randn(shape)))
        if self.summary_width:
            self.join = nn.Linear(len(self.parts) * hidden + cues, hidden)

    def forward(self, prior: Prior, *cues: Tensor) -> tuple[Tensor | None, Tensor | None]:
        summary = tokens = None
        if self.summary_width:
            mask = dict(zip(GLOBAL_PARTS, prior.global_mask.unbind(1), strict=True))
            parts = [self._embed_text(prior, part, mask[part]) for part in self.parts]
            if cues:  # A prior with a batch size of 1 serves every image.
                parts = [part.expand(cues[0].shape[0], -1) for part in parts]
            summary = F.silu(self.join(torch.cat([*parts, *cues], -1)))
        if self.token_width:
            tokens = self._embed_text(prior, "local", prior.local_mask)
        return summary, tokens

    def _embed_text(self, prior: Prior, part: str, mask: Tensor) -> Tensor:
        text = getattr(prior, part)
        projected = getattr(self, part)(text * math.sqrt(text.shape[-1]))
        return self.norm(torch.where(mask[..., None], projected, getattr(self, f"unknown_{part}")))


class ModulatedNorm(nn.Module):
    def __init__(self, width: int, summary_width: int) -> None:
        super().__init__()
        self.norm = LayerNorm(width, affine=False)
        self.affine = (
            nn.Linear(summary_width, 2 * width)
            if summary_width
            else nn.Parameter(torch.zeros(1, 2 * width))
        )

    def forward(self, x: Tensor, summary: Tensor | None) -> Tensor:
        affine = self.affine(summary) if isinstance(self.affine, nn.Linear) else self.affine
        scale, shift = affine[:, None, None].to(x.dtype).chunk(2, -1)
        return torch.addcmul(shift, self.norm(x), 1 + scale)


class InstructionAttention(nn.Module):
    """IGCA. With `factored` false it follows the definition: Q, K and V at every pixel."""

    def __init__(self, width: int, token_width: int) -> None:
        super().__init__()
        self.factored = True
        self.head_width = math.gcd(width, 16)
        self.text = nn.Linear(token_width, 3 * width, bias=False)
        self.query = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        pixels = x.flatten(1, 2)
        _, pixel_count, width = pixels.shape
        spatial_key, key, value = self.text(tokens).chunk(3, -1)
        text_map = torch.softmax(pixels @ (spatial_key.mT / math.sqrt(width)), -1)
        if self.factored:
            output = text_map @ self._attend(
                self.query(text_map.mT @ pixels / pixel_count), key, value
            )
        else:
            output = self._attend(
                self.query(pixels) / pixel_count, text_map @ key, text_map @ value
            )
        return output.reshape(x.shape)

    def _attend(self, *tensors: Tensor) -> Tensor:
        """Applies channel attention within each head to `tensors`: query, key and value."""
        query, key, value = (
            x.unflatten(-1, (-1, self.head_width)).permute(0, 2, 3, 1) for x in tensors
        )
        attended = torch.softmax(query @ key.mT, -1) @ value
        return self.output(attended.flatten(1, 2).mT)
