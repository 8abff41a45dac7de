"""VGG16 up to relu3_3, for the perceptual loss."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from huggingface_hub import hf_hub_download
from jaxtyping import Float
from safetensors import safe_open

from awr_jax.errors import UserError
from awr_jax.kernels.convolution import conv2d
from awr_jax.models.padding import Features, Images

REPOSITORY = "timm/vgg16.tv_in1k"
_STAGE_LAYERS = ((0, 2), (5, 7), (10, 12, 14))  # The convolutions' indices in torchvision's layout.

# For each stage, each convolution's kernel and bias.
type VggWeights = list[list[tuple[Float[Any, "3 3 inputs outputs"], Float[Any, " outputs"]]]]


def download_vgg(feature: str, alternative: str) -> str:
    """Returns the path of the ImageNet weights, downloaded once into the Hugging Face cache.

    If that fails, the error names `feature`, which needs them, and the user's `alternative`.
    """
    try:
        return hf_hub_download(REPOSITORY, "model.safetensors")
    except OSError as error:
        raise UserError(
            f"{feature} needs {REPOSITORY} (553 MB), which could not be downloaded. "
            f"Fetch it with `hf download {REPOSITORY} model.safetensors`, or {alternative}."
        ) from error


def load_vgg() -> VggWeights:
    """Returns the ImageNet weights of the stages that the perceptual loss uses."""
    path = download_vgg("The perceptual loss", "train without it: --config.loss.perceptual=0")
    with safe_open(path, "numpy") as file:
        return [
            [
                (
                    np.transpose(file.get_tensor(f"features.{index}.weight"), (2, 3, 1, 0)),
                    file.get_tensor(f"features.{index}.bias"),
                )
                for index in stage
            ]
            for stage in _STAGE_LAYERS
        ]


def extract_vgg_features(
    weights: VggWeights, images: Images, dtype: Any = jnp.float32
) -> list[Features]:
    """Returns the relu1_2, relu2_2 and relu3_3 activations for `images`, computed in `dtype`.

    `images` is not normalized, as in TransWeather, which is the source of the loss weight 0.04.
    ImageNet normalization would make the loss term many times larger.
    """
    x = images.astype(dtype)
    features: list[Features] = []
    for stage in weights:
        if features:
            x = _max_pool(x)
        for kernel, bias in stage:
            x = nn.relu(conv2d(x, kernel) + bias.astype(dtype))
        features.append(x)
    return features


def _max_pool(x: Features) -> Features:
    # Pairwise maxima, because the gradients of `reduce_window` and `reduce_max` are both slow.
    _, height, width, _ = x.shape
    even = x[:, : height // 2 * 2, : width // 2 * 2]
    rows = jnp.maximum(*jnp.split(rearrange(even, "b (h i) w c -> b h i w c", i=2), 2, 2))
    return jnp.maximum(*jnp.split(rearrange(rows, "b h 1 (w j) c -> b h w (j c)", j=2), 2, -1))
