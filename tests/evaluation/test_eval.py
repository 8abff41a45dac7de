import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import skimage.data
from skimage.metrics import peak_signal_noise_ratio

from awr_jax import Restorer
from awr_jax.evaluation import protocol
from awr_jax.evaluation.overlap import TRAINED_IMAGES_KEY, encode_trained_images
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.weather_clean import WeatherCleanConfig
from awr_jax.serialization.weights import Weights, load_weights
from awr_jax.storage import hash_file

SCORES = {"psnr", "ssim", "psnr_y", "ssim_y"}


@pytest.fixture
def fake_weights(monkeypatch):
    """Makes `awr eval` load the given weights without a network, and returns the restorer calls."""
    calls = []

    def create_restorer(weights, single_pass):
        return lambda image, prior: calls.append((single_pass, prior)) or image

    def install(config=AwrVipConfig(), **fields):  # noqa: B008
        weights = dataclasses.replace(Weights(config, {}), **fields)
        monkeypatch.setattr("awr_jax.serialization.weights.load_weights", lambda name: weights)
        monkeypatch.setattr(protocol, "Restorer", create_restorer)
        return calls

    return install


def test_json_has_documented_keys(evaluate, pairs, halfway):
    summary, printed = evaluate("--data", pairs, "--restored", halfway)
    assert summary["count"] == summary["by_weather"]["haze"]["count"] == 6
    for group in (summary, summary["by_weather"]["haze"], *summary["by_image"]):
        assert set(group["input"]) == set(group["restored"]) == SCORES
        assert group["restored"]["psnr"] - group["input"]["psnr"] == pytest.approx(6.02, abs=0.05)
    assert [image["name"] for image in summary["by_image"]] == [f"input/{n}.png" for n in range(6)]
    assert summary["protocol"] in printed
    assert f"{summary['restored']['psnr']:.2f}" in printed


def test_weights_score_the_same_as_their_restored_files(awr, evaluate, pairs, guided, tmp_path):
    assert awr("restore", pairs / "input", "-o", tmp_path / "out", "--weights", guided[0])[0] == 0
    direct, _ = evaluate("--data", pairs, "--weights", guided[0])
    from_files, _ = evaluate("--data", pairs, "--restored", tmp_path / "out")
    assert direct["by_image"] == from_files["by_image"]
    assert direct["priors"] == "none"


def test_scoring_a_directory_imports_no_framework(pairs, halfway, tmp_path):
    script = (
        "import sys; from awr_jax.cli import main; assert main(sys.argv[1:]) == 0;"
        "assert not {'jax', 'orbax', 'grain', 'torch'} & set(sys.modules)"
    )
    flags = ["--data", pairs, "--restored", halfway, "--report", tmp_path]
    subprocess.run([sys.executable, "-c", script, "eval", *flags], check=True)


def test_true_weather_is_opt_in_and_labeled_as_oracle(evaluate, pairs, guided):
    flags = ["--data", pairs, "--weights", guided[0]]
    plain, oracle, haze, rain = (
        evaluate(*flags, *steering)[0]
        for steering in ([], ["--oracle"], ["--weather", "Fog"], ["--weather", "rain"])
    )
    assert oracle["restored"] == haze["restored"]
    assert len({summary["restored"]["psnr"] for summary in (plain, oracle, rain)}) == 3
    assert "oracle" in oracle["priors"] and "oracle" in haze["priors"]


def test_each_image_gets_its_exported_prior(evaluate, pairs, guided, export, store):
    summary, printed = evaluate(
        "--data", pairs, "--weights", guided[0], export, "--priors", store.directory
    )
    restorer = Restorer(load_weights(guided[0]), single_pass=True)
    for image in summary["by_image"]:
        file = pairs / image["name"]
        restored = restorer(read_rgb(file), prior=store.get(file))
        expected = peak_signal_noise_ratio(read_rgb(pairs / "target" / file.name), restored)
        assert image["restored"]["psnr"] == pytest.approx(expected, abs=1e-9)
    assert "awr priors" in summary["priors"]
    assert f"Priors of {export}: none" in printed


def test_missing_prior_is_reported(awr, pairs_copy, guided, store):
    write_rgb(pairs_copy / "input" / "3.png", np.zeros((48, 56, 3), np.uint8))
    code, printed = awr(
        "eval", "--data", pairs_copy, "--weights", guided[0], "--priors", store.directory
    )
    assert code == 1 and "3.png" in printed and "awr priors" in printed


