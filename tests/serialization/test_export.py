import dataclasses
import getpass
import json
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import orbax.checkpoint as ocp
import orbax.checkpoint.experimental.v1 as ocp_v1
import pytest
import safetensors.numpy
import skimage.data

from awr_jax import Restorer
from awr_jax.configs.loading import load_config
from awr_jax.errors import UserError
from awr_jax.models.registry import get_param_shapes
from awr_jax.priors.prior import unknown_prior
from awr_jax.serialization.checkpoint_reader import hash_arrays
from awr_jax.serialization.export import export_weights
from awr_jax.serialization.layout import EXPORT_VERSION
from awr_jax.serialization.stablehlo import serialize_stablehlo
from awr_jax.serialization.weights import (
    DEFAULT_WEIGHTS,
    PRETRAINED_DIRECTORY,
    Weights,
    load_weights,
)

PHOTO = skimage.data.coffee()[100:150, 200:260]
VERSION_1_EXPORT = Path(__file__).parents[1] / "fixtures/format_v1/export"
CLASSIFIER = {"head/kernel": np.arange(6, dtype=np.float32).reshape(2, 3).T / 7}

RUN_STABLEHLO = """
import sys
import jax, numpy as np
restore = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
for path in sys.argv[2:]:
    np.save(path, restore(np.load(path)[None])[0])
assert "awr_jax" not in sys.modules
"""

# Runs two commands with a limit on the file size, and then completes a transfer after its event
# loop has closed, as happens to a transfer that Orbax abandons.
RUN_COMMANDS_ON_FULL_DISK = """
import asyncio, json, resource, sys
import tensorstore
from awr_jax.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
assert [main(argv) for argv in json.loads(sys.argv[1])] == [1, 1]
promise, transfer = tensorstore.Promise.new()
loop = asyncio.new_event_loop()
asyncio.ensure_future(transfer, loop=loop)
loop.run_until_complete(asyncio.sleep(0))
loop.close()
promise.set_result(None)
"""


@pytest.fixture
def export_copy(export, tmp_path):
    return shutil.copytree(export, tmp_path / "copy")


def replace_first_param(params, transform):
    (first, *others), structure = jax.tree.flatten(params)
    return structure.unflatten([transform(np.array(first)), *others])


def overwrite_params(path, params):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, params, force=True)


def flip_lowest_bit(array):
    array.reshape(-1).view(np.uint8)[0] ^= 1
    return array


def test_export_restores_the_same_pixels_as_its_checkpoint(workdir, export):
    restored = Restorer.load(export)(PHOTO)
    np.testing.assert_array_equal(restored, Restorer.load(workdir)(PHOTO))
    assert not np.array_equal(restored, PHOTO)


def test_both_orbax_apis_read_the_params(workdir, export):
    expected = hash_arrays(load_weights(workdir).params)
    assert hash_arrays(ocp.StandardCheckpointer().restore(export / "params")) == expected
    assert hash_arrays(ocp_v1.load(export / "params")) == expected


def test_stable_orbax_api_reads_version_1_params_under_state():
    params = ocp.StandardCheckpointer().restore(VERSION_1_EXPORT / "params/state")
    jax.tree.map(np.testing.assert_array_equal, params, load_weights(VERSION_1_EXPORT).params)


def test_stablehlo_matches_the_restorer_without_this_package(export, tmp_path):
    images = {
        tmp_path / f"{size}.npy": PHOTO[:size, : size + 9] / np.float32(255) for size in (17, 48)
    }
    for path, image in images.items():
        np.save(path, image)
    command = [sys.executable, "-c", RUN_STABLEHLO, export / "restore.stablehlo", *images]
    subprocess.run(command, check=True, cwd=tmp_path)
    for path, image in images.items():
        np.testing.assert_allclose(np.load(path), Restorer.load(export)(image), atol=1e-5)


def test_weather_clean_stablehlo_accepts_any_size():
    config, rng = load_config("weather_clean_tiny").model, np.random.default_rng(0)
    shapes = get_param_shapes(config)
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.05, leaf.shape).astype("f"), shapes)
    image = PHOTO[:21, :40] / np.float32(255)
    serialized = serialize_stablehlo(config, params, unknown_prior())
    exported = jax.export.deserialize(bytearray(serialized))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    expected = Restorer(Weights(config, params))(image)
    np.testing.assert_allclose(exported.call(image[None])[0], expected, atol=1e-5)


