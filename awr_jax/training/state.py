"""The state that a run carries from one step to the next."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from awr_jax.models.registry import Params, init_params
from awr_jax.serialization.layout import CHECKPOINT_EMA, CHECKPOINT_PARAMS, CHECKPOINT_PROGRESS
from awr_jax.training.config import TrainConfig
from awr_jax.training.optimizer import create_optimizer


class TrainState(NamedTuple):
    step: Int[Array, ""]
    params: Params
    optimizer: optax.OptState
    ema: Params | None

    @property
    def inference_params(self) -> Params:
        """The parameters that validation and exports use."""
        return self.params if self.ema is None else self.ema

    def to_items(self) -> dict[str, Any]:
        """Returns a checkpoint's items, which are separate so inference reads only parameters."""
        progress = {"step": self.step, "optimizer": self.optimizer}
        items = {CHECKPOINT_PARAMS: self.params, CHECKPOINT_PROGRESS: progress}
        return items if self.ema is None else items | {CHECKPOINT_EMA: self.ema}

    @classmethod
    def from_items(cls, items: dict[str, Any]) -> "TrainState":
        return cls(
            params=items[CHECKPOINT_PARAMS],
            ema=items.get(CHECKPOINT_EMA),
            **items[CHECKPOINT_PROGRESS],
        )


def create_train_state(config: TrainConfig, params: Params | None = None) -> TrainState:
    """Returns the state at step 0, with `params` or else randomly initialized parameters."""
    if params is None:
        params = init_params(config.model, jax.random.key(config.seeds.init))
    optimizer = create_optimizer(config.optimizer, config.steps).init(params)
    ema = jax.tree.map(jnp.copy, params) if config.ema else None
    return TrainState(jnp.zeros((), jnp.int32), params, optimizer, ema)
