"""The flags with which the hosts of a run find each other."""

import argparse
import logging
import os
import re
import socket
from pathlib import Path

import jax

from awr_jax import distributed
from awr_jax.errors import UserError, require

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts, each of which runs the same command")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--num-processes", type=int, metavar="N")
    group.add_argument("--process-id", type=int, metavar="I", help="from 0 to N-1")
    group.add_argument(
        "--local-devices", type=int, nargs="+", metavar="ID", help="the GPUs of this process"
    )
    group.add_argument(
        "--detect-cluster",
        action="store_true",
        help="let JAX find the flags above from SLURM, Open MPI or a TPU pod",
    )
    group.add_argument(
        "--host-timeout",
        type=int,
        default=100,
        metavar="SECONDS",
        help="exit once another host has been silent this long (default: %(default)s)",
    )


def join_cluster(arguments: argparse.Namespace) -> None:
    """Joins the hosts that `arguments` name, if any. JAX's backend must not be initialized."""
    address, count, index = arguments.coordinator, arguments.num_processes, arguments.process_id
    bind_address = os.environ.get("JAX_COORDINATOR_BIND_ADDRESS")
    if not arguments.detect_cluster:
        if (address, count, index, arguments.local_devices) == (None,) * 4:
            return
        require(
            None not in (address, count, index),
            "Give all of --coordinator, --num-processes and --process-id, or --detect-cluster. "
            f"Got {address}, {count} and {index}.",
        )
        require(0 <= index < count, f"--process-id must be from 0 to {count - 1}, not {index}.")
        bind_address = bind_address or address  # JAX's default is every interface.
        logger.info(f"Process {index} of {count} is waiting for the others at {address}.")
    require(
        address is None or re.fullmatch(r".+:\d+", address) is not None,
        f"--coordinator takes HOST:PORT, not {address}.",
    )
    require(
        arguments.host_timeout > 0,
        f"--host-timeout must be positive, got {arguments.host_timeout}.",
    )
    # The service would swallow a SIGTERM that arrives before `train` installs its own handler.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            address,
            count,
            index,
            arguments.local_devices,
            cluster_detection_method=None if arguments.detect_cluster else "deactivate",
            coordinator_bind_address=bind_address,
            heartbeat_timeout_seconds=arguments.host_timeout,
            shutdown_timeout_seconds=arguments.host_timeout,
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"Could not join the other hosts: {error}") from error
    if jax.process_index() > 0:
        logging.getLogger("awr_jax").setLevel(logging.ERROR)
    chose_devices = arguments.local_devices or os.environ.get("JAX_LOCAL_DEVICE_IDS")
    if arguments.detect_cluster and not chose_devices and jax.default_backend() == "gpu":
        _check_no_idle_gpus()


def _check_no_idle_gpus() -> None:
    """Raises `UserError` if a node has more visible GPUs than its processes use.

    Under SLURM and Open MPI, JAX gives each process one GPU, however few processes there are.
    """
    processes = distributed.gather_from_hosts(
        (socket.gethostname(), jax.local_device_count(), _count_visible_gpus())
    )
    for node, _, visible_count in processes:
        used_count = sum(count for other_node, count, _ in processes if other_node == node)
        require(
            used_count >= visible_count,
            f"The processes on {node} would use {used_count} of its {visible_count} GPUs. Start "
            "one task for each GPU, or name each task's GPUs, as in --local-devices "
            f"{' '.join(map(str, range(visible_count)))}.",
        )


def _count_visible_gpus() -> int:
    if (device_list := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len(device_list.split(","))
    return len(list(Path("/dev").glob("nvidia[0-9]*")))
