import dataclasses
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from awr_jax.errors import UserError
from awr_jax.images.rgb import read_rgb
from awr_jax.priors.store import PriorStore
from awr_jax.priors_export import settings as settings_module
from awr_jax.priors_export.export import export_priors
from awr_jax.priors_export.extractor import Extractor
from awr_jax.priors_export.pretrained import load_pretrained
from awr_jax.priors_export.settings import load_auto_settings, load_settings
from awr_jax.priors_export.text_encoder import TextEncoder
from awr_jax.weather_types import WEATHER_TABLE, WeatherType

KILL_IN_THIRD_BATCH = """
import os, signal, sys, torch
from awr_jax.cli import main
from awr_jax.priors_export.extractor import Extractor
torch.set_num_threads(1)
calls = [Extractor.describe] * 2 + [lambda *_: os.kill(os.getpid(), signal.SIGKILL)]
Extractor.describe = lambda *arguments: calls.pop(0)(*arguments)
main(sys.argv[1:])
"""


@pytest.fixture
def run_export(awr, tiny_config, tmp_path):
    def run(images, *flags):
        common = ("-o", tmp_path / "out", "--config", tiny_config, "--batch-size", 2)
        return awr("priors", images, *common, *flags)

    return run


@pytest.fixture
def model_inputs(monkeypatch):
    """The images that reach the models."""
    images, describe = [], Extractor.describe
    monkeypatch.setattr(
        Extractor, "describe", lambda self, batch: images.extend(batch) or describe(self, batch)
    )
    return images


def read_listing(directory):
    return [json.loads(line) for line in (directory / "priors.jsonl").read_text().splitlines()]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_records_encode_the_listed_text(exported, photos, tiny_clip):
    rows, store, encoder = read_listing(exported), PriorStore(exported), TextEncoder(tiny_clip)
    assert [row["path"] for row in rows] == [f"{index}.png" for index in range(6)]
    for row in rows:
        assert list(row["probabilities"]) == ["rain", "snow", "haze", "lowlight", "clear"]
        assert row["weather"] == max(row["probabilities"], key=row["probabilities"].get)
        assert len(row["local_instructions"]) == len(row["tags"]) > 0
        prior = store.get(photos / row["path"])
        texts = [", ".join(row["tags"]), *filter(None, row["local_instructions"])]
        np.testing.assert_array_equal(
            [prior.tags, *prior.local[prior.local_mask]], encoder.encode(texts)
        )


def test_resumed_export_is_bit_identical(
    run_export, exported, photos, tiny_config, tmp_path, model_inputs
):
    flags = ["-o", tmp_path / "out", "--config", tiny_config, "--batch-size", "2"]
    killed = subprocess.run([sys.executable, "-c", KILL_IN_THIRD_BATCH, "priors", photos, *flags])
    assert killed.returncode == -signal.SIGKILL
    (tmp_path / "out/.partial-0123456789ab-1.tfrecord").write_text("left by an earlier kill")
    assert run_export(photos)[0] == 0
    assert len(model_inputs) == 2
    assert read_files(tmp_path / "out") == read_files(exported)


@pytest.mark.parametrize("shards", [("0/2", "1/2"), ("1/2", "2/2")])
def test_shards_partition_the_images(run_export, exported, photos, tmp_path, model_inputs, shards):
    for shard in shards:
        assert "3 exported" in run_export(photos, "--shard", shard)[1]
    assert "0 exported, 6 already" in run_export(photos)[1]
    assert len(model_inputs) == 6
    for actual, expected in zip(
        read_listing(tmp_path / "out"), read_listing(exported), strict=True
    ):
        assert actual == expected | {
            "probabilities": pytest.approx(expected["probabilities"], abs=1e-5)
        }


def test_export_skips_known_content_and_unreadable_files(
    run_export, exported, photos, pairs, tmp_path, model_inputs
):
    shutil.copytree(exported, tmp_path / "out")
    images = shutil.copytree(photos, tmp_path / "images")
    shutil.copy(photos / "0.png", images / "copy é.png")
    shutil.copy(next((pairs / "input").iterdir()), images / "1.png")
    (images / "bad.png").write_bytes(b"not an image")
    code, output = run_export(images)
    assert code == 1 and "bad.png" in output
    assert len(model_inputs) == 1 and len(read_listing(tmp_path / "out")) == 7
    PriorStore(tmp_path / "out").require([images / "1.png", images / "copy é.png"])


