"""Serializes a model as a `jax.export` function."""

from typing import cast

import jax
import jax.numpy as jnp

from awr_jax.models.padding import Images
from awr_jax.models.registry import ModelConfig, Params
from awr_jax.priors.prior import Prior

_LOCATIONS_LIMIT = "jax_traceback_in_locations_limit"


def serialize_stablehlo(config: ModelConfig, params: Params, prior: Prior) -> bytes:
    """Returns a function of float32 image batches of any size, with `params` and `prior` fixed."""
    model = config.create_model()

    def restore_images(images: Images) -> Images:
        priors = jax.tree.map(
            lambda part: jnp.broadcast_to(part, (images.shape[0], *part.shape)), prior
        )
        return jnp.clip(cast(Images, model.apply({"params": params}, images, priors)), 0, 1)

    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, height, width, 3"), jnp.float32)
    # Source locations would store local paths in the file.
    previous_limit = jax.config.values[_LOCATIONS_LIMIT]
    jax.config.update(_LOCATIONS_LIMIT, 0)
    try:
        export = jax.export.export(jax.jit(restore_images), platforms=("cpu", "cuda", "tpu"))
        return bytes(export(images).serialize())
    finally:
        jax.config.update(_LOCATIONS_LIMIT, previous_limit)
