"""Runs one implementation of a row in a subprocess, which compiles at once and runs on request."""

import importlib
import math
import multiprocessing
import os
import resource
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

from awr_jax.cli.process_setup import reuse_freed_memory
from benchmarks.workloads import Program, Workload

_MIN_TIMING_MS = 100  # Faster calls are repeated, and queued as they are in real use.


class Worker:
    def __init__(
        self, module: str, workload: Workload, environment: dict[str, str], **options: Any
    ) -> None:
        """Calls `module.create_program(workload, **options)` in a new process."""
        # A spawned process would count its parent's peak memory as its own.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([])
        self.connection, child_connection = context.Pipe()
        self._process = context.Process(
            target=_serve_requests, args=(child_connection, module, workload, environment, options)
        )
        self._process.start()
        child_connection.close()

    def receive_report(self) -> dict[str, Any]:
        """Returns the compilation report, then each timing. A failure has the key "error"."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            return {"error": "The process died."}

    def request_timing(self) -> dict[str, Any]:
        """Times the program once, and returns the report."""
        self.connection.send(None)
        return self.receive_report()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _serve_requests(
    connection: Connection,
    module: str,
    workload: Workload,
    environment: dict[str, str],
    options: dict[str, Any],
) -> None:
    os.environ.update(environment)  # JAX reads these when it first needs a device.
    reuse_freed_memory()  # Page faults would otherwise halve PyTorch's speed.
    try:
        create_program = importlib.import_module(module).create_program
        start = time.perf_counter()
        program = create_program(workload, **options)
        seconds = time.perf_counter() - start
        connection.send({"compile_s": seconds, "method": program.method, "result": program.result})
        call_count = 0
        while True:
            connection.recv()
            call_count = call_count or math.ceil(_MIN_TIMING_MS / _time_calls(program, 1)["ms"])
            connection.send(_time_calls(program, call_count))
    except Exception:  # The other rows must still run.
        connection.send({"error": traceback.format_exc()[-2000:]})


def _time_calls(program: Program, call_count: int) -> dict[str, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    for _ in range(call_count):
        result = program.call()
    program.wait(result)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = program.get_peak_bytes() if program.get_peak_bytes else resident
    return {
        "ms": 1000 * wall / call_count,
        "cpu_ms": 1000 * cpu / call_count,
        "peak_mb": peak / 1e6,
    }
