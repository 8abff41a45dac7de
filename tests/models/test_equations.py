"""Compares each equation of the papers with a calculation in NumPy, SciPy or PyTorch."""

import jax
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from numpy.lib.stride_tricks import sliding_window_view
from safetensors import safe_open
from scipy import ndimage, special
from skimage.metrics import peak_signal_noise_ratio

from awr_jax.errors import UserError
from awr_jax.losses import LossConfig, edge_loss, psnr_loss, restoration_loss, smooth_l1_loss
from awr_jax.models.awr_vip import log_blur_scalar, mix_up
from awr_jax.models.conditioning import InstructionAttention, ModulatedNorm
from awr_jax.models.dnam import Dnam, Severity, sample_training_prompt
from awr_jax.models.padding import Validity
from awr_jax.models.vgg import REPOSITORY, extract_vgg_features, load_vgg
from awr_jax.models.weather_clean import Attention
from benchmarks.inputs import random_images, random_normal, random_params
from benchmarks.torch_losses import Loss
from tests.assertions import assert_close, quick_jit

LUMA = np.array([0.299, 0.587, 0.114])
WEATHER_CLEAN_LOSS = LossConfig(psnr=0, smooth_l1=1, perceptual=0.04)


def apply_with_random_params(module, *arguments):
    params = random_params(module, *arguments)
    return params, np.asarray(quick_jit(module.apply)({"params": params}, *arguments))


def apply_linear(layer, x):
    return np.float64(x) @ layer["kernel"] + layer.get("bias", 0)


def test_modulated_layer_norm():
    x, summary = 3 + 2 * random_normal(2, 3, 5, 8), random_normal(2, 4)
    params, output = apply_with_random_params(ModulatedNorm(), x, summary)
    change, beta = np.split(apply_linear(params["affine"], summary)[:, None, None], 2, -1)
    normalized = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
    assert_close(output, (1 + change) * normalized + beta)


def test_igca_matches_unfactored_channel_attention():
    x, tokens = 3 * random_normal(1, 3, 5, 32), 3 * random_normal(1, 8, 6, seed=1)
    params, output = apply_with_random_params(InstructionAttention(), x, tokens)
    pixels = x.reshape(15, 32)
    spatial_key, key, value = np.split(apply_linear(params["text"], tokens[0]), 3, -1)
    text_map = special.softmax(pixels @ spatial_key.T / np.sqrt(32), -1)
    q, k, v = apply_linear(params["query"], pixels), text_map @ key, text_map @ value
    heads = [
        v[:, head] @ special.softmax(q[:, head].T @ k[:, head] / 15, -1).T
        for head in (slice(0, 16), slice(16, 32))
    ]
    assert_close(output.reshape(15, 32), apply_linear(params["output"], np.hstack(heads)))
    assert output.std((1, 2)).min() > 0.01, "the output must vary between pixels"


def test_blur_scalar_is_inverse_laplacian_variance():
    sharp = random_images(20, 24)
    images = np.stack([sharp, ndimage.gaussian_filter(sharp, (2, 2, 0)), 0 * sharp])
    variances = np.array([ndimage.laplace(image @ LUMA, mode="nearest").var() for image in images])
    blur = np.exp(quick_jit(log_blur_scalar)(images, Validity()))
    np.testing.assert_allclose(blur[:, 0], 1 / (variances + 1e-6), rtol=1e-4)


def test_mix_up_interpolates_by_sigmoid():
    encoder, decoder = random_normal(1, 2, 2, 4), random_normal(1, 2, 2, 4, seed=1)
    assert_close(mix_up(encoder, decoder, np.log(np.float32(3))), 0.75 * encoder + 0.25 * decoder)


def test_wcaf_matches_equations_3_to_6():
    def extract_windows(plane):
        return sliding_window_view(np.pad(plane, 2, "edge"), (5, 5)).reshape(*plane.shape, 25)

    images = random_images(1, 11, 14) * np.linspace(0, 1, 14, dtype=np.float32)[:, None]
    params = random_params(Dnam(), images, Validity(), None)
    # With these parameters, the first output channel is the prompt.
    params["prompt"] = {
        "kernel": np.float32(np.arange(9) == 4).reshape(3, 3, 1, 1),
        "bias": np.zeros(1),
    }
    params["join"] = {"kernel": np.eye(33, 3, -32, np.float32), "bias": np.zeros(3)}
    output = quick_jit(Dnam().apply)({"params": params}, images, Validity(), None)
    luma = images[0] @ LUMA
    high, low = extract_windows(luma).max(-1), extract_windows(luma).min(-1)
    slopes = np.diff(luma, axis=0, append=luma[-1:]), np.diff(luma, append=luma[:, -1:])
    gradient = np.linalg.norm(extract_windows(np.hypot(*slopes)), axis=-1)
    deviation = extract_windows(luma).std(-1)
    contrast = (high - low) / (high + low + 1e-4)
    sharpness = 1 - gradient / (gradient.max() + 1e-4)
    noise = deviation / (deviation.max() + 1e-4)
    expected = special.expit(apply_linear(params["wcaf"], np.dstack([contrast, sharpness, noise])))
    assert_close(output[0, ..., :1], expected)


