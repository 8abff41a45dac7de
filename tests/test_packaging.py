import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from awr_jax import __version__
from awr_jax.cli import main


@pytest.fixture(scope="module")
def source_copy(pytestconfig, tmp_path_factory):
    """A copy of the checkout, because building writes into the source tree."""
    ignore = shutil.ignore_patterns(
        ".*", "__pycache__", "*.egg-info", "build", "runs", "quickstart"
    )
    copy = tmp_path_factory.mktemp("source") / "awr"
    return shutil.copytree(pytestconfig.rootpath, copy, symlinks=True, ignore=ignore)


@pytest.fixture(scope="module")
def wheel(source_copy):
    build = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    subprocess.run(build, check=True, cwd=source_copy, capture_output=True)
    return next((source_copy / "dist").glob("*.whl"))


def test_wheel_contains_every_package_file_under_one_name(source_copy, wheel):
    expected = {
        os.path.relpath(f"{directory}/{name}", source_copy)
        for directory, _, names in os.walk(source_copy / "awr_jax", followlinks=True)
        for name in names
    }
    assert {
        name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name
    } == expected


def test_wheel_trains_and_restores_beside_an_unrelated_configs_package(wheel, pairs, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/__init__.py").write_text(
        "raise RuntimeError('imported the unrelated package')"
    )
    script = f"""
import sys
from awr_jax.cli import main
assert main(["restore", {str(pairs / "input/0.png")!r}, "-o", "out"]) == 0
assert not {{"grain", "tensorflow_datasets", "torch", "transformers"}} & set(sys.modules)
assert main(["train", "--config", "smoke", "--data", {str(pairs)!r}, "--workdir", "run"]) == 0
modules = [module for name, module in sys.modules.items() if name.startswith("awr_jax")]
assert all(module.__file__.startswith({str(tmp_path)!r}) for module in modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)
    assert (tmp_path / "out/0.png").exists()


def test_help_imports_no_jax(pytestconfig):
    command = [sys.executable, "-X", "importtime", "main.py", "--help"]
    process = subprocess.run(
        command, check=True, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert "restore" in process.stdout
    assert "numpy" not in process.stderr


def test_version_flag_prints_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"awr {__version__}\n"


def test_missing_grain_names_the_python_version_to_use(pytestconfig):
    script = (
        "import sys, awr_jax.cli as cli; sys.modules['grain'] = None; exit(cli.main(['train']))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "Python 3.14" in process.stderr
