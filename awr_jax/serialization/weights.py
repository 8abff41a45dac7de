"""Loads trained weights from an export, a work directory, the Hub or the package itself."""

import contextlib
import dataclasses
import functools
import hashlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import safetensors.numpy
from etils import epath

from awr_jax.config_parsing import convert_value
from awr_jax.errors import UserError, require
from awr_jax.extensions import load_code
from awr_jax.models.backbone import BackboneConfig
from awr_jax.models.registry import ModelConfig, Params, get_param_shapes
from awr_jax.priors.bank import load_bank
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.serialization import layout
from awr_jax.serialization.checkpoint_reader import (
    check_shapes,
    list_checkpoint_steps,
    load_latest_valid_checkpoint,
    rank_checkpoint_steps,
)
from awr_jax.serialization.hub import HUB_SCHEME, download_export
from awr_jax.serialization.integrity import check_finite, hash_params
from awr_jax.storage import hash_file, read_manifest, resolve_path
from awr_jax.weather_types import parse_weather_types

DEFAULT_WEIGHTS = "awr-vip-small"
PRETRAINED_DIRECTORY = epath.Path(__file__).parent.parent / "pretrained"
UNKNOWN = "unknown"

_PROVENANCE_KEYS = ("config", "data_digest", "init", "versions", "devices", "trained_images")


@dataclasses.dataclass(frozen=True)
class Weights:
    config: ModelConfig
    params: Params
    text_encoder: str | None = None  # None if the model was trained without priors.
    priors: Mapping[str, Prior] = dataclasses.field(default_factory=dict)  # By weather type.
    description: str = ""  # Identifies the weights in messages.
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    classifier: Mapping[str, np.ndarray] | None = None  # The weather classifier's parameters.

    @functools.cached_property
    def digest(self) -> str:
        """The identity that work directories and restored outputs store.

        It includes `repr(config)`, so a new field of a model config needs `repr=False`.
        """
        digest = hashlib.sha256(repr(self.config).encode())
        for array in jax.tree.leaves((self.params, dict(self.classifier or {}))):
            digest.update(np.asarray(array).tobytes())
        return digest.hexdigest()

    @property
    def network_digest(self) -> str:
        """The digest without the classifier, which fine-tuning does not use."""
        return dataclasses.replace(self, classifier=None).digest

    @property
    def is_selective(self) -> bool:
        """Whether the network was trained to remove only the weather that its prior names."""
        return bool(self.provenance.get("config", {}).get("data", {}).get("selective"))

    def prior_for(self, weather: str) -> Prior:
        """Returns the stored prior for `weather`, a type ("rain") or a mixture ("rain,haze")."""
        name = ",".join(parse_weather_types(weather))
        require(
            self.text_encoder is not None,
            f"These weights were trained without priors, so weather={weather!r} has no effect.",
        )
        require(
            name in self.priors,
            f"The weights have no prior for {name}, only for: {'; '.join(self.priors)}.",
        )
        return self.priors[name]


def load_weights(
    source: epath.PathLike = DEFAULT_WEIGHTS,
    *,
    checkpoint: str | int | None = None,
    code: str | Path | None = None,
) -> Weights:
    """Loads an export, a work directory or checkpoint, `hf://USER/REPO` or pretrained weights.

    `checkpoint` selects "latest" (the default), "best" or a step of a work directory. `code` is
    the file or module that defines a user's backbone, and is run first.
    """
    if code is not None:
        load_code(code)
    manifest_path, step = _find_manifest(source)
    directory, is_export = manifest_path.parent, manifest_path.name == layout.EXPORT_MANIFEST
    require(
        checkpoint is None or not (is_export or step),
        f"checkpoint={checkpoint} needs a work directory, but {source} is a single set of weights.",
    )
    if is_export:
        weights = _load_export(directory, str(source))
    else:
        selection = step or ("latest" if checkpoint is None else str(checkpoint))
        weights = _load_run(directory, str(source), selection)
    arrays = {"params": weights.params, "priors": weights.priors, "classifier": weights.classifier}
    check_finite(arrays, f"The weights in {source}")
    return weights


def read_model_config(source: epath.PathLike) -> ModelConfig:
    """Returns the model config of the weights at `source`, without initializing JAX's backend."""
    manifest_path, _ = _find_manifest(source)
    if manifest_path.name == layout.EXPORT_MANIFEST:
        model = read_manifest(manifest_path, layout.EXPORT_VERSION)["model"]
    else:
        model = read_manifest(manifest_path, layout.RUN_VERSION)["config"]["model"]
    config: ModelConfig = convert_value(ModelConfig, model)
    return config


def load_classifier(path: epath.PathLike) -> dict[str, np.ndarray]:
    """Reads the weather classifier's parameters from the safetensors file `path`, as float32."""
    try:
        arrays = safetensors.numpy.load(epath.Path(path).read_bytes())
    except safetensors.SafetensorError as error:
        raise UserError(f"The classifier {path} is not a safetensors file: {error}") from error
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def check_param_shapes(config: ModelConfig, params: Params) -> None:
    """Raises `UserError` if the names or shapes in `params` differ from those of `config`."""
    check_shapes(params, get_param_shapes(config))


