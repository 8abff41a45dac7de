"""Drives the demo and both reports in headless Chromium.

They are in one module so that they use one browser, and so that Playwright's event loop, which
would break `asyncio.run` in other tests, ends with the module.
"""

import contextlib
import io
import re
import shutil
import signal
import socket
import threading
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from awr_jax.cli import main
from awr_jax.demo import handlers as handlers_module
from awr_jax.demo.page import build_page
from awr_jax.demo.server import create_private_directory, serve_page
from awr_jax.errors import UserError
from awr_jax.evaluation.restore_report import FileChange, write_restore_report
from awr_jax.images.rgb import read_rgb, write_rgb
from awr_jax.inference.restorer import Restoration
from awr_jax.models.awr_vip import AwrVipConfig
from awr_jax.prior_resolver import PriorResolver
from awr_jax.priors.bank import load_bank
from awr_jax.priors.description import Description
from awr_jax.serialization.weights import Weights

TIMEOUT_SECONDS = 60
PHONE, LAPTOP = {"width": 390, "height": 844}, {"width": 1280, "height": 800}
ENDLESS_WIDTH = 77  # The fake restorer works on an image of this width until it is cancelled.
PERCEIVED = Description("haze", {}, ("sky",), "Clear the air.")
CHROMIUM_FLAGS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class FakeRestorer:
    """Darkens an image by up to 40 levels, and always detects haze."""

    def __init__(self):
        bank = load_bank()
        self.weights = Weights(AwrVipConfig(), {}, bank.text_encoder, bank.ready_made())
        self.descriptions = []
        self.started, self.aborted, self.described = (threading.Event() for _ in range(3))

    def create_resolver(self, weights, description):
        """Records `description`, and drops its text, which would need an encoder."""
        self.descriptions.append(description)
        if description == Description("haze", {}, ("wires",), PERCEIVED.instruction):
            self.described.set()
        return PriorResolver(weights, Description(description.weather))

    def restore(self, image, prior=None, amount=1.0, mask=None):
        if image.shape[1] == ENDLESS_WIDTH:
            self.started.set()
            try:
                while not self.aborted.wait(0.01):
                    self.on_tile()
            finally:
                self.aborted.set()
        probabilities = None if prior else self.perceive(image)
        return Restoration(image - np.minimum(image, round(40 * amount)), probabilities)

    def perceive(self, image):
        return {"haze": 0.9}


@contextlib.contextmanager
def run_demo():
    restorer = FakeRestorer()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADIO_TEMP_DIR", "")
        patch.setenv("GRADIO_SERVER_NAME", "localhost")
        patch.setattr(handlers_module, "PriorResolver", restorer.create_resolver)
        with (
            create_private_directory() as directory,
            contextlib.closing(handlers_module.Handlers(restorer, None, directory)) as handlers,
        ):
            handlers.describe = lambda photo: PERCEIVED
            blocks = build_page(handlers, accepts_text=True)
            with serve_page(blocks, port, max_megabytes=1) as url:
                yield SimpleNamespace(
                    url=url, directory=directory, restorer=restorer, blocks=blocks
                )


@pytest.fixture(scope="module")
def demo():
    with run_demo() as running:
        yield running


@pytest.fixture(scope="module")
def context():
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        context = browser.new_context(viewport=LAPTOP, has_touch=True)
        context.set_default_timeout(1000 * TIMEOUT_SECONDS)
        yield context
        browser.close()


@pytest.fixture
def page(context):
    """A new tab. The test fails if a script in it fails, or if it requests a remote URL."""
    page, errors, urls = context.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not errors
    local = ("http://127.0.0.1:", "file:", "data:", "blob:")
    assert not [url for url in urls if not url.startswith(local)]


@pytest.fixture
def demo_page(page, demo):
    page.goto(demo.url)
    expect(page.get_by_label("Instruction", exact=False).first).to_be_visible()
    return page


def encode_jpeg(size=(64, 48), mode="RGB", **options):
    content = io.BytesIO()
    Image.new("RGB", size, (150, 160, 170)).convert(mode).save(content, "JPEG", **options)
    return content.getvalue()


def choose_photo(page, name, content=None):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Choose or drop a photo").click()
    file = {"name": name, "mimeType": "image/jpeg", "buffer": content or encode_jpeg()}
    chooser.value.set_files(file)


def wait_for_status(page, text):
    expect(page.locator("#status")).to_contain_text(text)


def get_textbox(page, label):
    return page.get_by_role("textbox", name=re.compile(f"^{label}"))


