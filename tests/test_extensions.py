"""User-defined backbones, loss terms and degradations, with the examples in docs/extending.md."""

import dataclasses
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from awr_jax import Restorer, extensions
from awr_jax.cli import main
from awr_jax.config_parsing import convert_value
from awr_jax.configs.loading import load_config
from awr_jax.errors import UserError
from awr_jax.extensions import get_import_path, load_code, load_degradation, resolve_import_path
from awr_jax.images.rgb import read_rgb
from awr_jax.losses import LossConfig, restoration_loss
from awr_jax.models.backbone import BackboneConfig
from awr_jax.models.conditioning import PriorConfig
from awr_jax.models.registry import ModelConfig, get_param_shapes
from awr_jax.priors.prior import unknown_prior
from awr_jax.serialization.weights import load_weights

DOCS = Path(__file__).parents[1] / "docs"
EXAMPLES = {
    name: source
    for source, name in re.findall(
        r"```python\n(# (\w+\.py)\n.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL
    )
}
SHORT_RUN_FLAGS = (
    *("--config.steps=4", "--config.log_every=1", "--config.data.crop=16"),
    *("--config.optimizer.algorithm=adam", "--config.model.options.width=4"),
)


class PoolingNet(nn.Module):
    strides: tuple[int, int] = (2, 2)
    activation: object = nn.relu
    prior_config: PriorConfig = PriorConfig(tags=False)
    dtype: object = jnp.float32
    size_multiple = 4

    def __call__(self, images, valid):
        assert images.shape[1] % 4 == images.shape[2] % 4 == 0
        return images - valid.mean(images)[:, None, None]


class CroppingNet(nn.Module):
    def __call__(self, images):
        return images[..., :1]


class BatchNormNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.BatchNorm(use_running_average=False)(images)


def compute_batch_mean(restored, target):
    return (restored - target).mean()


def scale_to_unit_range(clean, rng):
    return clean / 255


def darken_in_place(clean, rng):
    clean //= 2
    return clean


def unload_user_code():
    extensions._file_namespaces.clear()
    for name in EXAMPLES:
        sys.modules.pop(Path(name).stem, None)


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    unload_user_code()
    yield
    unload_user_code()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    for name, source in EXAMPLES.items():
        (directory / name).write_text(source)
    return directory


@pytest.fixture(scope="module")
def train_command(examples, photos):
    config_file = examples / "my_degradation.py"
    return ["train", "--config", str(config_file), "--data", str(photos), *SHORT_RUN_FLAGS]


@pytest.fixture(scope="module")
def custom_run(train_command, tmp_path_factory):
    """A finished run with the backbone, loss and degradation of the docs."""
    directory = tmp_path_factory.mktemp("custom_run")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "path", list(sys.path))
        assert main([*train_command, "--workdir", str(directory)]) == 0
    return directory


def test_run_records_import_paths_and_no_location(custom_run, examples):
    text = (custom_run / "run.json").read_text()
    config = json.loads(text)["config"]
    assert config["model"]["import_path"] == "my_backbone:ResidualNet"
    assert config["model"]["options"] == {"width": 4}
    assert config["loss"]["custom"] == "my_loss:charbonnier_loss"
    assert config["data"]["degradation"] == "my_degradation:add_dust"
    assert str(examples) not in text


def test_run_resumes_bit_identically_with_a_data_worker(awr, train_command, custom_run, tmp_path):
    assert awr(*train_command, "--workdir", tmp_path, "--stop-after", 0)[0] == 0
    code, output = awr(*train_command, "--workdir", tmp_path, "--config.data.workers=1")
    assert code == 0, output
    assert "Resuming from step 1" in output
    unload_user_code()
    code, output = awr("compare", custom_run, tmp_path)
    assert code == 0, output


def test_backbone_evaluates_exports_and_restores(awr, examples, custom_run, pairs, tmp_path):
    source, photo = examples / "my_backbone.py", pairs / "input/0.png"
    export, restored = tmp_path / "export", tmp_path / "restored"
    for command in (
        ("eval", "--weights", custom_run, "--data", pairs),
        ("export", custom_run, "-o", export),
        ("restore", photo, "--weights", export, "-o", restored),
    ):
        unload_user_code()
        code, output = awr(*command)
        assert code == 1
        assert "'my_backbone:ResidualNet' is not loaded" in output
        code, output = awr(*command, "--code", source)
        assert code == 0, output
    unload_user_code()
    expected = Restorer.load(custom_run, code=source)(read_rgb(photo))
    np.testing.assert_array_equal(read_rgb(restored / "0.png"), expected)
    assert not np.array_equal(expected, read_rgb(photo))


def test_backbone_without_statistics_restores_tiles_and_streams(examples, custom_run):
    restorer = Restorer.load(custom_run, code=examples / "my_backbone.py")
    image = np.full((40, 800, 3), 128, np.uint8)
    expected = restorer(image[:, :56])[20, 20].astype(int)
    assert np.abs(restorer(image)[20, 400] - expected).max() <= 1
    stream = restorer.stream()
    for seconds in (0.0, 0.04):
        np.testing.assert_array_equal(stream(image[:, :56], seconds)[20, 20], expected)


def test_loading_weights_never_imports_an_importable_module(examples, custom_run, monkeypatch):
    monkeypatch.syspath_prepend(examples)
    with pytest.raises(UserError, match="--code"):
        load_weights(custom_run)
    assert "my_backbone" not in sys.modules
    assert load_weights(custom_run, code="my_backbone").config.options == {"width": 4}


