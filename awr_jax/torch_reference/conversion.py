"""Converts a model config and its Flax parameters to a PyTorch module."""

import operator
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
from torch import Tensor, nn

from awr_jax.errors import UserError
from awr_jax.extensions import get_import_path
from awr_jax.models import nafnet
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.registry import ModelConfig, Params
from awr_jax.models.weather_clean import WeatherCleanConfig
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.torch_reference.awr_vip import AwrVip
from awr_jax.torch_reference.layers import BlockSequence
from awr_jax.torch_reference.nafnet import NafNet
from awr_jax.torch_reference.weather_clean import WeatherClean

# The layout conversion of each Flax parameter that PyTorch calls "weight".
_WEIGHT_LAYOUTS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "kernel": lambda kernel: kernel.T if kernel.ndim == 2 else kernel.transpose(3, 2, 0, 1),
    "taps": lambda taps: taps.transpose(2, 0, 1)[:, None],
    "scale": lambda scale: scale,
}


class FixedPriorModel(nn.Module):
    """Restores NHWC float images in [0, 1] with `model` and one unbatched `prior`."""

    def __init__(self, model: nn.Module, prior: Prior) -> None:
        super().__init__()
        self.model = model
        for name, array in prior._asdict().items():
            self.register_buffer(name, torch.tensor(np.asarray(array))[None])

    def forward(self, image: Tensor) -> Tensor:
        # The model broadcasts the prior's batch axis of size 1.
        prior = Prior(*(getattr(self, name) for name in Prior._fields))
        return self.model(image, prior).clamp(0, 1)


def convert_to_torch(
    config: ModelConfig, params: Params, prior: Prior | None = None
) -> FixedPriorModel:
    """Returns the model of `config` with `params` and `prior`, by default the unknown prior."""
    model = create_torch_model(config)
    model.load_state_dict(to_state_dict(model, params))
    return FixedPriorModel(model, prior or unknown_prior(config.prior.text_width)).eval()


def create_torch_model(config: ModelConfig) -> nn.Module:
    """Returns an untrained module for `config` that maps `(images, prior)` to unclipped images."""
    if isinstance(config, AwrVipConfig):
        return AwrVip(config)
    if isinstance(config, WeatherCleanConfig):
        return WeatherClean(config)
    if config.import_path == get_import_path(nafnet.NafNet):
        return NafNet(nafnet.NafNet(**config.options, prior_config=config.prior))
    raise UserError(
        "Only AWR-VIP, WeatherClean and NAFNet convert to PyTorch and ONNX, got "
        f"model.import_path={config.import_path!r}."
    )


def to_state_dict(module: nn.Module, params: Params) -> dict[str, Tensor]:
    """Returns `params`, or their gradients, under the names and in the layouts of `module`."""
    entries = _convert_params(module, jax.tree.map(np.asarray, params))
    return {name: torch.tensor(array) for name, array in entries}


def _convert_params(module: nn.Module, params: Params) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(module, NafNet):
        params = params["backbone"]
    if isinstance(module, BlockSequence):  # Flax stacks the parameters of scanned blocks.
        params = {str(i): jax.tree.map(operator.itemgetter(i), params) for i in range(len(module))}
    if isinstance(module, WeatherClean):  # Its tail is a module, so that it compiles as a region.
        tail = {name: params[name] for name, _ in module.tail.named_children()}
        params = {name: params[name] for name in params.keys() - tail.keys()} | {"tail": tail}
    for name, value in params.items():
        if isinstance(value, dict):
            entries = _convert_params(module.get_submodule(name), value)
            yield from ((f"{name}.{path}", array) for path, array in entries)
        elif name in _WEIGHT_LAYOUTS:
            yield "weight", _WEIGHT_LAYOUTS[name](value)
        else:
            yield name, value
