"""Times both networks in JAX and in PyTorch, on the default device.

python -m benchmarks.speed [--quick] [--json FILE] [ROW ...]

Each implementation of a row compiles in a separate process, and their timings are interleaved.
The JSON file is rewritten after each row, so an interrupted run keeps its results.
"""

import argparse
import dataclasses
import json
import os
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import jax
import numpy as np

from awr_jax.kernels.selection import supports_fused_kernels
from benchmarks.roofline import compute_roofline_ms, count_operations, measure_peak_throughput
from benchmarks.worker import Worker
from benchmarks.workloads import Workload, create_workloads

_QUICK_ROWS = ("awr_vip/train", "awr_vip/infer", "weather_clean/train", "weather_clean/infer")
_PEER_MODES = ("eager", "regional", "whole")  # The last two are ways of `torch.compile`.
_DETERMINISTIC_FLAG = "--xla_gpu_deterministic_ops=true"

Row = dict[str, Any]


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = ", ".join(create_workloads(reduced=False))
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {names} (default: all)")
    parser.add_argument(
        "--quick", action="store_true", help="the four main rows and any ROW; smaller on a CPU"
    )
    parser.add_argument("--reduced", action="store_true", help="use the smaller sizes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here")
    parser.add_argument("--repeats", type=int, default=5, help="timings of each implementation")
    parser.add_argument(
        "--compile-peer", action="store_true", help="time PyTorch's training in every mode"
    )
    parser.add_argument(
        "--compile-limit",
        type=float,
        default=3600,
        metavar="SECONDS",
        help="start timing after this long, even if other processes are still compiling",
    )
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="PREFIX:VARIABLE=VALUE",
        help="in rows that start with PREFIX, also time JAX with this environment variable",
    )
    arguments = parser.parse_args(argv)
    if unknown := set(arguments.rows) - set(create_workloads(reduced=False)):
        parser.error(f"unknown ROW: {', '.join(sorted(unknown))}")
    return arguments


def select_peer_modes(workload: Workload, arguments: argparse.Namespace) -> tuple[str, ...]:
    """Returns the PyTorch modes to time. Compiling a whole training step takes minutes."""
    if workload.task == "restorer":
        return ()
    is_cpu = jax.default_backend() == "cpu"
    modes = _PEER_MODES if is_cpu else _PEER_MODES[1:]
    if workload.task == "infer" or arguments.compile_peer:
        return modes
    return modes[:1] if is_cpu or arguments.quick else modes


def start_workers(
    name: str, workload: Workload, arguments: argparse.Namespace
) -> dict[str, Worker]:
    """Returns a worker for each implementation of the row `name`, by its JSON key prefix."""
    environments = {"ours": {}}
    for index, text in enumerate(arguments.also, 1):
        prefix, _, assignment = text.partition(":")
        if name.startswith(prefix):
            environments[f"also{index}"] = dict([assignment.split("=", 1)])
    fused = dataclasses.replace(workload, kernels="fused")
    if supports_fused_kernels():
        environments["xla"] = {}
    workers = {}
    for label, overrides in environments.items():
        flags = f"{_DETERMINISTIC_FLAG} {(os.environ | overrides).get('XLA_FLAGS', '')}"
        variant = fused if "xla" in environments and label != "xla" else workload
        workers[label] = Worker("benchmarks.jax_runner", variant, overrides | {"XLA_FLAGS": flags})
    for mode in select_peer_modes(workload, arguments):
        workers[mode] = Worker("benchmarks.torch_runner", workload, {}, mode=mode)
    return workers


def start_cache_warmers(workload: Workload) -> list[Worker]:
    """Compiles the smaller crops of `workload` into PyTorch's cache, in parallel."""
    crops = [dataclasses.replace(workload, shapes=(shape,)) for shape in workload.shapes[1:]]
    return [Worker("benchmarks.torch_runner", crop, {}, mode="regional") for crop in crops]


def time_workers(workers: dict[str, Worker], repeats: int) -> Row:
    """Returns each worker's median of `repeats` timings, interleaved to spread any other load."""
    reports = {label: worker.receive_report() for label, worker in workers.items()}
    timings: dict[str, list[Row]] = {label: [] for label in workers}
    for _ in range(repeats):
        for label, worker in workers.items():
            if "error" not in reports[label]:
                timings[label].append(worker.request_timing())
                reports[label] |= timings[label][-1]
    for label, report in reports.items():
        if "error" not in report:
            for key in ("ms", "cpu_ms"):
                report[key] = statistics.median(timing[key] for timing in timings[label])
    return {f"{label}_{key}": value for label in workers for key, value in reports[label].items()}