def test_synthetic_export_describes_rendered_weather(run_export, photos, tmp_path, model_inputs):
    assert run_export(photos, "--synthetic", "fog,lowlight")[0] == 0
    PriorStore(tmp_path / "out").require(photos.iterdir(), ["haze", "lowlight"])
    assert len(model_inputs) == 12
    clean = [read_rgb(photo) for photo in photos.iterdir()]
    assert not any(np.array_equal(render, photo) for render in model_inputs for photo in clean)


def test_changed_settings_require_overwrite(run_export, exported, photos, tmp_path):
    out = shutil.copytree(exported, tmp_path / "out")
    (out / "notes.txt").write_text("mine")
    before, flags = read_files(out), ("--vlm", "none", "--perceiver", "contrastive")
    assert "perceiver: stored 'vlm', requested 'contrastive'" in run_export(photos, *flags)[1]
    assert run_export(photos, "--vlm", tmp_path, "--overwrite")[0] == 1
    assert read_files(out) == before
    assert run_export(photos, *flags, "--overwrite")[0] == 0
    assert (out / "notes.txt").exists()
    prior = PriorStore(out).get(photos / "0.png")
    assert prior.global_mask.tolist() == [True, True, False] and not prior.local_mask.any()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shard", "3/2"], "--shard takes"),
        (["--shard", "0/2", "--overwrite"], "other shards"),
        (["--batch-size", "0"], "--batch-size must be > 0, got 0"),
        (["--vlm", "none"], "--perceiver contrastive"),
        (["--tagger", "dape"], "--ram-checkpoint"),
        (["--vocabulary", "absent.txt"], "absent.txt"),
    ],
)
def test_invalid_arguments_are_reported(run_export, photos, flags, message):
    code, output = run_export(photos, *flags)
    assert code == 1 and message in output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("color = 1", "no setting named color"),
        ("definitions = 'no'", "must be a bool"),
        ("local_prompt = 'Fix the {thing}'", "may contain only"),
        ("kinds = ['rain', 'dust']", r"\[weather.dust\]"),
        ("kinds = [", "not valid TOML"),
    ],
)
def test_invalid_configs_are_reported(tmp_path, text, message):
    (tmp_path / "my.toml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(str(tmp_path / "my.toml"))


def test_config_adds_weather_types_and_omits_definitions(tmp_path):
    (tmp_path / "my.toml").write_text(
        "kinds = ['rain', 'dust']\n"
        "[weather.dust]\noption = 'Dusty'\ndefinition = 'the air is brown'\ncaptions = ['dust']"
    )
    question = load_settings(str(tmp_path / "my.toml")).format_weather_prompt()
    assert "Dusty means that the air is brown" in question and "Snowy" not in question
    assert "means" not in load_settings(definitions=False).format_weather_prompt()


def test_vocabulary_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "tags.txt").write_bytes("sky \r\n\r\ncafé\r\n".encode("utf-8-sig"))
    assert load_settings(vocabulary=str(tmp_path / "tags.txt")).read_vocabulary() == ["sky", "café"]


def test_truncated_text_is_reported(tiny_clip, monkeypatch):
    warnings = []
    monkeypatch.setattr(
        "awr_jax.priors_export.text_encoder.logger.warning", lambda *parts: warnings.append(parts)
    )
    TextEncoder(tiny_clip).encode(["rain", "rain " * 100])
    assert [parts[1:] for parts in warnings] == [(77, "rain " * 100)]


def test_model_with_missing_weights_is_rejected(tiny_clip, tmp_path):
    file = Path(shutil.copytree(tiny_clip, tmp_path / "clip"), "model.safetensors")
    weights = safetensors.numpy.load(file.read_bytes())
    del weights["text_projection.weight"]
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=r"lacks 1 weights.*text_projection"):
        TextEncoder(str(file.parent))


def test_download_size_is_logged_first(awr, photos, tmp_path, monkeypatch):
    def list_downloads(name, *, allow_patterns, dry_run):
        assert dry_run
        return [SimpleNamespace(file_size=7e9, will_download=new) for new in (True, True, False)]

    def raise_offline(name, **_):
        raise OSError("offline")

    monkeypatch.setattr("huggingface_hub.snapshot_download", list_downloads)
    monkeypatch.setattr("transformers.AutoProcessor.from_pretrained", raise_offline)
    code, output = awr("priors", photos, "-o", tmp_path, "--text-encoder", "some/model")
    assert code == 1 and "some/model: 14.0 GB" in output


