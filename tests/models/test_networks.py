"""The contract of every model and its ablations, and the comparison with PyTorch."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import torch

from awr_jax.errors import UserError
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.models.backbone import BackboneConfig
from awr_jax.models.conditioning import NO_PRIOR, PriorConfig
from awr_jax.models.layers import GIVEN_STATISTICS, STATISTICS
from awr_jax.models.nafnet import NafNet
from awr_jax.models.weather_clean import WeatherCleanConfig
from awr_jax.torch_reference.conditioning import InstructionAttention
from awr_jax.torch_reference.conversion import create_torch_model, to_state_dict
from benchmarks.cost import count_parameters
from benchmarks.inputs import random_images, random_normal, random_params, random_prior
from tests.assertions import assert_close, quick_jit

FULL_PRIOR = PriorConfig(text_width=12, hidden_width=8)
EMPTY_PRIOR = dataclasses.replace(NO_PRIOR, text_width=12)
ONE_LEVEL = {"widths": (8, 16), "encoder_blocks": (1,), "middle_blocks": 2, "decoder_blocks": (1,)}
WEATHER_CLEAN = WeatherCleanConfig(
    widths=(8, 8, 16, 16),
    heads=(1, 2, 1, 2),
    blocks=1,
    decoder_blocks=2,
    decoder_heads=2,
    queries=3,
    prior=EMPTY_PRIOR,
    dnam_activation=True,
)
# Together, these enable and disable every architectural option.
CONFIGS = {
    "awr_vip": AwrVipConfig(
        widths=(8, 16, 32),
        encoder_blocks=(1, 1),
        middle_blocks=2,
        decoder_blocks=(1, 1),
        prior=FULL_PRIOR,
    ),
    "awr_vip_extended": AwrVipConfig(
        **ONE_LEVEL,
        prior=dataclasses.replace(FULL_PRIOR, tags=False),
        blur_scalar=True,
        stem=2,
        igca_from_level=1,
        gain=True,
    ),
    "nafnet": BackboneConfig.from_module(NafNet(**ONE_LEVEL, prior_config=EMPTY_PRIOR)),
    "weather_clean": WEATHER_CLEAN,
    "weather_clean_ablated": dataclasses.replace(
        WEATHER_CLEAN,
        dnam=False,
        intra_pt=False,
        prior=dataclasses.replace(FULL_PRIOR, weather=False),
    ),
}
IMAGES, PRIOR = random_images(2, 37, 45), random_prior(2, FULL_PRIOR.text_width)
COTANGENT = random_normal(*IMAGES.shape, seed=1)


class CompiledModel:
    """A model with random parameters, and the jitted functions that all tests share."""

    def __init__(self, config):
        self.config, self.module = config, config.create_model()
        self.params = random_params(self.module, IMAGES, PRIOR)
        self.compute_gradients = quick_jit(jax.grad(self._project_output, has_aux=True))
        self.apply = quick_jit(functools.partial(self.module.apply, mutable=STATISTICS))

    @functools.cached_property
    def initial_variables(self):
        key = jax.random.key(0, impl="unsafe_rbg")  # The default generator is slow to compile.
        return jax.device_get(quick_jit(self.module.init)(key, np.zeros_like(IMAGES), PRIOR))

    def _project_output(self, params, images, prior):
        output, state = self.module.apply({"params": params}, images, prior, mutable=STATISTICS)
        return (output * COTANGENT).sum(), (output, state)


def run_reference(config, params, images, factored_igca=True):
    """Returns the float64 PyTorch model of `config` with `params`, and its output for `images`."""
    reference = create_torch_model(config).double()
    reference.load_state_dict(to_state_dict(reference, params))
    for module in reference.modules():
        if isinstance(module, InstructionAttention):
            module.factored = factored_igca
    inputs = jax.tree.map(
        lambda array: torch.tensor(array if array.dtype == bool else np.float64(array)),
        (images, PRIOR),
    )
    return reference, reference(*inputs)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return CompiledModel(CONFIGS[request.param])


@pytest.mark.parametrize("factored_igca", [False, True])
def test_outputs_and_gradients_match_pytorch(model, factored_igca):
    reference, expected = run_reference(model.config, model.params, IMAGES, factored_igca)
    expected.backward(torch.tensor(COTANGENT))

    gradients, (output, _) = model.compute_gradients(model.params, IMAGES, PRIOR)
    assert_close(output, expected.detach().numpy())
    assert_close(
        {name: gradient.numpy() for name, gradient in to_state_dict(reference, gradients).items()},
        {name: parameter.grad.numpy() for name, parameter in reference.named_parameters()},
        tolerance=1e-3,  # Each is a float32 sum over all pixels, whose terms mostly cancel.
    )


def test_model_starts_as_identity_and_trains_every_parameter(model):
    params = model.initial_variables["params"]
    _, (output, _) = model.compute_gradients(params, IMAGES, PRIOR)
    np.testing.assert_array_equal(output, IMAGES)
    for _ in range(4):
        gradients, _ = jax.device_get(model.compute_gradients(params, IMAGES, PRIOR))
        params = jax.tree.map(lambda value, grad: value - 0.01 * np.sign(grad), params, gradients)
    for name, gradient in to_state_dict(create_torch_model(model.config), gradients).items():
        assert gradient.isfinite().all() and gradient.any(), name


def test_init_returns_only_parameters(model):
    """Then `apply(init(...), ...)` cannot depend on the input of `init`."""
    assert set(model.initial_variables) == {"params"}


def test_padding_changes_neither_output_nor_statistics(model):
    _, (expected, state) = model.compute_gradients(model.params, IMAGES, PRIOR)
    padded, variables = 100 * random_images(2, 70, 100, seed=1), {"params": model.params}
    padded[:, :37, :45] = IMAGES
    output, padded_state = model.apply(variables, padded, PRIOR, np.array([[37, 45]] * 2))
    assert_close((output[:, :37, :45], padded_state), (expected, state))

    # The size of another image in the batch has no effect either.
    output, _ = model.apply(variables, padded, PRIOR, np.array([[37, 45], [1, 100]]))
    assert_close(output[0, :37, :45], expected[0])


def test_given_statistics_replace_measured_ones(model):
    def apply_with_statistics(state):
        variables = {"params": model.params, GIVEN_STATISTICS: state[STATISTICS]}
        return model.apply(variables, IMAGES, PRIOR)

    _, (expected, state) = model.compute_gradients(model.params, IMAGES, PRIOR)
    _, (_, other_state) = model.compute_gradients(model.params, IMAGES**4, PRIOR)
    assert_close(apply_with_statistics(state), (expected, state))
    assert np.abs(apply_with_statistics(other_state)[0] - expected).max() > 1e-3


@pytest.mark.parametrize("model", ["nafnet"], indirect=True)
def test_apply_ignores_statistics_returned_by_an_earlier_call(model):
    _, expected = model.compute_gradients(model.params, IMAGES, PRIOR)
    _, (_, other_state) = model.compute_gradients(model.params, IMAGES**4, PRIOR)
    assert_close(model.apply({"params": model.params} | other_state, IMAGES, PRIOR), expected)


def test_masked_prior_components_have_no_effect(model):
    masks = dict(zip(("weather", "tags", "instruction"), PRIOR.global_mask.T, strict=True))
    nan_prior = PRIOR._replace(
        **{
            name: np.where(mask[..., None], getattr(PRIOR, name), np.float32("nan"))
            for name, mask in (masks | {"local": PRIOR.local_mask}).items()
        }
    )
    results = [model.compute_gradients(model.params, IMAGES, prior) for prior in (nan_prior, PRIOR)]
    jax.tree.map(np.testing.assert_array_equal, *results)


def test_output_has_input_shape_for_symbolic_sizes(model):
    images = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, height, width, 3"), np.float32)
    output = jax.eval_shape(model.module.apply, {"params": model.params}, images, PRIOR)
    assert (output.shape, output.dtype) == (images.shape, images.dtype)


@pytest.mark.parametrize(
    ("model", "size"), [("nafnet", (1, 1)), ("weather_clean", (481, 321))], indirect=["model"]
)
def test_extreme_sizes_match_pytorch(model, size):
    images = random_images(2, *size)
    output, _ = model.apply({"params": model.params}, images, PRIOR)
    assert_close(output, run_reference(model.config, model.params, images)[1].detach().numpy())


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AwrVipConfig(), pytest.approx(18.2e6, rel=0.05)),
        (BackboneConfig.from_module(NafNet()), pytest.approx(17.1e6, abs=0.05e6)),
    ],
    ids=["awr_vip", "nafnet"],
)
def test_parameter_count_matches_publication(config, expected):
    assert count_parameters(config) == expected


@pytest.mark.parametrize(
    ("model_class", "fields", "message"),
    [
        (AwrVipConfig, {"widths": (8, 16)}, r"one more entry .* widths=\(8, 16\)"),
        (AwrVipConfig, {"stem": 0}, "model.stem must be positive, got 0"),
        (NafNet, {"middle_blocks": 0}, "must be positive, .*middle_blocks=0"),
        (WeatherCleanConfig, {"heads": (1, 2)}, r"4 positive entries, .*heads=\(1, 2\)"),
        (WeatherCleanConfig, {"queries": 0}, "model.queries must be positive, got 0"),
        (WeatherCleanConfig, {"decoder_heads": 7}, "decoder_heads=7"),
    ],
)
def test_invalid_field_is_reported_with_its_value(model_class, fields, message):
    with pytest.raises(UserError, match=message):
        model_class(**fields)
