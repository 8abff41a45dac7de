"""AWR-VIP's Algorithm 2: extracts the weather, tags and instructions of images."""

import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from awr_jax.images.rgb import Rgb, resize_image
from awr_jax.priors.description import Description
from awr_jax.priors_export.pretrained import translate_memory_errors
from awr_jax.priors_export.settings import NO_VLM, ExportSettings
from awr_jax.priors_export.tag_selection import is_near_in_vocabulary, select_primary_tags
from awr_jax.priors_export.text_encoder import load_text_encoder
from awr_jax.priors_export.vlm import ImagePrefix, Vlm
from awr_jax.weather_types import CLEAR

# Images are resized to a square of this size, without cropping, before any model runs.
INPUT_SIZE = 512


class Extractor:
    """`describe` returns text, which can be edited before `encoder.prior` encodes it."""

    def __init__(self, settings: ExportSettings) -> None:
        self.settings = settings
        self._vocabulary = settings.read_vocabulary()
        self._dape = None
        if settings.tagger == "dape":
            from awr_jax.priors_export.dape import load_dape

            self._dape = load_dape(
                settings.ram_checkpoint, settings.dape_checkpoint, len(self._vocabulary)
            )
        self.encoder = load_text_encoder(settings.text_encoder)
        self.vlm = None if settings.vlm == NO_VLM else Vlm(settings.vlm)

    def describe(self, images: Sequence[Rgb]) -> list[Description]:
        """Returns the weather, the tags and the instructions of each of `images`."""
        images = [resize_image(image, INPUT_SIZE, INPUT_SIZE) for image in images]
        weather_types = [row.kind for row in self.settings.weather]
        biases = np.float32(self.settings.clear_bias) * (np.array(weather_types) == CLEAR)
        with translate_memory_errors(f"describing {len(images)} images"):
            features = self.encoder.encode_images(images)
            prefix = self.vlm.encode_images(images) if self.vlm else None
            probabilities = softmax(self._score_weather(features, prefix) + biases, axis=1)
            labels = [weather_types[index] for index in probabilities.argmax(axis=1)]
            tag_lists = self._select_tags(images, features)
            answers = [[""]] * len(images)
            if self.vlm and prefix is not None:
                prompts = list(map(self.settings.format_instruction_prompts, labels, tag_lists))
                answers = self.vlm.generate_answers(prefix, prompts, self.settings.max_new_tokens)
        return [
            Description(
                weather=label,
                probabilities=dict(zip(weather_types, row, strict=True)),
                tags=tags,
                instruction=instruction,
                local_instructions=tuple(local_instructions),
            )
            for label, row, tags, (instruction, *local_instructions) in zip(
                labels, probabilities.tolist(), tag_lists, answers, strict=True
            )
        ]

    def _score_weather(
        self, features: Float[np.ndarray, "images width"], prefix: ImagePrefix | None
    ) -> Float[np.ndarray, "images options"]:
        if self.settings.perceiver == "vlm" and self.vlm and prefix is not None:
            options = [row.option for row in self.settings.weather]
            return self.vlm.score_options(prefix, self.settings.format_weather_prompt(), options)
        return np.asarray(self.encoder.logit_scale * features @ self._weather_embeddings.T)

    def _select_tags(
        self, images: Sequence[Rgb], features: Float[np.ndarray, "images width"]
    ) -> list[tuple[str, ...]]:
        scores = self._dape.score(images) if self._dape else features @ self._tag_embeddings.T
        by_position = self.settings.merge == "position"
        is_redundant = is_near_in_vocabulary if by_position else self._is_similar
        return [
            tuple(self._vocabulary[tag] for tag in select_primary_tags(row, is_redundant))
            for row in scores
        ]

    def _is_similar(self, tag: int, other: int) -> bool:
        # DAPE has thousands of tags, so they are encoded on demand.
        first, second = (
            self.encoder.encode([self._format_caption(tag), self._format_caption(other)])
            if self._dape
            else self._tag_embeddings[[tag, other]]
        )
        return bool(first @ second >= self.settings.merge_similarity)

    def _format_caption(self, tag: int) -> str:
        return self.settings.tag_caption.format(tag=self._vocabulary[tag])

    @functools.cached_property
    def _tag_embeddings(self) -> Float[np.ndarray, "vocabulary width"]:
        captions = [self._format_caption(tag) for tag in range(len(self._vocabulary))]
        return self.encoder.encode_captions(captions)

    @functools.cached_property
    def _weather_embeddings(self) -> Float[np.ndarray, "options width"]:
        means = [
            self.encoder.encode_captions(row.captions).mean(0) for row in self.settings.weather
        ]
        return np.stack([mean / np.linalg.norm(mean) for mean in means])
