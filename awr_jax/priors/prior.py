"""The type in which every network takes its text priors."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

DEFAULT_TEXT_ENCODER = "google/siglip-base-patch16-224"
DEFAULT_WIDTH = 768
MAX_LOCAL = 8


class Prior(NamedTuple):
    """Unit-length text embeddings of one image, or of a batch along leading axes.

    The paper encodes weather, tags and global instruction as one text. Separate embeddings can be
    overridden or ablated without encoding again. The network replaces a part whose mask is false
    with its learned "unknown" embedding.
    """

    weather: Float[Any, "*batch width"]
    tags: Float[Any, "*batch width"]
    instruction: Float[Any, "*batch width"]
    global_mask: Bool[Any, "*batch 3"]  # For weather, tags and instruction.
    local: Float[Any, "*batch 8 width"]
    local_mask: Bool[Any, "*batch 8"]


def unknown_prior(width: int = DEFAULT_WIDTH, batch: tuple[int, ...] = ()) -> Prior:
    """Returns a prior with every part masked."""
    return Prior(
        weather=np.zeros((*batch, width), np.float32),
        tags=np.zeros((*batch, width), np.float32),
        instruction=np.zeros((*batch, width), np.float32),
        global_mask=np.zeros((*batch, 3), bool),
        local=np.zeros((*batch, MAX_LOCAL, width), np.float32),
        local_mask=np.zeros((*batch, MAX_LOCAL), bool),
    )
