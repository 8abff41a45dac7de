"""AWR-VIP: a UNet of WeatherBlocks, guided by vision-language priors."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from awr_jax.errors import require
from awr_jax.kernels.convolution import pixel_shuffle, pixel_unshuffle
from awr_jax.kernels.lazy_affine import scale_channels
from awr_jax.models.conditioning import (
    Guidance,
    InstructionAttention,
    PreNorm,
    PriorConfig,
    PriorProjection,
)
from awr_jax.models.layers import (
    Conv,
    Dense,
    DepthwiseConv,
    get_param,
    get_statistic,
    scan_blocks,
    simple_gate,
    to_grayscale,
)
from awr_jax.models.padding import Extent, Features, Images, Validity, crop_to_input, pad
from awr_jax.priors.prior import Prior

_MAX_LOG_GAIN = 4.0


@dataclasses.dataclass(frozen=True)
class AwrVipConfig:
    """AWR-VIP's architecture. The defaults match the paper's parameter count."""

    name: str = "awr_vip"
    widths: tuple[int, ...] = (32, 64, 128, 256, 512)  # Finest first; the last is the middle's.
    encoder_blocks: tuple[int, ...] = (3, 3, 3, 3)
    middle_blocks: int = 4
    decoder_blocks: tuple[int, ...] = (3, 3, 3, 3)  # Finest first.
    prior: PriorConfig = PriorConfig()
    blur_scalar: bool = False
    # The remaining fields are not in the paper.
    stem: int = 1  # Pixel-unshuffle factor: at 2, every level has a quarter of the pixels.
    igca_from_level: int = 0
    gain: bool = False  # Also predict a per-pixel gain of the input, for haze and low light.

    def __post_init__(self) -> None:
        check_unet_sizes(self.widths, self.encoder_blocks, self.middle_blocks, self.decoder_blocks)
        require(self.stem > 0, f"model.stem must be positive, got {self.stem}.")

    @property
    def default_tile_size(self) -> int:
        return 1280 if jax.default_backend() == "cpu" else 2048

    def create_model(
        self, dtype: Any = jnp.float32, strength: float = 1.0, kernels: str = "xla"
    ) -> "AwrVip":
        """Returns the model, which computes in `dtype`. `strength` must be 1."""
        require(strength == 1, f"strength applies only to WeatherClean's DNAM, got {strength}.")
        return AwrVip(self, dtype, kernels)

    def get_training_kwargs(self, strength: Array, key: Array) -> dict[str, Any]:
        """Returns the model's extra arguments in training: none."""
        return {}


def check_unet_sizes(
    widths: tuple[int, ...],
    encoder_blocks: tuple[int, ...],
    middle_blocks: int,
    decoder_blocks: tuple[int, ...],
) -> None:
    """Raises `UserError` unless the channel and block counts describe a UNet."""
    values = f"got {widths=}, {encoder_blocks=}, {middle_blocks=}, {decoder_blocks=}."
    require(
        len(widths) - 1 == len(encoder_blocks) == len(decoder_blocks),
        f"model.widths needs one more entry than encoder_blocks and decoder_blocks, {values}",
    )
    require(
        min(*widths, *encoder_blocks, middle_blocks, *decoder_blocks) > 0,
        f"The model's widths and block counts must be positive, {values}",
    )


def log_blur_scalar(images: Images, valid: Validity) -> Float[Array, "batch 1"]:
    """Returns log b for b = 1 / (Var(ΔI) + ε) (Eq. 1), which spans many orders of magnitude."""
    luma = jnp.pad(to_grayscale(images), ((0, 0), (1, 1), (1, 1), (0, 0)), "edge")
    neighbors = luma[:, :-2, 1:-1] + luma[:, 2:, 1:-1] + luma[:, 1:-1, :-2] + luma[:, 1:-1, 2:]
    laplacian = neighbors - 4 * luma[:, 1:-1, 1:-1]
    return -jnp.log(valid.mean(laplacian**2) - valid.mean(laplacian) ** 2 + 1e-6)


def mix_up(encoded: Features, decoded: Features, logit: Float[Array, ""]) -> Features:
    """Returns s·`encoded` + (1 − s)·`decoded` with s = σ(`logit`): the adaptive mix-up skip."""
    weight = jax.nn.sigmoid(logit).astype(decoded.dtype)
    return weight * encoded + (1 - weight) * decoded


