"""The training losses in PyTorch."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from awr_jax.losses import LossConfig
from awr_jax.models.vgg import VggWeights
from awr_jax.torch_reference.conversion import to_state_dict


class Vgg(nn.Module):
    """VGG16's first 16 layers, in torchvision's layout. Its weights are random until loaded."""

    def __init__(self) -> None:
        super().__init__()
        layers, inputs = [], 3
        for width in (64, 64, "pool", 128, 128, "pool", 256, 256, 256):
            if width == "pool":
                layers.append(nn.MaxPool2d(2))
            else:
                layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.ReLU(inplace=True)]
                inputs = width
        self.features = nn.Sequential(*layers).requires_grad_(False)

    def load_weights(self, weights: VggWeights) -> None:
        """Copies the JAX `weights` into the convolutions."""
        layers = [layer for layer in self.features if isinstance(layer, nn.Conv2d)]
        for layer, (kernel, bias) in zip(layers, itertools.chain(*weights), strict=True):
            layer.load_state_dict(to_state_dict(layer, {"kernel": kernel, "bias": bias}))

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = images.permute(0, 3, 1, 2), []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in (3, 8, 15):
                features.append(x)
        return features


class Loss(nn.Module):
    """`restoration_loss`, averaged over the batch."""

    def __init__(self, config: LossConfig) -> None:
        super().__init__()
        self.config = config
        self.vgg = Vgg() if config.perceptual else None

    def forward(self, restored: Tensor, target: Tensor) -> Tensor:
        config, terms = self.config, []
        if config.psnr:
            error = (restored - target).square().mean((1, 2, 3))
            epsilon = 10 ** (-config.psnr_ceiling / 10)
            terms.append(config.psnr * 10 * torch.log10(error + epsilon).mean())
        if config.smooth_l1:
            terms.append(config.smooth_l1 * F.smooth_l1_loss(restored, target))
        if config.perceptual:
            errors = map(F.mse_loss, self.vgg(restored), self.vgg(target))
            terms.append(config.perceptual * sum(errors) / 3)
        return sum(terms)
