"""Compiles small programs quickly, and compares their results."""

import functools

import jax
import numpy as np

# These programs run once, on tiny inputs, so optimizing them would only cost time.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def assert_close(actual, expected, tolerance=2e-5):
    """Asserts that each pair of leaves differs by at most `tolerance` × max|expected leaf|."""

    def check_leaf(path, actual_leaf, expected_leaf):
        assert np.shape(actual_leaf) == np.shape(expected_leaf), path
        bound = tolerance * np.abs(expected_leaf).max()
        np.testing.assert_allclose(
            actual_leaf, expected_leaf, rtol=0, atol=bound, err_msg=str(path)
        )

    jax.tree.map_with_path(check_leaf, actual, expected)
