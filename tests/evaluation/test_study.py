import json
import shlex

import pytest

from awr_jax.cli import study
from awr_jax.configs.loading import load_config


def list_commands(awr, *flags):
    code, printed = awr("study", *flags, "--data", "a b", "--test", "c", "-o", "out", "--dry-run")
    assert code == 0, printed
    return [shlex.split(line) for line in printed.splitlines()]


def load_command_config(command):
    flags = [flag for flag in command if flag.startswith("--config.")]
    return load_config(command[command.index("--config") + 1], flags)


@pytest.mark.parametrize("flags", [("awr_vip", "--priors", "p"), ("weather_clean",)])
def test_paper_variants_equal_the_named_configs(awr, flags):
    *trainings, scoring = list_commands(awr, *flags)
    expected = [
        load_config(name, [f"--config.seed={seed}"])
        for name in study.STUDIES[flags[0]].values()
        for seed in range(3)
    ]
    assert list(map(load_command_config, trainings)) == expected
    assert ["--priors" in command for command in trainings] == [
        config.model.prior.used for config in expected
    ]
    assert "--oracle" not in scoring


def test_smaller_base_config_gets_only_the_paper_changes(awr):
    flags = ["--config", "weather_clean_tiny", "--seeds", "1", "--config.steps=5"]
    configs = list(map(load_command_config, list_commands(awr, "weather_clean", *flags)[:-1]))
    assert [(config.model.dnam, config.data.loss_crops, config.steps) for config in configs] == [
        (False, (), 5),
        (True, (), 5),
        (True, (32, 16), 5),
    ]
    assert "--oracle" in list_commands(awr, "awr_vip", "--config", "awr_vip_study")[-1]


def test_study_takes_any_variants_and_seeds(awr, tmp_path):
    config_file = tmp_path / "custom.py"
    config_file.write_text("from awr_jax.configs.weather_clean_tiny import get_config")
    flags = ["--variant", "base", "--variant", "long", "steps=9", "--variant", "file", config_file]
    *trainings, scoring = list_commands(awr, "--config", "smoke", *flags, "--seed", 7, 3)
    variants = {"base": ("smoke", []), "long": ("smoke", ["--config.steps=9"])}
    variants["file"] = "weather_clean_tiny", []
    assert list(map(load_command_config, trainings)) == [
        load_config(name, [*overrides, f"--config.seed={seed}"])
        for name, overrides in variants.values()
        for seed in (7, 3)
    ]
    workdirs = [f"out/{name}/seed-{seed}" for name in variants for seed in (7, 3)]
    assert shlex.join(["--weights", *workdirs, "--code", str(config_file)]) in shlex.join(scoring)
    assert "--oracle" not in scoring


def test_variant_selects_from_a_paper_study(awr):
    flags = ["--variant", "dnam_mcl", "--variant", "baseline", "--seeds", 1]
    *trainings, _ = list_commands(awr, "weather_clean", *flags)
    expected = [load_config("weather_clean"), load_config("weather_clean_baseline")]
    assert list(map(load_command_config, trainings)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("awr_vip", "pass --priors"),
        ("awr_vip --config awr_vip_tiny", "full and blur are the same"),
        ("weather_clean --priors p", "use no priors"),
        ("weather_clean --seeds 0", "--seeds"),
        ("weather_clean --config.stpes=1", "Did you mean steps"),
        ("weather_clean --seed -1", "--seed must be >= 0, got -1"),
        ("", "pass --variant"),
        ("--variant a", "--variant a needs one config"),
        ("--variant ../a smoke", "got '../a'"),
        ("--config smoke --variant a --variant A steps=1", "names must differ"),
        ("--config smoke --variant a --variant b seed=1", "a and b are the same"),
        ("weather_clean", "has no targets"),
    ],
)
def test_study_reports_invalid_arguments_before_training(awr, photos, tmp_path, flags, message):
    code, printed = awr("study", *flags.split(), "--data", photos, "--test", photos, "-o", tmp_path)
    assert code == 1 and message in printed
    assert not list(tmp_path.iterdir())


def test_study_trains_scores_and_reports(awr, pairs, tmp_path):
    # One variant, because each additional one would cost a compilation.
    flags = ["--data", pairs, "--test", pairs, "-o", tmp_path, "--config.data.priors=bank"]
    flags += ["--variant", "full", "smoke", "data.prior_dropout=0"]
    code, printed = awr("study", "--seeds", 2, *flags)
    assert code == 0, printed
    summary = json.loads((tmp_path / "scores.json").read_text())
    [method] = summary["methods"]
    assert method["name"] == f"{tmp_path}/full/seed-*" and method["psnr"]["sd"] > 0
    assert "oracle" in summary["priors"] and (tmp_path / "index.html").exists()
    unsteered = awr("eval", "--data", pairs, "--weights", tmp_path / "full" / "seed-0")[1]
    assert "always had priors" in unsteered and "always had priors" not in printed
    assert "--overwrite" in awr("study", *flags)[1]
