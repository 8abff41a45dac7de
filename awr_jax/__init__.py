"""Take rain, snow, haze and darkness out of images."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from awr_jax.inference.restorer import Restorer

__all__ = ["Restorer"]
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    # Lazy, so that `awr --help` and the data workers do not wait for the models.
    if name == "Restorer":
        from awr_jax.inference.restorer import Restorer

        return Restorer
    raise AttributeError(f"module 'awr_jax' has no attribute {name!r}")
