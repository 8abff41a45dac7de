"""Serves the page on the loopback interface, and deletes the photos when it stops."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from awr_jax.errors import UserError

_LOOPBACK = "127.0.0.1"
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")


@contextlib.contextmanager
def create_private_directory() -> Iterator[Path]:
    """Yields a directory for Gradio's files, whose default is shared and never emptied.

    A stop signal raises `KeyboardInterrupt` in the block, so that the directory is deleted.
    """
    with _interrupt_on_stop_signals(), tempfile.TemporaryDirectory(prefix="awr-demo-") as directory:
        os.environ["GRADIO_TEMP_DIR"] = directory
        yield Path(directory)


@contextlib.contextmanager
def serve_page(page: gr.Blocks, port: int | None, max_megabytes: int) -> Iterator[str]:
    """Yields the URL of `page`. Explicit settings override Gradio's environment variables."""
    # This prevents DNS rebinding, by which another site could read the page.
    host_check = Middleware(TrustedHostMiddleware, allowed_hosts=[_LOOPBACK, "localhost"])
    head = resources.files(__package__).joinpath("head.html").read_text(encoding="utf-8")
    try:
        _, url, _ = page.launch(
            server_name=_LOOPBACK,
            server_port=port,
            share=False,
            max_file_size=f"{max_megabytes}mb",
            app_kwargs={"middleware": [host_check]},
            theme=_create_theme(),
            head=head.replace("MAX_MEGABYTES", str(max_megabytes)),
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            mcp_server=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
        )
    except OSError as error:
        raise UserError(f"Port {port or 7860} is in use. Choose another with --port.") from error
    try:
        yield url
    finally:
        page.close(verbose=False)


def _create_theme() -> gr.themes.Base:
    """Returns a theme without web fonts, whose text has a contrast ratio of at least 4.5."""
    return gr.themes.Default(primary_hue="blue", font="system-ui", font_mono="monospace").set(
        body_text_color_subdued="*neutral_600",
        body_text_color_subdued_dark="*neutral_300",
        button_primary_background_fill="*primary_600",
    )


@contextlib.contextmanager
def _interrupt_on_stop_signals() -> Iterator[None]:
    # Windows lacks some signals, and `nohup` has set SIGHUP to be ignored.
    signals = [getattr(signal, name) for name in _STOP_SIGNALS if hasattr(signal, name)]
    signals = [number for number in signals if signal.getsignal(number) != signal.SIG_IGN]

    def raise_interrupt(*_: object) -> None:
        for number in signals:  # A closed terminal sends a second SIGHUP, during the cleanup.
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    previous_handlers = {number: signal.signal(number, raise_interrupt) for number in signals}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
