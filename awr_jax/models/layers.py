"""Layers that the networks share. They compute in their input's dtype, on float32 parameters."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jaxtyping import Array, Float

from awr_jax.kernels.compiler_hints import REMAT_POLICY, save_for_backward
from awr_jax.kernels.convolution import conv2d, upsample_conv2d
from awr_jax.kernels.depthwise import depthwise_conv
from awr_jax.kernels.lazy_affine import LinearInput, apply_linear
from awr_jax.models.padding import Features, Images, Validity

# Flax collections of whole-image statistics. See `get_statistic`.
STATISTICS, GIVEN_STATISTICS, HISTORY = "statistics", "given_statistics", "history"
# Each collection of a level is stacked over its blocks.
BLOCK_VARIABLE_AXES: dict[Any, int] = dict.fromkeys(
    ("params", STATISTICS, GIVEN_STATISTICS, HISTORY), 0
)


def get_param(
    module: nn.Module, name: str, initializer: Initializer, shape: tuple[int, ...]
) -> Array:
    """Returns `module.param(...)`, which would trace `initializer` only to check the shape."""
    value: Array | None = module.get_variable("params", name)
    if value is not None and value.shape == shape:
        return value
    return module.param(name, initializer, shape)


def get_statistic(
    module: nn.Module, name: str, measure: Callable[[], Float[Array, "batch values"]]
) -> Float[Array, "batch values"]:
    """Returns the whole-image statistic `name` from `GIVEN_STATISTICS`, or else from `measure`.

    `apply(..., mutable=STATISTICS)` returns the values that were used, and never reads that
    collection. To share them between tiles, pass them back as `GIVEN_STATISTICS`. For video,
    `HISTORY` holds a `(previous_value, momentum)` pair for each statistic, so that a single pass
    both measures it and updates its moving average.
    """
    value: Array
    if module.has_variable(GIVEN_STATISTICS, name):
        value = module.get_variable(GIVEN_STATISTICS, name)
    else:
        value = save_for_backward(measure())
        if module.has_variable(HISTORY, name):
            history: tuple[Array, Array] = module.get_variable(HISTORY, name)
            previous_value, momentum = history
            value += momentum * (previous_value - value)
    if module.is_mutable_collection(STATISTICS) and not module.is_initializing():
        module.put_variable(STATISTICS, name, value)
    return value


def scan_blocks(block: type[nn.Module], count: int) -> Any:
    """Returns a module class that applies `count` rematerialized blocks as one scan.

    `block` maps `(x, *context)` to `(x, None)`. Its parameters are stacked along axis 0.
    """
    return nn.scan(
        nn.remat(block, policy=REMAT_POLICY, prevent_cse=False),
        variable_axes=BLOCK_VARIABLE_AXES,
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=count,
        check_constancy_invariants=False,
    )


class Dense(nn.Module):
    """A linear layer, which on a feature map is a 1×1 convolution."""

    features: int
    use_bias: bool = True
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*axes inputs"] | LinearInput,
        scale: Float[Array, " features"] | None = None,
    ) -> Float[Array, "*axes features"]:
        """Returns `scale·(x @ kernel + bias)`."""
        kernel = get_param(self, "kernel", self.kernel_init, (x.shape[-1], self.features))
        shape = (self.features,)
        bias = get_param(self, "bias", self.bias_init, shape) if self.use_bias else jnp.zeros(shape)
        return apply_linear(x, kernel, bias, scale)


class Conv(nn.Module):
    """A convolution that treats everything outside the valid region as zero padding."""

    features: int
    kernel_size: int = 3
    stride: int = 1
    kernel_init: Initializer = nn.initializers.lecun_normal()

    @nn.compact
    def __call__(self, x: Features, valid: Validity) -> Features:
        shape = (self.kernel_size, self.kernel_size, x.shape[-1], self.features)
        kernel = get_param(self, "kernel", self.kernel_init, shape)
        bias = get_param(self, "bias", nn.initializers.zeros, (self.features,))
        return conv2d(valid.zero_padding(x), kernel, self.stride) + bias.astype(x.dtype)


class UpsampleConv(nn.Module):
    """2× nearest-neighbor upsampling followed by a 3×3 `Conv`."""

    features: int

    @nn.compact
    def __call__(self, x: Features, valid: Validity) -> Features:
        shape = (3, 3, x.shape[-1], self.features)
        kernel = get_param(self, "kernel", nn.initializers.lecun_normal(), shape)
        bias = get_param(self, "bias", nn.initializers.zeros, (self.features,))
        return upsample_conv2d(valid.zero_padding(x), kernel) + bias.astype(x.dtype)


class DepthwiseConv(nn.Module):
    """A 3×3 `Conv` of each channel separately."""

    @nn.compact
    def __call__(self, x: Features, valid: Validity) -> Features:
        kernel = get_param(self, "taps", nn.initializers.normal(1 / 3), (3, 3, x.shape[-1]))
        bias = get_param(self, "bias", nn.initializers.zeros, (x.shape[-1],))
        return depthwise_conv(valid.zero_padding(x), kernel, bias)


def simple_gate(x: Features) -> Features:
    """Returns the product of the two halves of the channels of `x` (NAFNet's SimpleGate)."""
    first, second = jnp.split(x, 2, -1)
    return first * second


def to_grayscale(images: Images) -> Float[Array, "batch height width 1"]:
    """Returns the BT.601 luma of `images`."""
    return 0.299 * images[..., :1] + 0.587 * images[..., 1:2] + 0.114 * images[..., 2:]
