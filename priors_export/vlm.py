"""Runs many prompts on a vision-language model, with each image encoded once.

Images of one size have prefixes of one length. Every row then advances one token at a time, taken
from its prompt until that ends. So there is no left padding, and no architecture-specific
attention mask or position index.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float
from transformers import Cache

from awr_jax.errors import require
from awr_jax.images.rgb import Rgb
from awr_jax.priors_export.pretrained import get_default_device, load_pretrained

_PLACEHOLDER = "QUESTION-GOES-HERE"
# Each prompt decodes on a copy of its image's KV cache, about 0.35 GiB for LLaVA-1.5 7B. The copies
# share a budget that grows with the batch size, and fits a 24 GB GPU up to the default of 4.
_MIN_CACHE_BYTES = 4 << 30
_CACHE_BYTES_PER_IMAGE = 1 << 30


class ImagePrefix(NamedTuple):
    """The KV cache after each image, and before any prompt."""

    cache: Cache
    image_count: int


class Vlm:
    def __init__(self, name: str) -> None:
        dtype = torch.float32 if get_default_device().type == "cpu" else "auto"
        auto_class = transformers.AutoModelForImageTextToText
        self.model, self.processor = load_pretrained(auto_class, name, dtype)
        require(
            bool(self.processor.chat_template) and not self.model.config.is_encoder_decoder,
            f"The VLM {name} must be a decoder-only model with a chat template.",
        )
        if hasattr(self.processor.image_processor, "do_image_splitting"):
            # SmolVLM would upscale each image and encode 17 tiles of it.
            self.processor.image_processor.do_image_splitting = False
        self._tokenizer = self.processor.tokenizer
        self._prefix_text = self.format_chat(_PLACEHOLDER).partition(_PLACEHOLDER)[0].rstrip(" ")
        eos_ids = self.model.generation_config.eos_token_id or self._tokenizer.eos_token_id
        self._eos_ids = set(np.atleast_1d(eos_ids).tolist())

    def format_chat(self, prompt: str, answer: str | None = None) -> str:
        """Applies the chat template to one image, `prompt`, and the start of an `answer`."""
        content = [{"type": "image"}, {"type": "text", "text": prompt}]
        messages = [{"role": "user", "content": content}]
        if answer is not None:
            messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        text: str = self.processor.apply_chat_template(
            messages,
            add_generation_prompt=answer is None,
            continue_final_message=answer is not None,
        )
        return text.rstrip(" ") if answer is not None else text

    def encode_images(self, images: Sequence[Rgb]) -> ImagePrefix:
        """Runs the model on `images`, which must have one size."""
        has_bos = self._prefix_text.startswith(self._tokenizer.bos_token or _PLACEHOLDER)
        inputs = self.processor(
            text=[self._prefix_text] * len(images),
            images=[[image] for image in images],
            add_special_tokens=not has_bos,
            return_tensors="pt",
        ).to(self.model.device, self.model.dtype)
        cache = self.model(**inputs, use_cache=True, logits_to_keep=1).cache
        # Qwen models store a RoPE offset per row. All are equal here, and the row count changes.
        if getattr(self.model.base_model, "rope_deltas", None) is not None:
            self.model.base_model.rope_deltas = self.model.base_model.rope_deltas[:1]
        return ImagePrefix(cache, len(images))

    def score_options(
        self, prefix: ImagePrefix, prompt: str, options: Sequence[str]
    ) -> Float[np.ndarray, "images options"]:
        """Returns the log-likelihood of each of `options` as the start of `prompt`'s answer."""
        rows = [self._tokenize(self.format_chat(prompt, option)) for option in options]
        # The common tokens run once, except the last, which predicts the first difference.
        columns = zip(*(row[:-1] for row in rows), strict=False)
        start = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns))) - 1
        indices = range(prefix.image_count)
        prompt_cache = self._copy_rows(prefix.cache, indices)
        self._compute_logits(prompt_cache, [rows[0][:start] for _ in indices])
        scores = []
        for row in rows:
            inputs, targets = [row[start:-1] for _ in indices], row[start + 1 :]
            logits = self._compute_logits(
                self._copy_rows(prompt_cache, indices), inputs, len(targets)
            )
            scores.append(logits.log_softmax(-1)[:, range(len(targets)), targets].sum(-1))
        return torch.stack(scores, dim=1).cpu().numpy()

    def generate_answers(
        self, prefix: ImagePrefix, prompts: Sequence[Sequence[str]], max_new_tokens: int
    ) -> list[list[str]]:
        """Returns the greedy answers to each image's `prompts`, in batches of bounded memory."""
        requests = [
            (image_index, self._tokenize(self.format_chat(prompt)))
            for image_index, image_prompts in enumerate(prompts)
            for prompt in image_prompts
        ]
        token_count = max(len(tokens) for _, tokens in requests) + max_new_tokens
        answers: list[list[str]] = [[] for _ in prompts]
        for batch in itertools.batched(requests, compute_decoding_batch_size(prefix, token_count)):
            image_indices, rows = zip(*batch, strict=True)
            outputs = self._decode(
                self._copy_rows(prefix.cache, image_indices), rows, max_new_tokens
            )
            for image_index, tokens in zip(image_indices, outputs, strict=True):
                text = self._tokenizer.decode(tokens, skip_special_tokens=True)
                answers[image_index].append(" ".join(text.split()))
        return answers

    def _decode(
        self, cache: Cache, prompts: Sequence[Sequence[int]], max_new_tokens: int
    ) -> list[list[int]]:
        """Returns the tokens that greedy decoding appends to `prompts`. Consumes `cache`."""
        rows, lengths = [list(prompt) for prompt in prompts], list(map(len, prompts))
        active_rows = list(range(len(rows)))
        start, end = 0, min(lengths)
        while active_rows:
            logits = self._compute_logits(cache, [rows[row][start:end] for row in active_rows])
            unfinished = []
            for index, token in enumerate(logits[:, -1].argmax(-1).tolist()):
                row = active_rows[index]
                if end >= lengths[row]:
                    if token in self._eos_ids:
                        continue
                    rows[row].append(token)
                if end + 1 < lengths[row] + max_new_tokens:
                    unfinished.append(index)
            if len(unfinished) < len(active_rows):
                cache.reorder_cache(self._to_tensor(unfinished))
                active_rows = [active_rows[index] for index in unfinished]
            start, end = end, end + 1
        return [row[length:] for row, length in zip(rows, lengths, strict=True)]

    def _tokenize(self, chat: str) -> list[int]:
        """Returns the tokens of `chat` that follow the image prefix."""
        tokens, prefix = self._tokenizer(
            [chat, self._prefix_text], add_special_tokens=False
        ).input_ids
        return list(tokens[len(prefix) :])

    def _compute_logits(
        self, cache: Cache, rows: Sequence[Sequence[int]], position_count: int = 1
    ) -> Float[torch.Tensor, "rows positions vocabulary"]:
        """Appends `rows` to `cache`, and returns the logits of the last `position_count` tokens."""
        output = self.model(
            self._to_tensor(rows), cache=cache, use_cache=True, logits_to_keep=position_count
        )
        logits: torch.Tensor = output.logits.float()
        return logits

    def _copy_rows(self, cache: Cache, indices: Sequence[int]) -> Cache:
        result = copy.deepcopy(cache)
        result.reorder_cache(self._to_tensor(indices))
        return result

    def _to_tensor(self, values: Sequence[Any]) -> Any:
        return torch.tensor(values, dtype=torch.long, device=self.model.device)


def compute_decoding_batch_size(prefix: ImagePrefix, token_count: int) -> int:
    """Returns how many rows of `prefix`, each `token_count` tokens longer, fit the cache budget."""
    prefix_length = prefix.cache.get_seq_length()
    bytes_per_token = count_cache_bytes(prefix.cache) / (prefix.image_count * prefix_length)
    budget = max(_MIN_CACHE_BYTES, _CACHE_BYTES_PER_IMAGE * prefix.image_count)
    return max(1, int(budget / (bytes_per_token * (prefix_length + token_count))))


def count_cache_bytes(cache: Cache) -> int:
    values = (value for layer in cache.layers for value in vars(layer).values())
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))
