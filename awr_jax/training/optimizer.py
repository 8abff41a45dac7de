"""Optimizers and learning rate schedules, which are defined in fractions of the run."""

import dataclasses
import functools
import math
from collections import Counter
from typing import Any

import jax
import optax
from jaxtyping import Array, Float, Int

from awr_jax.errors import require
from awr_jax.models.registry import Params


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    algorithm: str = "adam"  # Or "muon", which reaches a lower loss in a short run.
    learning_rate: float = 1e-3
    schedule: str = "cosine"  # Or "linear", which also ends at `final_rate`, or "halving".
    final_rate: float = 1e-7
    halvings: tuple[float, ...] = ()  # The fractions of the run at which the learning rate halves.
    warmup: float = 0.0  # A fraction of the run.
    b2: float = 0.999
    weight_decay: float = 0.0  # Applies to the kernels of linear layers.
    clip_norm: float = 0.0  # 0 disables clipping.

    def __post_init__(self) -> None:
        def check_field(name: str, is_valid: bool, expected: str) -> None:
            require(is_valid, f"optimizer.{name} must be {expected}, got {getattr(self, name)!r}.")

        check_field("algorithm", self.algorithm in ("adam", "muon"), "adam or muon")
        schedules = ("cosine", "linear", "halving")
        check_field("schedule", self.schedule in schedules, "cosine, linear or halving")
        check_field("learning_rate", self.learning_rate > 0, "positive")
        check_field("halvings", all(0 <= fraction < 1 for fraction in self.halvings), "in [0, 1)")
        for name in ("warmup", "b2"):
            check_field(name, 0 <= getattr(self, name) < 1, "in [0, 1)")
        for name in ("final_rate", "weight_decay", "clip_norm"):
            check_field(name, getattr(self, name) >= 0, ">= 0")


def get_learning_rate(
    config: OptimizerConfig, total_steps: int, step: Int[Array, ""] | int
) -> Float[Array, ""]:
    """Returns the learning rate of the update that follows `step` completed steps."""
    peak, decay_steps = config.learning_rate, max(total_steps, 1)
    if config.schedule == "cosine":
        decay = optax.cosine_decay_schedule(peak, decay_steps, alpha=config.final_rate / peak)
    elif config.schedule == "linear":
        decay = optax.linear_schedule(peak, config.final_rate, decay_steps)
    else:
        # Rounded first, because 0.07 * 100 exceeds 7 in floating point.
        counts = Counter(math.ceil(round(x * decay_steps, 6)) for x in config.halvings)
        scales = {boundary: 0.5**count for boundary, count in counts.items()}
        decay = optax.piecewise_constant_schedule(peak, scales)
    warmup = optax.linear_schedule(0.0, 1.0, max(config.warmup * total_steps, 1))
    learning_rate: Array = decay(step) * warmup(step + 1)
    return learning_rate


def create_optimizer(config: OptimizerConfig, total_steps: int) -> optax.GradientTransformation:
    schedule = functools.partial(get_learning_rate, config, total_steps)
    if config.algorithm == "muon":
        optimizer = optax.contrib.muon(
            schedule,
            weight_decay=config.weight_decay,
            adam_b2=config.b2,
            consistent_rms=0.2,  # Matches Adam's update size, so one learning rate serves both.
            muon_weight_dimension_numbers=_get_muon_dimension_numbers,
        )
    else:
        optimizer = optax.adamw(
            schedule, b2=config.b2, weight_decay=config.weight_decay, mask=_create_matrix_mask
        )
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    return optax.chain(clip, optimizer)


def _create_matrix_mask(params: Params) -> Params:
    """Marks the kernels of linear layers, single or stacked, except a norm's modulation."""

    def is_matrix(path: tuple[Any, ...], leaf: Array) -> bool:
        names = [key.key for key in path]
        return names[-1] == "kernel" and leaf.ndim <= 3 and "affine" not in names

    mask: Params = jax.tree.map_with_path(is_matrix, params)
    return mask


def _get_muon_dimension_numbers(params: Params) -> Params:
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    dimension_numbers: Params = jax.tree.map(
        lambda is_matrix: axes if is_matrix else None, _create_matrix_mask(params)
    )
    return dimension_numbers
