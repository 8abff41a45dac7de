"""The `awr` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import importlib
import logging
import sys
import types
import warnings
from collections.abc import Sequence

from awr_jax import __version__
from awr_jax.errors import UserError
from awr_jax.object_store import is_client_error
from awr_jax.priors_export.dependencies import disable_gpu_preallocation

COMMANDS = {
    "restore": "Restore photos, directories and videos.",
    "quickstart": "Train, score, export and restore at a small scale, with no download.",
    "train": "Train a model. Repeating the command resumes the run.",
    "train-classifier": "Train the built-in weather classifier.",
    "compare": "Check whether two runs are bit-identical, and where they diverge.",
    "eval": "Score weights, or another tool's output directory.",
    "demo": "Try the weights on a local web page.",
    "detect": "Measure whether restoring helps an object detector.",
    "study": "Train and compare variants of a config over several seeds.",
    "export": "Write a run's weights to a self-describing directory.",
    "synth": "Add synthetic weather to clean photos, as a paired dataset.",
    "pack": "Pack a dataset into TFDS shards, for reading on a pod.",
    "priors": "Export text priors for every image in a directory.",
}
_MODEL_COMMANDS = ("restore", "train", "eval", "demo", "detect", "study", "export")
_PYTORCH_COMMANDS = ("restore", "eval", "detect", "demo")  # They may share the GPU with PyTorch.


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv`, by default `sys.argv[1:]`, and returns its exit code."""
    try:
        arguments = _parse_arguments(sys.argv[1:] if argv is None else argv)
        _configure_logging()
        _suppress_orbax_tracebacks()
        for file_or_module in getattr(arguments, "code", ()):
            from awr_jax.extensions import load_code  # `awr --help` does not import NumPy.

            load_code(file_or_module)
        return arguments.run(arguments) or 0
    except Exception as error:
        if not (isinstance(error, UserError | OSError) or is_client_error(error)):
            raise
        print(f"awr: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="awr", description="Remove rain, snow, haze and darkness from images."
    )
    parser.add_argument("--version", action="version", version=f"awr {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name in argv[:1]:  # Only the selected command is imported.
            if name in _PYTORCH_COMMANDS:
                disable_gpu_preallocation()
            module = _import_command(name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
        if name in _MODEL_COMMANDS:
            command.add_argument(
                "--code",
                action="append",
                default=[],
                metavar="FILE_OR_MODULE",
                help="run this Python code first, to define your own backbone, loss or "
                "degradation; may repeat",
            )
    arguments, unparsed = parser.parse_known_args(argv)
    if hasattr(arguments, "overrides"):
        arguments.overrides = unparsed
    elif unparsed:
        parser.error(f"unrecognized arguments: {' '.join(unparsed)}")
    return arguments


def _import_command(name: str) -> types.ModuleType:
    try:
        return importlib.import_module(f"awr_jax.cli.{name.replace('-', '_')}")
    except ModuleNotFoundError as error:
        if error.name != "grain":
            raise
        raise UserError(
            f"`awr {name}` needs Grain, which has no build for Python 3.15. Install awr-jax under "
            "Python 3.14."
        ) from error


def _configure_logging() -> None:
    logger = logging.getLogger("awr_jax")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _suppress_orbax_tracebacks() -> None:
    """Suppresses the redundant tracebacks that follow a failure to read or write an array.

    Each Orbax thread logs the exception that it then raises. Orbax also closes its event loop while
    transfers are pending, and these raise at any time until the process exits.
    """

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report_unraisable
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)