def test_edited_backbone_is_reported(awr, examples, custom_run, tmp_path):
    source = Path(shutil.copy(examples / "my_backbone.py", tmp_path))
    code, output = awr("export", custom_run, "-o", tmp_path / "export", "--code", source)
    assert code == 0, output
    source.write_text(source.read_text().replace("(3, 3)", "(5, 5)"))
    for weights in (tmp_path / "export", custom_run):
        with pytest.raises(UserError, match=r"Conv_0/kernel has shape \(3, 3, 3, 4\)"):
            load_weights(weights, code=source)


def test_guided_backbone_of_the_priors_page_is_a_valid_model(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "priors.md").read_text(), re.DOTALL)
    (source,) = (block for block in blocks if "class GuidedBackbone" in block)
    (tmp_path / "guided.py").write_text(
        f"{source}\nfrom awr_jax.configs.base import base_config\n"
        "def get_config(): return base_config(GuidedBackbone())"
    )
    model = load_config(str(tmp_path / "guided.py")).model
    assert model.prior == PriorConfig()
    assert "PriorProjection_0" in get_param_shapes(model)["backbone"]
    with pytest.raises(UserError, match="needs a field `prior_config`"):
        load_config(str(tmp_path / "guided.py"), ["--config.model.prior.local=false"])


def test_backbone_config_survives_json_and_injects_optional_fields():
    config = BackboneConfig.from_module(PoolingNet(strides=(1, 3)))
    parsed = convert_value(ModelConfig, json.loads(json.dumps(dataclasses.asdict(config))))
    assert (parsed, hash(parsed), repr(parsed)) == (config, hash(config), repr(config))
    assert parsed.create_backbone(jnp.bfloat16) == PoolingNet(strides=(1, 3), dtype=jnp.bfloat16)


def test_backbone_with_valid_argument_is_independent_of_padding():
    model = BackboneConfig.from_module(PoolingNet()).create_model()
    images, prior = np.random.default_rng(0).random((1, 16, 16, 3), "f"), unknown_prior(batch=(1,))
    padded = jax.jit(model.apply)({}, images, prior, np.array([[5, 7]]))
    expected = jax.jit(model.apply)({}, images[:, :5, :7], prior)
    np.testing.assert_allclose(padded[:, :5, :7], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (PoolingNet(activation=nn.gelu), "PoolingNet.activation must keep its default"),
        (CroppingNet(), r"must return the shape of its input, \(1, 1, 1, 3\)"),
        (BatchNormNet(), "batch_stats"),
    ],
    ids=["option", "shape", "collection"],
)
def test_invalid_backbone_is_reported(module, message):
    with pytest.raises(UserError, match=message):
        get_param_shapes(BackboneConfig.from_module(module))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"import_path": "builtins:dict"}, "must name a flax.linen.Module"),
        ({"import_path": "flax:linen.Dense"}, "must be MODULE:NAME"),
        ({"import_path": get_import_path(PoolingNet), "options": {"depth": 1}}, r"\['depth'\]"),
    ],
)
def test_invalid_stored_backbone_is_reported(fields, message):
    with pytest.raises(UserError, match=message):
        convert_value(ModelConfig, {"name": "backbone"} | fields).create_model()


def test_custom_loss_is_weighted_and_added(examples):
    config = dataclasses.replace(load_config(str(examples / "my_loss.py")).loss, smooth_l1=1.0)
    target = np.zeros((2, 4, 4, 3), np.float32)
    expected = 10 * np.sqrt(0.25 + 1e-6) + 0.125
    np.testing.assert_allclose(restoration_loss(config, [], target + 0.5, target), expected, 1e-6)
    with pytest.raises(UserError, match=r"one value per example, shape \(2,\), got shape \(\)"):
        restoration_loss(LossConfig(custom=get_import_path(compute_batch_mean)), [], target, target)


def test_degradation_is_checked_and_cannot_modify_the_target():
    clean, rng = np.full((4, 4, 3), 200, np.uint8), np.random.default_rng(0)
    assert (load_degradation(get_import_path(darken_in_place))(clean, rng) == 100).all()
    assert (clean == 200).all()
    with pytest.raises(UserError, match="got float64"):
        load_degradation(get_import_path(scale_to_unit_range))(clean, rng)


def test_lambda_has_no_import_path():
    with pytest.raises(UserError, match="top level"):
        get_import_path(lambda restored, target: restored)


def test_file_does_not_shadow_a_module_of_the_same_name(tmp_path):
    (tmp_path / "random.py").write_text("import random\ndef draw(): return random.Random(0)")
    assert get_import_path(load_code(tmp_path / "random.py")["draw"]) == "random:draw"
    assert isinstance(resolve_import_path("random:draw")(), sys.modules["random"].Random)


def test_definition_in_two_files_of_the_same_name_is_ambiguous(examples, tmp_path):
    load_code(examples / "my_backbone.py")
    load_code(shutil.copy(examples / "my_backbone.py", tmp_path))
    with pytest.raises(UserError, match="ambiguous"):
        resolve_import_path("my_backbone:ResidualNet")


def test_definition_in_the_main_script_is_recorded_under_its_file_name(tmp_path, pytestconfig):
    (tmp_path / "experiment.py").write_text(
        f"import sys; sys.path.insert(0, {str(pytestconfig.rootpath)!r})\n"
        "from awr_jax.extensions import get_import_path, resolve_import_path\n"
        "def compute_loss(): pass\n"
        "assert get_import_path(compute_loss) == 'experiment:compute_loss'\n"
        "assert resolve_import_path('experiment:compute_loss') is compute_loss"
    )
    subprocess.run([sys.executable, tmp_path / "experiment.py"], check=True)