def assert_no_horizontal_overflow(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_demo_steering_before_the_first_photo_is_applied(demo_page, demo):
    demo_page.get_by_role("checkbox", name="haze").check()
    wait_for_status(demo_page, "Choose a photo to restore")
    get_textbox(demo_page, "Instruction").fill("Keep it dark.")
    choose_photo(demo_page, "first.jpg")
    wait_for_status(demo_page, "first.jpg is restored")
    assert demo.restorer.descriptions[-1] == Description("haze", instruction="Keep it dark.")
    expect(demo_page.get_by_role("checkbox", name="haze")).to_be_checked()
    expect(get_textbox(demo_page, "Instruction")).to_have_value("Keep it dark.")


def test_demo_restores_a_photo_dropped_anywhere(demo_page, context, tmp_path):
    choose_photo(demo_page, "first.jpg")
    wait_for_status(demo_page, "first.jpg is restored")
    devtools = context.new_cdp_session(demo_page)
    for target in ("upload", "comparison"):
        (file := tmp_path / f"{target}.jpg").write_bytes(encode_jpeg())
        box = demo_page.locator(f"#{target}").bounding_box()
        event = {"x": box["x"] + box["width"] / 3, "y": box["y"] + box["height"] / 2}
        event["data"] = {"items": [], "files": [str(file)], "dragOperationsMask": 1}
        for event_type in ("dragEnter", "dragOver", "drop"):
            devtools.send("Input.dispatchDragEvent", {"type": event_type, **event})
        wait_for_status(demo_page, f"{target}.jpg is restored")
    assert context.pages == [demo_page]


def test_demo_accepts_a_weather_mixture(demo_page, demo):
    for weather_type in ("snow", "rain"):
        demo_page.get_by_role("checkbox", name=weather_type).check()
    choose_photo(demo_page, "sleet.jpg")
    wait_for_status(demo_page, "sleet.jpg is restored. Detected weather: haze")
    assert demo.restorer.descriptions[-1].weather == "rain,snow"


def test_demo_description_keeps_typed_text_and_expires_with_its_photo(demo_page, demo):
    choose_photo(demo_page, "first.jpg")
    wait_for_status(demo_page, "first.jpg is restored")
    get_textbox(demo_page, "Tags").fill("wires")
    demo_page.get_by_role("button", name="Describe the photo").click()
    expect(get_textbox(demo_page, "Instruction")).to_have_value(PERCEIVED.instruction)
    expect(get_textbox(demo_page, "Tags")).to_have_value("wires")
    assert demo.restorer.described.wait(TIMEOUT_SECONDS)
    choose_photo(demo_page, "second.jpg")
    wait_for_status(demo_page, "second.jpg is restored")
    assert demo.restorer.descriptions[-1] == Description(tags=("wires",))


def test_demo_deletes_photos_on_sighup(page):
    with pytest.raises(KeyboardInterrupt), run_demo() as demo:
        page.goto(demo.url)
        choose_photo(page, "private.jpg")
        wait_for_status(page, "private.jpg is restored")
        assert list(demo.directory.rglob("private.jpg"))
        page.goto("about:blank")
        signal.raise_signal(signal.SIGHUP)
    assert not demo.directory.exists()


def test_demo_notices_and_errors_stay_on_the_page(page, demo):
    page.clock.install()
    page.goto(demo.url)
    for name, content, message in (
        ("cmyk.jpg", encode_jpeg(mode="CMYK"), "CMYK colors (converted to sRGB)"),
        ("cut.jpg", encode_jpeg((640, 480))[:2000], "Cannot read cut.jpg: it is truncated"),
        ("big.jpg", bytes(2**20 + 1), "big.jpg is larger than 1 MB"),
    ):
        choose_photo(page, name, content)
        wait_for_status(page, message)
        page.clock.fast_forward("01:00")
        expect(page.get_by_role("status").filter(has_text=message)).to_be_visible()
        assert str(demo.directory) not in page.locator("#status").inner_text()


def test_demo_shows_error_text_without_interpreting_it(demo_page, demo, monkeypatch):
    text = "<img src=x> ${6*7} {{value}} *a*"

    def reject(weights, description):
        raise UserError(text)

    monkeypatch.setattr(handlers_module, "PriorResolver", reject)
    choose_photo(demo_page, "a.jpg")
    wait_for_status(demo_page, text)


def test_demo_clear_cancels_the_running_job(demo_page, demo):
    choose_photo(demo_page, "endless.jpg", encode_jpeg((ENDLESS_WIDTH, 48)))
    assert demo.restorer.started.wait(TIMEOUT_SECONDS)
    demo_page.get_by_role("button", name="Clear", exact=True).click()
    assert demo.restorer.aborted.wait(TIMEOUT_SECONDS)
    expect(demo_page.locator("#status")).not_to_contain_text("endless.jpg")
    choose_photo(demo_page, "next.jpg")
    wait_for_status(demo_page, "next.jpg is restored")


def test_demo_shows_weather_and_downloads_the_chosen_amount(demo_page):
    expect(demo_page.get_by_role("heading", level=1)).to_contain_text("Remove rain, snow")
    choose_photo(demo_page, "a.jpg")
    wait_for_status(demo_page, "Detected weather: haze. Mean change: 40.0")
    demo_page.locator("#amount input[type=range]").fill("0.5")
    wait_for_status(demo_page, "Mean change: 20.0")
    with demo_page.expect_download() as download:
        demo_page.get_by_text("Download at full size").click()
    assert download.value.suggested_filename == "a.jpg"
    pixels = np.asarray(Image.open(download.value.path()))
    np.testing.assert_allclose(pixels[0, 0], (130, 140, 150), atol=2)


def test_demo_result_is_in_view_and_hints_are_legible(demo_page):
    for index, size in enumerate([(600, 400), (400, 900)]):
        choose_photo(demo_page, f"{index}.jpg", encode_jpeg(size))
        wait_for_status(demo_page, f"{index}.jpg is restored")
        image = demo_page.locator("#comparison img").first
        expect(image).to_have_js_property("naturalWidth", size[0])
        for viewport in (PHONE, LAPTOP):
            demo_page.set_viewport_size(viewport)
            expect(image).to_be_in_viewport(ratio=0.99)
            expect(demo_page.get_by_text("Download at full size")).to_be_in_viewport(ratio=0.99)
            assert_no_horizontal_overflow(demo_page)
    hint = Image.open(io.BytesIO(demo_page.get_by_text("Tick any mixture").screenshot()))
    background = max(hint.convert("RGB").getcolors(2**16))[1]
    color = demo_page.get_by_text("Tick any mixture").evaluate("e => getComputedStyle(e).color")
    channels = np.array([background, list(map(int, re.findall(r"\d+", color)))]) / 255
    luminances = ((channels + 0.055) / 1.055) ** 2.4 @ (0.2126, 0.7152, 0.0722) + 0.05
    assert luminances.max() / luminances.min() >= 4.5  # WCAG's minimum contrast ratio.


def test_demo_server_is_private_regardless_of_the_environment(demo):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/", demo.url)
    assert not demo.blocks.share and not demo.blocks.analytics_enabled
    with httpx.Client(base_url=demo.url) as client:
        assert client.get("config", headers={"Host": "other.test"}).status_code == 400
        uploads = [
            client.post("gradio_api/upload", files={"files": ("a.png", bytes(size))})
            for size in (100, 2**20 + 1)
        ]
    assert [upload.status_code for upload in uploads] == [200, 413]
    assert uploads[0].json()[0].startswith(str(demo.directory))


@pytest.fixture(scope="module")
def evaluation_report(tmp_path_factory):
    """Twelve pairs. Inputs are red, outputs green and targets blue, so a pixel names its pane."""
    root = tmp_path_factory.mktemp("report")
    for index in range(12):
        colors = {"data/input": (250, 0, 0), "out": (0, 250 - index, 0), "data/target": (0, 0, 250)}
        for directory, color in colors.items():
            write_rgb(root / directory / f"{index}.png", np.full((40, 60, 3), color, np.uint8))
    with contextlib.chdir(root):
        assert main(["eval", "--data", "data", "--restored", "out", "--report", "."]) == 0
    return (root / "index.html").as_uri()


def test_report_scores_are_readable_on_a_phone(page, evaluation_report):
    page.set_viewport_size(PHONE)
    page.goto(evaluation_report)
    expect(page.get_by_role("heading", level=1)).to_have_text("Scores on data")
    for title in ("PSNR", "SSIM", "Y-PSNR", "Y-SSIM"):
        expect(page.locator(f".summary [data-label={title}]").last).to_be_in_viewport(ratio=1)
    assert page.locator(".scroller").evaluate_all(
        "s => s.every(e => e.scrollWidth <= e.clientWidth)"
    )
    assert_no_horizontal_overflow(page)


@pytest.mark.parametrize(("handle_index", "fraction"), [(0, 0.9), (1, 0.1), (0, 0.2)])
def test_report_labels_match_their_panes(page, evaluation_report, handle_index, fraction):
    page.goto(evaluation_report)
    slider = page.locator(".slider").first
    slider.locator(".handle").nth(handle_index).hover()
    box = slider.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + fraction * box["width"], box["y"] + box["height"] / 2)
    page.mouse.up()
    expect(slider.locator("input").nth(handle_index)).to_have_value(str(round(100 * fraction)))
    pixels = np.asarray(Image.open(io.BytesIO(slider.screenshot())).convert("RGB"))
    visible_labels = slider.evaluate(
        """slider => [...slider.querySelectorAll(".pane-label")].flatMap(label => {
            const {x, y} = label.getBoundingClientRect();
            const isVisible = document.elementsFromPoint(x + 8, y + 5).includes(label);
            return isVisible ? [[label.textContent, x + 8 - slider.getBoundingClientRect().x]] : [];
        })"""
    )
    assert len(visible_labels) == (3 if fraction == 0.2 else 2)
    for label, x in visible_labels:
        assert label.startswith(["input", "out", "target"][pixels[-10, int(x)].argmax()])


