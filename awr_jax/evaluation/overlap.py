"""Records which files a run trained on, and finds them among the scored images."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from awr_jax.datasets.pairs import Pair

TRAINED_IMAGES_KEY = "trained_images"
# With a million training files, 48 bits give a false match for one in 280 million scored files.
_PREFIX_LENGTH = 12


def encode_trained_images(digests: Iterable[str], init_provenance: Mapping[str, Any]) -> str:
    """Returns the manifest entry for the training files with these SHA-256 `digests`.

    It includes the files in `init_provenance`, the provenance of the weights being fine-tuned.
    """
    prefixes = {digest[:_PREFIX_LENGTH] for digest in digests}
    return " ".join(sorted(prefixes | _decode_trained_images(init_provenance)))


def find_trained_pairs(
    pairs: Sequence[Pair], provenance: Mapping[str, Any], get_digest: Callable[[epath.Path], str]
) -> list[str]:
    """Returns the names of the `pairs` whose input or target is a training file in `provenance`."""
    prefixes = _decode_trained_images(provenance)
    if not prefixes:
        return []
    return [
        pair.name
        for pair in pairs
        if any(get_digest(file)[:_PREFIX_LENGTH] in prefixes for file in (pair.input, pair.target))
    ]


def _decode_trained_images(provenance: Mapping[str, Any]) -> set[str]:
    return set((provenance.get(TRAINED_IMAGES_KEY) or "").split())