def _find_manifest(source: epath.PathLike) -> tuple[epath.Path, str | None]:
    """Returns the manifest's path, and the step if `source` is a checkpoint directory.

    A local directory takes precedence over pretrained weights of the same name.
    """
    if str(source).startswith(HUB_SCHEME):
        return download_export(str(source)) / layout.EXPORT_MANIFEST, None
    path = resolve_path(source)
    for directory in (path, PRETRAINED_DIRECTORY / str(source)):
        for name in (layout.EXPORT_MANIFEST, layout.RUN_MANIFEST):
            if (directory / name).exists():
                return directory / name, None
    run_manifest = path.parent.parent / layout.RUN_MANIFEST
    require(
        path.parent.name == layout.CHECKPOINTS and run_manifest.exists(),
        f"{source} is not an export (with {layout.EXPORT_MANIFEST}), a work directory (with "
        f"{layout.RUN_MANIFEST}), {HUB_SCHEME}USER/REPO or the name of pretrained weights "
        f"({DEFAULT_WEIGHTS}).",
    )
    return run_manifest, path.name


def _load_export(directory: epath.Path, description: str) -> Weights:
    manifest = read_manifest(directory / layout.EXPORT_MANIFEST, layout.EXPORT_VERSION)
    classifier_path = directory / layout.EXPORT_CLASSIFIER
    with _translate_read_errors(description):
        params = ocp.load(directory / layout.EXPORT_PARAMS)
        if manifest["format_version"] != 1:
            _verify_hashes(directory, params, manifest["sha256"])
        weights = Weights(
            config=convert_value(ModelConfig, manifest["model"]),
            params=jax.tree.map(lambda array: array.astype(np.float32), params),
            text_encoder=manifest["text_encoder"],
            priors=_load_priors(directory / layout.EXPORT_PRIORS),
            description=description,
            provenance=manifest["provenance"],
            classifier=load_classifier(classifier_path) if classifier_path.exists() else None,
        )
    if isinstance(weights.config, BackboneConfig):  # Its code may have changed since the export.
        check_param_shapes(weights.config, weights.params)
    return weights


def _verify_hashes(directory: epath.Path, params: Params, expected: Mapping[str, str]) -> None:
    actual: dict[str, str | None] = {layout.EXPORT_PARAMS: hash_params(params)}
    for name in (layout.EXPORT_PRIORS, layout.EXPORT_CLASSIFIER):
        actual[name] = hash_file(directory / name) if (directory / name).exists() else None
    for name, digest in actual.items():
        if digest != expected.get(name):
            raise ValueError(f"{name} has hash {digest}, expected {expected.get(name)}.")


def _load_priors(path: epath.Path) -> dict[str, Prior]:
    with np.load(io.BytesIO(path.read_bytes())) as archive:
        rows = zip(archive["names"].tolist(), *map(archive.get, Prior._fields), strict=True)
        return {weather_type: Prior(*parts) for weather_type, *parts in rows}


def _load_run(workdir: epath.Path, name: str, checkpoint: str) -> Weights:
    manifest = read_manifest(workdir / layout.RUN_MANIFEST, layout.RUN_VERSION)
    train_config, text_encoder = manifest["config"], manifest["text_encoder"]
    config = convert_value(ModelConfig, train_config["model"])
    item = layout.CHECKPOINT_EMA if train_config["ema"] else layout.CHECKPOINT_PARAMS
    directory = workdir / layout.CHECKPOINTS
    step, items, scores = load_latest_valid_checkpoint(
        directory, _select_steps(directory, checkpoint), {item: get_param_shapes(config)}
    )
    priors = {UNKNOWN: unknown_prior(config.prior.text_width)}
    if text_encoder == load_bank().text_encoder:
        priors |= load_bank().ready_made()
    total_steps = train_config["steps"]
    last_step = step if checkpoint == "latest" else list_checkpoint_steps(directory)[0]
    status = "finished" if last_step >= total_steps else "UNFINISHED"
    description = f"{name}: the checkpoint at step {step} of {total_steps} ({status})"
    provenance = {key: manifest[key] for key in _PROVENANCE_KEYS if key in manifest}
    provenance |= {"step": step, "scores": scores}
    return Weights(config, items[item], text_encoder, priors, description, provenance)


def _select_steps(directory: epath.Path, checkpoint: str) -> list[int]:
    """Returns the steps in `directory` that match `checkpoint`, in order of preference."""
    steps = list_checkpoint_steps(directory)
    require(bool(steps), f"{directory.parent} has no checkpoint yet.")
    if checkpoint == "latest":
        return steps
    if checkpoint == "best":
        ranked_steps = rank_checkpoint_steps(directory)
        require(
            bool(ranked_steps),
            f"checkpoint=best needs validation scores, but steps {steps} in {directory} have none.",
        )
        return ranked_steps
    require(
        checkpoint in map(str, steps),
        f"checkpoint must be best, latest or one of the steps {steps} in {directory}, got "
        f"{checkpoint}.",
    )
    return [int(checkpoint)]


@contextlib.contextmanager
def _translate_read_errors(source: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Orbax, TensorStore and zipfile share no narrower type.
        raise UserError(f"The weights in {source} are damaged or incomplete: {error}") from error
