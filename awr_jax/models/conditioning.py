"""AWR-VIP's two ways of injecting text priors (section 3.3), usable in any Flax backbone."""

import dataclasses
import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from awr_jax.kernels.attention import token_softmax
from awr_jax.kernels.lazy_affine import (
    LazyAffine,
    LinearInput,
    layer_normalize,
    pool_pixels,
    project_pixels,
)
from awr_jax.kernels.matmul import multiply_small, pointwise_conv
from awr_jax.models.layers import Dense, get_param, get_statistic
from awr_jax.models.padding import Features, Validity
from awr_jax.priors.parts import GLOBAL_PARTS
from awr_jax.priors.prior import DEFAULT_WIDTH, MAX_LOCAL, Prior

type Tokens = Float[Array, "batch tokens channels"]

_HEAD_WIDTH = 16


@dataclasses.dataclass(frozen=True)
class PriorConfig:
    """The components of the prior that a network uses: the ablations of the paper's Table 4."""

    weather: bool = True
    tags: bool = True
    instruction: bool = True
    local: bool = True
    text_width: int = DEFAULT_WIDTH
    hidden_width: int = 64

    @property
    def used(self) -> bool:
        return self.weather or self.tags or self.instruction or self.local


NO_PRIOR = PriorConfig(weather=False, tags=False, instruction=False, local=False)


class Guidance(NamedTuple):
    """A prior, projected once for all blocks. A disabled component is None."""

    summary: Float[Array, "batch hidden"] | None = None
    tokens: Float[Array, "batch 8 hidden"] | None = None


class PriorProjection(nn.Module):
    """Projects a prior's text embeddings. A learned "unknown" embedding replaces a masked one."""

    config: PriorConfig = PriorConfig()

    @nn.compact
    def __call__(self, prior: Prior, cues: Float[Array, "batch cues"] | None = None) -> Guidance:
        """Returns the projected `prior`. `cues` are extra global inputs, such as Eq. 2's blur."""
        embeddings = [
            self._embed_text(name, getattr(prior, name), prior.global_mask[:, index], ())
            for index, name in enumerate(GLOBAL_PARTS)
            if getattr(self.config, name)
        ]
        embeddings += [] if cues is None else [cues]
        summary = tokens = None
        if embeddings:
            joined = jnp.concatenate(embeddings, -1)
            summary = nn.silu(Dense(self.config.hidden_width, name="join")(joined))
        if self.config.local:
            # Each masked slot has a distinct token. With one token, IGCA's output is constant.
            tokens = self._embed_text("local", prior.local, prior.local_mask, (MAX_LOCAL,))
        return Guidance(summary, tokens)

    def _embed_text(self, name: str, text: Array, mask: Array, slots: tuple[int, ...]) -> Array:
        width = self.config.hidden_width
        unknown = get_param(self, f"unknown_{name}", nn.initializers.normal(1), (*slots, width))
        text = jnp.where(mask[..., None], text, 0).astype(jnp.float32)
        projected = Dense(width, name=name)(text * math.sqrt(text.shape[-1]))
        return layer_normalize(jnp.where(mask[..., None], projected, unknown))


class ModulatedNorm(nn.Module):
    """α·LN(z) + β with α, β = Linear(S) (section 3.3.2). Without S it is a plain LayerNorm."""

    @nn.compact
    def __call__(self, x: Features, summary: Float[Array, "batch hidden"] | None) -> Features:
        return _modulate_norm(self, x, summary).evaluate()


class PreNorm(nn.Module):
    """A `ModulatedNorm` whose output is read only by `Dense` or `InstructionAttention`."""

    @nn.compact
    def __call__(self, x: Features, summary: Float[Array, "batch hidden"] | None) -> LinearInput:
        return _modulate_norm(self, x, summary)


def _modulate_norm(
    module: nn.Module, x: Features, summary: Float[Array, "batch hidden"] | None
) -> LazyAffine:
    width = 2 * x.shape[-1]
    if summary is None:
        affine = get_param(module, "affine", nn.initializers.zeros, (1, width))
    else:
        affine = Dense(width, kernel_init=nn.initializers.zeros, name="affine")(summary)
    scale, shift = jnp.split(affine, 2, -1)
    return LazyAffine(x, 1 + scale, shift, normalized=True)


class InstructionAttention(nn.Module):
    """Instruction-guided cross-attention, IGCA (section 3.3.3).

    Each pixel attends over the instruction tokens, which gives a spatial map A of the text. Then
    Q = x·Wq, K = A·tokens·Wk and V = A·tokens·Wv, and the output is V·softmax(QᵀK / n)ᵀ·Wo:
    channel attention, averaged over the n pixels. A has one column for each token, so it is
    factored out of every product, and no pixel is multiplied by a channels × channels matrix.
    """

    @nn.compact
    def __call__(
        self,
        x: LinearInput,
        tokens: Float[Array, "batch tokens hidden"],
        valid: Validity | None = None,
        scale: Float[Array, " channels"] | None = None,
    ) -> Features:
        """Returns the attention output, multiplied by `scale`. The mean covers only `valid`."""
        valid, channels = valid or Validity(), x.shape[-1]
        text = Dense(3 * channels, use_bias=False, name="text")(tokens)
        spatial_key, key, value = jnp.split(text, 3, -1)
        text_map = token_softmax(project_pixels(x, spatial_key.mT / math.sqrt(channels)))  # A

        def pool_features() -> Float[Array, "batch tokens*channels"]:  # Aᵀx / n
            sums = pool_pixels(x, valid.zero_padding(text_map))
            return rearrange(sums, "b t c -> b (t c)") / valid.count_positions(text_map)

        pooled = get_statistic(self, "pool", pool_features)
        pooled = rearrange(pooled, "b (t c) -> b t c", c=channels)
        query = Dense(channels, use_bias=False, name="query")(pooled)
        attended = attend_over_channels(query, key, value)
        return pointwise_conv(text_map, Dense(channels, name="output")(attended, scale))


def attend_over_channels(query: Tokens, key: Tokens, value: Tokens) -> Tokens:
    """Returns `value`·softmax(`query`ᵀ·`key`)ᵀ, within each head of the channels."""
    head_width = math.gcd(query.shape[-1], _HEAD_WIDTH)
    query, key, value = (
        rearrange(array, "b t (head c) -> b head t c", c=head_width)
        for array in (query, key, value)
    )
    attention = jax.nn.softmax(multiply_small(query.mT, key))
    return rearrange(multiply_small(value, attention.mT), "b head t c -> b t (head c)")
