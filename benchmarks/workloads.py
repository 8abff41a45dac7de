"""The rows of the speed benchmark. JAX and PyTorch get the same inputs and parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from awr_jax.configs.loading import load_config
from awr_jax.input_pipeline.batch import UNKNOWN_STRENGTH, Batch, Crop
from awr_jax.models.registry import Params
from awr_jax.training.config import TrainConfig
from benchmarks.inputs import random_images, random_params, random_prior


class Program(NamedTuple):
    """One compiled implementation of a row."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]  # Blocks until the call that returned its argument has finished.
    result: np.ndarray  # Of the first call: the loss, or a sample of the pixels.
    method: str
    get_peak_bytes: Callable[[], int] | None  # None on a CPU.


@dataclasses.dataclass(frozen=True)
class Workload:
    config_name: str
    task: str  # "train", "infer", or "restorer", which starts and ends in host memory.
    shapes: tuple[tuple[int, int, int], ...]  # Batch, height and width of each term of the loss.
    kernels: str = "xla"

    @property
    def config(self) -> TrainConfig:
        config = load_config(self.config_name)
        return dataclasses.replace(config, kernels=self.kernels, batch_size=self.shapes[0][0])

    @property
    def size(self) -> str:
        return " + ".join("×".join(map(str, shape)) for shape in self.shapes)

    def create_params(self) -> Params:
        model = self.config.model
        prior = random_prior(1, model.prior.text_width)
        return random_params(model.create_model(), random_images(1, 1, 1), prior)

    def create_batch(self) -> Batch:
        count = self.shapes[0][0]
        return Batch(
            crops=tuple(Crop(*np.uint8(255 * random_images(2, *shape))) for shape in self.shapes),
            # DNAM's noise is then drawn but not used, so the JAX and PyTorch losses match.
            strength=np.full(count, UNKNOWN_STRENGTH, np.float32),
            prior=random_prior(count, self.config.model.prior.text_width),
            key=np.zeros((count, 2), np.uint32),
        )


def create_workloads(reduced: bool) -> dict[str, Workload]:
    """Returns the rows by name, at the papers' sizes or, if `reduced`, at sizes for a CPU."""
    frame = (1, 512, 512) if reduced else (1, 1080, 1920)
    frames = {"infer": frame, "infer_512": (1, 512, 512), "infer_4k": (1, 2160, 3840)}
    rows = {}
    for name in ("awr_vip", "weather_clean"):
        config = load_config(name)
        sizes = (config.data.crop, *config.data.loss_crops)
        crops = [(config.batch_size, size, size) for size in sizes]
        if reduced:  # Each further crop adds half a minute of compiling.
            crops = [(2, size // 2, size // 2) for size in sizes[:2]]
        rows[f"{name}/train"] = Workload(name, "train", tuple(crops))
        rows |= {f"{name}/{row}": Workload(name, "infer", (size,)) for row, size in frames.items()}
    for task in ("infer", "restorer"):
        rows[f"awr_vip_small/{task}"] = Workload("awr_vip_small", task, (frame,))
    return rows


def sample_pixels(images: Any) -> Any:
    """Returns a sparse grid of the first of `images`, for comparing implementations."""
    return images[0, ::7, ::7]
