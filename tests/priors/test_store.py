import json
import pickle
import shutil

import grain
import numpy as np
import pytest
from etils import epath
from fsspec.implementations.local import LocalFileSystem

from awr_jax.errors import UserError
from awr_jax.priors import tfrecord
from awr_jax.priors.store import MANIFEST, PriorStore
from awr_jax.storage import hash_file


@pytest.fixture
def priors_copy(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "priors")


def get_record_file(directory):
    [file] = directory.glob("*.tfrecord")
    return file


def test_grain_reads_the_files(exported):
    file = get_record_file(exported)
    expected = list(grain.experimental.TFRecordIterDataset(str(file)))
    assert len(expected) == 6
    assert expected == [payload for _, payload in tfrecord.scan_records(epath.Path(file))]


def test_tfrecord_package_reads_the_examples(exported, photos):
    from tfrecord.reader import example_loader

    rows = list(example_loader(str(get_record_file(exported)), None))
    assert len(rows) == 6
    for row in rows:
        photo = photos / bytes(row["path"]).decode()
        assert bytes(row["image_sha256"]).decode() == hash_file(photo)
        assert row["probabilities"].sum() == pytest.approx(1)
        weather = np.frombuffer(row["embedding/weather"], "<f4")
        np.testing.assert_array_equal(weather, PriorStore(exported).get(photo).weather)


def test_crcs_match_the_tfrecord_package():
    from tfrecord.writer import TFRecordWriter

    framed = tfrecord.frame_record(b"rain")
    assert framed[8:12] == TFRecordWriter.masked_crc(framed[:8])
    assert framed[-4:] == TFRecordWriter.masked_crc(b"rain")


def test_every_bit_flip_and_truncation_is_detected(tmp_path):
    framed, file = tfrecord.frame_record(b"rain"), epath.Path(tmp_path / "one.tfrecord")
    number = int.from_bytes(framed)
    flipped = [(number ^ 1 << bit).to_bytes(len(framed)) for bit in range(8 * len(framed))]
    for damaged in flipped + [framed[:size] for size in range(1, len(framed))]:
        file.write_bytes(damaged)
        with pytest.raises(UserError, match=r"one\.tfrecord is corrupt"):
            list(tfrecord.scan_records(file))


def test_corruption_is_detected_on_open_and_on_read(priors_copy, photos):
    store, file = PriorStore(priors_copy), get_record_file(priors_copy)
    content = bytearray(file.read_bytes())
    content[100] ^= 1
    file.write_bytes(content)
    with pytest.raises(UserError, match=file.name):
        store.get(photos / "0.png")
    with pytest.raises(UserError, match=file.name):
        PriorStore(priors_copy)


def test_store_is_keyed_by_content_and_picklable(exported, photos, tmp_path):
    store = PriorStore(exported)
    renamed = shutil.copy(photos / "3.png", tmp_path / "0.png")
    np.testing.assert_equal(
        pickle.loads(pickle.dumps(store)).get(renamed), store.get(photos / "3.png")
    )


def test_missing_and_stale_records_name_the_image(exported, photos, tmp_path):
    store = PriorStore(exported)
    store.require(photos.iterdir())
    for name, message in (("new.png", r"no prior for .*new\.png"), ("1.png", r"1\.png .* stale")):
        (tmp_path / name).write_bytes(b"other content")
        with pytest.raises(UserError, match=message):
            store.require([photos / "0.png", tmp_path / name])
    with pytest.raises(UserError, match=r"0\.png under synthetic weather \(rain\)"):
        store.require([photos / "0.png"], ["rain"])


@pytest.mark.parametrize(
    ("override", "message"),
    [({"width": 5}, r"\.tfrecord is stale"), ({"format_version": 99}, "format version 99")],
)
def test_records_must_match_their_manifest(priors_copy, override, message):
    (priors_copy / MANIFEST).write_text(
        json.dumps(json.loads((priors_copy / MANIFEST).read_text()) | override)
    )
    with pytest.raises(UserError, match=message):
        PriorStore(priors_copy)


def test_different_text_encoder_is_rejected(exported, tiny_clip):
    PriorStore(exported).require_encoder(tiny_clip)
    with pytest.raises(UserError, match=f"{MANIFEST} names the text encoder"):
        PriorStore(exported).require_encoder("another/model")


def test_training_rejects_missing_records_before_it_starts(awr, exported, pairs, tmp_path):
    code, output = awr(
        "train", "--config", "smoke", "--data", pairs, "--priors", exported, "--workdir", tmp_path
    )
    assert code == 1 and str(pairs / "input") in output
    assert not list(tmp_path.iterdir())


def test_store_opens_files_whose_owner_has_no_name(exported, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert len(PriorStore(exported).keys()) == 6


def test_cached_image_hashes_avoid_reading_the_image(exported, photos):
    store = PriorStore(exported)
    store.add_image_hashes([("absent.png", hash_file(photos / "0.png"))])
    np.testing.assert_equal(store.get("absent.png"), store.get(photos / "0.png"))


class FakeObjectStore(LocalFileSystem):
    """Serves the local file `/PATH` as `az://PATH`."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).replace("az://", "/"))

    def glob(self, path):
        return [match.lstrip("/") for match in super().glob(path)]


def test_remote_lookups_open_no_object(priors_copy, photos, tmp_path, monkeypatch):
    remote_path = f"az://{str(priors_copy).lstrip('/')}"
    monkeypatch.setattr(type(epath.backend.fsspec_backend), "fs", lambda *_: FakeObjectStore())
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    local_store = PriorStore(priors_copy)
    expected = [local_store.get(photo) for photo in photos.iterdir()]
    remote_store = pickle.loads(pickle.dumps(PriorStore(remote_path)))
    assert remote_store.digest == local_store.digest

    # A later export under the same file name neither uses nor replaces the first one's copy.
    file = get_record_file(priors_copy)
    [(_, payload), *_] = tfrecord.scan_records(epath.Path(file))
    file.write_bytes(tfrecord.frame_record(payload))
    assert len(PriorStore(remote_path).keys()) == 1
    assert len(list((tmp_path / "cache/priors").iterdir())) == 2

    shutil.rmtree(priors_copy)
    np.testing.assert_equal([remote_store.get(photo) for photo in photos.iterdir()], expected)
