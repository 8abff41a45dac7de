"""Training losses. Each returns one value per example, so a batch can be split in any way."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from awr_jax.errors import require
from awr_jax.extensions import resolve_import_path
from awr_jax.models.padding import Images
from awr_jax.models.vgg import VggWeights, extract_vgg_features

type PerExample = Float[Array, " batch"]


@dataclasses.dataclass(frozen=True)
class LossConfig:
    """The weight of each loss term, and the terms' parameters."""

    psnr: float = 1.0
    smooth_l1: float = 0.0
    perceptual: float = 0.0
    edges: float = 0.0
    # In dB. The gradient of an example tends to zero once its PSNR exceeds `psnr_ceiling`.
    psnr_ceiling: float = 80.0
    # The ceiling starts this many dB lower. With a high initial ceiling, examples without weather
    # make the identity function a local minimum.
    psnr_ramp: float = 0.0
    custom: str = ""  # Import path of `function(restored, target) -> one loss per example`.
    custom_weight: float = 1.0

    def __post_init__(self) -> None:
        names = ["psnr", "smooth_l1", "perceptual", "edges"]
        names += ["custom_weight"] if self.custom else []
        weights = {name: getattr(self, name) for name in names}
        require(
            all(weight >= 0 for weight in weights.values()) and any(weights.values()),
            "Loss weights must be >= 0 with at least one > 0, got "
            f"{', '.join(f'loss.{name}={weight}' for name, weight in weights.items())}.",
        )
        require(self.psnr_ramp >= 0, f"loss.psnr_ramp must be >= 0, got {self.psnr_ramp}.")


def _compute_mean_square(difference: Float[Array, "batch height width channels"]) -> PerExample:
    return jnp.square(difference.astype(jnp.float32)).mean((1, 2, 3))


def psnr_loss(restored: Images, target: Images, ceiling: Float[Array, ""] | float) -> PerExample:
    """Returns the negative PSNR in dB, as in NAFNet. It saturates at `-ceiling`."""
    return 10 * jnp.log10(_compute_mean_square(restored - target) + 10 ** (-ceiling / 10))


def edge_loss(restored: Images, target: Images, ceiling: Float[Array, ""] | float) -> PerExample:
    """Returns the mean absolute finite difference of `restored - target`, in dB.

    Under haze or low light the low-frequency error dominates `psnr_loss`. This term is invariant
    to a constant offset, so it responds to streaks, noise and grid artifacts.
    """
    error = restored - target
    differences = [
        jnp.abs(view[:, offset:] - view[:, :-offset]).mean((1, 2, 3))
        for view in (error, error.swapaxes(1, 2))
        for offset in (1, 4)
    ]
    return 20 * jnp.log10(jnp.stack(differences).mean(0) + 10 ** (-ceiling / 20))


def smooth_l1_loss(restored: Images, target: Images) -> PerExample:
    """Returns the Huber loss with δ = 1 (WeatherClean's Eq. 11)."""
    losses: Images = optax.losses.huber_loss(restored, target)
    return losses.mean((1, 2, 3))


def perceptual_loss(vgg: VggWeights, restored: Images, target: Images, dtype: Any) -> PerExample:
    """Returns the MSE of the `vgg` features, averaged over three layers (WeatherClean's Eq. 12)."""
    restored_features = extract_vgg_features(vgg, restored, dtype)
    target_features = jax.lax.stop_gradient(extract_vgg_features(vgg, target, dtype))
    layers = zip(restored_features, target_features, strict=True)
    errors = [_compute_mean_square(actual - expected) for actual, expected in layers]
    return jnp.stack(errors).mean(0)


def custom_loss(import_path: str, restored: Images, target: Images) -> PerExample:
    """Returns the user-defined loss at `import_path`."""
    losses = jnp.asarray(resolve_import_path(import_path)(restored, target))
    require(
        losses.shape == restored.shape[:1],
        f"loss.custom ({import_path}) must return one value per example, shape "
        f"{restored.shape[:1]}, got shape {losses.shape}.",
    )
    return losses


def restoration_loss(
    config: LossConfig,
    vgg: VggWeights,
    restored: Images,
    target: Images,
    dtype: Any = jnp.float32,
    progress: Float[Array, ""] | float = 1.0,
) -> PerExample:
    """Returns the sum of the terms, weighted by `config`. WeatherClean's Eq. 14 is one case.

    `progress` is the completed fraction of the training run, and `dtype` is VGG's compute dtype.
    """
    loss = jnp.zeros(restored.shape[0])
    ceiling = config.psnr_ceiling - config.psnr_ramp * (1 - progress)
    if config.psnr:
        loss += config.psnr * psnr_loss(restored, target, ceiling)
    if config.edges:
        loss += config.edges * edge_loss(restored, target, ceiling)
    if config.smooth_l1:
        loss += config.smooth_l1 * smooth_l1_loss(restored, target)
    if config.perceptual:
        loss += config.perceptual * perceptual_loss(vgg, restored, target, dtype)
    if config.custom:
        loss += config.custom_weight * custom_loss(config.custom, restored, target)
    return loss
