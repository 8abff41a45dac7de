"""The models, prompts and weather types of an export. `default.toml` documents each."""

import dataclasses
import math
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from awr_jax.config_parsing import from_dict
from awr_jax.errors import UserError, require
from awr_jax.priors.description import format_weather_text
from awr_jax.storage import hash_file
from awr_jax.weather_types import CLEAR, WEATHER_TABLE

MAX_READ_SIZE = 1024  # Larger photos are downscaled to this size when read.
NO_VLM = "none"
PERCEIVERS = ("vlm", "contrastive")
TAGGERS = ("zero-shot", "dape")

_PACKAGE_DIRECTORY = Path(__file__).parent
_NAMED_CONFIGS = {name: _PACKAGE_DIRECTORY / f"{name}.toml" for name in ("default", "paper")}
_FILE_FIELDS = ("vocabulary", "ram_checkpoint", "dape_checkpoint")
_PLACEHOLDERS = {
    "weather_prompt": ("definitions", "options"),
    "global_prompt": ("weather", "tags"),
    "local_prompt": ("weather", "tags", "tag"),
    "tag_caption": ("tag",),
}


@dataclasses.dataclass(frozen=True)
class WeatherOption:
    kind: str
    option: str
    definition: str
    captions: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class ExportSettings:
    vlm: str
    text_encoder: str
    perceiver: str
    weather: tuple[WeatherOption, ...]
    definitions: bool
    max_new_tokens: int
    tagger: str
    vocabulary: str
    ram_checkpoint: str
    dape_checkpoint: str
    merge: str
    merge_similarity: float
    weather_prompt: str
    global_prompt: str
    local_prompt: str
    tag_caption: str
    clear_bias: float = 0.0

    def __post_init__(self) -> None:
        choices = {"perceiver": PERCEIVERS, "tagger": TAGGERS, "merge": ("similarity", "position")}
        for name, allowed in choices.items():
            value = getattr(self, name)
            require(value in allowed, f"{name} must be {' or '.join(allowed)}, got {value!r}.")
        require(
            len(self.weather) > 1,
            f"kinds must list at least 2 weather types, got {[row.kind for row in self.weather]}.",
        )
        require(
            math.isfinite(self.clear_bias), f"clear_bias must be finite, got {self.clear_bias}."
        )
        require(self.max_new_tokens > 0, f"max_new_tokens must be > 0, got {self.max_new_tokens}.")
        require(
            self.vlm != NO_VLM or self.perceiver == "contrastive",
            f"--vlm {NO_VLM} needs --perceiver contrastive, got perceiver={self.perceiver!r}.",
        )
        files = ", ".join(f"{name}={getattr(self, name)!r}" for name in _FILE_FIELDS)
        require(
            self.tagger != "dape" or all(getattr(self, name) for name in _FILE_FIELDS),
            f"DAPE needs --vocabulary, --ram-checkpoint and --dape-checkpoint, got {files}.",
        )
        require(
            self.tagger == "dape" or not (self.ram_checkpoint or self.dape_checkpoint),
            f"The RAM and DAPE checkpoints need --tagger dape, got tagger={self.tagger!r}.",
        )
        for name, placeholders in _PLACEHOLDERS.items():
            template = getattr(self, name)
            try:
                template.format(**dict.fromkeys(placeholders, ""))
            except (LookupError, ValueError, AttributeError) as error:
                expected = ", ".join(f"{{{placeholder}}}" for placeholder in placeholders)
                raise UserError(f"{name} may contain only {expected}, got {template!r}.") from error

    def format_weather_prompt(self) -> str:
        """Returns the prompt of Algorithm 2, line 3."""
        lines = (f"{row.option} means that {row.definition}.\n" for row in self.weather)
        return self.weather_prompt.format(
            definitions="".join(lines) if self.definitions else "",
            options=", ".join(row.option for row in self.weather),
        )

    def format_instruction_prompts(self, weather: str, tags: Sequence[str]) -> list[str]:
        """Returns the global prompt (line 6), and a local prompt (line 11) for each of `tags`."""
        values = {"weather": format_weather_text(weather.split(",")), "tags": ", ".join(tags)}
        local_prompts = (self.local_prompt.format(**values, tag=tag) for tag in tags)
        return [self.global_prompt.format(**values), *local_prompts]

    def read_vocabulary(self) -> list[str]:
        path = self._get_vocabulary_path()
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except UnicodeDecodeError as error:
            raise UserError(f"The vocabulary {path} is not UTF-8: {error}") from error
        tags = [line.strip() for line in lines if line.strip()]
        require(bool(tags), f"The vocabulary {path} has no tags. Write one on each line.")
        return tags

    def to_manifest(self) -> dict[str, Any]:
        """Returns the fields as plain values, with each path replaced by the file's hash."""
        files = {name: getattr(self, name) for name in _FILE_FIELDS}
        files["vocabulary"] = self._get_vocabulary_path()
        hashes = {name: hash_file(path) for name, path in files.items() if path}
        values = dataclasses.asdict(self) | hashes
        if not self.clear_bias:  # Records store the manifest's hash, which this must not change.
            del values["clear_bias"]
        return values

    def _get_vocabulary_path(self) -> Path:
        return Path(self.vocabulary or _PACKAGE_DIRECTORY / "vocabulary.txt")