def test_seeds_are_grouped_and_compared_with_the_first(evaluate, pairs, guided, halfway):
    summary, printed = evaluate("--data", pairs, "--restored", halfway, "--weights", *guided)
    directory, seeds = summary["methods"]
    psnrs = [run["restored"]["psnr"] for run in summary["runs"]]
    assert summary["restored"]["psnr"] == psnrs[0]
    assert (directory["name"], seeds["name"]) == (str(halfway), f"{guided[0].parent}/seed-*")
    assert seeds["psnr"]["mean"] == pytest.approx(np.mean(psnrs[1:]))
    assert seeds["psnr"]["sd"] == pytest.approx(np.std(psnrs[1:], ddof=1))
    assert seeds["psnr"]["difference"] == pytest.approx(np.mean(psnrs[1:]) - psnrs[0])
    assert "{mean:.2f} ± {sd:.2f}".format(**seeds["psnr"]) in printed
    assert "{:+.2f} to {:+.2f}".format(*seeds["psnr"]["interval_over_images"]) in printed


def test_image_names_are_unique_across_datasets(evaluate, pairs_copy, tmp_path):
    shutil.copytree(pairs_copy, tmp_path / "rain")
    for weather_type, role in (("haze", "input"), ("rain", "target")):
        shutil.copytree(pairs_copy / role, tmp_path / "out" / weather_type)
    summary, _ = evaluate(
        "--data", pairs_copy, "--data", tmp_path / "rain", "--restored", tmp_path / "out"
    )
    assert len({image["name"] for image in summary["by_image"]}) == 12
    haze, rain = summary["by_weather"].values()
    assert (haze["restored"], rain["restored"]["psnr"]) == (haze["input"], 100)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--data"),
        ("--data {missing}", "does not exist"),
        ("--data {photos}", "need targets"),
        ("--data {photos} --report {missing} --json {missing}.json", "need targets"),
        ("--data {photos} --data {pairs}", "some have none"),
        ("--data {pairs} --weights {missing}", "not an export"),
        ("--data {pairs} --restored {missing}", "does not exist"),
        ("--data {pairs} --restored {pairs}/input --weather rain", "not --restored"),
        ("--data {pairs} --weights {export} --oracle", "without priors"),
        ("--data {pairs} --weights {export} --oracle --weather rain", "no other steering"),
        ("--data {pairs} --weights {export} --weather sleet", "Unknown weather"),
        ("--data {pairs} --weights {export} --priors {photos}", "contains no priors"),
        ("--data {pairs} --weights {export} {missing} --auto-priors", "export the priors once"),
        ("--data {pairs} --weights {export} --vlm none", "only with --auto-priors"),
        ("--data {pairs} --weights {export} --no-prior --tags sky", "no other steering"),
        ("--data {photos} --lpips", "--lpips needs targets"),
        ("--data {pairs} --niqe --restored {pairs}/input", "NIQE needs at least 96×96"),
        ("--data {pairs} --json {photos}", "is a directory"),
        ("--data {pairs} --json {photos}/0.png", "--overwrite"),
        ("--data {pairs} --report {photos}/0.png", "not a directory"),
    ],
)
def test_eval_reports_invalid_arguments(awr, pairs, photos, export, tmp_path, flags, message):
    paths = {"pairs": pairs, "photos": photos, "export": export, "missing": tmp_path / "missing"}
    code, printed = awr("eval", *(flag.format(**paths) for flag in flags.split()))
    assert code == 1 and message in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda file: file.unlink(), "no image for"),
        (lambda file: file.write_bytes(file.read_bytes()[:200]), "Cannot read"),
        (lambda file: write_rgb(file, read_rgb(file)[:32]), "is 56×32"),
    ],
)
def test_invalid_output_is_reported_and_not_skipped(
    awr, pairs, halfway, tmp_path, corrupt_file, message
):
    corrupt_file(shutil.copytree(halfway, tmp_path / "out") / "4.png")
    code, printed = awr("eval", "--data", pairs, "--restored", tmp_path / "out")
    assert code == 1 and message in printed and "4.png" in printed


