"""MobileNetV3-Large (Howard et al., 2019) as a frozen feature extractor."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from awr_jax.kernels.strided_depthwise import strided_depthwise_conv
from awr_jax.models.layers import Dense, get_param

REPOSITORY = "timm/mobilenetv3_large_100.ra_in1k"

type Features = Float[Array, "batch height width channels"]

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BATCH_NORM_EPSILON = 1e-5


class _Stage(NamedTuple):
    width: int
    hidden_widths: tuple[int, ...]  # One for each block.
    kernel_size: int
    stride: int  # Of the first block.
    squeeze_widths: tuple[int, ...] | None
    activation: Callable[[Array], Array]


_STAGES = (
    _Stage(16, (16,), 3, 1, None, nn.relu),
    _Stage(24, (64, 72), 3, 2, None, nn.relu),
    _Stage(40, (72, 120, 120), 5, 2, (24, 32, 32), nn.relu),
    _Stage(80, (240, 200, 184, 184), 3, 2, None, nn.hard_swish),
    _Stage(112, (480, 672), 3, 1, (120, 168), nn.hard_swish),
    _Stage(160, (672, 960, 960), 5, 2, (168, 240, 240), nn.hard_swish),
)


class _InvertedResidual(nn.Module):
    stage: _Stage
    index: int

    @nn.compact
    def __call__(self, x: Features) -> Features:
        stage, width = self.stage, self.stage.hidden_widths[self.index]
        y = x if width == x.shape[-1] else stage.activation(Dense(width, name="expand")(x))
        shape = (stage.kernel_size, stage.kernel_size, width)
        kernel = get_param(self, "depthwise_kernel", nn.initializers.lecun_normal(), shape)
        bias = get_param(self, "depthwise_bias", nn.initializers.zeros, (width,))
        stride = 1 if self.index else stage.stride
        y = stage.activation(strided_depthwise_conv(y, kernel, stride) + bias)
        if stage.squeeze_widths:
            squeezed = Dense(stage.squeeze_widths[self.index], name="squeeze")(y.mean((1, 2)))
            y *= nn.hard_sigmoid(Dense(width, name="excite")(nn.relu(squeezed)))[:, None, None]
        y = Dense(stage.width, name="project")(y)
        return x + y if x.shape == y.shape else y


class MobileNet(nn.Module):
    """Returns each stage's spatial mean and standard deviation, and the final pooled features."""

    @nn.compact
    def __call__(self, images: Float[Array, "batch height width 3"]) -> Float[Array, "batch 1824"]:
        x = (images - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD)
        x = nn.hard_swish(nn.Conv(16, (3, 3), 2, padding=1, name="stem")(x))
        statistics = []
        for stage_index, stage in enumerate(_STAGES):
            for index in range(len(stage.hidden_widths)):
                x = _InvertedResidual(stage, index, name=f"block_{stage_index}_{index}")(x)
            statistics += [x.mean((1, 2)), x.std((1, 2))]
        pooled = nn.hard_swish(Dense(960, name="final")(x)).mean((1, 2))
        return jnp.concatenate([*statistics, pooled], -1)


def convert_timm_weights(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns `MobileNet`'s parameters under "/"-separated keys, with batch norms folded in."""
    params = {}

    def convert_layer(target: str, conv: str, norm: str | None = None) -> None:
        kernel = tensors[f"{conv}.weight"].astype(np.float32).transpose(2, 3, 1, 0)
        if norm is None:
            bias = tensors[f"{conv}.bias"]
        else:
            variance = tensors[f"{norm}.running_var"] + _BATCH_NORM_EPSILON
            scale = tensors[f"{norm}.weight"] / np.sqrt(variance)
            kernel = kernel * scale
            bias = tensors[f"{norm}.bias"] - scale * tensors[f"{norm}.running_mean"]
        params[f"{target}kernel"], params[f"{target}bias"] = kernel.squeeze(), bias

    convert_layer("stem/", "conv_stem", "bn1")
    convert_layer("block_0_0/depthwise_", "blocks.0.0.conv_dw", "blocks.0.0.bn1")
    convert_layer("block_0_0/project/", "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for stage_index, stage in enumerate(_STAGES[1:], 1):
        for index in range(len(stage.hidden_widths)):
            target, source = f"block_{stage_index}_{index}/", f"blocks.{stage_index}.{index}."
            convert_layer(f"{target}expand/", f"{source}conv_pw", f"{source}bn1")
            convert_layer(f"{target}depthwise_", f"{source}conv_dw", f"{source}bn2")
            convert_layer(f"{target}project/", f"{source}conv_pwl", f"{source}bn3")
            if stage.squeeze_widths:
                convert_layer(f"{target}squeeze/", f"{source}se.conv_reduce")
                convert_layer(f"{target}excite/", f"{source}se.conv_expand")
    convert_layer("final/", "blocks.6.0.conv", "blocks.6.0.bn1")
    return params
