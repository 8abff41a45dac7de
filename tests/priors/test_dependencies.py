import os

import pytest
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

from awr_jax.cli import main

VARIABLE = "XLA_PYTHON_CLIENT_PREALLOCATE"


@pytest.mark.parametrize(
    ("command", "user_value", "expected"),
    [
        *((command, None, False) for command in ("restore", "eval", "detect", "demo")),
        ("restore", "true", True),
        ("train", None, None),
    ],
)
def test_commands_with_pytorch_disable_gpu_preallocation(
    monkeypatch, command, user_value, expected
):
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    monkeypatch.setattr(os, "environ", environment | ({VARIABLE: user_value} if user_value else {}))
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert generate_pjrt_gpu_plugin_options().get("preallocate") is expected
