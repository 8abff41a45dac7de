"""WeatherClean: DNAM, a Transformer encoder with Intra-PT, weather queries and a conv tail."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from awr_jax.errors import require
from awr_jax.kernels.attention import AttentionFn, cudnn_attention, dot_product_attention
from awr_jax.kernels.convolution import pixel_shuffle, pixel_unshuffle
from awr_jax.models.conditioning import (
    NO_PRIOR,
    Guidance,
    InstructionAttention,
    ModulatedNorm,
    PreNorm,
    PriorConfig,
    PriorProjection,
)
from awr_jax.models.dnam import Dnam, Severity
from awr_jax.models.layers import (
    Conv,
    Dense,
    DepthwiseConv,
    UpsampleConv,
    get_statistic,
    scan_blocks,
)
from awr_jax.models.padding import Extent, Features, Images, Validity, crop_to_input, pad
from awr_jax.priors.prior import Prior

Tokens = Float[Array, "batch tokens channels"]

# For each stage: the patch stride, and the key reduction ratios of the main and Intra-PT branches.
_STRIDES = (4, 2, 2, 2)
_REDUCTIONS = (4, 2, 2, 1)
_INTRA_REDUCTIONS = (16, 8, 4, 2)
_SIZE_MULTIPLE = 32


@dataclasses.dataclass(frozen=True)
class WeatherCleanConfig:
    """WeatherClean's architecture. The defaults are the sizes of its backbone, TransWeather."""

    name: str = "weather_clean"
    widths: tuple[int, ...] = (64, 128, 320, 512)
    heads: tuple[int, ...] = (1, 2, 4, 4)
    blocks: int = 2
    decoder_blocks: int = 3
    decoder_heads: int = 8
    queries: int = 48
    dnam: bool = True
    intra_pt: bool = True
    # Enable these components to add AWR-VIP's priors.
    prior: PriorConfig = NO_PRIOR
    # The digests of stored weights hash `repr`, so it omits this field.
    dnam_activation: bool = dataclasses.field(default=False, repr=False)  # GELU after projections.

    def __post_init__(self) -> None:
        widths, heads, decoder_heads = self.widths, self.heads, self.decoder_heads
        require(
            len(widths) == len(heads) == 4 and min(*widths, *heads) > 0,
            f"model.widths and model.heads need 4 positive entries, got {widths=}, {heads=}.",
        )
        for name in ("blocks", "decoder_blocks", "decoder_heads", "queries"):
            count = getattr(self, name)
            require(count > 0, f"model.{name} must be positive, got {count}.")
        require(
            all(width % (2 * count) == 0 for width, count in zip(widths, heads, strict=True))
            and widths[-1] % decoder_heads == 0,
            "Each of model.widths must be a multiple of twice its heads, and the last a multiple "
            f"of decoder_heads, got {widths=}, {heads=}, {decoder_heads=}.",
        )

    @property
    def default_tile_size(self) -> int:
        return 768  # The cost of attention is quadratic in the pixel count.

    def create_model(
        self, dtype: Any = jnp.float32, strength: float = 1.0, kernels: str = "xla"
    ) -> "WeatherClean":
        """Returns the model, with its complexity factor (WCAF) multiplied by `strength`."""
        require(0 <= strength <= 10, f"strength must be between 0 and 10, got {strength}.")
        require(
            strength == 1 or self.dnam,
            f"strength applies only to WeatherClean's DNAM, got {strength} with model.dnam=False.",
        )
        attention = cudnn_attention if kernels == "fused" else dot_product_attention
        return WeatherClean(self, dtype, strength, attention)

    def get_training_kwargs(self, strength: Array, key: Array) -> dict[str, Any]:
        """Returns the model's extra arguments in training, from each example's metadata."""
        return {"severity": Severity(strength, key)}


def _layer_norm(x: Array, name: str) -> Array:
    normalized: Array = nn.LayerNorm(dtype=x.dtype, name=name)(x)
    return normalized


class Attention(nn.Module):
    """softmax(QKᵀ / √d)·V (Eq. 8), with keys and values from the valid positions of `source`."""

    heads: int
    attention_fn: AttentionFn = dot_product_attention

    @nn.compact
    def __call__(self, queries: Tokens, source: Features, valid: Validity) -> Tokens:
        width = queries.shape[-1]
        query = Dense(width, name="query")(queries)
        query = rearrange(query, "b n (head d) -> b n head d", head=self.heads)
        # A bias on the keys would cancel in the softmax.
        key_value = Dense(2 * width, use_bias=False, name="key_value")(source)
        key, value = rearrange(
            key_value, "b h w (two head d) -> two b (h w) head d", two=2, head=self.heads
        )
        mask = valid.get_mask(source)
        key_mask = None if mask is None else rearrange(mask, "b h w 1 -> b (h w)") > 0
        attended = self.attention_fn(query, key, value, key_mask)
        return Dense(width, name="output")(rearrange(attended, "b n head d -> b n (head d)"))


