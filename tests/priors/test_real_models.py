"""Runs SmolVLM and SigLIP, which are downloaded once."""

import json

import numpy as np
import skimage.data

from awr_jax.images.rgb import write_rgb
from awr_jax.priors.bank import load_bank
from awr_jax.priors.store import PriorStore
from awr_jax.priors_export.text_encoder import load_text_encoder

VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def test_export_describes_a_photo_in_the_embedding_space_of_the_bank(awr, tmp_path):
    images, priors = tmp_path / "images", tmp_path / "priors"
    write_rgb(images / "cat.png", skimage.data.chelsea()[::4, ::4] // 2 + 100)
    (tmp_path / "tags.txt").write_text("tower\ncat\ncats\n")
    (tmp_path / "short.toml").write_text("max_new_tokens = 4")
    flags = ("--vocabulary", tmp_path / "tags.txt", "--config", tmp_path / "short.toml")
    code, output = awr("priors", images, "-o", priors, "--vlm", VLM, *flags)
    assert code == 0, output
    row = json.loads((priors / "priors.jsonl").read_text())
    assert row["tags"] in (["cat", "tower"], ["cats", "tower"])  # The synonyms are merged.
    assert row["instruction"] and all(row["local_instructions"])

    bank, store = load_bank(), PriorStore(priors)
    assert (store.text_encoder, store.width) == (bank.text_encoder, bank.width)
    texts = sorted(bank.embeddings)[:: len(bank.embeddings) // 4]
    expected = [bank.embeddings[text] for text in texts]
    actual = load_text_encoder(store.text_encoder).encode(texts)
    np.testing.assert_allclose(actual, expected, atol=2**-11)  # The bank stores float16.
