"""Attention of many queries over few keys, in bounded memory."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Bool, Float

from awr_jax.kernels.compiler_hints import save_for_backward

Queries = Float[Array, "batch queries heads depth"]
Keys = Float[Array, "batch keys heads depth"]
KeyMask = Bool[Array, "batch keys"]
type AttentionFn = Callable[[Queries, Keys, Keys, KeyMask | None], Queries]

# The maximum number of logits in memory at once: 8 MiB on a CPU, and 1 GiB elsewhere.
_MAX_CPU_LOGITS, _MAX_ACCELERATOR_LOGITS = 2**21, 2**28


def dot_product_attention(query: Queries, key: Keys, value: Keys, mask: KeyMask | None) -> Queries:
    """Returns softmax(QKᵀ / √d)·V over the keys where `mask` is true."""

    def attend(max_logits: int) -> Queries:
        return _attend_in_chunks(query, key, value, mask, max_logits)

    return save_for_backward(
        jax.lax.platform_dependent(
            cpu=lambda: attend(_MAX_CPU_LOGITS), default=lambda: attend(_MAX_ACCELERATOR_LOGITS)
        )
    )


def cudnn_attention(query: Queries, key: Keys, value: Keys, mask: KeyMask | None) -> Queries:
    """Returns `dot_product_attention` of bfloat16 inputs, computed by cuDNN's fused kernel."""
    if mask is not None:
        mask = jnp.broadcast_to(mask[:, None, None], (len(query), 1, query.shape[1], key.shape[1]))
    return save_for_backward(
        jax.nn.dot_product_attention(query, key, value, mask=mask, implementation="cudnn")
    )


def _attend_in_chunks(
    query: Queries, key: Keys, value: Keys, mask: KeyMask | None, max_logits: int
) -> Queries:
    query = rearrange(query / math.sqrt(query.shape[-1]), "b n head d -> b head n d")
    key, value = rearrange(key, "b k head d -> b head d k"), value.swapaxes(1, 2)

    def attend(chunk: Float[Array, "batch heads n depth"]) -> Float[Array, "batch heads n depth"]:
        logits = jnp.matmul(chunk, key, preferred_element_type=jnp.float32)
        if mask is not None:
            logits += jnp.where(mask, 0, -1e30)[:, None, None]
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        # Normalizing after the matmul is cheaper, because there are more keys than channels.
        total = weights.sum(-1, keepdims=True)
        return (weights.astype(value.dtype) @ value / total).astype(value.dtype)

    count = _count_chunks(query.shape[2], math.prod(query.shape[:3]) * key.shape[-1], max_logits)
    if count == 1:
        return attend(query).swapaxes(1, 2)
    chunks = rearrange(query, "b head (chunk n) d -> chunk b head n d", chunk=count)
    outputs: Array = jax.lax.map(jax.checkpoint(attend, prevent_cse=False), chunks)
    return rearrange(outputs, "chunk b head n d -> b (chunk n) head d")


def _count_chunks(query_count: int, logit_count: int, max_logits: int) -> int:
    """Returns the smallest divisor of `query_count` that leaves a chunk at most `max_logits`."""
    if jax.export.is_symbolic_dim(logit_count):
        return 1
    min_count = min(math.ceil(logit_count / max_logits), query_count)
    return next(count for count in range(min_count, query_count + 1) if query_count % count == 0)


@jax.custom_jvp
def token_softmax(logits: Float[Array, "*axes tokens"]) -> Float[Array, "*axes tokens"]:
    """Returns the softmax over a short last axis, unrolled because XLA:CPU reduces it slowly."""

    def reduce_tokens(combine: Callable[[Array, Array], Array], values: Array) -> Array:
        return functools.reduce(combine, jnp.unstack(values, axis=-1))[..., None]

    weights = jnp.exp(logits - reduce_tokens(jnp.maximum, logits))
    return weights * (1 / reduce_tokens(jnp.add, weights))


@token_softmax.defjvp
def _token_softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Uses the closed form. Differentiating the unrolled terms would take a pass for each."""
    weights, [tangent] = token_softmax(*primals), tangents
    return weights, weights * (tangent - (weights * tangent).sum(-1, keepdims=True))