def measure_rows(
    workloads: dict[str, Workload], arguments: argparse.Namespace
) -> Iterator[tuple[str, Row]]:
    """Compiles `workloads` in parallel, and yields a row's name and columns as they are timed."""
    deadline = time.monotonic() + arguments.compile_limit
    pending = {name: start_workers(name, row, arguments) for name, row in workloads.items()}

    def list_pending_workers() -> list[Worker]:
        return [worker for workers in pending.values() for worker in workers.values()]

    all_workers = list_pending_workers()
    for name, workload in workloads.items():
        all_workers += start_cache_warmers(workload) if "regional" in pending[name] else []
    try:
        for workload in workloads.values():
            count_operations(workload)  # Fills its cache while the workers compile.
        for worker in all_workers:
            worker.connection.poll(max(deadline - time.monotonic(), 0))
        while connections := [worker.connection for worker in list_pending_workers()]:
            readable = wait(connections)
            for name, workers in pending.items():
                labels = [label for label in workers if workers[label].connection in readable]
                if ready := {label: workers.pop(label) for label in labels}:
                    busy = not all(worker.connection.poll() for worker in list_pending_workers())
                    columns = time_workers(ready, arguments.repeats)
                    columns |= {f"{label}_timed_beside_compilation": busy for label in ready}
                    for worker in ready.values():
                        worker.close()
                    yield name, columns | {"floor_ms": compute_roofline_ms(workloads[name])}
    finally:
        for worker in all_workers:
            worker.close()


def summarize_row(row: Row) -> Row:
    """Returns `row` with its ratios, and each result replaced by its distance from PyTorch's.

    The peer is PyTorch's fastest mode, but the eager result is the reference where there is one.
    """
    expected = row.get("eager_result", row.get("regional_result"))
    if timed_modes := [mode for mode in _PEER_MODES if f"{mode}_ms" in row]:
        fastest = min(timed_modes, key=lambda mode: row[f"{mode}_ms"])
        row = {re.sub(f"^{fastest}_", "peer_", key): value for key, value in row.items()}
    results = {key: value for key, value in row.items() if key.endswith("_result")}
    row = {key: value for key, value in row.items() if key not in results}
    if expected is not None:
        for key, result in results.items():
            difference = np.linalg.norm(result - expected) / np.linalg.norm(expected)
            row[key.replace("result", "relative_difference")] = float(difference)
    if row["ours_ms"]:
        row["times_floor"] = row["ours_ms"] / row["floor_ms"]
        row["speedup"] = row["peer_ms"] and row["peer_ms"] / row["ours_ms"]
    return row


def format_row(row: Row) -> str:
    """Returns the numbers and errors in `row` as one line."""
    fields = [
        f"{key} {value:.4g}" if isinstance(value, float) else f"{key}: {value}"
        for key, value in row.items()
        if isinstance(value, float) or key.endswith("_error")
    ]
    return f"{row['name']} ({row['size']}): {', '.join(fields)}"


def main(argv: list[str] | None = None) -> int:
    arguments = parse_arguments(argv)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The processes share one GPU.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    device = jax.devices()[0]
    on_cpu = device.platform == "cpu"
    available = create_workloads(reduced=arguments.reduced or (arguments.quick and on_cpu))
    names = [*_QUICK_ROWS, *arguments.rows] if arguments.quick else arguments.rows or available
    selected = {name: available[name] for name in names}
    rows: dict[str, Row] = {}
    measure_peak_throughput()  # While the device is idle.

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        # All the rows at once would not fit in memory.
        groups = [selected] if arguments.quick else [dict([item]) for item in selected.items()]
        for group in groups:
            for name, columns in measure_rows(group, arguments):
                header = {"name": name, "device": device.device_kind, "size": selected[name].size}
                header |= {"weights": "seeded random, VGG's too", "also": arguments.also}
                header |= dict.fromkeys(("ours_ms", "peer_ms", "speedup"))
                rows[name] = rows.get(name, header) | columns
                print(format_row(summarize_row(rows[name])), flush=True)
                if arguments.json:
                    summaries = [summarize_row(row) for row in rows.values()]
                    arguments.json.write_text(json.dumps(summaries, indent=1))
    return int(any(key.endswith("_error") for row in rows.values() for key in row))


if __name__ == "__main__":
    raise SystemExit(main())
