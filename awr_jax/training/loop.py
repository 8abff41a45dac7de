"""The training loop."""

import dataclasses
import functools
import logging
import math
from contextlib import ExitStack, closing
from typing import NamedTuple

import jax
from etils import epath

from awr_jax import distributed
from awr_jax.errors import require
from awr_jax.input_pipeline.batch import Batch
from awr_jax.input_pipeline.loader import create_batch_dataset, create_example_dataset
from awr_jax.input_pipeline.prefetch import BatchPrefetcher
from awr_jax.input_pipeline.sources import TrainingData
from awr_jax.input_pipeline.transforms import ExampleTransform
from awr_jax.kernels.selection import select_kernels
from awr_jax.models.registry import Params, init_params
from awr_jax.models.vgg import load_vgg
from awr_jax.serialization.layout import PROFILE
from awr_jax.serialization.weights import Weights, check_param_shapes
from awr_jax.storage import resolve_path
from awr_jax.training import sharding, step_logs
from awr_jax.training.checkpointer import Checkpointer, restore_train_state
from awr_jax.training.config import TrainConfig
from awr_jax.training.deterministic_step import create_deterministic_step
from awr_jax.training.divergence import check_state_finite
from awr_jax.training.environment import count_usable_cores
from awr_jax.training.metrics_writer import MetricsAccumulator, MetricsCallback, MetricsWriter
from awr_jax.training.optimizer import get_learning_rate
from awr_jax.training.preemption import EXIT_CODE_UNFINISHED, StopMonitor, StopReason
from awr_jax.training.profiler import StepProfiler
from awr_jax.training.run_manifest import claim_workdir, get_text_encoder
from awr_jax.training.state import TrainState, create_train_state
from awr_jax.training.step import TrainStep, jit_train_step
from awr_jax.training.validation import ValidationResult, run_validation

logger = logging.getLogger(__name__)

_MAX_DEFAULT_WORKERS = 32


def train(
    config: TrainConfig,
    data: TrainingData,
    workdir: epath.PathLike,
    init: Weights | None = None,
    stop_after: float = math.inf,
    *,
    overwrite: bool = False,
    profile_steps: range = range(0),
    log_metrics: MetricsCallback | None = None,
) -> bool:
    """Starts or resumes the run in `workdir`, and returns whether it reached its last step.

    Args:
        config: The run's settings, as `load_config` returns them.
        data: The training and validation images, as `prepare_data` returns them.
        workdir: The directory for checkpoints and logs.
        init: The weights to fine-tune. By default the parameters are initialized randomly.
        stop_after: The number of seconds after which the run saves and returns.
        overwrite: Whether to replace a run that has logs but no checkpoint after step 0.
        profile_steps: The steps to trace with JAX's profiler. The first step is 1.
        log_metrics: Called on the primary host with the scalars and the step of each logged row.

    Raises:
        SystemExit: With code 75, after SIGTERM has stopped the run and its checkpoint is saved.
    """
    config, workdir = config.resolve_epochs(sum(map(len, data.sources))), resolve_path(workdir)
    _check_inputs(config, data, init, profile_steps)
    with ExitStack() as stack:
        stop_monitor = stack.enter_context(StopMonitor(config.steps, stop_after))
        check_lock = stack.enter_context(claim_workdir(workdir, config, data, init, overwrite))
        state = restore_train_state(workdir, jax.eval_shape(lambda: create_train_state(config)))
        start_step, is_new_run = int(state.step) if state else 0, state is None
        if profile_steps and profile_steps[-1] <= start_step:
            logger.warning(f"Nothing is profiled: the run is already at step {start_step}.")
        if not is_new_run:
            if start_step == config.steps:
                return True
            logger.info(f"Resuming from step {start_step}.")
        last_retained_step = -1 if is_new_run else start_step
        distributed.run_on_primary_host(
            lambda: step_logs.truncate_logs(workdir, last_retained_step)
        )

        vgg = sharding.shard_arrays(load_vgg() if config.loss.perceptual else [], fsdp=False)
        prefetcher = stack.enter_context(closing(_start_prefetcher(config, data, start_step)))
        checkpointer = stack.enter_context(closing(Checkpointer(workdir, config.keep_checkpoints)))
        profiler = stack.enter_context(closing(StepProfiler(workdir / PROFILE, profile_steps)))
        writer = MetricsWriter(workdir, start_step, config.steps, log_metrics)
        stack.callback(writer.close)
        schedule = functools.partial(get_learning_rate, config.optimizer, config.steps)
        accumulator = MetricsAccumulator(config.batch_size, schedule)
        state = sharding.shard_arrays(state or _init_state(config, init), fsdp=config.shard_state)
        train_step = _create_train_step(config, state)

        def report_step(step: int, state: TrainState, batch: Batch, due: _DueActions) -> None:
            """Validates, hashes, logs and saves, so a resumed run has every row up to its step."""
            row = accumulator.flush(step, prefetcher.wait_seconds) if due.log else {}
            distributed.run_on_primary_host(check_lock)
            distributed.run_on_all_hosts(checkpointer.check_for_errors)
            validation = ValidationResult({}, [])
            if due.validate or due.hash:
                host_state = sharding.to_host(state)
                check_state_finite(host_state)
            if due.validate:
                weights = Weights(config.model, host_state.inference_params)
                validation = run_validation(weights, data, config.data)
            should_save = due.save or checkpointer.is_best(validation.scores)
            if due.hash or should_save:
                hashes = step_logs.log_hashes(workdir, host_state, sharding.to_host(batch))
                row["fingerprint"] = step_logs.compute_fingerprint(hashes)
            if due.log:
                writer.write(row, validation)
            if should_save:
                checkpointer.save(step, state, hashes, validation.scores)

        if is_new_run:
            # A fine-tune scores its initial weights. Its loss comes from a step that is discarded.
            score_init = init is not None and len(data.validation) > 0
            if score_init:
                state_copy = sharding.shard_arrays(sharding.to_host(state), config.shard_state)
                accumulator.add(train_step(state_copy, prefetcher.peek(), vgg)[1])
            due = _DueActions(log=score_init, validate=score_init, hash=True, save=True)
            report_step(0, state, prefetcher.peek(), due)

        stop_reason = StopReason.NONE
        for step in range(start_step + 1, config.steps + 1):
            profiler.begin_step(step, state)
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                batch = next(prefetcher)
                state, metrics = train_step(state, batch, vgg)
            prefetcher.track_step(metrics.loss)
            accumulator.add(metrics)
            writer.advance_progress()
            stop_reason = stop_monitor.get_stop_reason(step)
            if any(due := _get_due_actions(config, step, stop_reason)):
                report_step(step, state, batch, due)  # Only this waits for the step to finish.
            if stop_reason:
                break

    if stop_reason is StopReason.SIGTERM:
        logger.warning(f"Terminated, and saved at step {step}. The same command resumes the run.")
        raise SystemExit(EXIT_CODE_UNFINISHED)
    return stop_reason is not StopReason.TIME_LIMIT


