"""Selects how a network is run for scoring, in `awr eval` and in validation."""

from awr_jax.images.rgb import Rgb
from awr_jax.inference.restorer import Restorer
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.priors.prior import Prior
from awr_jax.serialization.weights import Weights

# The activations of a single pass grow with the image, so larger images are tiled.
MAX_SINGLE_PASS_PIXELS = 2048 * 2048


class ProtocolRestorer:
    """Restores each image in a single pass, as papers do.

    There are two exceptions, which run as in `awr restore`: images with more than
    `MAX_SINGLE_PASS_PIXELS`, and AWR-VIP with `gain` or `stem`. Those two fields are not in the
    paper; they belong to the pretrained weights, whose scores must be the ones that users get.
    """

    def __init__(self, weights: Weights) -> None:
        config = weights.config
        self.weights = weights
        self._single_pass = not (
            isinstance(config, AwrVipConfig) and (config.gain or config.stem > 1)
        )
        self._restorers: dict[bool, Restorer] = {}
        self._oversized_sizes: set[str] = set()

    def __call__(self, image: Rgb, *, prior: Prior | None = None) -> Rgb:
        height, width, _ = image.shape
        is_oversized = height * width > MAX_SINGLE_PASS_PIXELS
        if is_oversized:
            self._oversized_sizes.add(f"{width}×{height}")
        single_pass = self._single_pass and not is_oversized
        if single_pass not in self._restorers:
            self._restorers[single_pass] = Restorer(self.weights, single_pass=single_pass)
        restored: Rgb = self._restorers[single_pass](image, prior=prior)
        return restored

    def describe_inference(self) -> str:
        """Returns how the images were restored so far, for the printed protocol."""
        if not self._single_pass:
            return "as in `awr restore`, with tiles and tone matching (not a paper's network)"
        description = "a single pass over each image, without tiles or tone matching"
        if self._oversized_sizes:
            description += (
                f", except those above {MAX_SINGLE_PASS_PIXELS} pixels, which ran as in "
                f"`awr restore` (sizes {', '.join(sorted(self._oversized_sizes))})"
            )
        return description
