"""Compares shared-prefix decoding with transformers' `generate`, one prompt at a time."""

import numpy as np
import pytest
import torch
import transformers

from awr_jax.priors_export import vlm as vlm_module
from awr_jax.priors_export.vlm import (
    ImagePrefix,
    Vlm,
    compute_decoding_batch_size,
    count_cache_bytes,
)

IMAGES = list(np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def vlm(tiny_llava):
    return Vlm(tiny_llava)


def create_inputs(vlm, image, question, answer=""):
    text = f"USER: <image>\n{question} ASSISTANT: {answer}"
    return vlm.processor(text=text, images=[image], return_tensors="pt")


@pytest.mark.parametrize("max_cache_bytes", [1, 40_000, 1 << 30])
def test_answers_match_generate_within_any_cache_budget(vlm, monkeypatch, max_cache_bytes):
    monkeypatch.setattr(vlm_module, "_MIN_CACHE_BYTES", max_cache_bytes)
    monkeypatch.setattr(vlm_module, "_CACHE_BYTES_PER_IMAGE", 0)
    questions = [["Is it dark?", "Say how the whole image is", "a"], ["rain", "snow on the ground"]]
    expected, lengths = [[], []], set()
    for image, prompts, answers in zip(IMAGES, questions, expected, strict=True):
        for question in prompts:
            inputs = create_inputs(vlm, image, question)
            tokens = vlm.model.generate(**inputs, do_sample=False, max_new_tokens=8)
            tokens = tokens[0, inputs.input_ids.shape[1] :].tolist()
            if tokens[-1] in vlm.model.generation_config.eos_token_id:
                tokens.pop()
            answers.append(vlm.processor.decode(tokens, skip_special_tokens=True))
            lengths.add(len(tokens))
    assert 8 in lengths and len(lengths) > 1
    prefix, usage = vlm.encode_images(IMAGES), []
    with vlm.model.register_forward_hook(
        lambda _, __, output: usage.append((len(output.logits), count_cache_bytes(output.cache)))
    ):
        assert vlm.generate_answers(prefix, questions, 8) == expected
    assert all(row_count == 1 or size <= max_cache_bytes for row_count, size in usage)
    assert max(usage)[0] == {1: 1, 40_000: 2, 1 << 30: 5}[max_cache_bytes]


def test_llava_7b_decodes_a_default_batch_within_20_gib():
    """Uses the model's shapes on the meta device: 4 images, and 9 prompts for each."""
    with torch.device("meta"):
        config = transformers.LlavaConfig()  # The defaults are those of LLaVA-1.5 7B.
        model = transformers.LlavaForConditionalGeneration(config).half()
        text, cache = config.text_config, transformers.DynamicCache()
        shape = (4, text.num_key_value_heads, config.image_seq_length + 5, text.head_dim)
        for layer in range(text.num_hidden_layers):
            cache.update(torch.empty(shape).half(), torch.empty(shape).half(), layer)
    token_count = 70 + 48  # A long prompt, and max_new_tokens.
    row_count = compute_decoding_batch_size(ImagePrefix(cache, 4), token_count)
    prefix_bytes = count_cache_bytes(cache)
    row_bytes = prefix_bytes / 4 * (1 + token_count / shape[2])
    sizes = np.array([model.get_memory_footprint(), prefix_bytes, row_count * row_bytes]) / 2**30
    print(f"{row_count} rows of {row_bytes / 2**30:.2f}; weights, prefix, rows: {sizes} GiB")
    assert row_count >= 9 and 13 < sizes[0] < sizes.sum() < 20


@pytest.mark.parametrize("options", [["Rainy", "Snowy", "very Dark"], ["snow", "snow falling"]])
def test_option_scores_match_a_full_forward_pass(vlm, options):
    expected = np.zeros((2, len(options)))
    for row, column in np.ndindex(expected.shape):
        inputs = create_inputs(vlm, IMAGES[row], "What is it?", options[column])
        likelihoods = vlm.model(**inputs).logits[0, :-1].log_softmax(-1)
        expected[row, column] = likelihoods.gather(1, inputs.input_ids[0, 1:, None]).double().sum()
    scores = vlm.score_options(vlm.encode_images(IMAGES), "What is it?", options)
    # The tokens that all options share add one constant, which the softmax removes.
    np.testing.assert_allclose(scores - scores[:, :1], expected - expected[:, :1], atol=1e-4)


def test_each_image_is_encoded_once(vlm):
    batches = []
    with vlm.model.model.vision_tower.register_forward_pre_hook(
        lambda _, arguments: batches.append(len(arguments[0]))
    ):
        prefix = vlm.encode_images(IMAGES)
        vlm.score_options(prefix, "What is it?", ["Rainy", "Snowy"])
        vlm.generate_answers(prefix, [["rain", "snow"], ["fog"]], 2)
    assert batches == [2]
