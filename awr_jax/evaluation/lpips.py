"""LPIPS (Zhang et al., 2018) from TorchMetrics, on the VGG16 that the perceptual loss uses."""

import threading
from importlib import resources

import torch
from safetensors import safe_open
from torchmetrics.functional.image.lpips import _LPIPS

from awr_jax.errors import require
from awr_jax.evaluation.scoring import Metric
from awr_jax.images.rgb import Rgb
from awr_jax.models.vgg import download_vgg

_MIN_SIZE = 16  # VGG16 halves the image four times.
_MAX_PIXELS = 2048 * 2048  # The activations take about 2 kB for each pixel.


def create_lpips_metric() -> Metric:
    """Returns LPIPS. It runs on the CPU, which leaves the accelerator's memory to JAX."""
    network, lock = _load_network(), threading.Lock()

    def compute_lpips(image: Rgb, target: Rgb) -> dict[str, float]:
        height, width, _ = image.shape
        require(
            height * width <= _MAX_PIXELS,
            f"--lpips takes images of up to {_MAX_PIXELS} pixels, got {width}×{height}.",
        )
        batches = (torch.tensor(rgb).permute(2, 0, 1)[None] / 255 for rgb in (image, target))
        with lock, torch.inference_mode():  # One pair at a time bounds the memory use.
            return {"lpips": network(*batches, normalize=True).item()}

    return Metric("LPIPS", compute_lpips, "LPIPS 0.1 with VGG16 (lower is better)", _MIN_SIZE)


def _load_network() -> _LPIPS:
    path = download_vgg("--lpips", "omit --lpips")
    # The public class would download a second copy of the same VGG16, from outside the Hub.
    network = _LPIPS(net="vgg", pnet_rand=True, pretrained=False)
    # The linear heads ship inside TorchMetrics, so they are as trusted as its code. Their format
    # predates PyTorch 1.6, which PyTorch 2.16 reads only with `weights_only=False`.
    heads_file = resources.files("torchmetrics.functional.image") / "lpips_models" / "vgg.pth"
    with heads_file.open("rb") as stream:
        heads = torch.load(stream, map_location="cpu", weights_only=False)
    with safe_open(path, "pt") as file:
        # A key such as "slice2.5.weight" keeps the layer's index in torchvision's `features`.
        backbone = {
            f"net.{key}": file.get_tensor(f"features.{key.partition('.')[2]}")
            for key in network.net.state_dict()
        }
    # `lins` holds the same heads under second names, which the file does not have.
    missing_keys, _ = network.load_state_dict(heads | backbone, strict=False)
    assert all(key.startswith("lins.") for key in missing_keys), missing_keys
    return network
