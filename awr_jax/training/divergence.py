"""Stops a run whose loss or state is no longer finite, before that state is saved."""

from typing import NoReturn

import jax
import numpy as np
from jaxtyping import Float

from awr_jax.errors import UserError
from awr_jax.training.state import TrainState


def check_metrics_finite(metrics: Float[np.ndarray, "steps metrics"], last_step: int) -> None:
    """Raises `UserError` for the first non-finite row of `metrics`, which end at `last_step`."""
    is_finite = np.isfinite(metrics).all(axis=1)
    if not is_finite.all():
        first_step = last_step - len(metrics) + 1
        _raise_divergence_error("The loss or its gradient", first_step + int(is_finite.argmin()))


def check_state_finite(state: TrainState) -> None:
    """Raises `UserError` if the update that produced `state` overflowed.

    A step's loss is computed before its update, so the loss cannot show this.
    """
    # A parameter whose square overflows makes the next step non-finite.
    limit = np.sqrt(np.finfo(np.float32).max)
    is_bounded = all((np.abs(array) < limit).all() for array in jax.tree.leaves(state.params))
    if not is_bounded or not all(np.isfinite(array).all() for array in jax.tree.leaves(state)):
        _raise_divergence_error("The parameters or the optimizer state", int(state.step))


def _raise_divergence_error(subject: str, step: int) -> NoReturn:
    raise UserError(
        f"{subject} stopped being finite at step {step}. The last valid checkpoint is kept. Pass "
        "it as --init with a new --workdir, and lower optimizer.learning_rate or set "
        "optimizer.clip_norm."
    )
