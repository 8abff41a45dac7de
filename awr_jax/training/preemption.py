"""Decides when a run stops: at its last step, at its time limit or on SIGTERM."""

import enum
import signal
import threading
import time
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from awr_jax.training import sharding

EXIT_CODE_UNFINISHED = 75  # EX_TEMPFAIL, which asks the scheduler to run the job again.


class StopReason(enum.IntEnum):
    """If hosts have different reasons, the highest applies."""

    NONE = 0
    TIME_LIMIT = 1
    SIGTERM = 2
    LAST_STEP = 3


class StopMonitor:
    """Handles SIGTERM within its `with` block, and stops all hosts at the same step.

    It does not use JAX's preemption service. Orbax passes that service the steps of earlier saves,
    so it can choose a stopping step that the run has already passed.
    """

    def __init__(self, total_steps: int, time_limit_seconds: float) -> None:
        self._total_steps, self._deadline = total_steps, time.monotonic() + time_limit_seconds
        self._received_sigterm = False
        self._agreed_reason: jax.Array | int = StopReason.NONE
        self._data_sharding = sharding.get_data_sharding()
        self._all_reduce_max = jax.jit(jnp.max, out_shardings=sharding.get_replicated_sharding())
        self._is_main_thread = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> Self:
        if self._is_main_thread:
            self._previous_handler = signal.signal(signal.SIGTERM, self._handle_sigterm)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_main_thread:
            signal.signal(signal.SIGTERM, self._previous_handler or signal.SIG_DFL)

    def get_stop_reason(self, step: int) -> StopReason:
        """Returns why the run stops after `step`. Every host must call it for every step.

        Several hosts agree on a reason one step later, so the call never waits for `step` itself.
        """
        reason = StopReason.TIME_LIMIT if time.monotonic() > self._deadline else StopReason.NONE
        if self._received_sigterm:
            reason = StopReason.SIGTERM
        if step == self._total_steps:
            return StopReason.LAST_STEP
        if jax.process_count() == 1:
            return reason
        if agreed_reason := StopReason(int(self._agreed_reason)):
            return agreed_reason
        local_reasons = np.full(jax.local_device_count(), reason, np.int32)
        self._agreed_reason = self._all_reduce_max(
            jax.make_array_from_process_local_data(self._data_sharding, local_reasons)
        )
        return StopReason.NONE

    def _handle_sigterm(self, *_: object) -> None:
        self._received_sigterm = True