def load_settings(config: str = "default", **overrides: Any) -> ExportSettings:
    """Returns the defaults, updated by `config` (a name or a TOML file) and then `overrides`."""
    path = _NAMED_CONFIGS.get(config, Path(config))
    values = _read_toml(_NAMED_CONFIGS["default"])
    default_tables = {
        name: table | values["weather"].get(name, {})
        for name, table in _derive_weather_tables().items()
    }
    values["kinds"] = list(default_tables)
    for name, value in (_read_toml(path) | overrides).items():
        require(name in values, f"{path}: there is no setting named {name}.")
        expected = type(values[name])
        require(
            isinstance(value, expected),
            f"{path}: {name} must be a {expected.__name__}, got {value!r}.",
        )
        values[name] = value
    options = []
    for name in values.pop("kinds"):
        try:
            table = default_tables.get(name, {}) | values["weather"].get(name, {})
            options.append(_parse_weather_option({"kind": name, **table}))
        except TypeError as error:
            raise UserError(
                f"{path}: kinds lists {name!r}, which needs a [weather.{name}] table with an "
                "option, a definition and a list of captions."
            ) from error
    return from_dict(ExportSettings, values | {"weather": options})


def load_auto_settings(config: str | None = None, **overrides: Any) -> ExportSettings:
    """Returns the settings of `--auto-priors`, which loads a VLM only on request.

    A `config`, or `vlm` or `perceiver="vlm"` in `overrides`, is such a request. `clear_bias`
    leaves more clean photos unchanged by weights that remove whichever weather the prior names.
    """
    if config is None and overrides.get("perceiver") != "vlm":
        overrides = {"vlm": NO_VLM, "perceiver": "contrastive", "clear_bias": 0.5} | overrides
    return load_settings(config or "default", **overrides)


def _derive_weather_tables() -> dict[str, dict[str, Any]]:
    """Returns a generic table for each declared weather type, which `default.toml` refines."""
    adjectives = {row.name: row.adjective or row.name for row in WEATHER_TABLE} | {CLEAR: CLEAR}
    return {
        name: {
            "option": adjective.capitalize(),
            "definition": f"the photo was taken in {format_weather_text([name])}",
            "captions": [f"a photo taken in {format_weather_text([name])}"],
        }
        for name, adjective in adjectives.items()
    }


def _parse_weather_option(table: Mapping[str, Any]) -> WeatherOption:
    option = from_dict(WeatherOption, table)
    if not (isinstance(option.captions, tuple) and option.captions and option.option):
        raise TypeError(option)
    return option


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML in UTF-8: {error}") from error
