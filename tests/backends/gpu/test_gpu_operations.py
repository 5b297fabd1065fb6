"""Each backend operation on the GPU, against a NumPy reference."""

from unittest.mock import Mock

import numpy as np
import pytest
from datasets import FEATURE_GENERATORS, make_features, make_word_counts
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import compute_kernel_matrix, to_dense
from scipy import sparse

from widemargin.backends.cpu.backend import CpuBackend
from widemargin.backends.decomposition import RoundPlan
from widemargin.backends.design import Curvature
from widemargin.backends.gpu.backend import GpuBackend
from widemargin.backends.gpu.design import GpuDenseDesign, GpuSparseDesign
from widemargin.backends.gpu.device import Device
from widemargin.backends.gpu.operands import create_operands
from widemargin.backends.gpu.working_sets import WARP_COUNTS
from widemargin.backends.protocols import MAX_NOISE_FACTOR, KernelFunction, Problems
from widemargin.core.arrays import Ragged

KERNELS = ["rbf", "laplacian", "linear", "poly", "sigmoid"]


def create_gram(kernel, X, cache_size=None):
    return GpuBackend(2).create_gram(
        kernel, X, Ragged.from_single(np.arange(X.shape[0])), cache_size, np.inf
    )


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_values_are_within_their_declared_error(shape, name, select_size):
    X, gpu = FEATURE_GENERATORS[shape](select_size(30, 700)), Device()
    gamma = 0.1 if name == "laplacian" else 1 / (to_dense(X) ** 2).sum(1).mean()
    expected, rows = compute_kernel_matrix(name, X, X, gamma, 3, 0.5), np.arange(X.shape[0])
    with gpu.activate():
        operands = create_operands(gpu, KernelFunction(name, gamma, 3, 0.5), X, rows, 2**26)
        evaluators = [operands.create_float64_evaluator()]
        if shape != "words":
            evaluators.append(operands.create_float32_evaluator())
        blocks = [
            gpu.download(evaluator.compute_block(rows))[:, : len(rows)] for evaluator in evaluators
        ]
    for evaluator, values in zip(evaluators, blocks, strict=True):
        roundoff, errors = np.finfo(values.dtype).eps / 2, np.abs(values - expected)
        typical, bounds = evaluator.errors.magnitudes, evaluator.errors.get_bounds()
        assert (errors <= roundoff * np.outer(bounds.errors, bounds.errors)).all()
        assert (np.abs(values) <= np.outer(bounds.sizes, bounds.sizes)).all()
        errors /= roundoff * np.outer(typical, typical)
        assert errors.max() <= MAX_NOISE_FACTOR
        assert errors.mean() <= 1


def make_truncation_inputs(rng, shape):
    """Each chunk has one large product, and 31 that are just below its last bit."""
    X = np.full(shape, 0.999 * 2**-11.5)
    X[:, ::32] = 1
    return X


SPLIT_INPUTS = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "positive": lambda rng, shape: 1 + rng.random(shape),
    "float16_ties": lambda rng, shape: 1 + 2**-11 - rng.integers(1, 9, shape) * 2.0**-23,
    "row_scales": lambda rng, shape: (
        rng.normal(size=shape) * np.geomspace(1e-9, 1e3, shape[0])[:, None]
    ),
    "column_scales": lambda rng, shape: rng.normal(size=shape) * np.geomspace(1e3, 1e-9, shape[1]),
    "truncation": make_truncation_inputs,
}


@pytest.mark.parametrize("column_count", [1, 33, 400])
@pytest.mark.parametrize("inputs", SPLIT_INPUTS)
def test_split_float16_products_are_within_their_bound(inputs, column_count, select_size):
    rng, gpu, row_count = np.random.default_rng(0), Device(), select_size(20, 500)
    X, queries = (SPLIT_INPUTS[inputs](rng, (row_count, column_count)) for _ in range(2))
    queries, rows = 1e-3 * queries, np.arange(row_count)
    with gpu.activate():
        operands = create_operands(gpu, KernelFunction("linear"), X, rows, 2**26)
        evaluator = operands.create_float32_evaluator(queries)
        values = gpu.download(evaluator.compute_block(rows, rows))[:, :row_count]
    factors = (errors.get_bounds().errors for errors in (operands.float32_errors, evaluator.errors))
    errors = np.abs(values - X @ queries.T)
    assert (errors <= 2.0**-24 * np.outer(*factors)).all()
    # A single float16 or TF32 product would be off by about 2^-11.
    assert errors.max() <= 2.0**-18 * (np.abs(X) @ np.abs(queries.T)).max()


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("empty_column_count", [0, 2000, 2**19])
def test_large_valued_columns_keep_float64_accuracy(empty_column_count, name):
    X, rows = make_features(40, 4) / 2, np.arange(40)
    X[:, 0] += 1.7e9 + 1e6 * (rows % 3)
    X[:, 1] = (X[:, 1] + 1e7) * (rows % 10 == 0)
    stored = sparse.hstack([sparse.csr_array((40, empty_column_count)), X], format="csr")
    exact = create_gram(KernelFunction(name, 0.1), stored).exact
    product = exact.multiply(Ragged.from_single(rows), Ragged.from_single(rows), np.ones(40))
    np.testing.assert_allclose(
        product, compute_kernel_matrix(name, X, X, 0.1).sum(axis=1), rtol=1e-13
    )


