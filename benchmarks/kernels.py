"""Checks and times each fused kernel on a Hopper GPU, or counts a network's launches without one.

python -m benchmarks.kernels [--json FILE]
python -m benchmarks.kernels --compile-only [--kernels xla] [--json FILE] [ROW ...]
"""

import argparse
import dataclasses
import functools
import json
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

from awr_jax.kernels.selection import KERNELS, supports_fused_kernels
from awr_jax.training.sharding import get_compiler_options
from benchmarks import kernel_cases
from benchmarks.kernel_cases import KernelCase, add_backward_pass, compute_max_error
from benchmarks.kernel_counts import compile_for_h100, count_kernels
from benchmarks.roofline import measure_peak_throughput
from benchmarks.workloads import Workload, create_workloads

_DEFAULT_ROWS = ("awr_vip/train", "awr_vip/infer")
# Each level's share of a 1080p frame, for the paper's network and then for the pretrained one.
_BLOCK_SHAPES = (
    *((1, 1088, 1920, 32), (1, 544, 960, 64), (1, 272, 480, 128)),
    *((1, 544, 960, 48), (1, 272, 480, 96), (1, 136, 240, 160)),
)
_MAX_ERROR = 0.02  # A few roundings to bfloat16, of 0.4% each.

Row = dict[str, Any]


def count_launches(workloads: dict[str, Workload], kernels: str) -> Iterator[Row]:
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Loads the CUDA plugin.
    for name, workload in workloads.items():
        counts = count_kernels(compile_for_h100(dataclasses.replace(workload, kernels=kernels)))
        yield {"name": name, "launches": counts.launches, "gigabytes": counts.byte_count / 1e9}


def check_kernels() -> Iterator[Row]:
    """Compiles all the cases in parallel, and then yields each one's errors and times."""
    cases = {
        f"{name}/{shape[-1]}": case
        for shape in _BLOCK_SHAPES
        for name, case in kernel_cases.create_block_cases(shape).items()
    }
    cases["cudnn_attention"] = kernel_cases.create_attention_case()
    _, values_per_second = measure_peak_throughput()
    with ThreadPoolExecutor() as executor:
        futures = {name: executor.submit(_compile_case, case) for name, case in cases.items()}
    for name, future in futures.items():
        if error := future.exception():
            yield {"name": name, "passed": False, "exception": str(error)[:500]}
            continue
        row, programs = future.result()
        arguments, constants = jax.device_put(cases[name][2:])
        for label, program in programs.items():
            row[f"{label}_us"] = _time_program(functools.partial(program, arguments, constants))
        yield {"name": name, **row, "forward_floor_us": 1e6 * row["values"] / values_per_second}


def _compile_case(case: KernelCase) -> tuple[Row, dict[str, Any]]:
    """Returns the errors of `case`, and its programs by their column."""
    inputs, options = jax.device_put(case[2:]), get_compiler_options(deterministic_ops=True)
    programs = {}
    for prefix, function in (("", case.kernel), ("xla_", case.reference)):

        def run_forward(arguments: Any, constants: Any, function: Any = function) -> Any:
            results = jax.tree.leaves(function(*arguments, *constants))
            return [array for array in results if array is not arguments[0]]  # It would be copied.

        for label, program in (("forward", run_forward), ("both", add_backward_pass(function))):
            lowered = jax.jit(program, compiler_options=options).lower(*inputs)
            programs[prefix + label] = lowered.compile()
    first, *repeats = (programs["both"](*inputs) for _ in range(4))
    value_error, gradient_error = map(compute_max_error, first, kernel_cases.compute_expected(case))
    is_repeatable = all(jax.tree.all(jax.tree.map(np.array_equal, first, x)) for x in repeats)
    transferred = jax.tree.leaves((case.arguments, programs["forward"].out_info))
    return {
        "passed": value_error < _MAX_ERROR and gradient_error < _MAX_ERROR and is_repeatable,
        "value_error": value_error,
        "gradient_error": gradient_error,
        "repeatable": is_repeatable,
        "values": sum(array.size for array in transferred),
    }, programs


def _time_program(call: Callable[[], Any], call_count: int = 20) -> float:
    """Returns the median time of `call` in microseconds."""

    def run_calls() -> None:
        for _ in range(call_count):
            result = call()
        jax.block_until_ready(result)

    return 1e6 * float(np.median(timeit.repeat(run_calls, number=1, repeat=5))) / call_count


def main() -> int:
    workloads = {
        name: workload
        for name, workload in create_workloads(reduced=False).items()
        if workload.task != "restorer"
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of: {', '.join(workloads)}")
    parser.add_argument("--compile-only", action="store_true", help="count launches and bytes")
    parser.add_argument("--kernels", choices=KERNELS, default="fused", help="which to count")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the rows here")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(workloads):
        parser.error(f"unknown ROW: {', '.join(sorted(unknown))}")
    if arguments.compile_only:
        selected = {name: workloads[name] for name in arguments.rows or _DEFAULT_ROWS}
        results = count_launches(selected, arguments.kernels)
    elif arguments.rows or not supports_fused_kernels():
        parser.error("ROW, and a device other than a Hopper GPU, need --compile-only")
    else:
        results = check_kernels()
    rows = []
    for row in results:
        rows.append(row)
        fields = (f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in row.items())
        print(", ".join(fields).removeprefix("name "), flush=True)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))
    return int(not all(row.get("passed", True) for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
