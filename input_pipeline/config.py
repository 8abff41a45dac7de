"""The data section of a training config."""

import dataclasses

from awr_jax.errors import require
from awr_jax.weather.sampling import WeatherConfig


@dataclasses.dataclass(frozen=True)
class DataConfig:
    crop: int = 256
    loss_crops: tuple[int, ...] = ()  # Smaller crops, each a further term of the loss.
    weights: tuple[float, ...] = ()  # One for each source. By default, their image counts.
    workers: int = -1  # Processes that prepare batches. -1 selects by the hardware.
    cache_gigabytes: float = 1.0  # The limit on decoded images that each worker caches.
    validation_share: float = 0.05  # The fraction of scenes held out if there is no --val.
    # Without --priors: "optional" trains on none, and "required" refuses. "bank" gives synthetic
    # weather built-in texts.
    priors: str = "optional"
    # With "bank", varies which weather the prior names, and removes only that from the target.
    selective: bool = False
    prior_dropout: float = 0.2  # The probability of masking the prior. For each part, half that.
    # For clean photos: "scenes" varies scale and color and adds hard negatives, and "paper" only
    # crops, flips and rotates.
    augmentation: str = "scenes"
    # The import path of `function(clean, rng) -> degraded`, which replaces the synthetic weather.
    degradation: str = ""
    weather: WeatherConfig = WeatherConfig()

    def __post_init__(self) -> None:
        constraints = {
            "crop": (self.crop >= 8, "at least 8"),
            "loss_crops": (
                all(8 <= size <= self.crop for size in self.loss_crops),
                f"sizes from 8 to data.crop ({self.crop})",
            ),
            "weights": (all(weight > 0 for weight in self.weights), "positive"),
            "workers": (self.workers >= -1, "-1, 0 or a number of processes"),
            "cache_gigabytes": (self.cache_gigabytes >= 0, "at least 0"),
            "validation_share": (0 <= self.validation_share < 1, "in [0, 1)"),
            "priors": (
                self.priors in ("optional", "required", "bank"),
                "optional, required or bank",
            ),
            "selective": (
                not self.selective or self.priors == "bank",
                "False unless data.priors is bank",
            ),
            "prior_dropout": (0 <= self.prior_dropout <= 1, "in [0, 1]"),
            "augmentation": (self.augmentation in ("scenes", "paper"), "scenes or paper"),
        }
        for name, (is_valid, expected) in constraints.items():
            require(is_valid, f"data.{name} must be {expected}, got {getattr(self, name)!r}.")
