"""Serializes one image's prior as a `tf.train.Example`."""

import os
from typing import Any, NamedTuple

import numpy as np

from awr_jax.priors.description import Description
from awr_jax.priors.parts import GLOBAL_PARTS, make_prior
from awr_jax.priors.prior import Prior
from awr_jax.priors.tfrecord import Example


class Key(NamedTuple):
    image_hash: str  # The SHA-256 of the image file.
    weather_type: str  # The synthetic weather rendered on the image, or "".


class Record(NamedTuple):
    key: Key
    path: str  # Relative to the exported directory. It is not used for lookups.
    manifest_hash: str  # Identifies the models and prompts that produced the record.
    description: Description
    prior: Prior


def serialize_record(record: Record) -> bytes:
    description, prior = record.description, record.prior
    texts = {
        "image_sha256": [record.key.image_hash],
        "synthetic_kind": [record.key.weather_type],
        "recipe": [record.manifest_hash],
        "weather": [description.weather],
        "weather_options": list(description.probabilities),
        "tags": list(description.tags),
        "instruction": [description.instruction],
        "local_instructions": list(description.local_instructions),
    }
    embeddings = {
        name: [getattr(prior, name)] if present else []
        for name, present in zip(GLOBAL_PARTS, prior.global_mask, strict=True)
    } | {"local": prior.local[prior.local_mask]}

    example = Example()
    features = example.features.feature
    features["path"].bytes_list.value.append(os.fsencode(record.path))
    features["probabilities"].float_list.value.extend(description.probabilities.values())
    for name, values in texts.items():
        features[name].bytes_list.value.extend(text.encode() for text in values)
    for name, rows in embeddings.items():
        # Raw bytes deserialize much faster than a float list.
        raw = (row.astype("<f4").tobytes() for row in rows)
        features[f"embedding/{name}"].bytes_list.value.extend(raw)
    payload: bytes = example.SerializeToString(deterministic=True)
    return payload


def parse_record_header(payload: bytes) -> tuple[Key, str, str]:
    """Returns the `key`, `path` and `manifest_hash` of a record, without building its arrays."""
    return _read_header(Example.FromString(payload).features.feature)


def parse_record(payload: bytes) -> Record:
    features = Example.FromString(payload).features.feature

    def get_texts(name: str) -> tuple[str, ...]:
        return tuple(value.decode() for value in features[name].bytes_list.value)

    def get_embeddings(name: str) -> list[np.ndarray]:
        values = features[f"embedding/{name}"].bytes_list.value
        return [np.frombuffer(value, "<f4") for value in values]

    probabilities = features["probabilities"].float_list.value
    parts = {name: row for name in GLOBAL_PARTS for row in get_embeddings(name)}
    return Record(
        *_read_header(features),
        description=Description(
            weather=get_texts("weather")[0],
            probabilities=dict(zip(get_texts("weather_options"), probabilities, strict=True)),
            tags=get_texts("tags"),
            instruction=get_texts("instruction")[0],
            local_instructions=get_texts("local_instructions"),
        ),
        prior=make_prior(len(parts["weather"]), **parts, local=get_embeddings("local")),
    )


def _read_header(features: Any) -> tuple[Key, str, str]:
    image_hash, weather_type, path, manifest_hash = (
        os.fsdecode(features[name].bytes_list.value[0])
        for name in ("image_sha256", "synthetic_kind", "path", "recipe")
    )
    return Key(image_hash, weather_type), path, manifest_hash