def _create_train_step(config: TrainConfig, state: TrainState) -> TrainStep:
    config = dataclasses.replace(config, kernels=select_kernels(config.kernels))
    if config.reproducibility.shards:
        return create_deterministic_step(config)
    return jit_train_step(config, state)


class _DueActions(NamedTuple):
    log: bool
    validate: bool
    hash: bool
    save: bool


def _get_due_actions(config: TrainConfig, step: int, stop_reason: StopReason) -> _DueActions:
    save = bool(stop_reason) or step % config.checkpoint_every == 0
    validate = bool(stop_reason) or step % config.validate_every == 0
    validate &= stop_reason is not StopReason.SIGTERM  # SIGKILL may follow within seconds.
    hash_state = save or step % config.reproducibility.hash_every == 0
    log = validate or hash_state or step % config.log_every == 0
    return _DueActions(log, validate, hash_state, save)


def _start_prefetcher(config: TrainConfig, data: TrainingData, start_step: int) -> BatchPrefetcher:
    worker_count = config.data.workers
    if worker_count < 0:  # On a CPU the step needs every core. With an accelerator it needs one.
        is_cpu = jax.default_backend() == "cpu"
        worker_count = 0 if is_cpu else min(count_usable_cores() - 1, _MAX_DEFAULT_WORKERS)
    transform = ExampleTransform(config.data, config.model.prior.text_width, data.prior_store)
    seeds = config.seeds
    examples = create_example_dataset(data.sources, transform, seeds.order, seeds.synthesis)
    batches = create_batch_dataset(
        examples, config.batch_size, start_step, min(worker_count, config.steps - start_step)
    )
    return BatchPrefetcher(batches, sharding.get_data_sharding())


def _init_state(config: TrainConfig, init: Weights | None) -> TrainState:
    """Creates the state on one device per host, so it does not depend on the device count."""

    def create_state(key: jax.Array, params: Params | None) -> TrainState:
        return create_train_state(config, params or init_params(config.model, key))

    # `key` is an argument, so one compiled program serves every seed.
    options = sharding.get_compiler_options(config.reproducibility.deterministic_ops)
    state: TrainState = jax.jit(create_state, compiler_options=options)(
        jax.random.key(config.seeds.init), init and init.params
    )
    return state


def _check_inputs(
    config: TrainConfig, data: TrainingData, init: Weights | None, profile_steps: range
) -> None:
    require(
        not profile_steps or 1 <= profile_steps[0] <= profile_steps[-1] <= config.steps,
        f"--profile must be within steps 1:{config.steps}, got "
        f"{profile_steps.start}:{profile_steps.stop - 1}.",
    )
    sharding.check_batch_divisible(
        config.batch_size, config.micro_batches, config.reproducibility.shards
    )
    prior_config, store = config.model.prior, data.prior_store
    if store is not None:
        require(
            prior_config.used,
            f"--priors is {store.directory}, but every part of model.prior is disabled. Omit "
            "--priors, or enable a part.",
        )
        require(
            store.width == prior_config.text_width,
            f"The priors in {store.directory} are {store.width} wide, but "
            f"model.prior.text_width is {prior_config.text_width}. Set "
            f"--config.model.prior.text_width={store.width}.",
        )
        if init and init.text_encoder:
            store.require_encoder(init.text_encoder)
    elif prior_config.used and get_text_encoder(config, data) is None:
        logger.info('No priors were given: training on the learned "unknown" prior alone.')
    if init:
        check_param_shapes(config.model, init.params)