def test_report_is_usable_by_keyboard_and_touch(page, evaluation_report):
    page.set_viewport_size(PHONE)
    page.goto(evaluation_report)
    rows = page.locator(".listing tbody tr")
    expect(rows).to_have_count(12)
    page.get_by_role("button", name="change").press("Enter")
    expect(rows.first).to_contain_text("input/11.png")
    expect(rows.first.locator("[data-label=PSNR]")).to_have_text(re.compile(r"\d\.\d\d"))
    rows.first.get_by_role("link").press("Enter")
    figure = page.locator("figure:target")
    expect(figure).to_contain_text("input/11.png")
    for key in ("Tab", "ArrowLeft", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(figure.get_by_label("Divider 1")).to_have_value("32")
    assert figure.locator(".slider").bounding_box()["width"] > 2 * PHONE["width"]
    figure.get_by_role("button", name="Shrink").tap()
    assert figure.locator(".slider").bounding_box()["width"] < PHONE["width"]


def test_restore_report_is_usable_with_5000_files(page, tmp_path):
    source, output = tmp_path / "in.png", tmp_path / "out.png"
    write_rgb(source, np.full((40, 60, 3), 100, np.uint8))
    write_rgb(output, read_rgb(source) + 50)
    # Videos have no previews, which keeps this test fast.
    video = tmp_path / "in.mp4"
    changes = [
        FileChange(f"{n}.mp4", video, video, "restored", (), 1 + n / 1e3) for n in range(4992)
    ]
    changes += [
        FileChange(f"{n}.png", source, output, "restored", ("haze",), 10 + n) for n in range(6)
    ]
    changes.append(FileChange("clear.png", source, source, "unchanged", ("clear",), 0))
    changes.append(FileChange("bad.png", source, output, "failed", message="Cannot read it"))
    page.goto(write_restore_report(tmp_path / "report", changes, "weights").as_uri())

    most_changed = page.locator("#most-changed .file")
    expect(most_changed).to_have_text([f"{n}.png" for n in (5, 4, 3, 2, 1)])
    for viewport in (PHONE, LAPTOP):
        page.set_viewport_size(viewport)
        expect(most_changed.last).to_be_in_viewport()
        expect(page.locator("#unchanged").get_by_text("clear.png")).to_be_in_viewport()
        assert_no_horizontal_overflow(page)

    rows = page.locator("tbody tr")
    expect(page.locator("output")).to_have_text("200 of 5000 rows")
    page.get_by_role("button", name="Show more").click()
    expect(rows).to_have_count(400)
    page.locator("th").get_by_text("change").click()
    expect(rows.first).to_contain_text("clear.png")
    page.get_by_label("Filter").fill("4321")
    expect(rows).to_have_count(1)
    page.get_by_label("Filter").clear()
    page.get_by_label("Status").select_option("failed")
    expect(rows).to_contain_text(["Cannot read it"])

    most_changed.first.click()
    page.keyboard.press("Enter")  # "Next" has the focus.
    expect(page.locator("dialog h2")).to_have_text("4.png")
    for name in ("input", "output", "Difference map"):
        expect(page.get_by_alt_text(name)).to_have_js_property("naturalWidth", 60)
