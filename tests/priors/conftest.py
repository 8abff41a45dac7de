"""A tiny LLaVA and CLIP with random weights, saved in the directory format of the real ones."""

import json

import pytest

from awr_jax.cli import main

LLAVA_TEMPLATE = (
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content %}{{ part.text or '<image>\n' }}{% endfor %} {% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
VISION = {**SIZES, "image_size": 32, "patch_size": 8}


@pytest.fixture(scope="package", autouse=True)
def single_torch_thread():
    """OpenMP threads busy-wait, which slows tiny models severalfold on a loaded machine."""
    import torch

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


def train_tokenizer(template):
    import tokenizers
    import transformers

    from awr_jax.priors_export.settings import load_settings

    settings = load_settings()
    core = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=120, special_tokens=["<unk>", "<s>", "<image>", "</s>"], show_progress=False
    )
    core.train_from_iterator([settings.format_weather_prompt(), settings.local_prompt], trainer)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>"
    )


def create_image_processor():
    import transformers

    return transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)


@pytest.fixture(scope="session")
def tiny_llava(tmp_path_factory):
    import transformers

    transformers.set_seed(0)
    directory = tmp_path_factory.mktemp("llava")
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**SIZES, vocab_size=120, initializer_range=0.5),
        image_token_id=2,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    # Many tokens end an answer, so that the rows of a batch end at different times.
    model.generation_config.eos_token_id = list(range(3, 120, 8))
    model.save_pretrained(directory)
    transformers.LlavaProcessor(
        create_image_processor(),
        train_tokenizer("<s> $A"),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    ).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    import transformers

    transformers.set_seed(0)
    directory = tmp_path_factory.mktemp("clip")
    text = {**SIZES, "vocab_size": 120, "bos_token_id": 1, "eos_token_id": 3}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=24)
    transformers.CLIPModel(config).save_pretrained(directory)
    transformers.CLIPProcessor(
        create_image_processor(), train_tokenizer("<s> $A </s>")
    ).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="session")
def tiny_config(tiny_llava, tiny_clip, tmp_path_factory):
    """A file for `awr priors --config`."""
    directory = tmp_path_factory.mktemp("config")
    (directory / "tags.txt").write_text("sky\nroad\nstreet light\ncar\n")
    values = {
        "vlm": tiny_llava,
        "text_encoder": tiny_clip,
        "vocabulary": str(directory / "tags.txt"),
        "max_new_tokens": 6,
    }
    (directory / "tiny.toml").write_text(
        "".join(f"{k} = {json.dumps(v)}\n" for k, v in values.items())
    )
    return str(directory / "tiny.toml")


@pytest.fixture(scope="package")
def exported(photos, tiny_config, tmp_path_factory):
    """The photos' priors, in batches of two. Tests must not change this directory."""
    directory = tmp_path_factory.mktemp("priors")
    flags = ["--config", tiny_config, "--batch-size", "2"]
    assert main(["priors", str(photos), "-o", str(directory), *flags]) == 0
    return directory
