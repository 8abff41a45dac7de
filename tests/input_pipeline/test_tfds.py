"""`awr pack`, and training on what it writes."""

import pickle
import resource
import shutil
import signal
import sys

import pytest
from etils import epath

from awr_jax.cli import main
from awr_jax.datasets.discovery import find_dataset
from awr_jax.errors import UserError
from awr_jax.input_pipeline import tfds_builder, tfds_source
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.sources import prepare_data
from awr_jax.input_pipeline.tfds_source import read_tfds
from awr_jax.priors.store import PriorStore
from tests.training_processes import AWR_VIP, assert_same_run, build_train_argv, write_priors


@pytest.fixture(scope="module", autouse=True)
def data_dir(photos, pairs, tmp_path_factory):
    from tensorflow_datasets.core import constants
    from tensorflow_datasets.core.utils import gcs_utils

    directory = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "exists", lambda path: pytest.fail(f"TFDS queried {path}."))
        patch.setattr(constants, "DATA_DIR", str(directory))
        patch.setenv("TFDS_DATA_DIR", str(directory))
        assert main(["pack", str(pairs), "--name", "hazy", "--val", str(pairs)]) == 0
        assert main(["pack", str(photos), "--name", "clean"]) == 0
        yield directory


def test_training_on_records_and_files_is_bit_identical(awr, photos, pairs, tmp_path):
    assert awr(*build_train_argv(photos, tmp_path / "files", AWR_VIP, "--data", pairs))[0] == 0
    overrides = AWR_VIP | {"data.workers": 1}
    code, output = awr(
        *build_train_argv("tfds:clean", tmp_path / "records", overrides, "--data", "tfds:hazy")
    )
    assert code == 0 and "tfds:hazy:1.0.0@train: 6 pairs" in output
    assert_same_run(tmp_path / "records", tmp_path / "files")


def test_eval_scores_records_and_files_equally(awr, pairs):
    packed, unpacked = (
        awr("eval", "--data", data, "--restored", pairs / "input") for data in ("tfds:hazy", pairs)
    )
    assert packed[0] == unpacked[0] == 0
    assert packed[1].splitlines()[:3] == unpacked[1].splitlines()[:3]


def test_tfds_reads_the_shards(data_dir):
    builder = tfds_source.import_tfds().builder_from_directory(data_dir / "hazy/1.0.0")
    example = builder.as_data_source("train")[0]
    assert example["input"].shape == example["target"].shape == (48, 56, 3)
    assert example["weather"] == b"haze"
    assert list((data_dir / "hazy/1.0.0").glob("hazy-train.array_record-*"))


def test_spec_selects_splits_and_slices(pairs):
    assert "@validation" in read_tfds("tfds:hazy", "test").description
    selected = pickle.loads(pickle.dumps(read_tfds("tfds:hazy@train[2:4]", "train").pairs))
    for packed, pair in zip(selected, find_dataset(pairs, "train").pairs[2:4], strict=True):
        assert (packed.name, packed.scene, packed.weather) == (pair.name, pair.scene, "haze")
        assert packed.target.read_bytes() == pair.target.read_bytes()


def test_priors_of_files_match_their_records(photos, tmp_path):
    store = PriorStore(write_priors(tmp_path, photos))
    packed, unpacked = read_tfds("tfds:clean", "train"), find_dataset(photos, "train")
    digests = {
        prepare_data(DataConfig(), [data], prior_store=store).digest for data in (packed, unpacked)
    }
    assert len(digests) == 1


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tfds:absent", "No prepared TFDS dataset is named 'absent'"),
        ("tfds:no such/name!", "No prepared TFDS dataset"),
        ("tfds:hazy@test", "one of the splits of tfds:hazy after an @: train, validation"),
        ("tfds:hazy@train[x]", "Cannot read"),
    ],
)
def test_invalid_spec_is_reported(spec, message):
    with pytest.raises(UserError, match=message):
        read_tfds(spec, "train")


def test_damaged_shard_is_reported(awr, photos, data_dir):
    assert awr("pack", photos, "--name", "damaged")[0] == 0
    (shard,) = (data_dir / "damaged/1.0.0").glob("*array_record*")
    shard.write_bytes(shard.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"tfds:damaged.* is damaged or missing"):
        read_tfds("tfds:damaged", "train")


def test_pack_replaces_only_with_overwrite_and_readable_files(awr, photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    argv = ("pack", data, "--name", "mine", "-o", tmp_path / "out")
    assert awr(*argv)[0] == 0
    (shard,) = (tmp_path / "out/mine/1.0.0").glob("*array_record*")
    before = shard.read_bytes()
    assert "--overwrite" in awr(*argv)[1]
    (data / "0.png").write_text("no")
    assert "0.png" in awr(*argv, "--overwrite")[1] and shard.read_bytes() == before
    (data / "0.png").unlink()
    assert awr(*argv, "--overwrite")[0] == 0 and shard.read_bytes() != before


@pytest.fixture
def repack(awr, photos, pairs, tmp_path):
    """Packs `photos`, and returns a function that replaces them with `pairs`."""
    assert awr("pack", photos, "--name", "mine", "-o", tmp_path)[0] == 0
    return lambda *flags: awr("pack", pairs, "--name", "mine", "-o", tmp_path, *flags)


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize("max_file_bytes", [100, 20_000])
def test_full_disk_keeps_the_existing_dataset(repack, tmp_path, max_file_bytes):
    expected, limits = read_tree(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        code, output = repack("--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 1 and "Is the disk full?" in output
    assert read_tree(tmp_path) == expected


def test_sigterm_while_writing_keeps_the_existing_dataset(repack, tmp_path, monkeypatch):
    expected, iterate_examples = read_tree(tmp_path), tfds_builder._iterate_examples

    def iterate_then_signal(dataset):
        yield from iterate_examples(dataset)
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(tfds_builder, "_iterate_examples", iterate_then_signal)
    code, output = repack("--overwrite")
    assert code != 0 and "Interrupted" in output
    assert read_tree(tmp_path) == expected


def test_interruption_between_renames_keeps_the_existing_dataset(repack, tmp_path, monkeypatch):
    expected, path_class = read_tree(tmp_path), type(epath.Path(tmp_path))
    rename = path_class.rename

    def rename_then_interrupt(path, target):
        result = rename(path, target)
        if path == epath.Path(tmp_path, "mine/1.0.0"):
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(path_class, "rename", rename_then_interrupt)
    assert repack("--overwrite")[0] == 130
    assert read_tree(tmp_path) == expected


def test_pack_recovers_from_a_kill_between_renames(repack, tmp_path):
    expected = read_tree(tmp_path)
    (tmp_path / "mine/1.0.0").rename(tmp_path / "mine/.replaced-1.0.0")
    (tmp_path / "mine/.partial-1/mine").mkdir(parents=True)
    assert "--overwrite" in repack()[1]
    assert read_tree(tmp_path) == expected


def test_pack_needs_no_terminal_or_passwd_entry(repack, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    code, output = repack("--overwrite")
    assert code == 0 and "\r" not in output


def test_missing_extra_is_reported(awr, photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    assert "awr-jax[tfds]" in awr("pack", photos, "--name", "any")[1]
