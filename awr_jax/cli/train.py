"""`awr train`"""

import argparse
import contextlib
import dataclasses
import logging
import os
import re
from collections.abc import Iterator

import jax
from etils import epath

from awr_jax import distributed
from awr_jax.cli import cluster_flags, data_flags
from awr_jax.cli.process_setup import reuse_freed_memory, use_compilation_cache
from awr_jax.configs.loading import list_config_names, load_config
from awr_jax.errors import UserError, require
from awr_jax.input_pipeline.config import DataConfig
from awr_jax.input_pipeline.data_index import compute_signature, read_index
from awr_jax.input_pipeline.sources import (
    TrainingData,
    check_data_config,
    create_training_data,
    index_datasets,
)
from awr_jax.object_store import configure_clients, is_client_error
from awr_jax.priors.store import PriorStore
from awr_jax.serialization.layout import DATA_INDEX
from awr_jax.serialization.weights import load_weights, read_model_config
from awr_jax.storage import is_remote, resolve_path
from awr_jax.training.environment import THREADS_VARIABLE, count_usable_cores, describe_devices
from awr_jax.training.loop import train
from awr_jax.training.preemption import EXIT_CODE_UNFINISHED
from awr_jax.training.run_manifest import read_resumable_manifest
from awr_jax.training.sharding import check_batch_divisible

logger = logging.getLogger(__name__)

_XLA_ERRORS = (jax.errors.JaxRuntimeError, ValueError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME_OR_FILE",
        help=f"a Python file with get_config(), or one of: {', '.join(list_config_names())}",
    )
    data_flags.add_arguments(parser)
    parser.add_argument("--workdir", required=True, metavar="DIR", help="for checkpoints and logs")
    parser.add_argument("--val", metavar="DIR", help="validation images; else scenes are held out")
    parser.add_argument("--priors", metavar="DIR", help="the output of `awr priors`")
    parser.add_argument("--init", metavar="W", help="fine-tune these weights, with their network")
    parser.add_argument(
        "--stop-after",
        type=float,
        default=float("inf"),
        metavar="SECONDS",
        help="save and stop after this time",
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace a run that has logs but no checkpoint after step 0",
    )
    parser.add_argument(
        "--profile", metavar="FIRST:LAST", help="write a JAX trace of these steps to the workdir"
    )
    cluster_flags.add_arguments(parser)
    parser.epilog = "Change any config field with --config.FIELD=VALUE, as in --config.steps=1000."
    parser.set_defaults(overrides=[])


@contextlib.contextmanager
def _translate_runtime_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0]
        if is_client_error(error):
            raise UserError(
                f"A request to the object store failed: {reason}\nThe same command resumes from "
                "the last checkpoint."
            ) from error
        if isinstance(error, UserError) or not isinstance(error, _XLA_ERRORS):
            raise
        if reason.startswith("RESOURCE_EXHAUSTED"):
            raise UserError(
                f"The device ran out of memory. {reason}\nRaise --config.micro_batches, or lower "
                "--config.batch_size or --config.data.crop."
            ) from error
        if re.search("gloo|nccl", reason, re.IGNORECASE) and jax.process_count() > 1:
            logger.error(f"Lost contact with another host: {reason}")
            logger.error("The same command, on all hosts, resumes from the last checkpoint.")
            # A normal exit would wait for that host, and then abort.
            os._exit(EXIT_CODE_UNFINISHED)
        raise


@_translate_runtime_errors()
def run(arguments: argparse.Namespace) -> None:
    require(arguments.stop_after >= 0, f"--stop-after must be >= 0, got {arguments.stop_after}.")
    profile_steps = _parse_step_range(arguments.profile) if arguments.profile else range(0)
    workdir = resolve_path(arguments.workdir)
    if is_remote(workdir):
        configure_clients()
    reuse_freed_memory()
    manifest = read_resumable_manifest(workdir, arguments.overwrite) or {}
    model_config = read_model_config(arguments.init) if arguments.init else None
    config = load_config(
        arguments.config, arguments.overrides, model_config, manifest.get("config")
    )
    _pin_cpu_threads(config.reproducibility.shards, manifest.get("cpu_threads"))
    cluster_flags.join_cluster(arguments)
    use_compilation_cache()
    logger.info(f"Devices: {describe_devices()}.")
    check_batch_divisible(config.batch_size, config.micro_batches, config.reproducibility.shards)
    init = load_weights(arguments.init) if arguments.init else None
    if init:
        logger.info(f"Starting from the network and weights of {init.description}")
    finished = train(
        config,
        _load_training_data(arguments, config.data, workdir),
        workdir,
        init,
        arguments.stop_after,
        overwrite=arguments.overwrite,
        profile_steps=profile_steps,
    )
    if distributed.is_primary_host():
        print(
            f"The run in {arguments.workdir} is finished."
            if finished
            else "Stopped and saved. The same command resumes the run."
        )


def _load_training_data(
    arguments: argparse.Namespace, config: DataConfig, workdir: epath.Path
) -> TrainingData:
    """Returns the data that `arguments` name, from the index in `workdir` if it is current."""
    prior_store = PriorStore(arguments.priors) if arguments.priors else None
    check_data_config(config, len(set(arguments.data)) + bool(arguments.input), prior_store)
    flags = [arguments.data, arguments.input, arguments.target, arguments.val]
    locations = [*arguments.data, *filter(None, flags[1:])]
    signature = compute_signature(locations, [flags, config.validation_share])
    if index := read_index(workdir / DATA_INDEX, signature):
        logger.info("No image has changed since the last start.")
    else:
        datasets = data_flags.load_datasets(arguments, "train")
        validation = data_flags.load_dataset(arguments.val, "test") if arguments.val else None
        index = index_datasets(datasets, validation, config.validation_share)
        index = dataclasses.replace(index, signature=signature)
    return create_training_data(config, index, prior_store)


def _parse_step_range(text: str) -> range:
    match = re.fullmatch(r"(\d+):(\d+)", text)
    steps = range(int(match[1]), int(match[2]) + 1) if match else range(0)
    require(bool(steps), f"--profile must be FIRST:LAST with FIRST <= LAST, got {text!r}.")
    return steps


def _pin_cpu_threads(shard_count: int, resumed_thread_count: int | None) -> None:
    """Fixes the size of XLA's CPU thread pool, which affects the bits.

    By default it depends on the core and device counts. A resumed run keeps its original size, and
    a run with `shard_count` > 0 gets a size that no valid device count exceeds.
    """
    thread_count = resumed_thread_count or (shard_count and max(shard_count, 8))
    if thread_count and THREADS_VARIABLE not in os.environ and thread_count != count_usable_cores():
        os.environ[THREADS_VARIABLE] = str(thread_count)
