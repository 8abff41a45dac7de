"""Serializes a model as an ONNX graph, by way of its PyTorch implementation."""

import importlib.util
import logging

from awr_jax.errors import require
from awr_jax.models.registry import ModelConfig, Params
from awr_jax.priors.prior import Prior

_OPSET_VERSION = 18


def serialize_onnx(config: ModelConfig, params: Params, prior: Prior) -> bytes:
    """Returns an ONNX model with `params` and the unbatched `prior` fixed.

    Its input "image" and its output "restored" are float32 NHWC in [0, 1], of any batch and size.
    """
    missing = [name for name in ("torch", "onnxscript") if not importlib.util.find_spec(name)]
    require(not missing, f"ONNX export needs {' and '.join(missing)}: pip install 'awr-jax[onnx]'")

    import torch

    from awr_jax.torch_reference.conversion import convert_to_torch

    for name in ("torch.onnx", "onnxscript"):  # They warn about every operator that they skip.
        logging.getLogger(name).setLevel(logging.ERROR)
    axes = {0: "batch", 1: "height", 2: "width"}
    program = torch.onnx.export(
        convert_to_torch(config, params, prior),
        # `torch.export` specializes axes of size 1, so the coarsest feature map must be larger.
        (torch.zeros(2, 515, 771, 3),),
        input_names=["image"],
        output_names=["restored"],
        dynamic_shapes=(axes,),
        opset_version=_OPSET_VERSION,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # It holds stack traces with local paths.
    return bytes(program.model_proto.SerializeToString())
