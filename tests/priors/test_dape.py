"""DAPE's loading, on small checkpoints under upstream's names."""

import json

import pytest
import torch

from awr_jax.errors import UserError
from awr_jax.priors_export import dape

QKV = "visual_encoder.layers.0.blocks.0.attn.qkv"
CROSS = "tagging_head.encoder.layer.0.crossattention.self"


@pytest.fixture
def checkpoints(monkeypatch):
    swin = {"image_size": 16, "embed_dim": 4, "depths": [1], "num_heads": [1], "window_size": 2}
    monkeypatch.setattr(dape, "SWIN", swin)
    monkeypatch.setattr(
        dape, "BERT", {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    )
    monkeypatch.setattr(dape, "LABEL_WIDTH", 6)
    block = "visual_encoder.layers.0.blocks.0"
    shapes = {
        "visual_encoder.patch_embed.proj": (4, 3, 4, 4),
        "visual_encoder.patch_embed.norm": (4,),
        "visual_encoder.norm": (4,),
        f"{block}.norm1": (4,),
        f"{block}.norm2": (4,),
        f"{block}.attn.proj": (4, 4),
        f"{block}.mlp.fc1": (16, 4),
        f"{block}.mlp.fc2": (4, 16),
        QKV: (12, 4),
        "image_proj": (6, 4),
        "wordvec_proj": (8, 6),
        "fc": (1, 8),
        "text_decoder.cls": (2, 2),
    }
    torch.manual_seed(0)
    lora = {f"{QKV}.lora_A": torch.randn(16, 4), f"{QKV}.lora_B": torch.randn(8, 8)}
    for layer in ("tagging_head.encoder.layer.0", "tagging_head.encoder.layer.1"):
        for name, width in (("query", 8), ("key", 6), ("value", 6)):
            shapes[f"{layer}.crossattention.self.{name}"] = (8, width)
            if name != "value":
                lora[f"{layer}.crossattention.self.{name}.lora_A"] = torch.randn(8, width)
                lora[f"{layer}.crossattention.self.{name}.lora_B"] = torch.randn(8, 8)
        shapes[f"{layer}.intermediate.dense"] = (8, 8)
        for output in (f"{layer}.crossattention.output", f"{layer}.output"):
            shapes |= {f"{output}.dense": (8, 8), f"{output}.LayerNorm": (8,)}
    ram = {
        "label_embed": torch.randn(4, 6),
        f"{block}.attn.relative_position_bias_table": torch.randn(9, 1),
        f"{block}.attn.relative_position_index": torch.zeros(4, 4),
    }
    for name, shape in shapes.items():
        ram |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    return ram, lora


def save_checkpoints(directory, ram, lora):
    torch.save({"model": ram}, directory / "ram.pth")
    torch.save(lora, directory / "dape.pth")
    return str(directory / "ram.pth"), str(directory / "dape.pth")


def test_lora_updates_swin_q_and_v_and_bert_key(checkpoints, tmp_path):
    ram, lora = checkpoints
    model = dape.load_dape(*save_checkpoints(tmp_path, ram, lora), 4)
    attention = model.swin.encoder.layers[0].blocks[0].attention
    fused, down, up = ram[f"{QKV}.weight"], lora[f"{QKV}.lora_A"], lora[f"{QKV}.lora_B"]
    torch.testing.assert_close(attention.q_proj.weight, fused[:4] + up[:4] @ down[:8] / 8)
    torch.testing.assert_close(attention.k_proj.weight, fused[4:8])
    torch.testing.assert_close(attention.v_proj.weight, fused[8:] + up[4:] @ down[8:] / 8)
    delta = lora[f"{CROSS}.key.lora_B"] @ lora[f"{CROSS}.key.lora_A"] / 8
    key = model.layers[0].crossattention.self.key
    torch.testing.assert_close(key.weight, ram[f"{CROSS}.key.weight"] + delta)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda ram, lora: ram.pop("fc.bias"), r"fc\.bias"),
        (lambda ram, lora: ram.update(extra=torch.ones(1)), "extra"),
        (lambda ram, lora: ram.update(label_embed=torch.ones(5, 6)), "has 5 tags"),
        (lambda ram, lora: lora.pop(f"{QKV}.lora_B"), r"dape\.pth has 1 missing"),
        (lambda ram, lora: lora.update({f"{QKV}.lora_A": torch.ones(16, 5)}), "do not match"),
    ],
)
def test_invalid_checkpoints_are_rejected(checkpoints, tmp_path, corrupt, message):
    corrupt(*checkpoints)
    with pytest.raises(UserError, match=message):
        dape.load_dape(*save_checkpoints(tmp_path, *checkpoints), 4)


def test_paper_config_exports_with_dape(awr, checkpoints, photos, tiny_llava, tiny_clip, tmp_path):
    ram, lora = save_checkpoints(tmp_path, *checkpoints)
    (tmp_path / "tags.txt").write_text("railroad\nrain\ntree\ntruck\n")
    code, output = awr(
        *("priors", photos, "-o", tmp_path / "out", "--config", "paper"),
        *("--vlm", tiny_llava, "--text-encoder", tiny_clip, "--vocabulary", tmp_path / "tags.txt"),
        *("--ram-checkpoint", ram, "--dape-checkpoint", lora),
    )
    assert code == 0, output
    row = json.loads((tmp_path / "out" / "priors.jsonl").read_text().splitlines()[0])
    assert list(row["probabilities"]) == ["haze", "rain", "snow"]
    assert len(row["tags"]) == 1  # All four are within 50 indices of each other.
