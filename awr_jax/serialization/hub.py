"""Downloads exports from the Hugging Face Hub."""

import huggingface_hub
from etils import epath

from awr_jax.errors import UserError, require
from awr_jax.serialization.layout import (
    EXPORT_CLASSIFIER,
    EXPORT_MANIFEST,
    EXPORT_PARAMS,
    EXPORT_PRIORS,
)

HUB_SCHEME = "hf://"


def download_export(uri: str) -> epath.Path:
    """Returns the cached copy of the export at `uri`, which is `hf://USER/REPO[@REVISION]`.

    Only the files that loading reads are downloaded, so code in the repository is never fetched.
    """
    repo_id, _, revision = uri.removeprefix(HUB_SCHEME).partition("@")
    require(
        repo_id.count("/") == 1,
        f"Weights on the Hub must be named {HUB_SCHEME}USER/REPO[@REVISION], got {uri}.",
    )
    patterns = [EXPORT_MANIFEST, f"{EXPORT_PARAMS}/*", EXPORT_PRIORS, EXPORT_CLASSIFIER]
    try:
        snapshot = huggingface_hub.snapshot_download(
            repo_id, revision=revision or None, allow_patterns=patterns
        )
    except Exception as error:  # The Hub client and its HTTP library share no narrower type.
        raise UserError(f"Downloading {uri} failed: {' '.join(str(error).split())}") from error
    directory = epath.Path(snapshot)
    require(
        (directory / EXPORT_MANIFEST).exists(),
        f"{uri} is not an export: it has no {EXPORT_MANIFEST}.",
    )
    return directory
