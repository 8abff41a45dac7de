"""Identity functions that change how XLA compiles a program, and the rematerialization policy.

CPU hints are selected when the program is lowered, so other platforms never receive them.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

_RESIDUAL_NAME = "residual"

# Under `jax.checkpoint`, recomputes every value that `save_for_backward` has not marked.
REMAT_POLICY = jax.checkpoint_policies.save_only_these_names(_RESIDUAL_NAME)


def save_for_backward(x: Array) -> Array:
    """Marks `x` as a residual that `REMAT_POLICY` stores for the backward pass."""
    marked: Array = checkpoint_name(x, _RESIDUAL_NAME)
    return marked


def block_fusion(x: Array) -> Array:
    """Returns `x`, and stops XLA:CPU from fusing its producer and consumer into a library call.

    Such a call absorbs the elementwise operations around a matmul or reduction and runs them one
    at a time, materializing every slice and broadcast. Outside it they compile to a single loop.
    """
    y: Array = lax.platform_dependent(x, cpu=_round_to_same_precision, default=_return_input)
    return y


def force_materialization(matrix: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
    """Returns `matrix`, on a CPU as the result of a matmul, which XLA has to write to memory.

    Otherwise XLA:CPU fuses a scan's dynamic slice of `matrix` into the loops that read it, and
    then fails to vectorize them.
    """
    y: Array = lax.platform_dependent(matrix, cpu=_multiply_by_identity, default=_return_input)
    return y


def _return_input(x: Array) -> Array:
    return x


def _round_to_same_precision(x: Array) -> Array:
    precision = jnp.finfo(x.dtype)  # type: ignore[no-untyped-call]
    return lax.reduce_precision(x, precision.nexp, precision.nmant)


def _multiply_by_identity(matrix: Array) -> Array:
    return jnp.eye(len(matrix), dtype=matrix.dtype) @ matrix