@pytest.fixture(scope="module")
def kernels():
    """(kernel, expected matrix) for each source of values, with and without the full cache."""
    X, function, text = (
        make_features(410),
        KernelFunction("rbf", 0.3),
        make_word_counts(410)[:, 1500:],
    )
    K = compute_kernel_matrix("rbf", X, X, 0.3)
    cases = [(create_gram(function, text, 0.01), compute_kernel_matrix("rbf", text, text, 0.3))]
    for source in (function, K, np.asfortranarray(K), lambda i, j: K[np.ix_(i, j)]):
        cached, tiled = create_gram(source, X), create_gram(source, X, 0.01)
        assert cached.caches_values and not tiled.caches_values
        cases += [(cached, K), (tiled, K)]
    return [(kernel, K) for gram, K in cases for kernel in (gram.exact, gram.approximate) if kernel]


@settings(max_examples=6)
@given(
    sizes=st.lists(st.tuples(*[st.sampled_from([0, 1, 17, 300])] * 2), min_size=1, max_size=3),
    seed=st.integers(0, 999),
)
def test_products_of_arbitrary_index_lists(kernels, sizes, seed):
    rng = np.random.default_rng(seed)
    targets, sources = (
        Ragged.from_sizes(rng.integers(0, 410, list_sizes.sum()), list_sizes)
        for list_sizes in np.array(sizes).T
    )
    weights = Ragged(rng.normal(size=len(sources.values)), sources.offsets)
    for kernel, K in kernels:
        expected = [
            K[np.ix_(targets.get_segment(p), sources.get_segment(p))] @ weights.get_segment(p)
            for p in range(len(sizes))
        ]
        product = kernel.multiply(targets, sources, weights.values)
        np.testing.assert_allclose(product, np.concatenate(expected), atol=1e3 * kernel.roundoff)


@pytest.mark.parametrize("group_count", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "size"), [(t, size) for t in WARP_COUNTS for size in WARP_COUNTS[t]], ids=str
)
def test_each_smo_size_decreases_the_objective_and_updates_the_gradient(
    dtype, size, group_count, select_size, force_large_problem_path, monkeypatch
):
    """Solve a tiny working set, an empty one and, on a GPU, one of the maximum size."""
    monkeypatch.setitem(WARP_COUNTS, dtype, {size: WARP_COUNTS[dtype][size]})
    size = select_size(30, size)
    X, rng = make_features(size), np.random.default_rng(0)
    gram, K = create_gram(KernelFunction("rbf", 0.3), X), compute_kernel_matrix("rbf", X, X, 0.3)
    kernel = gram.approximate if dtype.itemsize == 4 else gram.exact
    rows = Ragged.from_sizes(np.r_[5, 6, 7, np.arange(size)], np.array([3, 0, size]))
    linear, bounds = rng.normal(size=size + 3), np.ones(size + 3)
    groups = (np.arange(size + 3) % group_count).astype(np.uint8)
    arrays = linear, -bounds, bounds, groups, np.full(3, 0.1)
    problems = Problems(rows.offsets, rows.values, *arrays, group_count)
    beta, gradient, max_steps = np.zeros(size + 3), linear.copy(), np.full(3, select_size(12, 3000))
    plan = RoundPlan(
        1, False, max_steps > 0, 0 * max_steps, 0 * max_steps, np.full(3, 1e-4), max_steps
    )
    with kernel.hold_variables(problems, beta, gradient, Mock()) as variables:
        steps = variables.run_round(variables.compute_state(), plan).step_counts
    assert steps[0] <= max_steps[0] and steps[1] == 0 < steps[2] <= max_steps[2]
    expected = np.r_[K[5:8, 5:8] @ beta[:3], K @ beta[3:]] + linear
    np.testing.assert_allclose(gradient, expected, atol=1e4 * kernel.roundoff)
    np.testing.assert_allclose(np.bincount(groups[3:], beta[3:]), 0, atol=1e-11)
    assert np.abs(beta).max() <= 1
    assert beta @ (expected + linear) / 2 + 0.1 * np.abs(beta).sum() < -5


@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_a_design_agrees_with_its_matrix(shape, output_count):
    X, rng = FEATURE_GENERATORS[shape](200), np.random.default_rng(0)
    design = GpuBackend(2).create_design(X, has_intercept=True, centered=True)
    assert type(design) is (GpuSparseDesign if shape == "words" else GpuDenseDesign)
    M = np.column_stack([to_dense(X) - design.center, np.ones(200)])
    coef, values = rng.normal(size=(M.shape[1], output_count)), rng.normal(size=(200, output_count))
    rows = np.arange(0, 200, 3)
    scale, probabilities = rng.random(len(rows)), rng.dirichlet(np.ones(3), len(rows))
    curvature = Curvature(rows, scale, probabilities if output_count > 1 else None)
    host = CpuBackend(1).create_design(X, has_intercept=True, centered=True)
    for result, expected in [
        (design.multiply(coef), M @ coef),
        (design.multiply_transposed(values), M.T @ values),
        (design.multiply_transposed(values, squared=True), (M * M).T @ values),
        (
            design.create_hessian_operator(curvature)(coef),
            host.create_hessian_operator(curvature)(coef),
        ),
        (design.compute_gram(rows, scale), M[rows].T * scale @ M[rows]),
        (design.take_rows(rows).multiply(coef), M[rows] @ coef),
        (to_dense(design.to_matrix(rows)), M[rows]),
        (GpuBackend(1).compute_scores(X, coef[1:]), X @ coef[1:]),
    ]:
        np.testing.assert_allclose(result, expected, atol=1e-10)


def test_a_callable_may_return_float32():
    K, rows = np.eye(40, dtype=np.float32), Ragged.from_single(np.arange(40))
    exact = create_gram(lambda i, j: K[np.ix_(i, j)], K, 0.001).exact
    np.testing.assert_array_equal(exact.multiply(rows, rows, 0.1 * rows.values), 0.1 * rows.values)
