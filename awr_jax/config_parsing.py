"""Builds frozen config dataclasses from the plain values in config files and manifests."""

import dataclasses
import typing
from collections.abc import Mapping
from typing import Any

from awr_jax.errors import UserError, require

# The fields of a training config, at any depth, that do not affect the trained parameters.
RUNTIME_ONLY_FIELDS = (
    *("log_every", "checkpoint_every", "validate_every", "hash_every"),
    *("keep_checkpoints", "workers", "cache_gigabytes"),
)


class Options(dict[str, Any]):
    """Keyword arguments in a config. They are hashable, so the config can be static under `jit`."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def from_dict[Config](config_class: type[Config], values: Mapping[str, Any]) -> Config:
    """Inverts `dataclasses.asdict`. Fields that are not in `values` keep their defaults."""
    hints = typing.get_type_hints(config_class)
    if unknown_fields := sorted(set(values) - set(hints)):
        raise UserError(f"{config_class.__name__} has no field {', '.join(unknown_fields)}.")
    return config_class(
        **{name: convert_value(hints[name], value) for name, value in values.items()}
    )


def convert_value(hint: Any, value: Any) -> Any:
    """Converts `value`, as parsed from JSON or a `ConfigDict`, to the type `hint`."""
    if isinstance(value, list):
        return tuple(convert_value(Any, item) for item in value)
    if not isinstance(value, Mapping):
        return value
    if hint is Options:
        return Options({name: convert_value(Any, value[name]) for name in sorted(value)})
    hint = getattr(hint, "__value__", hint)  # Unwraps a `type` statement.
    # The `name` field selects the member of a union of dataclasses.
    classes: dict[str | None, Any] = {
        getattr(member, "name", None): member
        for member in typing.get_args(hint) or (hint,)
        if dataclasses.is_dataclass(member)
    }
    name = value.get("name")
    require(name in classes, f"The config field name must be in {list(classes)}, got {name!r}.")
    return from_dict(classes[name], value)
