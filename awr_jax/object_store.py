"""Adapts the object store clients behind `gs://`, `s3://` and `az://` paths to multi-host runs."""

import logging

_CLIENT_PACKAGES = ("gcsfs.", "aiohttp.", "google.auth.", "google.api_core.", "botocore.", "azure.")


def is_client_error(error: BaseException) -> bool:
    """Returns whether `error` is a failed request that its client does not raise as `OSError`."""
    return type(error).__module__.startswith(_CLIENT_PACKAGES)


def configure_clients() -> None:
    """Disables fsspec's listing cache. Call it before the first access to a remote path.

    Cached listings never expire, so a host would miss the files that other processes write.
    """
    import fsspec.config

    for protocol in ("gcs", "s3", "abfs"):
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    # gcsfs logs a traceback for each error that it then raises.
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)
