"""Writes an export: Orbax parameters, priors, a manifest, a model card and compiled graphs."""

import dataclasses
import hashlib
import io
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy
from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.models.registry import Params
from awr_jax.priors.prior import Prior, unknown_prior
from awr_jax.serialization import layout
from awr_jax.serialization.integrity import check_finite, hash_params
from awr_jax.serialization.model_card import format_model_card
from awr_jax.serialization.onnx_export import serialize_onnx
from awr_jax.serialization.stablehlo import serialize_stablehlo
from awr_jax.serialization.weights import UNKNOWN, Weights
from awr_jax.storage import (
    create_staging_directory,
    hash_file,
    read_manifest,
    resolve_path,
    translate_write_errors,
    write_json,
)

logger = logging.getLogger(__name__)

# In the order of creation; removal is in reverse. The first entry marks a directory as an export,
# even an interrupted one, and the last marks it as complete.
_ENTRIES = (
    layout.EXPORT_PRIORS,
    layout.EXPORT_PARAMS,
    layout.EXPORT_CLASSIFIER,
    layout.EXPORT_STABLEHLO,
    layout.EXPORT_ONNX,
    layout.EXPORT_MODEL_CARD,
    layout.EXPORT_MANIFEST,
)


def export_weights(
    weights: Weights,
    output_directory: epath.PathLike,
    *,
    compact: bool = False,
    onnx: bool = False,
    weather: str | None = None,
    overwrite: bool = False,
) -> None:
    """Writes `weights` to `output_directory`, replacing an earlier export only if `overwrite`.

    `compact` stores float16 and omits the StableHLO, which duplicates the parameters. `onnx` adds
    an ONNX graph. `weather` selects the prior that is fixed in the graphs, by default "unknown".
    """
    has_graph = onnx or not compact
    require(
        weather is None or has_graph,
        f"--weather {weather} applies to a graph, but --compact without --onnx writes none.",
    )
    unknown = unknown_prior(weights.config.prior.text_width)
    prior = unknown if weather is None else weights.prior_for(weather)

    dtype = np.dtype(np.float16 if compact else np.float32)
    params = _cast_arrays(weights.params, dtype, "The parameters")
    files = {layout.EXPORT_PRIORS: _serialize_priors({UNKNOWN: unknown, **weights.priors})}
    if weights.classifier is not None:
        classifier = _cast_arrays(dict(weights.classifier), dtype, "The classifier's parameters")
        files[layout.EXPORT_CLASSIFIER] = safetensors.numpy.save(classifier)
    manifest = {
        "format_version": layout.EXPORT_VERSION,
        "images": "NHWC, RGB, float in [0, 1], any size",
        "model": dataclasses.asdict(weights.config),
        "text_encoder": weights.text_encoder,
        "graph_prior": weather or UNKNOWN,
        "provenance": weights.provenance,
    }
    files[layout.EXPORT_MODEL_CARD] = format_model_card(manifest).encode()

    directory = resolve_path(output_directory)
    with create_staging_directory(directory) as staging:
        entries = _list_writable_entries(directory, overwrite)
        if onnx:
            files[layout.EXPORT_ONNX] = serialize_onnx(weights.config, weights.params, prior)
        if not compact:
            files[layout.EXPORT_STABLEHLO] = serialize_stablehlo(weights.config, params, prior)
        with translate_write_errors("The export could not be written", "Nothing was replaced."):
            _write_entries(staging, params, files, manifest)
        for name in reversed(entries):
            if (directory / name).exists():
                (directory / name).rename(staging / f"replaced-{name}")
        for name in entries:
            if (staging / name).exists():
                (staging / name).rename(directory / name)
    if has_graph and weights.classifier is not None and weather is None:
        logger.info(
            'The graphs use the "unknown" prior, not the classifier. --weather selects another.'
        )


def _list_writable_entries(directory: epath.Path, overwrite: bool) -> list[str]:
    """Returns the entries to write. Raises `UserError` if one exists and must not be replaced."""
    entries = list(_ENTRIES)
    if _has_user_readme(directory):
        logger.warning(f"Keeping your {directory / layout.EXPORT_MODEL_CARD} as the model card.")
        entries.remove(layout.EXPORT_MODEL_CARD)
    existing = [name for name in entries if (directory / name).exists()]
    require(
        not existing or (overwrite and layout.EXPORT_PRIORS in existing),
        f"{directory} already contains {', '.join(existing)}. Choose another directory, or replace "
        "an earlier export with --overwrite.",
    )
    return entries


def _has_user_readme(directory: epath.Path) -> bool:
    """Returns whether `directory` has a README other than an unedited, generated model card."""
    readme = directory / layout.EXPORT_MODEL_CARD
    if not readme.exists():
        return False
    try:
        manifest = read_manifest(directory / layout.EXPORT_MANIFEST, layout.EXPORT_VERSION)
    except (UserError, FileNotFoundError):
        return True
    return bool(manifest.get("sha256", {}).get(layout.EXPORT_MODEL_CARD) != hash_file(readme))


def _cast_arrays(tree: Params, dtype: np.dtype, description: str) -> Params:
    """Casts the arrays in `tree` to `dtype`. Raises `UserError` on NaN, infinity or overflow."""
    with np.errstate(over="ignore"):
        arrays: Params = jax.tree.map(lambda array: np.asarray(array, dtype, order="C"), tree)
    check_finite(arrays, f"{description}, as {dtype},")
    return arrays


def _serialize_priors(priors: Mapping[str, Prior]) -> bytes:
    parts = {
        field: np.stack([getattr(prior, field) for prior in priors.values()])
        for field in Prior._fields
    }
    check_finite(parts, "The priors")
    archive = io.BytesIO()
    np.savez_compressed(archive, allow_pickle=False, names=list(priors), **parts)
    return archive.getvalue()


def _write_entries(
    directory: epath.Path, params: Params, files: Mapping[str, bytes], manifest: dict[str, Any]
) -> None:
    """Writes `params`, `files`, and then `manifest` with their hashes added."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(directory / layout.EXPORT_PARAMS, params)
    for marker in (directory / layout.EXPORT_PARAMS).glob("commit_success.txt"):
        marker.write_text("")  # Orbax writes the absolute path to it.
    hashes = {layout.EXPORT_PARAMS: hash_params(params)}
    for name, content in files.items():
        (directory / name).write_bytes(content)
        hashes[name] = hashlib.sha256(content).hexdigest()
    write_json(directory / layout.EXPORT_MANIFEST, manifest | {"sha256": hashes})
