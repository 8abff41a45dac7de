"""The PyTorch implementation of a row, with its fastest settings for the device.

Everywhere: channels-last, fused attention and fused Adam. On a GPU also bfloat16, `torch.compile`
and one CUDA graph for the whole call. In the mode "regional" a repeated block is compiled once,
and the few layers between regions run as PyTorch's own kernels. "whole" compiles the entire model.
"""

from collections.abc import Callable

import jax
import torch
from torch import Tensor, nn

from awr_jax.torch_reference.awr_vip import WeatherBlock
from awr_jax.torch_reference.conversion import create_torch_model, to_state_dict
from awr_jax.torch_reference.weather_clean import Branch, DecoderBlock, Dnam, Tail
from benchmarks.inputs import random_vgg
from benchmarks.torch_losses import Loss
from benchmarks.workloads import Program, Workload, sample_pixels

_REGIONS = (WeatherBlock, Dnam, Branch, DecoderBlock, Tail, Loss)
_HAS_GPU = torch.cuda.is_available()
_DEVICE = "cuda" if _HAS_GPU else "cpu"


def create_program(workload: Workload, mode: str) -> Program:
    """Runs `workload` once, in the `mode` "eager", "regional" or "whole"."""
    jax.config.update("jax_platforms", "cpu")  # Here JAX only gives the parameters' shapes.
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high" if _HAS_GPU else "highest")
    torch.set_flush_denormal(True)  # As XLA does.
    torch._dynamo.config.recompile_limit = 64  # Each region is compiled for each of its shapes.

    model = create_torch_model(workload.config.model)
    model.load_state_dict(to_state_dict(model, workload.create_params()))
    is_training = workload.task == "train"
    create_call = _create_train_call if is_training else _create_inference_call
    call = create_call(workload, model, mode)
    result = (call() if is_training else sample_pixels(call())).float().cpu().numpy()
    method = mode if mode == "eager" else f"{mode} torch.compile"
    method += ", bfloat16, CUDA graph" if _HAS_GPU else ", float32"
    return Program(
        _capture_cuda_graph(call) if _HAS_GPU else call,
        lambda _: torch.cuda.synchronize() if _HAS_GPU else None,
        result,
        f"torch {torch.__version__}, {method}",
        torch.cuda.max_memory_allocated if _HAS_GPU else None,
    )


def _create_train_call(workload: Workload, model: nn.Module, mode: str) -> Callable[[], Tensor]:
    config, batch = workload.config, workload.create_batch()
    loss = Loss(config.loss)
    if loss.vgg is not None:
        loss.vgg.load_weights(random_vgg())
    for module in (model, loss):
        _prepare_module(module, mode)
    crops, prior, strength = jax.tree.map(_to_tensor, (batch.crops, batch.prior, batch.strength))
    adam = torch.optim.Adam(
        model.parameters(), config.optimizer.learning_rate, fused=True, capturable=_HAS_GPU
    )

    def run_step() -> Tensor:
        adam.zero_grad()
        with _create_autocast():
            total = sum(loss(model(x / 255, prior, strength), y / 255) for x, y in crops)
        total.backward()
        adam.step()
        return total.detach()

    return run_step


def _create_inference_call(workload: Workload, model: nn.Module, mode: str) -> Callable[[], Tensor]:
    _prepare_module(model.eval(), mode)
    batch = workload.create_batch()
    images, prior = _to_tensor(batch.crops[0].degraded) / 255, jax.tree.map(_to_tensor, batch.prior)

    def run_inference() -> Tensor:
        with torch.no_grad(), _create_autocast():
            return model(images, prior)

    return run_inference


def _to_tensor(array: object) -> Tensor:
    return torch.tensor(array, device=_DEVICE)


def _create_autocast() -> torch.autocast:
    # A CUDA graph can't hold autocast's cache.
    return torch.autocast(_DEVICE, torch.bfloat16, enabled=_HAS_GPU, cache_enabled=False)


def _prepare_module(root: nn.Module, mode: str) -> None:
    root.to(_DEVICE, memory_format=torch.channels_last)
    regions = [module for module in root.modules() if isinstance(module, _REGIONS)]
    for module in {"eager": [], "regional": regions, "whole": [root]}[mode]:
        module.compile(dynamic=False)


def _capture_cuda_graph(call: Callable[[], Tensor]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # Capturing needs a warm-up away from the default stream.
        for _ in range(3):
            call()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()  # Autotuning's scratch space is not the program's.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()

    # The graph reads the tensors that `call` holds, so it must keep them alive.
    return lambda keep=call: graph.replay()
