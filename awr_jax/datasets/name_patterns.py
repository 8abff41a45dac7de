"""Infers roles, splits and weather types from the file and directory names of public datasets."""

import re
from collections.abc import Iterable
from typing import Literal

from awr_jax.images.file_search import fold_name
from awr_jax.weather_types import CLEAR, SPELLINGS

Role = Literal["input", "target", "map"]
Split = Literal["train", "validation", "test"]

_WEATHER_BY_TOKEN = {
    **SPELLINGS,
    **dict.fromkeys(("reside", "sots", "hsts"), "haze"),
    **dict.fromkeys(("csd", "srrs"), "snow"),
    "lol": "lowlight",
}
_WEATHER_BY_FULL_NAME = {CLEAR: CLEAR, "low": "lowlight"}
_INPUT_NAMES = (*SPELLINGS, "input", "inputs", "in", "lq", "low", "degraded", "synthetic")
_TARGET_NAMES = (
    *("target", "targets", "gt", "groundtruth", "hq", "high"),
    *("norain", "clear", "clean"),
)
_MAP_NAMES = ("mask", "masks", "trans", "depth", "rainstreak", "rainregion")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(_INPUT_NAMES, "input"),
    **dict.fromkeys(_TARGET_NAMES, "target"),
    **dict.fromkeys(_MAP_NAMES, "map"),
}
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "tests", "testing", "testset", "eval", "sots"), "test"),
}
_MARKER = "|".join(_ROLES)
# A marker counts only next to a number, as in rain-1 and 01_outdoor_GT, but not in rain-forest.
_MARKED_STEM = re.compile(rf"(?:{_MARKER})[-_ ]?(\d.*)|(\d.*)[-_ ](?:{_MARKER})")


def get_directory_role(name: str) -> Role | None:
    return _ROLES.get(_remove_separators(name))


def get_file_role(stem: str) -> Role | None:
    marker = fold_name(stem).replace(strip_role_marker(stem), "", 1)
    return _ROLES.get(_remove_separators(marker))


def strip_role_marker(stem: str) -> str:
    """Returns `stem` without its role marker: "1" for both rain-1 and norain-1."""
    match = _MARKED_STEM.fullmatch(fold_name(stem))
    return match[1] or match[2] if match else fold_name(stem)


def infer_split(name: str) -> Split | None:
    """Returns the split of the directory `name`, or None if it names none or several."""
    if fold_name(name) == "our485":  # LOL's training directory.
        return "train"
    splits = {_SPLITS[token] for token in _split_tokens(name) if token in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def infer_weather_type(names: Iterable[str]) -> str | None:
    """Returns the weather type in the first of `names` that has any, or None if it has several."""
    for name in names:
        full_name = _remove_separators(name)
        if full_name in _WEATHER_BY_FULL_NAME:
            return _WEATHER_BY_FULL_NAME[full_name]
        tokens = {*_split_tokens(name), full_name} & _WEATHER_BY_TOKEN.keys()
        if weather_types := {_WEATHER_BY_TOKEN[token] for token in tokens}:
            return weather_types.pop() if len(weather_types) == 1 else None
    return None


def _split_tokens(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", fold_name(name))


def _remove_separators(name: str) -> str:
    return re.sub(r"[-_ ]", "", fold_name(name))
