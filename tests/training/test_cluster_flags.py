"""Joining a cluster. `jax.distributed.initialize` is replaced, so nothing is ever detected."""

import argparse
import contextlib

import jax
import pytest

from awr_jax import distributed
from awr_jax.cli import cluster_flags
from awr_jax.cli.process_setup import use_compilation_cache
from awr_jax.errors import UserError


@pytest.fixture(autouse=True)
def initialize_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
    return calls


def join_cluster(*flags):
    parser = argparse.ArgumentParser()
    cluster_flags.add_arguments(parser)
    cluster_flags.join_cluster(parser.parse_args(flags))


def test_cluster_is_detected_only_on_request(initialize_calls):
    join_cluster()
    join_cluster("--detect-cluster")
    join_cluster("--coordinator", "127.0.0.1:9", "--num-processes", "4", "--process-id", "3")
    assert [
        (arguments, options["cluster_detection_method"], options["coordinator_bind_address"])
        for arguments, options in initialize_calls
    ] == [
        ((None, None, None, None), None, None),
        (("127.0.0.1:9", 4, 3, None), "deactivate", "127.0.0.1:9"),
    ]


def test_initialization_failure_is_a_user_error(monkeypatch):
    def raise_missing_mpi4py(*_, **__):
        raise RuntimeError("Open MPI 5 or newer requires mpi4py")

    monkeypatch.setattr(jax.distributed, "initialize", raise_missing_mpi4py)
    with pytest.raises(UserError, match=r"Could not join the other hosts: .* requires mpi4py"):
        join_cluster("--detect-cluster")


@pytest.mark.parametrize(
    ("visible_devices", "task_count", "flags", "is_refused"),
    [
        ("0,1,2,3,4,5,6,7", 1, (), True),
        ("0,1,2,3,4,5,6,7", 8, (), False),
        ("0,1,2,3,4,5,6,7", 1, ("--local-devices", "0"), False),
        ("3", 8, (), False),
    ],
)
def test_idle_gpus_are_refused_unless_requested(
    visible_devices, task_count, flags, is_refused, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(
        distributed, "gather_from_hosts", lambda value: [value] * task_count + [("other", 8, 8)]
    )
    refusal = pytest.raises(UserError, match="would use 1 of its 8 GPUs")
    with refusal if is_refused else contextlib.nullcontext():
        join_cluster("--detect-cluster", *flags)


@pytest.mark.parametrize(("host_count", "is_enabled"), [(1, True), (2, False)])
def test_default_compilation_cache_is_for_a_single_host(host_count, is_enabled, monkeypatch):
    updates = {}
    monkeypatch.setattr(type(jax.config), "jax_compilation_cache_dir", None)
    monkeypatch.setattr(jax.config, "update", updates.__setitem__)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(jax, "process_count", lambda: host_count)
    use_compilation_cache()
    assert ("jax_compilation_cache_dir" in updates) == is_enabled
