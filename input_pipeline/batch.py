"""The batch type. An example is a batch without its leading axis."""

from typing import Any, NamedTuple

from jaxtyping import Float, UInt8, UInt32

from awr_jax.priors.prior import Prior

UNKNOWN_STRENGTH = -1.0


class Crop(NamedTuple):
    """Pixels stay 8-bit until they reach the device."""

    degraded: UInt8[Any, "*batch size size 3"]
    target: UInt8[Any, "*batch size size 3"]


class Batch(NamedTuple):
    crops: tuple[Crop, ...]  # The training crop, then the smaller ones of the multi-scale loss.
    strength: Float[Any, "*batch"]  # Of synthetic weather; `UNKNOWN_STRENGTH` for pairs.
    prior: Prior
    key: UInt32[Any, "*batch 2"]  # From the seed and the example's position, not the device's.
