import jax
import numpy as np
import pytest
import safetensors.numpy
import skimage.data
from flax.traverse_util import unflatten_dict
from huggingface_hub import hf_hub_download

from awr_jax.images.rgb import resize_image
from awr_jax.kernels.strided_depthwise import strided_depthwise_conv
from awr_jax.perception.classifier import extract_features
from awr_jax.perception.mobilenet import REPOSITORY, convert_timm_weights
from awr_jax.perception.perceiver import Perceiver
from awr_jax.serialization.weights import load_classifier
from tests.assertions import assert_close

IMAGENET_ESPRESSO = 967


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (5, 2)])
def test_strided_depthwise_conv_matches_a_grouped_convolution(size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.random((2, 9, 12, 4), np.float32), rng.random((size, size, 4), np.float32)
    expected = jax.lax.conv_general_dilated(
        x,
        kernel[:, :, None],
        (stride, stride),
        [(size // 2, size // 2)] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=4,
    )
    assert_close(jax.jit(strided_depthwise_conv, static_argnums=2)(x, kernel, stride), expected)


def test_converted_backbone_drives_the_imagenet_head():
    tensors = safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    params = unflatten_dict(convert_timm_weights(tensors), sep="/")
    view = resize_image(skimage.data.coffee(), 224, 224)
    pooled = extract_features(params, view[None])[0, -960:]
    hidden = tensors["conv_head.weight"].squeeze() @ pooled + tensors["conv_head.bias"]
    logits = tensors["classifier.weight"] @ jax.nn.hard_swish(hidden) + tensors["classifier.bias"]
    assert jax.nn.softmax(logits)[IMAGENET_ESPRESSO] > 0.8


def test_trained_classifier_separates_dark_from_bright_images(awr, photos, tmp_path):
    path = tmp_path / "classifier.safetensors"
    code, output = awr("train-classifier", photos, "-o", path, "--examples", 96, "--val", photos)
    assert code == 0, output
    assert "lowlight: detected in" in output
    perceive = Perceiver(load_classifier(path))
    bright = skimage.data.astronaut()
    assert perceive(bright, bright)["lowlight"] < perceive(bright // 8, bright // 8)["lowlight"]

    code, output = awr("train-classifier", photos, "-o", path, "--examples", 0)
    assert (code, output) == (1, "awr: error: --examples must be at least 1, got 0.\n")
