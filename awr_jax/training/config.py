"""The typed settings of a training run."""

import dataclasses
import math
from typing import NamedTuple, Self

from awr_jax.errors import require
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.kernels.selection import check_kernels
from awr_jax.losses import LossConfig
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.registry import ModelConfig
from awr_jax.training.optimizer import OptimizerConfig


@dataclasses.dataclass(frozen=True)
class ReproducibilityConfig:
    # Splits the batch into this many shards and sums their gradients in order, so the result is
    # bit-identical on any device count that divides it. 0 leaves both to the compiler.
    shards: int = 0
    deterministic_ops: bool = True  # GPU only. Without it, no two runs are bit-identical.
    hash_every: int = 1000  # Arrays are also hashed at step 0 and at every checkpoint.
    # -1 means `seed`.
    init_seed: int = -1
    order_seed: int = -1
    synthesis_seed: int = -1  # Also seeds crops, flips, prior dropout and the network's noise.

    def __post_init__(self) -> None:
        require(self.shards >= 0, f"reproducibility.shards must be >= 0, got {self.shards}.")
        require(
            self.hash_every > 0,
            f"reproducibility.hash_every must be positive, got {self.hash_every}.",
        )
        for name in ("init_seed", "order_seed", "synthesis_seed"):
            seed = getattr(self, name)
            require(
                seed >= -1, f"reproducibility.{name} must be >= 0, or -1 for `seed`, got {seed}."
            )


class Seeds(NamedTuple):
    init: int
    order: int
    synthesis: int


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    steps: int = 200_000
    epochs: int = 0  # If set, it replaces `steps` once the image count is known.
    seed: int = 0
    batch_size: int = 8  # Global: over all devices and micro-batches.
    micro_batches: int = 1  # The number of gradient accumulation steps.
    ema: float = 0.0  # Decay of the parameters' moving average, which inference then uses.
    log_every: int = 50
    checkpoint_every: int = 5000
    validate_every: int = 5000
    keep_checkpoints: int = 3  # The latest ones. The one with the best validation PSNR is kept too.
    shard_state: bool = False  # FSDP: shards the parameters and optimizer state over the devices.
    kernels: str = "xla"  # Or "fused", which takes effect on a Hopper GPU. See docs/speed.md.
    model: ModelConfig = AwrVipConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    reproducibility: ReproducibilityConfig = ReproducibilityConfig()

    def __post_init__(self) -> None:
        for name in ("steps", "epochs", "seed"):
            value = getattr(self, name)
            require(value >= 0, f"{name} must be >= 0, got {value}.")
        for name in (
            "batch_size",
            "micro_batches",
            "log_every",
            "checkpoint_every",
            "validate_every",
            "keep_checkpoints",
        ):
            value = getattr(self, name)
            require(value > 0, f"{name} must be positive, got {value}.")
        check_kernels(self.kernels)
        require(0 <= self.ema < 1, f"ema must be in [0, 1), got {self.ema}.")
        require(
            not (self.shard_state and self.reproducibility.shards),
            f"shard_state=True excludes reproducibility.shards={self.reproducibility.shards}, "
            "under which every device updates a full copy of the state.",
        )

    @property
    def seeds(self) -> Seeds:
        settings = self.reproducibility
        overrides = settings.init_seed, settings.order_seed, settings.synthesis_seed
        return Seeds(*(self.seed if seed < 0 else seed for seed in overrides))

    def resolve_epochs(self, image_count: int) -> Self:
        """Returns the config with `epochs` converted to `steps` for `image_count` images."""
        if not self.epochs:
            return self
        steps = math.ceil(self.epochs * image_count / self.batch_size)
        return dataclasses.replace(self, steps=steps, epochs=0)