class EncoderBlock(nn.Module):
    """Self-attention over reduced keys, then a feed-forward with a depthwise conv (Eq. 7–9)."""

    heads: int
    reduction: int
    attention_fn: AttentionFn

    @nn.compact
    def __call__(self, x: Features, guidance: Guidance, valid: Validity) -> tuple[Features, None]:
        width = x.shape[-1]
        y = source = ModulatedNorm(name="attention_norm")(x, guidance.summary)
        if self.reduction > 1:
            source = Dense(width, name="reduce")(pixel_unshuffle(y, self.reduction))
            source = _layer_norm(source, "reduce_norm")
        queries = rearrange(y, "b h w c -> b (h w) c")
        attention = Attention(self.heads, self.attention_fn, name="attention")
        x += attention(queries, source, valid).reshape(x.shape)

        if guidance.tokens is not None:
            z = PreNorm(name="igca_norm")(x, guidance.summary)
            x += InstructionAttention(name="igca")(z, guidance.tokens, valid)

        y = Dense(2 * width, name="ffn_in")(PreNorm(name="ffn_norm")(x, guidance.summary))
        y = nn.gelu(DepthwiseConv(name="ffn_depthwise")(y, valid))
        return x + Dense(width, name="ffn_out")(y), None


class Branch(nn.Module):
    """Overlapping patch embedding, then Transformer blocks."""

    width: int
    stride: int
    heads: int
    reduction: int
    blocks: int
    attention_fn: AttentionFn

    @nn.compact
    def __call__(self, x: Features, guidance: Guidance, valid: Validity) -> Features:
        x = Conv(self.width, 2 * self.stride - 1, self.stride, name="embed")(x, valid)
        blocks = scan_blocks(EncoderBlock, self.blocks)(
            self.heads, self.reduction, self.attention_fn, name="blocks"
        )
        x, _ = blocks(_layer_norm(x, "embed_norm"), guidance, valid)
        return _layer_norm(x, "norm")


class DecoderBlock(nn.Module):
    """Cross-attention of the weather queries to the encoder's last stage (section 3.3.3)."""

    heads: int
    attention_fn: AttentionFn

    @nn.compact
    def __call__(self, queries: Tokens, source: Features, valid: Validity) -> tuple[Tokens, None]:
        width = queries.shape[-1]
        y = _layer_norm(queries, "attention_norm")
        queries += Attention(self.heads, self.attention_fn, name="attention")(y, source, valid)
        y = Dense(4 * width, name="ffn_in")(_layer_norm(queries, "ffn_norm"))
        return queries + Dense(width, name="ffn_out")(nn.gelu(y)), None


class WeatherClean(nn.Module):
    """The network of section 3. It predicts a residual, and is the identity at initialization."""

    config: WeatherCleanConfig
    dtype: Any = jnp.float32
    wcaf_scale: float = 1.0
    attention_fn: AttentionFn = dot_product_attention

    @nn.compact
    def __call__(
        self,
        images: Images,
        prior: Prior,
        extent: Extent | None = None,
        severity: Severity | None = None,
    ) -> Images:
        padded, valid = pad(images, extent, _SIZE_MULTIPLE)
        x = padded.astype(self.dtype)
        if self.config.dnam:
            dnam = Dnam(self.wcaf_scale, self.dtype, self.config.dnam_activation, name="dnam")
            x = dnam(padded, valid, severity)
        guidance = PriorProjection(self.config.prior, name="prior")(prior)
        stages = self._encode_stages(x, guidance, valid)
        task = get_statistic(self, "task", lambda: self._decode_task(stages[-1], valid))
        return crop_to_input(padded + self._predict_residual(stages, task, valid), images)

    def _encode_stages(self, x: Features, guidance: Guidance, valid: Validity) -> list[Features]:
        """Returns Y = T_main(I) + T_IntraPT(SP(I)) for each stage (Eq. 10)."""
        config, stages = self.config, []
        branch = functools.partial(Branch, attention_fn=self.attention_fn)
        for stage, (width, heads) in enumerate(zip(config.widths, config.heads, strict=True)):
            stride, reduction = _STRIDES[stage], _REDUCTIONS[stage]
            main = branch(width, stride, heads, reduction, config.blocks, name=f"main_{stage}")
            y = main(x, guidance, valid)
            if config.intra_pt:
                # Half the width, so that a patch's four sub-patches cost as much as the patch.
                reduction = _INTRA_REDUCTIONS[stage]
                intra = branch(width // 2, stride // 2, heads, reduction, 1, name=f"intra_{stage}")
                sub_patches = pixel_unshuffle(intra(x, guidance, valid), 2)
                y += Dense(width, name=f"merge_{stage}")(sub_patches)
            stages.append(x := y)
        return stages

    def _decode_task(self, source: Features, valid: Validity) -> Float[Array, "batch channels"]:
        """Returns the task feature: the mean of the weather queries after attending to `source`."""
        config, (batch, _, _, width) = self.config, source.shape
        queries = self.param("queries", nn.initializers.normal(1), (config.queries, width))
        queries = jnp.broadcast_to(queries.astype(source.dtype), (batch, *queries.shape))
        decoder = scan_blocks(DecoderBlock, config.decoder_blocks)
        blocks = decoder(config.decoder_heads, self.attention_fn, name="decoder")
        queries, _ = blocks(queries, source, valid)
        return _layer_norm(queries, "decoder_norm").mean(1, dtype=jnp.float32)

    def _predict_residual(
        self, stages: list[Features], task: Float[Array, "batch channels"], valid: Validity
    ) -> Images:
        """Applies the tail: four upsampling convolutions over `stages`, modulated by `task`."""
        *skips, x = (
            ModulatedNorm(name=f"fuse_{index}")(stage, task) for index, stage in enumerate(stages)
        )
        for stage, skip in reversed(list(enumerate(skips))):
            x = nn.gelu(UpsampleConv(skip.shape[-1], name=f"tail_{stage}")(x, valid)) + skip
        x = Conv(3 * _STRIDES[0] ** 2, kernel_init=nn.initializers.zeros, name="head")(x, valid)
        return jnp.tanh(pixel_shuffle(x, _STRIDES[0]).astype(jnp.float32))
