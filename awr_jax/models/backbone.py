"""Adapts any Flax module to the model interface in `registry`. See docs/extending.md.

A backbone maps padded float32 `images` to an array of the same shape. All else is optional:

- `__call__` receives `prior` and `valid` (a `Validity`) if it declares them.
- The fields `prior_config` and `dtype` receive `config.model.prior` and the compute dtype.
- Other fields that hold JSON values become `config.model.options`.
- The attributes `size_multiple` and `default_tile_size` default to 1 and 768.
"""

import dataclasses
import importlib
import inspect
from typing import Any, Self

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from awr_jax.config_parsing import Options
from awr_jax.errors import require
from awr_jax.extensions import get_import_path, resolve_import_path
from awr_jax.models.conditioning import NO_PRIOR, PriorConfig
from awr_jax.models.padding import Extent, Images, crop_to_input, pad
from awr_jax.priors.prior import Prior

_RESERVED_FIELDS = ("parent", "name", "prior_config", "dtype")
# The backbones of this package, which load without the user naming them.
_BUILT_IN_MODULES = ("awr_jax.models.nafnet",)


@dataclasses.dataclass(frozen=True)
class BackboneConfig:
    """The import path of a Flax module and its constructor arguments. Parsing it runs no code."""

    name: str = "backbone"
    import_path: str = ""
    options: Options = dataclasses.field(default_factory=Options)
    prior: PriorConfig = NO_PRIOR

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """Returns the config that recreates `module`."""
        options = Options()
        for field in sorted(dataclasses.fields(module), key=lambda field: field.name):
            if field.name in _RESERVED_FIELDS:
                continue
            value = getattr(module, field.name)
            if _is_json_value(value):
                options[field.name] = value
            else:
                require(
                    value == field.default,
                    f"{type(module).__name__}.{field.name} must keep its default or be a number, "
                    f"string, bool or tuple, so that it can be stored; got {value!r}.",
                )
        prior = getattr(module, "prior_config", _get_default_prior(type(module)))
        return cls(import_path=get_import_path(type(module)), options=options, prior=prior)

    @property
    def default_tile_size(self) -> int:
        return getattr(self.create_backbone(), "default_tile_size", 768)

    def create_model(
        self, dtype: Any = jnp.float32, strength: float = 1.0, kernels: str = "xla"
    ) -> "BackboneAdapter":
        """Returns the backbone behind the model interface, in `dtype` and with XLA's kernels."""
        require(strength == 1, f"strength applies only to WeatherClean's DNAM, got {strength}.")
        return BackboneAdapter(self.create_backbone(dtype))

    def get_training_kwargs(self, strength: Array, key: Array) -> dict[str, Any]:
        """Returns the model's extra arguments in training: none."""
        return {}

    def create_backbone(self, dtype: Any = jnp.float32) -> nn.Module:
        """Resolves `import_path` and returns an instance of the module."""
        if (module_name := self.import_path.partition(":")[0]) in _BUILT_IN_MODULES:
            importlib.import_module(module_name)
        module_class = resolve_import_path(self.import_path)
        require(
            isinstance(module_class, type) and issubclass(module_class, nn.Module),
            f"model.import_path must name a flax.linen.Module, got {self.import_path!r}.",
        )
        fields = {field.name for field in dataclasses.fields(module_class)}
        unknown_options = sorted(set(self.options) - fields.difference(_RESERVED_FIELDS))
        require(
            not unknown_options,
            f"model.options has {unknown_options}, which are not fields of {self.import_path}.",
        )
        default_prior = _get_default_prior(module_class)
        require(
            "prior_config" in fields
            or self.prior == dataclasses.replace(default_prior, text_width=self.prior.text_width),
            f"{self.import_path} needs a field `prior_config` for model.prior={self.prior}.",
        )
        injected = {"prior_config": self.prior, "dtype": dtype}
        arguments = self.options | {name: injected[name] for name in fields & injected.keys()}
        backbone: nn.Module = module_class(**arguments, parent=None)
        return backbone


class BackboneAdapter(nn.Module):
    """Pads the images to the backbone's `size_multiple`, and crops its output."""

    backbone: nn.Module

    def __call__(self, images: Images, prior: Prior, extent: Extent | None = None) -> Images:
        padded, valid = pad(images, extent, getattr(self.backbone, "size_multiple", 1))
        declared = inspect.signature(self.backbone.__call__).parameters
        arguments = {"prior": prior, "valid": valid}
        restored = self.backbone(
            padded, **{name: value for name, value in arguments.items() if name in declared}
        )
        require(
            restored.shape == padded.shape,
            f"{type(self.backbone).__name__} must return the shape of its input, {padded.shape}, "
            f"got {restored.shape}. If it downsamples, set its `size_multiple`.",
        )
        return crop_to_input(restored.astype(jnp.float32), images)


def _get_default_prior(module_class: type[nn.Module]) -> PriorConfig:
    """Returns all parts of the prior if `module_class` is called with one, and otherwise none."""
    takes_prior = "prior" in inspect.signature(module_class.__call__).parameters
    return PriorConfig() if takes_prior else NO_PRIOR


def _is_json_value(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_json_value, value))
    return isinstance(value, bool | int | float | str | None)
