import hashlib
import subprocess
import sys

import pytest

from awr_jax.errors import UserError
from awr_jax.storage import (
    create_staging_directory,
    get_file_size,
    hash_file,
    lock_output_directory,
)

KILLED_WRITER = """
import os, sys
from awr_jax.storage import create_staging_directory, write_atomically
with create_staging_directory(sys.argv[1]) as staging, write_atomically(sys.argv[2]) as partial:
    (staging / "params").write_text("incomplete")
    partial.write_text("incomplete")
    os._exit(9)
"""


def test_lock_removes_only_the_partial_outputs_of_a_killed_process(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path, tmp_path / "a.mp4"])
    assert len(list(tmp_path.glob(".partial-*"))) == 2
    (tmp_path / ".partial-notes.txt").touch()
    with lock_output_directory(tmp_path):
        pass
    assert [path.name for path in tmp_path.iterdir()] == [".partial-notes.txt"]


def test_second_writer_is_refused_and_leaves_the_first_intact(tmp_path):
    with create_staging_directory(tmp_path) as staging_directory:
        for _ in range(2):
            with pytest.raises(UserError, match="Another awr"), lock_output_directory(tmp_path):
                pass
        assert staging_directory.is_dir()
    assert not list(tmp_path.iterdir())


def test_size_and_hash_of_a_file_whose_owner_has_no_passwd_entry(tmp_path, monkeypatch):
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    (tmp_path / "a").write_bytes(b"abc")
    assert get_file_size(tmp_path / "a") == 3
    assert hash_file(tmp_path / "a") == hashlib.sha256(b"abc").hexdigest()
