"""The Mosaic GPU kernels against their plain definitions, in the interpreter."""

import pytest

from awr_jax.kernels import gated_conv, tile_kernel
from benchmarks import kernel_cases
from tests.kernels.interpreter import run_in_interpreter


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Records the tile functions that run as kernels, and not in plain JAX."""
    names, call_kernel = [], tile_kernel.TileKernel.__call__

    def record_call(kernel):
        names.append(kernel.function.__name__)
        return call_kernel(kernel)

    monkeypatch.setattr(tile_kernel.TileKernel, "__call__", record_call)
    return names


def compute_error(name, shape):
    case = kernel_cases.create_block_cases(shape)[name]
    actual = run_in_interpreter(kernel_cases.add_backward_pass(case.kernel), *case[2:])
    return kernel_cases.compute_max_error(actual, kernel_cases.compute_expected(case))


# Over 4 rows make two bands, and 72 columns a whole and a partial strip.
@pytest.mark.parametrize(
    ("name", "shape", "kernel_count"),
    [
        ("gated_conv", (1, 6, 72, 16), 4),
        ("attend_to_tokens", (2, 2, 72, 48), 2),
        ("feed_forward", (2, 8, 8, 32), 2),
    ],
)
def test_values_and_gradients_match_float32(name, shape, kernel_count, kernel_calls):
    assert compute_error(name, shape) < 0.01
    assert len(set(kernel_calls)) == kernel_count


def test_chunked_wide_convolution_matches_float32(monkeypatch, kernel_calls):
    monkeypatch.setattr(gated_conv, "_MAX_NARROW_CHANNELS", 32)
    assert compute_error("gated_conv", (2, 2, 8, 48)) < 0.01
    assert len(set(kernel_calls)) == 4