def test_weather_flag_selects_the_prior_of_the_stablehlo(awr, guided, tmp_path):
    assert awr("export", guided[0], "-o", tmp_path, "--weather", "rain")[0] == 0
    exported = jax.export.deserialize(bytearray((tmp_path / "restore.stablehlo").read_bytes()))
    image, restorer = PHOTO[:17, :26] / np.float32(255), Restorer.load(tmp_path)
    expected = restorer(image, weather="rain")
    np.testing.assert_allclose(exported.call(image[None])[0], expected, atol=1e-5)
    assert np.abs(restorer(image) - expected).max() > 1e-3


def test_onnx_flag_writes_a_graph_that_the_next_export_removes(awr, guided, tmp_path, monkeypatch):
    def serialize_prior(config, params, prior):  # test_onnx_export.py runs the real function.
        return prior.weather.tobytes()

    monkeypatch.setattr("awr_jax.serialization.export.serialize_onnx", serialize_prior)
    command = ("export", guided[0], "-o", tmp_path, "--compact", "--overwrite")
    assert awr(*command, "--onnx", "--weather", "snow")[0] == 0
    expected = load_weights(guided[0]).prior_for("snow").weather.tobytes()
    assert (tmp_path / "model.onnx").read_bytes() == expected
    assert awr(*command)[0] == 0
    assert not (tmp_path / "model.onnx").exists()


def test_export_contains_no_local_path(export, workdir, pytestconfig):
    content = b"".join(path.read_bytes() for path in export.rglob("*") if path.is_file())
    for path in (workdir.parent, pytestconfig.rootpath, sys.prefix, f"/{getpass.getuser()}/"):
        assert str(path).encode() not in content


def test_overwrite_requires_the_flag_and_preserves_other_files(awr, export, export_copy):
    (export_copy / "notes.txt").write_text("user data")
    code, output = awr("export", export, "-o", export_copy, "--compact")
    assert code == 1
    assert "--overwrite" in output
    assert awr("export", export, "-o", export_copy, "--compact", "--overwrite")[0] == 0
    names = {path.name for path in export_copy.iterdir()}
    assert names == {"notes.txt", "params", "priors.npz", "README.md", "weights.json"}
    compact, full = (Restorer.load(path)(PHOTO).astype(int) for path in (export_copy, export))
    assert np.abs(compact - full).max() <= 1


def test_unrelated_params_directory_is_never_replaced(awr, export, tmp_path):
    (tmp_path / "params").mkdir()
    assert awr("export", export, "-o", tmp_path, "--overwrite")[0] == 1


def test_model_card_is_replaced_only_if_unedited(awr, workdir, export_copy):
    path = export_copy / "README.md"
    card = huggingface_hub.ModelCard.load(path)
    assert (card.data.library_name, card.data.pipeline_tag) == ("awr-jax", "image-to-image")
    assert '"step": 8' in card.text
    command = ("export", workdir, "-o", export_copy, "--compact", "--overwrite", "--checkpoint")
    assert awr(*command, 4)[0] == 0
    assert '"step": 4' in path.read_text()
    path.write_text("Edited")
    assert awr(*command, 8)[0] == 0
    assert path.read_text() == "Edited"


def test_next_export_removes_the_staging_directory_of_a_killed_export(awr, export, tmp_path):
    shutil.copytree(export / "params", tmp_path / ".partial-4321/params")
    assert awr("export", export, "-o", tmp_path, "--compact")[0] == 0
    assert not list(tmp_path.glob(".*"))


def test_checkpoint_flag_selects_the_best_the_latest_or_a_step(awr, workdir, tmp_path):
    run = shutil.copytree(workdir, tmp_path / "run")
    for step, psnr in ((4, 99.0), (8, 20.0)):
        path = run / f"checkpoints/{step}/metrics/metrics"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"psnr": psnr}))
    for checkpoint, step in (("best", 4), ("latest", 8), ("4", 4)):
        directory = tmp_path / checkpoint
        code, output = awr("export", run, "-o", directory, "--compact", "--checkpoint", checkpoint)
        assert code == 0
        assert f"step {step} of 8 (finished)" in output
        assert load_weights(directory).provenance["step"] == step
    assert load_weights(tmp_path / "best").digest != load_weights(tmp_path / "latest").digest

    for path in run.glob("checkpoints/*/metrics/metrics"):
        path.unlink()
    with pytest.raises(UserError, match="needs validation scores"):
        load_weights(run, checkpoint="best")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{workdir} --checkpoint 5", "got 5"),
        ("{workdir}/checkpoints/4 --checkpoint best", "needs a work directory"),
        ("{export} --checkpoint latest", "needs a work directory"),
        ("{export} --weather rain", "without priors"),
        ("{export} --weather rain --compact", "--compact"),
        ("{export} --classifier {export}/weights.json", "not a safetensors file"),
        ("{export} --code absent.py", "absent.py does not exist"),
        ("hf://repository", "hf://USER/REPO"),
    ],
)
def test_export_reports_invalid_arguments(awr, workdir, export, tmp_path, arguments, message):
    argv = [text.format(workdir=workdir, export=export) for text in arguments.split()]
    code, output = awr("export", *argv, "-o", tmp_path / "output")
    assert code == 1
    assert message in output
    assert not (tmp_path / "output").exists()


