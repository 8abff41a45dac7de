"""The image-text model (SigLIP or CLIP) that encodes text as priors, and ranks captions."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence

import numpy as np
import platformdirs
import torch
import transformers
from jaxtyping import Float
from tqdm import tqdm

from awr_jax.errors import require
from awr_jax.images.rgb import Rgb
from awr_jax.priors.description import Description
from awr_jax.priors.parts import Embedding
from awr_jax.priors.prior import DEFAULT_TEXT_ENCODER, Prior
from awr_jax.priors_export.pretrained import get_cached_revision, load_pretrained
from awr_jax.storage import write_atomically

logger = logging.getLogger(__name__)


class TextEncoder:
    """Encodes texts and images with the model `name`. All embeddings have unit length."""

    def __init__(self, name: str = DEFAULT_TEXT_ENCODER) -> None:
        self.name = name
        self._model, self._processor = load_pretrained(transformers.AutoModel, name, torch.float32)
        require(
            hasattr(self._model, "logit_scale"),
            f"The text encoder {name} is not an image-text model like SigLIP or CLIP.",
        )
        self.logit_scale = float(self._model.logit_scale.exp())
        self._embed = functools.lru_cache(maxsize=4096)(self._embed_text)

    @functools.cached_property
    def width(self) -> int:
        text_config = self._model.config.text_config
        return int(getattr(self._model.config, "projection_dim", 0) or text_config.projection_size)

    def prior(self, description: Description) -> Prior:
        """Returns the prior that encodes `description`."""
        return description.encode(self._embed, self.width)

    def encode(self, texts: Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Encodes `texts` one at a time, so that each result is independent of the batch."""
        progress = tqdm(texts, "Encoding texts", delay=3, leave=False, disable=None)
        return np.stack([self._embed(text) for text in progress])

    def encode_captions(self, captions: Sequence[str]) -> Float[np.ndarray, "captions width"]:
        """Encodes `captions`, with a disk cache for Hub models: a vocabulary is slow on a CPU."""
        if (revision := get_cached_revision(self.name)) is None:
            return self.encode(captions)
        cache_key = hashlib.sha256(json.dumps([revision, *captions]).encode()).hexdigest()
        file = platformdirs.user_cache_path("awr-jax") / "captions" / f"{cache_key}.npy"
        if not file.exists():
            with write_atomically(file) as partial:
                np.save(partial, self.encode(captions))
        embeddings: np.ndarray = np.load(file)
        return embeddings

    def encode_images(self, images: Sequence[Rgb]) -> Float[np.ndarray, "images width"]:
        pixels = self._processor.image_processor(list(images), return_tensors="pt")
        features = self._model.get_image_features(**pixels.to(self._model.device)).pooler_output
        return torch.nn.functional.normalize(features).cpu().numpy()

    def _embed_text(self, text: str) -> Embedding:
        tokenizer = self._processor.tokenizer
        max_length = self._model.config.text_config.max_position_embeddings
        if len(tokenizer(text, verbose=False).input_ids) > max_length:
            logger.warning(
                "The text encoder reads only the first %d tokens of: %r", max_length, text
            )
        # SigLIP pools its last position, so it needs the padding that it was trained with.
        tokens = tokenizer(
            [text],
            padding="max_length",
            truncation=True,
            max_length=max_length,
            return_tensors="pt",
        )
        features = self._model.get_text_features(**tokens.to(self._model.device)).pooler_output
        return torch.nn.functional.normalize(features)[0].cpu().numpy()


@functools.lru_cache(maxsize=1)
def load_text_encoder(name: str) -> TextEncoder:
    """Returns the encoder `name`, cached so that perception and the user's text share it."""
    return TextEncoder(name)