@pytest.mark.parametrize(
    ("method", "activity"), [("to", "loading"), ("__call__", "describing 2 images")]
)
def test_gpu_out_of_memory_is_reported(run_export, photos, monkeypatch, method, activity):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(f"transformers.LlavaForConditionalGeneration.{method}", raise_out_of_memory)
    code, output = run_export(photos)
    assert code == 1 and f"ran out of memory while {activity}" in output


def test_paper_prompts_list_the_options_and_the_tags():
    settings = load_settings("paper", tagger="zero-shot")
    *definitions, question = settings.format_weather_prompt().splitlines()
    assert len(definitions) == 3 and "Hazy, Rainy, Snowy" in question
    assert "car, road" in settings.format_instruction_prompts("rain", ["car", "road"])[0]


def test_paper_export_with_the_default_prompts_resumes(awr, photos, tiny_config, tmp_path):
    """Release 0.1.0's `paper` config had the default prompts."""
    models, default = load_settings(tiny_config), load_settings()
    overrides = {name: getattr(models, name) for name in ("vlm", "text_encoder", "vocabulary")}
    overrides["tagger"] = "zero-shot"
    prompts = {name: getattr(default, name) for name in ("weather_prompt", "global_prompt")}
    legacy_settings = load_settings("paper", **overrides, **prompts)
    export_priors(photos, tmp_path, legacy_settings, shard=(0, 2))
    manifest = (tmp_path / "priors.json").read_bytes()
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in overrides.items()]
    code, output = awr("priors", photos, "-o", tmp_path, "--config", "paper", *flags)
    assert code == 0 and "3 exported, 3 already" in output and "Keeping the stored" in output
    assert (tmp_path / "priors.json").read_bytes() == manifest


def test_export_of_release_0_1_0_resumes(awr, tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures" / "format_v1"
    directory = shutil.copytree(fixtures / "priors", tmp_path / "priors")
    flags = ("--perceiver", "contrastive", "--vlm", "none")
    code, output = awr("priors", fixtures / "pairs/input", "-o", directory, *flags)
    assert code == 0 and "0 exported, 3 already" in output
    assert read_files(directory) == read_files(fixtures / "priors")
    # New records need the stored manifest, whose hash the existing records contain.
    manifest = json.loads((directory / "priors.json").read_text())
    settings = load_settings(perceiver="contrastive", vlm="none")
    assert json.loads(json.dumps(settings.to_manifest())) == manifest["settings"]


LLAVA = "llava-hf/llava-1.5-7b-hf"


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (None, {}, ("contrastive", "none")),
        (None, {"perceiver": "contrastive"}, ("contrastive", "none")),
        (None, {"vlm": "some/model"}, ("contrastive", "some/model")),
        (None, {"perceiver": "vlm"}, ("vlm", LLAVA)),
        ("default", {}, ("vlm", LLAVA)),
        ("paper", {"tagger": "zero-shot"}, ("vlm", LLAVA)),
    ],
)
def test_auto_priors_load_a_vlm_only_on_request(config, overrides, expected):
    settings = load_auto_settings(config, **overrides)
    assert (settings.perceiver, settings.vlm) == expected


def test_clear_bias_multiplies_only_the_odds_of_clear(tiny_config, photos):
    models = load_settings(tiny_config)
    settings = load_auto_settings(text_encoder=models.text_encoder, vocabulary=models.vocabulary)
    biased, unbiased = (
        np.array(
            [*Extractor(each).describe([read_rgb(photos / "0.png")])[0].probabilities.values()]
        )
        for each in (settings, dataclasses.replace(settings, clear_bias=0.0))
    )
    log_ratios = np.log(biased / unbiased)
    np.testing.assert_allclose(log_ratios - log_ratios[0], [0, 0, 0, 0, 0.5], atol=1e-5)


def test_declared_weather_types_become_options(monkeypatch):
    table = (*WEATHER_TABLE, WeatherType("dust", "dusty", ()))
    monkeypatch.setattr(settings_module, "WEATHER_TABLE", table)
    options = [row.option for row in load_settings().weather]
    assert options == ["Rainy", "Snowy", "Hazy", "Dark", "Dusty", "Clear"]


def test_image_processor_does_not_depend_on_torchvision(tiny_clip):
    _, processor = load_pretrained(transformers.AutoModel, tiny_clip, torch.float32)
    assert isinstance(processor.image_processor, transformers.CLIPImageProcessorPil)
