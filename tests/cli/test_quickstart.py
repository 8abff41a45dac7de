import json

from awr_jax.images.rgb import read_rgb

SHORT_RUN_FLAGS = ["--config.steps=2", "--config.data.crop=16", "--config.optimizer.algorithm=adam"]
SHORT_RUN_FLAGS += ["--config.model.widths=8,8", "--config.model.encoder_blocks=1"]
SHORT_RUN_FLAGS += ["--config.model.decoder_blocks=1", "--config.model.middle_blocks=1"]


def test_quickstart_scores_test_photos_and_writes_a_comparison_image(awr, tmp_path):
    code, output = awr("quickstart", "-o", tmp_path, *SHORT_RUN_FLAGS)
    assert code == 0, output
    assert json.loads((tmp_path / "scores.json").read_text())["count"] == 6
    assert read_rgb(tmp_path / "before_after.png").shape == (2 * 400, 3 * 600, 3)

    code, output = awr("quickstart", "-o", tmp_path, *SHORT_RUN_FLAGS)
    assert code == 1
    assert "--overwrite" in output
