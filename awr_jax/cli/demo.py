"""`awr demo`: serves a local web page that restores photos."""

import argparse
import contextlib
import dataclasses
import importlib.util
import logging
import threading
from importlib import resources

from awr_jax.cli import prior_flags
from awr_jax.cli.process_setup import use_compilation_cache
from awr_jax.demo.handlers import Handlers
from awr_jax.errors import UserError, require
from awr_jax.inference.restorer import Restorer
from awr_jax.priors_export.dependencies import require_priors_extra
from awr_jax.serialization.weights import DEFAULT_WEIGHTS, Weights

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", default=DEFAULT_WEIGHTS, metavar="W", help="default: %(default)s"
    )
    parser.add_argument("--port", type=int, metavar="N", help="default: the first free from 7860")
    parser.add_argument(
        "--max-upload", type=int, default=50, metavar="MB", help="default: %(default)s"
    )
    models = parser.add_argument_group("describing photos, with the priors extra")
    models.add_argument("--auto-priors", action="store_true", help="describe each new photo")
    models.add_argument(
        "--priors-config",
        default=str(resources.files("awr_jax.demo") / "priors.toml"),
        metavar="NAME_OR_FILE",
        help="see `awr priors --config`; here the default VLM is SmolVLM-256M",
    )
    prior_flags.add_model_arguments(models)


def run(arguments: argparse.Namespace) -> None:
    require(
        importlib.util.find_spec("gradio") is not None,
        "The demo needs Gradio: pip install 'awr-jax[demo]'",
    )
    port, max_upload = arguments.port, arguments.max_upload
    require(port is None or 0 < port < 2**16, f"--port must be from 1 to 65535, got {port}.")
    require(max_upload > 0, f"--max-upload must be positive, got {max_upload}.")
    from awr_jax.demo.page import build_page
    from awr_jax.demo.server import create_private_directory, serve_page

    use_compilation_cache()
    restorer = Restorer.load(arguments.weights)
    logger.info(f"Weights: {restorer.weights.description}")
    accepts_text = _check_text_support(restorer.weights, required=arguments.auto_priors)
    settings = dataclasses.replace(
        prior_flags.load_model_settings(arguments, arguments.priors_config),
        text_encoder=str(restorer.weights.text_encoder),
    )
    with (
        create_private_directory() as directory,
        contextlib.closing(Handlers(restorer, settings, directory)) as handlers,
    ):
        page = build_page(handlers, accepts_text=accepts_text, auto_priors=arguments.auto_priors)
        with serve_page(page, port, max_upload) as url:
            print(f"Open {url} in a browser. Ctrl-C stops the demo.", flush=True)
            threading.Event().wait()


def _check_text_support(weights: Weights, *, required: bool) -> bool:
    """Returns whether text can steer `weights`. If not, and it is `required`, raises the reason."""
    try:
        require(
            weights.text_encoder is not None,
            f"The weights {weights.description} were trained without priors.",
        )
        require_priors_extra()
    except UserError as error:
        if required:
            raise
        logger.info(f"The page has no text fields. {error}")
        return False
    return True
