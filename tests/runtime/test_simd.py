"""SIMD intrinsics against NumPy, and their role in the disk cache's invalidation."""

import numpy as np
import pytest

from widemargin.runtime import jit, simd


@jit.jit
def compute_exp2(values, out):
    zero = simd.broadcast_wide(values, 0.0)
    for k in range(0, len(values), simd.count_lanes(zero)):
        simd.store(out, k, simd.exp2(simd.load(values, k, zero)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_exp2_is_accurate_to_two_ulps(dtype):
    values = np.random.default_rng(0).uniform(-50, 50, 100 * simd.PADDING).astype(dtype)
    out = np.empty_like(values)
    compute_exp2(values, out)
    np.testing.assert_allclose(out, np.exp2(values, dtype=float), rtol=2 * np.finfo(dtype).eps)


def test_compiled_code_depends_on_the_intrinsics_and_the_options():
    assert {simd.__file__, jit.__file__} <= jit._find_source_paths(lambda: None)
