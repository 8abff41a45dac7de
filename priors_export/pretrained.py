"""Loads transformers models, and logs the download size first."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from awr_jax.errors import UserError, require

logger = logging.getLogger(__name__)


def get_default_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def load_pretrained(auto_class: Any, name: str, dtype: torch.dtype | str) -> tuple[Any, Any]:
    """Returns the frozen model `name` (a Hub name or a directory) and its processor."""
    try:
        if not Path(name).is_dir() and get_cached_revision(name) is None:
            _log_download_size(name)
        with _silence_transformers():
            # The default backend is torchvision if installed, which resizes to other pixels.
            processor = transformers.AutoProcessor.from_pretrained(
                name, backend="pil", trust_remote_code=False
            )
            model, report = auto_class.from_pretrained(
                name, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
    except (OSError, ValueError, ImportError, RuntimeError, httpx.HTTPError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Cannot load the model {name}: {reason}") from error
    # transformers would initialize missing weights randomly.
    missing = sorted(report["missing_keys"])
    require(not missing, f"The model {name} lacks {len(missing)} weights, such as {missing[:1]}.")
    return freeze_on_device(model, name), processor


def freeze_on_device[Model: torch.nn.Module](model: Model, name: str) -> Model:
    """Moves `model` to the default device for inference. Errors refer to it as `name`."""
    with translate_memory_errors(f"loading {name}"):
        return model.to(get_default_device()).eval().requires_grad_(False)


@contextmanager
def translate_memory_errors(activity: str) -> Iterator[None]:
    """Raises `UserError` if the GPU runs out of memory. The message names the `activity`."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"The GPU ran out of memory while {activity}. Choose a smaller --vlm, or lower the "
            f"--batch-size of `awr priors`.\n{error}"
        ) from error


def get_cached_revision(name: str) -> str | None:
    """Returns the commit of the Hub model `name` if its weights are cached, or else None."""
    if not Path(name).is_dir():
        for weights in ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"):
            if isinstance(file := huggingface_hub.try_to_load_from_cache(name, weights), str):
                return Path(file).parent.name
    return None


def _log_download_size(name: str) -> None:
    for pattern in ("model*.safetensors", "pytorch_model*.bin"):
        if files := huggingface_hub.snapshot_download(name, allow_patterns=pattern, dry_run=True):
            size = sum(file.file_size or 0 for file in files if file.will_download)
            logger.info("Downloading %s: %.1f GB. Ctrl-C stops it.", name, size / 1e9)
            return


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hides the progress bar for loading weights, and warnings about the models' configs."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, arguments, options: bar(*arguments, **options | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        transformers.logging.set_tqdm_hook(hook)