def test_dnam_is_affine_in_the_image_only_without_activation():
    images = random_images(2, 6, 7)
    batch = np.concatenate([images, images.mean(0, keepdims=True)])

    def measure_nonlinearity(use_activation):
        dnam = Dnam(wcaf_scale=0, use_activation=use_activation)
        _, (first, second, midpoint) = apply_with_random_params(dnam, batch, Validity(), None)
        return np.abs((first + second) / 2 - midpoint).max()

    assert measure_nonlinearity(False) < 1e-5
    assert measure_nonlinearity(True) > 1e-2


def test_training_prompt_mixes_wcaf_with_two_gaussian_noises():
    count, strength = 400, 0.1
    keys = np.random.default_rng(0).integers(2**32, size=(count, 2), dtype=np.uint32)
    wcaf, prompt = np.ones((count, 32, 32, 1), np.float32), quick_jit(sample_training_prompt)
    unknown, noiseless, noisy = (
        np.asarray(prompt(wcaf, Severity(np.full(count, value, np.float32), keys)))
        for value in (-1, 0, strength)
    )
    np.testing.assert_array_equal(unknown, wcaf)
    weight = 1 - noiseless[:, 0, 0, 0]
    mixed = weight > 0
    assert mixed.mean() == pytest.approx(0.5, abs=0.08)
    assert weight[mixed].mean() == pytest.approx(0.5, abs=0.06)
    noise = (noisy - noiseless)[mixed] / weight[mixed, None, None, None]
    assert noise.mean() == pytest.approx(0, abs=1e-3)
    assert noise.std() == pytest.approx(np.sqrt(2) * strength, rel=0.01)
    np.testing.assert_array_equal(noisy[~mixed], wcaf[~mixed])


def test_attention_reads_only_valid_positions():
    queries, source = 2 * random_normal(1, 5, 8), 2 * random_normal(1, 2, 3, 8, seed=1)
    valid = Validity(np.float32([[[1, 1, 0], [1, 1, 0]]]))
    params, output = apply_with_random_params(Attention(heads=2), queries, source, valid)
    q = apply_linear(params["query"], queries[0])
    k, v = np.split(apply_linear(params["key_value"], source[0, :, :2].reshape(4, 8)), 2, -1)
    heads = [
        special.softmax(q[:, head] @ k[:, head].T / np.sqrt(4), -1) @ v[:, head]
        for head in (slice(0, 4), slice(4, 8))
    ]
    assert_close(output[0], apply_linear(params["output"], np.hstack(heads)))


def test_smooth_l1_matches_pytorch_below_and_above_one():
    restored, target = 2 * random_normal(2, 4, 4, 3), random_images(2, 4, 4)
    expected = torch.nn.SmoothL1Loss(reduction="none")(torch.tensor(restored), torch.tensor(target))
    assert_close(smooth_l1_loss(restored, target), expected.mean((1, 2, 3)).numpy())


def test_psnr_loss_and_its_ceiling():
    restored, target = random_images(2, 4, 4), random_images(2, 4, 4, seed=1)
    expected = np.array(list(map(peak_signal_noise_ratio, target, restored)))
    assert_close(psnr_loss(restored, target, 80), -expected)
    assert_close(psnr_loss(target, target, 47), np.full(2, -47))
    ramped = LossConfig(psnr_ceiling=47, psnr_ramp=20)
    assert_close(restoration_loss(ramped, [], target, target, progress=0.25), np.full(2, -32))
    reference = Loss(LossConfig())(torch.tensor(restored), torch.tensor(target))
    assert_close(restoration_loss(LossConfig(), [], restored, target).mean(), reference.numpy())


def test_edge_loss_ignores_tone_and_penalizes_stripes():
    target = random_images(1, 12, 12)
    stripes = 0.1 * (np.arange(12) % 2)[:, None]
    assert edge_loss(target + 0.3, target, 40.0) == pytest.approx(-40, abs=1e-3)
    # Of the four comparisons, only the one with the next column differs.
    expected = 20 * np.log10(0.1 / 4 + 0.01)
    assert edge_loss(target + stripes, target, 40.0) == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def pretrained_vgg():
    """The JAX VGG weights, and the PyTorch loss with the same file loaded in its layout."""
    try:
        vgg_weights = load_vgg()
    except UserError:
        pytest.skip("VGG16 could not be downloaded")
    reference = Loss(WEATHER_CLEAN_LOSS)
    with safe_open(hf_hub_download(REPOSITORY, "model.safetensors"), "pt") as file:
        reference.vgg.load_state_dict(
            {name: file.get_tensor(name) for name in reference.vgg.state_dict()}
        )
    return vgg_weights, reference


def test_vgg_features_match_pytorch(pretrained_vgg):
    vgg_weights, reference = pretrained_vgg
    images = random_images(2, 19, 22)
    expected = [
        features.permute(0, 2, 3, 1).numpy() for features in reference.vgg(torch.tensor(images))
    ]
    assert_close(quick_jit(extract_vgg_features)(vgg_weights, images), expected)


def test_perceptual_loss_and_its_gradient_match_pytorch(pretrained_vgg):
    vgg_weights, reference = pretrained_vgg
    restored, target = random_images(2, 19, 22), random_images(2, 19, 22, seed=1)
    tracked = torch.tensor(restored, requires_grad=True)
    expected = reference(tracked, torch.tensor(target))
    expected.backward()

    def compute_loss(restored, vgg):
        return restoration_loss(WEATHER_CLEAN_LOSS, vgg, restored, target).mean()

    result = quick_jit(jax.value_and_grad(compute_loss))(restored, vgg_weights)
    assert_close(result, (expected.detach().numpy(), tracked.grad.numpy()))