@pytest.mark.parametrize(
    ("config", "single_pass"),
    [
        (AwrVipConfig(), True),
        (WeatherCleanConfig(), True),
        (AwrVipConfig(stem=2, gain=True), False),
    ],
)
def test_paper_networks_are_scored_in_a_single_pass(
    evaluate, fake_weights, pairs, config, single_pass
):
    calls = fake_weights(config)
    summary, printed = evaluate("--data", pairs)
    assert calls == [(single_pass, None)] * 6
    assert ("a single pass" in summary["inference"]) == single_pass
    assert f"Inference: {summary['inference']}" in printed and "except" not in printed


def test_oversized_image_is_tiled_and_reported(evaluate, fake_weights, pairs_copy, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_SINGLE_PASS_PIXELS", 48 * 56)
    for role in ("input", "target"):
        write_rgb(pairs_copy / role / "0.png", np.zeros((49, 56, 3), np.uint8))
    calls = fake_weights()
    _, printed = evaluate("--data", pairs_copy)
    assert [single_pass for single_pass, _ in calls] == [False] + [True] * 5
    assert "except those above 2688 pixels" in printed and "56×49" in printed


def test_perception_is_the_default_and_no_prior_disables_it(evaluate, fake_weights, pairs):
    calls = fake_weights(classifier=object(), text_encoder="encoder")
    assert "Priors: built-in perception" in evaluate("--data", pairs)[1]
    assert calls[-1][1] is None
    assert evaluate("--data", pairs, "--no-prior")[0]["priors"] == "none"
    prior = calls[-1][1]
    assert not prior.global_mask.any() and not prior.local_mask.any()


def test_trained_on_images_are_reported(evaluate, fake_weights, pairs, tmp_path):
    pretraining = encode_trained_images([hash_file(pairs / "target" / "1.png")], {})
    trained_images = encode_trained_images(
        [hash_file(pairs / "input" / "4.png")], {TRAINED_IMAGES_KEY: pretraining}
    )
    fake_weights(provenance={TRAINED_IMAGES_KEY: trained_images})
    summary, printed = evaluate("--data", pairs, "--report", tmp_path)
    assert summary["trained_on"] == ["input/1.png", "input/4.png"]
    for text in (printed, (tmp_path / "index.html").read_text(encoding="utf-8")):
        assert "trained on 2 of the 6 scored images" in text
    fake_weights()
    assert "Warning" not in evaluate("--data", pairs)[1]


def test_photos_without_targets_are_scored_by_niqe(evaluate, tmp_path):
    photo = skimage.data.chelsea()
    noise = np.random.default_rng(0).normal(0, 20, photo.shape)
    noisy = (photo + noise).clip(0, 255).astype(np.uint8)
    for directory, pixels in (("snow", noisy), ("out", photo)):
        write_rgb(tmp_path / directory / "cat.png", pixels)
        write_rgb(tmp_path / directory / "icon.png", pixels[:95])
    flags = ["--restored", tmp_path / "out", tmp_path / "snow", "--report", tmp_path / "report"]
    summary, printed = evaluate("--data", tmp_path / "snow", *flags)
    assert (summary["count"], summary["skipped"]) == (1, ["icon.png"])
    assert list(summary["input"]) == ["niqe"] and "icon.png" in printed
    difference = summary["input"]["niqe"] - summary["restored"]["niqe"]
    assert summary["methods"][1]["niqe"]["difference"] == pytest.approx(difference)
    assert difference > 3


def test_lpips_uses_the_downloaded_vgg(evaluate, pairs, halfway, tmp_path, monkeypatch):
    torchvision = pytest.importorskip("torchvision")
    import torch
    from safetensors.torch import save_file

    # Random convolutions replace the 553 MB download, and VGG16's unused classifier is not built.
    torch.manual_seed(0)
    layout = torchvision.models.vgg.cfgs["D"]
    model = torch.nn.ModuleDict({"features": torchvision.models.vgg.make_layers(layout)})
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.03)
    save_file(model.state_dict(), tmp_path / "vgg.safetensors")
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)  # Unless the file is loaded, every distance is zero.
    monkeypatch.setattr(torchvision.models, "vgg16", lambda weights: model)
    monkeypatch.setattr(
        "awr_jax.models.vgg.hf_hub_download", lambda *_: tmp_path / "vgg.safetensors"
    )
    summary, printed = evaluate("--data", pairs, "--restored", halfway, pairs / "target", "--lpips")
    assert summary["input"]["lpips"] > summary["restored"]["lpips"] > 0
    assert summary["runs"][1]["restored"]["lpips"] == 0
    assert "Difference in LPIPS" in printed
