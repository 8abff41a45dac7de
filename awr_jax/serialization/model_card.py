"""Formats the model card of an export, in the Hugging Face Hub's format."""

import json
from collections.abc import Mapping
from typing import Any

_TEMPLATE = """\
---
library_name: awr-jax
pipeline_tag: image-to-image
tags: [jax, flax, image-restoration]
---

# Image restoration weights for awr-jax

```sh
awr restore photo.jpg -o restored --weights hf://USER/REPO
```

Replace `hf://USER/REPO` with this repository or a local copy of it. Images are RGB, of any size.
If the model has an `import_path` outside `awr_jax`, get that code from its author and name it with
`--code`.

## Model

```json
{model}
```

## Training

`scores` are validation results on the run's own data. `weights.json` has the full training config.

```json
{training}
```
"""


def format_model_card(manifest: Mapping[str, Any]) -> str:
    """Returns the Markdown card for `manifest`, whose values appear only inside JSON blocks."""
    provenance = manifest["provenance"]
    training = {key: provenance.get(key) for key in ("step", "scores", "data_digest", "init")}
    training["text_encoder"] = manifest["text_encoder"]
    return _TEMPLATE.format(
        model=json.dumps(manifest["model"], indent=2), training=json.dumps(training, indent=2)
    )
