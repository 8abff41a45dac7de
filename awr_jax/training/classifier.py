"""Trains the weather classifier's head on synthetic weather."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import Bool, Float
from tqdm import tqdm

from awr_jax.images.rgb import Rgb, read_rgb, resize_image
from awr_jax.input_pipeline.transforms import MAX_PHOTO_SIZE
from awr_jax.perception.classifier import INPUT_SIZE, ClassifierHead, extract_features
from awr_jax.weather.examples import synthesize_pair
from awr_jax.weather.sampling import WeatherConfig, sample_weather_types
from awr_jax.weather_types import WEATHER_TYPES

_WEATHER = WeatherConfig(
    kinds=(
        *("clear", "rain", "snow", "haze", "lowlight", "rain,haze", "snow,haze"),
        *("rain,lowlight", "snow,lowlight", "haze,lowlight"),
    ),
    shares=(0.36, 0.15, 0.07, 0.19, 0.1, 0.04, 0.04, 0.015, 0.01, 0.025),
)
_EXAMPLES_PER_PHOTO = 16  # Rendered from one decoding of the file.
_BATCH_SIZE = 256
_EPOCH_COUNT = 12


@dataclasses.dataclass(frozen=True)
class LabeledFeatures:
    features: Float[np.ndarray, "examples features"]
    labels: Bool[np.ndarray, "examples types"]


def train_classifier(
    backbone: Mapping[str, np.ndarray], examples: LabeledFeatures, seed: int
) -> dict[str, np.ndarray]:
    """Fits the head on `examples`, and returns it with `backbone` under "/"-separated keys."""
    head, key = ClassifierHead(), jax.random.key(seed)
    features, labels = jnp.asarray(examples.features), jnp.asarray(examples.labels)
    deviation = features.std(0)
    params = dict(head.init(key, features[:1])["params"]) | {
        "feature_mean": features.mean(0),
        # The offset limits the gain on features that synthetic images barely activate.
        "feature_deviation": deviation + 0.1 * jnp.median(deviation),
    }
    step_count = max(_EPOCH_COUNT * len(features) // _BATCH_SIZE, 100)
    optimizer = optax.adamw(
        optax.cosine_decay_schedule(1e-3, step_count),
        weight_decay=0.1,
        mask=lambda tree: jax.tree.map(lambda leaf: leaf.ndim == 2, tree),
    )

    def compute_loss(params: Any, key: jax.Array) -> jax.Array:
        batch_key, dropout_key = jax.random.split(key)
        rows = jax.random.choice(batch_key, len(features), (_BATCH_SIZE,))
        logits = head.apply({"params": params}, features[rows], True, rngs=dropout_key)
        loss: jax.Array = optax.sigmoid_binary_cross_entropy(logits, labels[rows]).mean()
        return loss

    def train_step(state: tuple[Any, Any], key: jax.Array) -> tuple[tuple[Any, Any], None]:
        params, optimizer_state = state
        gradients = jax.grad(compute_loss)(params, key)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return (optax.apply_updates(params, updates), optimizer_state), None

    keys = jax.random.split(key, step_count)
    (params, _), _ = jax.lax.scan(train_step, (params, optimizer.init(params)), keys)
    tree = {"backbone": unflatten_dict(backbone, sep="/"), "head": jax.device_get(params)}
    return dict(flatten_dict(tree, sep="/"))


def compute_labeled_features(
    backbone: Mapping[str, np.ndarray],
    photos: Sequence[epath.Path],
    example_count: int,
    seed: int,
    worker_count: int,
) -> LabeledFeatures:
    """Renders about `example_count` examples from `photos`, and runs `backbone` on them."""
    batch_count = -(-example_count // _EXAMPLES_PER_PHOTO)
    dataset = (
        grain.MapDataset.source(photos)
        .shuffle(seed)
        .repeat()
        .slice(slice(batch_count))
        .random_map(_render_views, seed=seed)
        .to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
        .mp_prefetch(grain.MultiprocessingOptions(worker_count, per_worker_buffer_size=8))
    )
    extract = functools.partial(extract_features, jax.device_put(unflatten_dict(backbone, sep="/")))
    features, labels = [], []
    for views, view_labels in tqdm(dataset, "Extracting features", batch_count, disable=None):
        features.append(extract(np.array(views)))  # The copies release Grain's shared memory.
        labels.append(np.array(view_labels))
    return LabeledFeatures(np.concatenate(jax.device_get(features)), np.concatenate(labels))


def _render_views(path: epath.Path, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    photo = read_rgb(path, max_size=MAX_PHOTO_SIZE)
    views, labels = zip(
        *(_render_view(rng, photo) for _ in range(_EXAMPLES_PER_PHOTO)), strict=True
    )
    return np.stack(views), np.array(labels)


def _render_view(rng: np.random.Generator, photo: Rgb) -> tuple[Rgb, list[bool]]:
    """Renders some views at a larger size, since the classifier sees downscaled images."""
    weather_types = sample_weather_types(rng, _WEATHER)
    size = int(rng.choice((INPUT_SIZE, 288, 400), p=(0.55, 0.25, 0.2)))
    image = synthesize_pair(rng, photo, size, weather_types, _WEATHER, removal={}).degraded
    view = resize_image(image, INPUT_SIZE, INPUT_SIZE)
    return view, [name in weather_types for name in WEATHER_TYPES]
