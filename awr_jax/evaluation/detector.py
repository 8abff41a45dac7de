"""A frozen object detector from transformers, to measure whether restoring helps detection."""

from typing import Any

import torch
import transformers

from awr_jax.evaluation.annotations import Box
from awr_jax.images.rgb import Rgb
from awr_jax.priors_export.pretrained import load_pretrained


class Detector:
    def __init__(self, name: str) -> None:
        self._model, self._processor = load_pretrained(_AutoDetector, name, torch.float32)
        self.labels = {index: label.lower() for index, label in self._model.config.id2label.items()}

    def __call__(self, image: Rgb) -> list[Box]:
        """Returns the boxes in `image` without a score threshold, as average precision requires."""
        pixels = self._processor(image, return_tensors="pt", input_data_format="channels_last")
        outputs = self._model(**pixels.to(self._model.device))
        [detections] = self._processor.post_process_object_detection(
            outputs, threshold=0.0, target_sizes=[image.shape[:2]]
        )
        return [
            Box(self.labels[label], (left, top, right - left, bottom - top), score)
            for label, score, (left, top, right, bottom) in zip(
                *(detections[key].tolist() for key in ("labels", "scores", "boxes")), strict=True
            )
        ]


class _AutoDetector:
    """Loads DETR's backbone into transformers' ResNet, which needs neither timm nor torchvision."""

    @staticmethod
    def from_pretrained(name: str, **options: Any) -> Any:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if (
            config.model_type == "detr"
            and getattr(config.backbone_config, "backbone", None) == "resnet50"
            and not config.dilation
        ):
            config.backbone_config = transformers.ResNetConfig()
            options["key_mapping"] = _build_resnet_key_mapping()
        return transformers.AutoModelForObjectDetection.from_pretrained(
            name, config=config, **options
        )


def _build_resnet_key_mapping() -> dict[str, str]:
    """Returns the regular expressions that map timm's parameter names to transformers'."""
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"}
    for stage in range(4):
        source, block = rf"layer{stage + 1}\.(\d)\.", rf"encoder.stages.{stage}.layers.\1."
        for index, (old, new) in enumerate((("conv", "convolution"), ("bn", "normalization"))):
            names[rf"{source}downsample\.{index}"] = f"{block}shortcut.{new}"
            names |= {f"{source}{old}{n + 1}": f"{block}layer.{n}.{new}" for n in range(3)}
    return {
        rf"backbone\.conv_encoder\.model\.{old}": f"backbone.model.{new}"
        for old, new in names.items()
    }
