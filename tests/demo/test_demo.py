"""Tests of the demo that need no browser. tests/evaluation/test_browser.py has the others."""

import sys
import threading

import numpy as np
import pytest
from PIL import Image

from awr_jax import Restorer
from awr_jax.demo.handlers import Handlers, JobCancelled
from awr_jax.demo.session import EMPTY_FIELDS, Fields, Session
from awr_jax.errors import UserError
from awr_jax.images.rgb import read_rgb
from awr_jax.priors.description import Description


@pytest.fixture
def handlers(guided, tmp_path):
    return Handlers(Restorer.load(guided[0]), None, tmp_path)


@pytest.mark.parametrize(("weather", "amount"), [("", 1), ("rain,snow", 0.5)])
def test_download_has_the_pixels_of_awr_restore(
    awr, handlers, guided, pairs, tmp_path, weather, amount
):
    photo = pairs / "input" / "0.png"
    restored = handlers.restore(photo, Description(weather), amount, threading.Event())
    flags = ["--weights", guided[0], "--weather", weather, "--amount", amount]
    assert awr("restore", photo, "-o", tmp_path / "out", *flags)[0] == 0
    expected = tmp_path / "out" / "0.png"
    assert restored.result.job.output.read_bytes() == expected.read_bytes()
    np.testing.assert_array_equal(restored.previews, [read_rgb(photo), read_rgb(expected)])


def test_cancellation_interrupts_the_restorer(handlers, pairs, tmp_path, monkeypatch):
    cancelled, restore = threading.Event(), handlers.restorer.restore
    monkeypatch.setattr(
        handlers.restorer,
        "restore",
        lambda *args, **kwargs: cancelled.set() or restore(*args, **kwargs),
    )
    with pytest.raises(JobCancelled):
        handlers.restore(pairs / "input" / "0.png", Description(), 1, cancelled)
    assert not list(tmp_path.rglob("*.png"))


def test_only_unedited_perceived_fields_are_replaced():
    session = Session()
    perceived = Description("haze", {}, ("sky",), "Clear it.", ("Keep\nthe sky.", "Sharpen."))
    fields = session.fill_perceived(EMPTY_FIELDS._replace(tags="car,"), perceived)
    assert fields.to_description() == Description(
        "haze", {}, ("car",), "Clear it.", ("Keep the sky.", "Sharpen.")
    )
    edited = fields._replace(instruction="Brighten.")
    assert session.remove_perceived(edited) == Fields([], "car,", "Brighten.", "")


def test_clear_is_ignored_in_a_mixture():
    assert Fields(["clear", "rain"], "", "", "").to_description().weather == "rain"
    assert Fields(["clear"], "", "", "").to_description().weather == "clear"


def test_huge_image_and_video_are_rejected(tmp_path):
    handlers = Handlers(None, None, tmp_path)
    Image.new("1", (9000, 8000)).save(tmp_path / "huge.png")
    for name, message in (("huge.png", "72 million pixels"), ("a.mp4", "takes photos")):
        with pytest.raises(UserError, match=message):
            handlers.restore(tmp_path / name, Description(), 1, threading.Event())


def test_demo_reports_invalid_arguments(awr, export, monkeypatch):
    assert "without priors" in awr("demo", "--weights", export, "--auto-priors")[1]
    assert "--port must be from 1 to 65535, got 70000" in awr("demo", "--port", 70000)[1]
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert "awr-jax[demo]" in awr("demo")[1]
