"""Loads a config by name or path, applies `--config.FIELD=VALUE` flags, and validates it."""

import ast
import dataclasses
import difflib
import importlib
import logging
import pkgutil
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from awr_jax.config_parsing import from_dict
from awr_jax.errors import UserError, require
from awr_jax.extensions import load_code, resolve_import_path
from awr_jax.models.registry import ModelConfig
from awr_jax.training.config import TrainConfig

logger = logging.getLogger(__name__)

_FLAG_PREFIX = "--config."
_IMPORT_PATH_FIELDS = ("loss.custom", "data.degradation")
# Fields in which named configs differ from release 0.1.0, with that release's values. A run that
# started with such a value keeps it, so that its original command still resumes it.
_LEGACY_VALUES = {"data.augmentation": "scenes", "model.dnam_activation": False}


def list_config_names() -> list[str]:
    """Returns the names of the built-in configs."""
    modules = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])]
    return [name for name in modules if name not in ("base", "loading")]


def load_config(
    name: str,
    flags: Sequence[str] = (),
    model: ModelConfig | None = None,
    resumed_config: Mapping[str, Any] | None = None,
) -> TrainConfig:
    """Returns the built-in config or config file `name`, with `flags` applied.

    `model` replaces the config's model before the flags apply, for fine-tuning. `resumed_config`
    is the stored config of the run that is being resumed, if any.
    """
    values = _read_config_values(name)
    if model is not None:
        values["model"] = dataclasses.asdict(model)
    fields = flatten_dict(values, sep=".")
    overrides = _parse_flags(flags)
    if resumed_config:
        _keep_legacy_values(fields, flatten_dict(dict(resumed_config), sep="."), overrides)
    for field, text in overrides.items():
        if field not in fields:
            matches = difflib.get_close_matches(field, fields, n=1)
            suggestion = f" Did you mean {matches[0]}?" if matches else ""
            raise UserError(f"The config has no field {field}.{suggestion}")
        fields[field] = _parse_value(field, text, fields[field])
    if "steps" in overrides:
        require(
            "epochs" not in overrides or not fields["epochs"],
            f"Set steps or epochs, not both; got steps={fields['steps']}, "
            f"epochs={fields['epochs']}.",
        )
        fields["epochs"] = 0
    config = from_dict(TrainConfig, unflatten_dict(fields, sep="."))
    # Reports missing user-defined code before a work directory is created.
    config.model.create_model()
    for import_path in filter(None, map(fields.get, _IMPORT_PATH_FIELDS)):
        resolve_import_path(import_path)
    return config


def _read_config_values(name: str) -> dict[str, Any]:
    if name in list_config_names():
        return dict(importlib.import_module(f"awr_jax.configs.{name}").get_config().to_dict())
    require(
        Path(name).is_file(),
        f"--config must be a file or one of {', '.join(list_config_names())}, got {name}.",
    )
    namespace = load_code(name)
    require("get_config" in namespace, f"The config file {name} must define get_config().")
    try:
        return dict(namespace["get_config"]().to_dict())
    except Exception as error:  # User code can raise any type.
        raise UserError(f"get_config() in {name} failed with {error!r}") from error


def _keep_legacy_values(
    fields: dict[str, Any], stored_fields: Mapping[str, Any], overrides: Mapping[str, str]
) -> None:
    """Resets `fields` to the legacy values in `stored_fields`, except those in `overrides`."""
    for field, value in _LEGACY_VALUES.items():
        is_legacy_run = stored_fields.get(field, value) == value
        if is_legacy_run and fields.get(field, value) != value and field not in overrides:
            logger.info(f"The run keeps {field}={value}, with which it started.")
            fields[field] = value


def _parse_flags(flags: Sequence[str]) -> dict[str, str]:
    """Returns the unparsed value of each field that `flags` overrides."""
    overrides, remaining_flags = {}, iter(flags)
    for flag in remaining_flags:
        require(
            flag.startswith(_FLAG_PREFIX),
            f"Unknown argument {flag}. Config fields are set as {_FLAG_PREFIX}FIELD=VALUE.",
        )
        field, separator, text = flag.removeprefix(_FLAG_PREFIX).partition("=")
        overrides[field] = text if separator else next(remaining_flags, "")
    return overrides


def _parse_value(field: str, text: str, default: Any) -> Any:
    """Parses `text` as a value of the same type as `default`."""
    try:
        if isinstance(default, tuple):
            items = ast.literal_eval(text)
            items = items if isinstance(items, tuple | list) else [items]
            # An empty `default` has no element type. Such fields hold numbers.
            return tuple(
                _parse_scalar(str(item), type(default[0] if default else item + 0))
                for item in items
            )
        return _parse_scalar(text, type(default))
    except (ValueError, SyntaxError, KeyError, TypeError):
        raise UserError(f"{field} takes a value like {default!r}, got {text!r}.") from None


def _parse_scalar(text: str, scalar_type: type) -> Any:
    if scalar_type is bool:
        return {"true": True, "false": False, "1": True, "0": False}[text.lower()]
    if scalar_type is int and float(text).is_integer():
        return int(Decimal(text))  # Also accepts 1e5.
    return scalar_type(text)
