"""Pads images of any size for a network, and tracks which positions are padding."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

type Images = Float[Array, "batch height width 3"]
type Features = Float[Array, "batch height width channels"]
# The height and width of each image, which is at the top left of its padded array.
type Extent = Int[Array, "batch 2"]


class Validity(NamedTuple):
    """The positions of a network's feature maps that overlap the image. By default, all do."""

    mask: Float[Array, "batch rows columns"] | None = None  # At the coarsest resolution.

    def get_mask(self, x: Features) -> Float[Array, "batch height width 1"] | None:
        """Returns the mask at the resolution of `x`, or None if every position is valid."""
        if self.mask is None:
            return None
        scale = x.shape[1] // self.mask.shape[1]
        return self.mask.repeat(scale, 1).repeat(scale, 2)[..., None].astype(x.dtype)

    def get_extent(self, x: Features) -> Extent | None:
        """Returns the height and width of the valid region of `x`, or None if all is valid."""
        if self.mask is None:
            return None
        sizes = jnp.stack([self.mask[:, :, 0].sum(1), self.mask[:, 0].sum(1)], 1)
        return sizes.astype(jnp.int32) * (x.shape[1] // self.mask.shape[1])

    def zero_padding(self, x: Features) -> Features:
        """Zeroes the invalid positions of `x`, so that a convolution sees an image border."""
        mask = self.get_mask(x)
        return x if mask is None else x * mask

    def count_positions(self, x: Features) -> Float[Array, "#batch 1"]:
        """Returns the number of valid positions in each feature map of `x`."""
        fraction = jnp.ones((1, 1)) if self.mask is None else self.mask.mean((1, 2))[:, None]
        return fraction * (x.shape[1] * x.shape[2])

    def mean(self, x: Features) -> Float[Array, "batch channels"]:
        """Returns the float32 mean of `x` over its valid positions."""
        return self.zero_padding(x).sum((1, 2), dtype=jnp.float32) / self.count_positions(x)


def pad(images: Images, extent: Extent | None, multiple: int) -> tuple[Images, Validity]:
    """Edge-pads `images` until the height and width are multiples of `multiple`.

    Pixels outside `extent` count as padding. Every `multiple`×`multiple` block that overlaps an
    image is valid, so a network's output does not depend on the size of the padded array.
    """
    _, height, width, _ = images.shape
    rows, columns = (
        jnp.arange((size + multiple - 1) // multiple * multiple) for size in (height, width)
    )
    if extent is None:
        if (rows.size, columns.size) != (height, width):
            images = images.take(rows, 1, mode="clip").take(columns, 2, mode="clip")
        return images, Validity()
    heights, widths = extent[:, :1], extent[:, 1:]
    for axis, indices, sizes in ((1, rows, heights), (2, columns, widths)):
        images = _take_per_image(images, jnp.minimum(indices, sizes - 1), axis)
    mask = (rows[::multiple] < heights)[:, :, None] & (columns[::multiple] < widths)[:, None, :]
    return images, Validity(mask.astype(jnp.float32))


def _take_per_image(images: Images, indices: Int[Array, "batch size"], axis: int) -> Images:
    take = functools.partial(jnp.take, axis=axis - 1, mode="clip")
    return jax.vmap(take)(images, indices)


def crop_to_input(padded: Images, original: Images) -> Images:
    """Returns the top-left region of `padded` that has the shape of `original`."""
    return jax.lax.dynamic_slice(padded, (0, 0, 0, 0), original.shape)