class WeatherBlock(nn.Module):
    """Three scaled residual branches, each after a modulated LayerNorm (section 3.3.1).

    Without `guidance.tokens` there is no IGCA branch, which leaves NAFNet's block.
    """

    @nn.compact
    def __call__(self, x: Features, guidance: Guidance, valid: Validity) -> tuple[Features, None]:
        channels = x.shape[-1]

        def get_scale(name: str) -> Float[Array, " channels"]:
            return get_param(self, name, nn.initializers.zeros, (channels,))

        # Gated depthwise convolution with simplified channel attention (SCA).
        y = Dense(2 * channels, name="sca_in")(PreNorm(name="sca_norm")(x, guidance.summary))
        y = simple_gate(DepthwiseConv(name="sca_depthwise")(y, valid))
        pooled = get_statistic(self, "sca_pool", lambda: valid.mean(y))
        attention = Dense(channels, bias_init=nn.initializers.ones, name="sca_attention")(pooled)
        x += Dense(channels, name="sca_out")(scale_channels(y, attention), get_scale("sca_scale"))

        # Instruction-guided cross-attention (IGCA).
        if guidance.tokens is not None:
            z = PreNorm(name="igca_norm")(x, guidance.summary)
            x += InstructionAttention(name="igca")(
                z, guidance.tokens, valid, get_scale("igca_scale")
            )

        # Gated feed-forward network.
        y = Dense(2 * channels, name="ffn_in")(PreNorm(name="ffn_norm")(x, guidance.summary))
        x += Dense(channels, name="ffn_out")(simple_gate(y), get_scale("ffn_scale"))
        return x, None


class AwrVip(nn.Module):
    """The UNet of section 3.3.1. It predicts a residual, and is the identity at initialization."""

    config: AwrVipConfig
    dtype: Any = jnp.float32
    kernels: str = "xla"

    @nn.compact
    def __call__(self, images: Images, prior: Prior, extent: Extent | None = None) -> Images:
        config = self.config
        level_count = len(config.encoder_blocks)
        padded, valid = pad(images, extent, config.stem * 2**level_count)

        blur = None
        if config.blur_scalar:
            blur = get_statistic(self, "blur", lambda: log_blur_scalar(padded, valid)) / 10
        guidance = PriorProjection(config.prior, name="prior")(prior, blur)

        def apply_blocks(x: Features, level: int, count: int, name: str) -> Features:
            tokens = guidance.tokens if level >= config.igca_from_level else None
            arguments = x, Guidance(guidance.summary, tokens), valid
            if self.kernels == "fused" and not self.is_initializing():
                from awr_jax.models.fused_blocks import apply_fused_blocks  # Pallas imports slowly.

                return apply_fused_blocks(self.variables["params"][name], *arguments, name)
            y: Features = scan_blocks(WeatherBlock, count)(name=name)(*arguments)[0]
            return y

        x = pixel_unshuffle(padded.astype(self.dtype), config.stem)
        x = Conv(config.widths[0], name="stem")(x, valid)
        skips = []
        for level, count in enumerate(config.encoder_blocks):
            x = apply_blocks(x, level, count, f"encoder_{level}")
            skips.append(x)
            x = Dense(config.widths[level + 1], name=f"down_{level}")(pixel_unshuffle(x, 2))
        x = apply_blocks(x, level_count, config.middle_blocks, "middle")
        for level in reversed(range(level_count)):
            x = Dense(4 * config.widths[level], use_bias=False, name=f"up_{level}")(x)
            logit = get_param(self, f"mix_{level}", nn.initializers.zeros, ())
            x = mix_up(skips[level], pixel_shuffle(x, 2), logit)
            x = apply_blocks(x, level, config.decoder_blocks[level], f"decoder_{level}")

        channels = (6 if config.gain else 3) * config.stem**2
        x = Conv(channels, kernel_init=nn.initializers.zeros, name="head")(x, valid)
        x = pixel_shuffle(x, config.stem).astype(jnp.float32)
        if config.gain:
            padded *= jnp.exp(_MAX_LOG_GAIN * jnp.tanh(x[..., 3:] / _MAX_LOG_GAIN))
        return crop_to_input(padded + x[..., :3], images)
