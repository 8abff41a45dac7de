"""Layers that the PyTorch models share, on tensors of shape (batch, height, width, channels)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Conv(nn.Conv2d):
    """A convolution that is zero-padded by half of `kernel_size`."""

    def __init__(
        self, inputs: int, outputs: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
    ) -> None:
        super().__init__(inputs, outputs, kernel_size, stride, kernel_size // 2, groups=groups)

    def forward(self, x: Tensor) -> Tensor:
        # Neither permutation copies: the convolution receives a channels-last tensor.
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class LayerNorm(nn.LayerNorm):
    """LayerNorm with Flax's epsilon, in its input's dtype."""

    def __init__(self, width: int, affine: bool = True) -> None:
        super().__init__(width, eps=1e-6, elementwise_affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        # Autocast would otherwise leave the residual stream in float32.
        return super().forward(x).to(x.dtype)


class BlockSequence(nn.ModuleList):
    """The blocks that `scan_blocks` stacks in Flax."""

    def forward(self, x: Tensor, *context: Tensor | None) -> Tensor:
        for block in self:
            x = block(x, *context)
        return x


def pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    """Moves each `factor`×`factor` block of pixels into the channels, in Flax's order."""
    batch, height, width, channels = x.shape
    blocks = x.reshape(batch, height // factor, factor, width // factor, factor * channels)
    return blocks.transpose(2, 3).flatten(3)


def pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    """Inverts `pixel_unshuffle` with the same `factor`."""
    batch, height, width, channels = x.shape
    blocks = x.unflatten(-1, (factor, channels // factor)).transpose(2, 3)
    return blocks.reshape(batch, height * factor, width * factor, channels // factor**2)


def pad_to_multiple(images: Tensor, multiple: int) -> Tensor:
    """Edge-pads `images` at the bottom and right until `multiple` divides both sizes."""
    for axis in (1, 2):
        size = images.shape[axis]
        if isinstance(size, torch.SymInt) or size % multiple:
            # In this form `torch.export` can prove that a symbolic size is divisible.
            padded_size = (size + multiple - 1) // multiple * multiple
            indices = torch.arange(padded_size, device=images.device)
            images = images.index_select(axis, indices.clamp(max=size - 1))
    return images


def crop_to_input(padded: Tensor, original: Tensor) -> Tensor:
    """Returns the top-left region of `padded` that has the shape of `original`."""
    return padded.narrow(1, 0, original.shape[1]).narrow(2, 0, original.shape[2])


def pad_edges(x: Tensor, padding: int) -> Tensor:
    """Edge-pads the NCHW tensor `x` by `padding` pixels in all four directions."""
    return F.pad(x, (padding,) * 4, "replicate")


def to_grayscale(images: Tensor) -> Tensor:
    """Returns the BT.601 luma of `images` as NCHW, which PyTorch's padding and pooling need."""
    red, green, blue = images.unbind(-1)
    return torch.unsqueeze(0.299 * red + 0.587 * green + 0.114 * blue, 1)
