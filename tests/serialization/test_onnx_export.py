"""Runs exported graphs in ONNX Runtime, in a process without JAX or PyTorch."""

import importlib.util
import subprocess
import sys

import jax
import numpy as np
import pytest
import skimage.data

from awr_jax.errors import UserError
from awr_jax.inference.restorer import Restorer
from awr_jax.models.backbone import BackboneConfig
from awr_jax.priors.prior import unknown_prior
from awr_jax.serialization.onnx_export import serialize_onnx
from awr_jax.serialization.weights import Weights
from benchmarks.inputs import random_params, random_prior
from tests.models.test_networks import CONFIGS

SCRIPT = """
import sys
import numpy as np
import onnxruntime

model_path, input_path, output_path = sys.argv[1:]
session = onnxruntime.InferenceSession(model_path)
batches = np.load(input_path).values()
np.savez(output_path, *(session.run(["restored"], {"image": batch})[0] for batch in batches))
assert not {"jax", "torch"} & set(sys.modules)
"""


@pytest.mark.parametrize("name", ["awr_vip_extended", "weather_clean"])
def test_onnx_runtime_matches_single_pass_restorer(name, tmp_path, pytestconfig):
    config, photo = CONFIGS[name], np.float32(skimage.data.astronaut()[::4, ::4] / 255)
    batches = [np.stack([photo[:64, :32], np.full((64, 32, 3), 0.7, np.float32)])]
    batches += [photo[None, :37, :45], photo[None, :1, :1]]
    priors = random_prior(1, config.prior.text_width)
    params = random_params(config.create_model(), batches[1], priors)
    params["head"] = jax.tree.map(lambda array: array / 10, params["head"])  # Little is clipped.
    prior = jax.tree.map(lambda array: array[0], priors)

    graph = serialize_onnx(config, params, prior)
    assert bytes(pytestconfig.rootpath) not in graph and b"site-packages" not in graph
    paths = [tmp_path / filename for filename in ("model.onnx", "inputs.npz", "outputs.npz")]
    paths[0].write_bytes(graph)
    np.savez(paths[1], *batches)
    subprocess.run([sys.executable, "-c", SCRIPT, *paths], check=True)

    restorer = Restorer(Weights(config, params, "encoder"), single_pass=True)
    for batch, output in zip(batches, np.load(paths[2]).values(), strict=True):
        expected = restorer(batch, prior=prior)
        assert np.abs(expected - batch).mean() > 0.01
        np.testing.assert_allclose(output, expected, rtol=0, atol=1e-4)


def test_user_backbone_is_rejected_by_import_path():
    with pytest.raises(UserError, match="import_path='mine:Net'"):
        serialize_onnx(BackboneConfig(import_path="mine:Net"), {}, unknown_prior())


def test_missing_extra_is_reported(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name == "torch")
    with pytest.raises(UserError, match=r"needs onnxscript: .*awr-jax\[onnx\]"):
        serialize_onnx(CONFIGS["awr_vip"], {}, unknown_prior())
