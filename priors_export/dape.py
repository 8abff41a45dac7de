"""DAPE, the paper's tagger: the Recognize Anything Model (RAM) with SeeSR's LoRA weights."""

import pickle
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from PIL import Image
from torch import Tensor, nn
from transformers import BertConfig, SwinConfig, SwinModel
from transformers.models.bert.modeling_bert import BertAttention, BertIntermediate, BertOutput
from transformers.utils.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from awr_jax.errors import UserError, require
from awr_jax.images.rgb import Rgb
from awr_jax.priors_export.pretrained import freeze_on_device

SWIN: dict[str, Any] = {
    "image_size": 384,
    "embed_dim": 192,
    "depths": [2, 2, 18, 2],
    "num_heads": [6, 12, 24, 48],
    "window_size": 12,
}
BERT: dict[str, Any] = {"hidden_size": 768, "num_attention_heads": 4, "intermediate_size": 3072}
LABEL_WIDTH = 512

_LORA_RANK = 8
_LORA_TARGETS = re.compile(r"(.*\.(?:attn\.qkv|self\.query|self\.key))\.weight")
# RAM's captioning half, and tables that follow from the architecture.
_UNUSED = re.compile(r"^(tag_encoder|text_decoder)\.|\.(relative_position_index|attn_mask)$")
_RENAMES = {
    r"^visual_encoder\.patch_embed\.proj": "swin.embeddings.patch_embeddings.projection",
    r"^visual_encoder\.patch_embed": "swin.embeddings",
    r"^visual_encoder\.layers": "swin.encoder.layers",
    r"^visual_encoder\.norm": "swin.layernorm",
    r"\.norm1\.": ".layernorm_before.",
    r"\.norm2\.": ".layernorm_after.",
    r"\.attn\.proj": ".attention.o_proj",
    r"\.attn\.relative": ".attention.relative_position_bias.relative",
    r"^tagging_head\.encoder\.layer": "layers",
}


class _TaggingLayer(nn.Module):
    """A BERT layer without self-attention, in which the labels attend to the image."""

    def __init__(self) -> None:
        super().__init__()
        config = BertConfig.from_dict(BERT | {"attn_implementation": "sdpa"})
        self.crossattention = BertAttention(config, is_cross_attention=True)
        self.crossattention.self.key = nn.Linear(LABEL_WIDTH, config.hidden_size)
        self.crossattention.self.value = nn.Linear(LABEL_WIDTH, config.hidden_size)
        self.intermediate = BertIntermediate(config)
        self.output = BertOutput(config)

    def forward(self, labels: Tensor, image: Tensor) -> Any:
        attended, _ = self.crossattention(labels, encoder_hidden_states=image)
        return self.output(self.intermediate(attended), attended)


class Dape(nn.Module):
    def __init__(self, tag_count: int) -> None:
        super().__init__()
        self.swin = SwinModel(SwinConfig(**SWIN))
        self.image_proj = nn.Linear(self.swin.num_features, LABEL_WIDTH)
        self.label_embed = nn.Parameter(torch.zeros(tag_count, LABEL_WIDTH))
        self.wordvec_proj = nn.Linear(LABEL_WIDTH, BERT["hidden_size"])
        self.layers = nn.ModuleList([_TaggingLayer(), _TaggingLayer()])
        self.fc = nn.Linear(BERT["hidden_size"], 1)

    def forward(self, pixels: Float[Tensor, "images 3 size size"]) -> Any:
        """Returns each tag's logit. The sigmoid is omitted, because it preserves the ranking."""
        encoded = self.swin(pixels)
        tokens = torch.cat([encoded.pooler_output[:, None], encoded.last_hidden_state], dim=1)
        image = self.image_proj(tokens)
        labels = self.wordvec_proj(self.label_embed).relu().expand(len(pixels), -1, -1)
        for layer in self.layers:
            labels = layer(labels, image)
        return self.fc(labels)[..., 0]

    def score(self, images: Sequence[Rgb]) -> Float[np.ndarray, "images tags"]:
        size = (SWIN["image_size"],) * 2
        resized = [Image.fromarray(rgb).resize(size, Image.Resampling.BILINEAR) for rgb in images]
        normalized = (np.array(resized) / 255 - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD
        pixels = torch.from_numpy(normalized).permute(0, 3, 1, 2).to(self.label_embed)
        return np.asarray(self(pixels).cpu())


def load_dape(ram_file: str, dape_file: str, tag_count: int) -> Dape:
    """Loads RAM from `ram_file`, and merges the LoRA weights in `dape_file`.

    Raises `UserError` for a missing, unexpected or misshapen weight, which upstream ignores.
    """
    ram = _read_checkpoint(ram_file, "model")
    require("label_embed" in ram, f"{ram_file} is not RAM's checkpoint: it has no label_embed.")
    require(
        len(ram["label_embed"]) == tag_count,
        f"{ram_file} has {len(ram['label_embed'])} tags, but the vocabulary has {tag_count}.",
    )
    model = Dape(tag_count)
    try:
        model.load_state_dict(
            _rename_weights(_merge_lora(ram, _read_checkpoint(dape_file), dape_file))
        )
    except RuntimeError as error:
        raise UserError(f"{ram_file} and {dape_file} do not match DAPE: {error!s:.400}") from error
    return freeze_on_device(model, ram_file)


def _read_checkpoint(file: str, entry: str | None = None) -> dict[str, Tensor]:
    try:
        content = torch.load(file, map_location="cpu", weights_only=True)
        weights = (content[entry] if entry else content).items()
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, AttributeError) as error:
        raise UserError(
            f"{file} is not a valid {'RAM' if entry else 'DAPE'} checkpoint."
        ) from error
    return {
        name.replace("vision_multi", "tagging_head"): value
        for name, value in weights
        if not _UNUSED.search(name)
    }


def _merge_lora(ram: dict[str, Tensor], lora: dict[str, Tensor], file: str) -> dict[str, Tensor]:
    """Adds B·A / rank to each adapted weight. Swin's fused QKV has a pair for Q and one for V."""
    layers = [match[1] for match in map(_LORA_TARGETS.fullmatch, ram) if match]
    expected = {f"{layer}.lora_{factor}" for layer in layers for factor in "AB"}
    mismatches = sorted(lora.keys() ^ expected)
    require(
        not mismatches,
        f"{file} has {len(mismatches)} missing or unexpected weights: {mismatches[:3]}",
    )
    merged = dict(ram)
    for layer in layers:
        down = torch.split(lora[f"{layer}.lora_A"], _LORA_RANK)
        up = lora[f"{layer}.lora_B"].chunk(len(down))
        deltas = [b @ a / _LORA_RANK for b, a in zip(up, down, strict=True)]
        if layer.endswith("qkv"):
            deltas.insert(1, torch.zeros_like(deltas[0]))
        merged[f"{layer}.weight"] = ram[f"{layer}.weight"] + torch.cat(deltas)
    return merged


def _rename_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for name, value in weights.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if ".attn.qkv." in name:
            for projection, part in zip("qkv", value.chunk(3), strict=True):
                renamed[name.replace("attn.qkv", f"attention.{projection}_proj")] = part
        else:
            renamed[name] = value
    return renamed