def test_classifier_is_stored_and_changes_the_digest(awr, export, tmp_path):
    kernel = np.ascontiguousarray(CLASSIFIER["head/kernel"])
    safetensors.numpy.save_file({"head/kernel": kernel}, tmp_path / "trained.safetensors")
    flags = ("--compact", "--classifier", tmp_path / "trained.safetensors")
    assert awr("export", export, "-o", tmp_path / "output", *flags)[0] == 0
    weights = load_weights(tmp_path / "output")
    assert weights.classifier["head/kernel"].dtype == np.float32
    np.testing.assert_array_equal(weights.classifier["head/kernel"], kernel.astype(np.float16))
    assert weights.digest != dataclasses.replace(weights, classifier=None).digest


@pytest.mark.parametrize("entry", ["params", "priors.npz", "classifier.safetensors"])
def test_flipped_bit_is_detected_by_the_hash(export, tmp_path, entry):
    weights = dataclasses.replace(load_weights(export), classifier=CLASSIFIER)
    export_weights(weights, tmp_path, compact=True)
    path = tmp_path / entry
    if entry == "params":
        params = ocp.StandardCheckpointer().restore(path)
        overwrite_params(path, replace_first_param(params, flip_lowest_bit))
    else:
        content = bytearray(path.read_bytes())
        content[-1] ^= 1
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"damaged or incomplete: {entry} has hash"):
        load_weights(tmp_path)


def test_deleted_classifier_is_detected(export, tmp_path):
    weights = dataclasses.replace(load_weights(export), classifier=CLASSIFIER)
    export_weights(weights, tmp_path, compact=True)
    (tmp_path / "classifier.safetensors").unlink()
    with pytest.raises(UserError, match=r"incomplete: classifier\.safetensors"):
        load_weights(tmp_path)


@pytest.mark.parametrize(("value", "compact"), [(np.nan, False), (np.inf, False), (1e5, True)])
def test_non_finite_weights_are_not_exported(export, tmp_path, value, compact):
    weights = load_weights(export)
    params = replace_first_param(weights.params, lambda array: np.full_like(array, value))
    for changes in ({"params": params}, {"classifier": {"bias": np.array([value])}}):
        with pytest.raises(UserError, match="must be finite"):
            export_weights(dataclasses.replace(weights, **changes), tmp_path, compact=compact)
    assert not list(tmp_path.iterdir())


def test_non_finite_weights_are_not_loaded(tmp_path):
    directory = shutil.copytree(VERSION_1_EXPORT, tmp_path / "export")
    params = replace_first_param(load_weights(directory).params, lambda array: array * np.nan)
    overwrite_params(directory / "params", params)
    with pytest.raises(UserError, match=r"must be finite, but params/\S+ has \d+ NaN"):
        load_weights(directory)


def test_incomplete_and_newer_exports_are_rejected(export_copy):
    shutil.rmtree(export_copy / "params")
    with pytest.raises(UserError, match="damaged"):
        load_weights(export_copy)
    (export_copy / "weights.json").write_text(json.dumps({"format_version": EXPORT_VERSION + 1}))
    with pytest.raises(UserError, match=f"format version {EXPORT_VERSION + 1}"):
        load_weights(export_copy)


def test_full_disk_and_truncated_params_print_no_traceback(
    export, export_copy, tmp_path, pytestconfig
):
    truncated = shutil.copytree(PRETRAINED_DIRECTORY / DEFAULT_WEIGHTS, tmp_path / "truncated")
    largest = max((truncated / "params").rglob("*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:50_000])
    commands = [
        ["export", DEFAULT_WEIGHTS, "-o", str(export_copy), "--compact", "--overwrite"],
        ["export", str(truncated), "-o", str(tmp_path / "output")],
    ]
    process = subprocess.run(
        [sys.executable, "-c", RUN_COMMANDS_ON_FULL_DISK, json.dumps(commands)],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
    )
    assert process.returncode == 0, process.stderr
    write_error, advice, read_error = process.stderr.splitlines()
    assert write_error.startswith("awr: error: The export could not be written")
    assert "disk full" in advice
    assert read_error.startswith(f"awr: error: The weights in {truncated} are damaged")
    assert load_weights(export_copy).digest == load_weights(export).digest
