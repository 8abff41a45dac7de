"""Selects each image's prior from flags, a store or the extractor (AWR-VIP's section 3.2.4)."""

import dataclasses
import logging
from typing import TYPE_CHECKING

from etils import epath

from awr_jax.errors import require
from awr_jax.images.readers import read_preview
from awr_jax.images.rgb import Rgb
from awr_jax.priors.description import Description
from awr_jax.priors.instruction_parsing import parse_instruction
from awr_jax.priors.parts import make_prior, override_prior
from awr_jax.priors.prior import Prior
from awr_jax.priors.store import PriorStore
from awr_jax.priors_export.dependencies import require_priors_extra
from awr_jax.priors_export.settings import MAX_READ_SIZE, ExportSettings

if TYPE_CHECKING:
    from awr_jax.serialization.weights import Weights

logger = logging.getLogger(__name__)


class PriorResolver:
    """Each part of `description` overrides that part of an image's prior.

    That prior comes from `source`: a store to look it up in, or settings to extract it with.
    Without one, it is the weights' default for `description.weather`. PyTorch is imported only to
    extract priors, and to encode text other than the weather and a selective instruction.
    """

    def __init__(
        self,
        weights: "Weights",
        description: Description | None = None,
        source: PriorStore | ExportSettings | None = None,
    ) -> None:
        self._store = source if isinstance(source, PriorStore) else None
        self._extractor = None
        self._overrides: Prior | None = None
        description = description or Description()
        is_selection = bool(description.instruction) and weights.is_selective
        if is_selection:
            description = _convert_instruction_to_weather(description)
        has_text = description != Description(weather=description.weather)
        if self._store:
            self._store.require_encoder(weights.text_encoder)

        if has_text or isinstance(source, ExportSettings):
            require(
                weights.text_encoder is not None,
                f"The weights {weights.description!r} were trained without priors, so text cannot "
                "steer them.",
            )
            require_priors_extra()
            from awr_jax.priors_export.extractor import Extractor
            from awr_jax.priors_export.text_encoder import load_text_encoder

            name = str(weights.text_encoder)
            if isinstance(source, ExportSettings):
                self._extractor = Extractor(dataclasses.replace(source, text_encoder=name))
            self._overrides = load_text_encoder(name).prior(description)
        elif description.weather:
            weather = weights.prior_for(description.weather).weather
            self._overrides = make_prior(len(weather), weather=weather)

        # A selection also replaces the instruction from `source`, which would take precedence.
        uses_defaults = source is None or is_selection
        if self._overrides and uses_defaults and description.weather in weights.priors:
            self._overrides = override_prior(weights.priors[description.weather], self._overrides)

    def prior_for(self, path: epath.PathLike) -> Prior | None:
        """Returns the prior of the image file `path`, or None if the user supplied none."""
        if self._store:
            return self._apply_overrides(self._store.get(path))
        if self._extractor:
            return self.prior_for_pixels(read_preview(path, MAX_READ_SIZE))
        return self._overrides

    def prior_for_pixels(self, pixels: Rgb) -> Prior | None:
        """Returns the prior of an image that has no file, such as a video frame."""
        require(
            self._store is None,
            "--priors holds priors for image files only. Use --auto-priors or --weather here.",
        )
        if self._extractor:
            [description] = self._extractor.describe([pixels])
            return self._apply_overrides(self._extractor.encoder.prior(description))
        return self._overrides

    def _apply_overrides(self, prior: Prior) -> Prior:
        return override_prior(prior, self._overrides) if self._overrides else prior


def _convert_instruction_to_weather(description: Description) -> Description:
    """Returns `description` with the weather types that its instruction selects, if any."""
    removed = parse_instruction(description.instruction)
    if removed is None:
        logger.warning("The instruction names no rain, snow, haze or darkness, so it is ignored.")
        return dataclasses.replace(description, instruction="")
    logger.info(f"The instruction selects: {', '.join(removed)}.")
    return dataclasses.replace(description, weather=",".join(removed), instruction="")
