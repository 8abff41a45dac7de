import re
from pathlib import Path

import jax
import numpy as np

from awr_jax.priors.bank import load_bank

PAGE = Path(__file__).parents[2] / "docs" / "priors.md"


def test_documented_backbone_depends_on_its_prior():
    [code] = re.findall(r"```python\n(import flax.*?)```", PAGE.read_text(encoding="utf-8"), re.S)
    example = {"__name__": __name__}
    exec(code, example)
    network, ready_made = example["GuidedBackbone"](), load_bank().ready_made()
    priors = jax.tree.map(lambda *parts: np.stack(parts), ready_made["rain"], ready_made["haze"])
    images = np.random.default_rng(0).random((1, 7, 9, 3), np.float32).repeat(2, axis=0)
    restored, _ = jax.jit(network.init_with_output)(jax.random.key(0), images, priors)
    assert restored.shape == images.shape
    assert np.abs(restored[0] - restored[1]).max() > 1e-3
