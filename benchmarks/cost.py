"""Prints each network's parameters and its multiply-accumulates at 512×512.

python -m benchmarks.cost

Matmuls, convolutions and attention are counted on the PyTorch reference implementations.
"""

import dataclasses
from typing import NamedTuple

import jax
import torch
from torch.utils.flop_counter import FlopCounterMode

from awr_jax.configs.loading import load_config
from awr_jax.losses import LossConfig
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.conditioning import NO_PRIOR
from awr_jax.models.registry import ModelConfig, get_param_shapes
from awr_jax.priors.prior import unknown_prior
from awr_jax.torch_reference.conversion import create_torch_model
from awr_jax.torch_reference.layers import BlockSequence
from benchmarks.torch_losses import Loss

# A fully fused block reads its input twice, writes and reads one intermediate, and writes a result.
_TENSORS_PER_BLOCK = 5


class Cost(NamedTuple):
    macs: int
    values: int  # The minimum number that is read from or written to memory.


def count_parameters(config: ModelConfig) -> int:
    shapes = get_param_shapes(config)
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def count_forward_cost(
    config: ModelConfig, shape: tuple[int, int, int], loss: LossConfig | None = None
) -> Cost:
    """Returns the cost of one pass over a batch of `shape`, with VGG if `loss` is perceptual."""
    sizes = []
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        model = create_torch_model(config).requires_grad_(False)
        for blocks in model.modules():
            if isinstance(blocks, BlockSequence):
                blocks.register_forward_hook(lambda self, _, x: sizes.append(len(self) * x.numel()))
        prior = jax.tree.map(torch.tensor, unknown_prior(config.prior.text_width, shape[:1]))
        restored = model(torch.empty(*shape, 3), prior)
        if loss and loss.perceptual:
            Loss(loss).vgg(restored)
    weights = sum(parameter.numel() for parameter in model.parameters())
    values = _TENSORS_PER_BLOCK * sum(sizes) + weights + 2 * restored.numel()
    return Cost(counter.get_total_flops() // 2, values)


def main() -> None:
    full = AwrVipConfig()
    doubled = dataclasses.replace(full, widths=tuple(2 * width for width in full.widths))
    networks = {
        "awr_vip": full,
        "awr_vip, double width": doubled,
        "awr_vip, double width, no priors": dataclasses.replace(doubled, prior=NO_PRIOR),
    }
    for name in ("awr_vip_small", "weather_clean", "nafnet", "nafnet_vip"):
        networks[name] = load_config(name).model
    for name, config in networks.items():
        millions, macs = (
            count_parameters(config) / 1e6,
            count_forward_cost(config, (1, 512, 512)).macs,
        )
        print(f"{name:34}{millions:6.2f}M parameters {macs / 1e9:7.1f} GMAC")


if __name__ == "__main__":
    main()
