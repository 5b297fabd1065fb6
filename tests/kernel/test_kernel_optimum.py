"""Each estimator, kernel and storage format reaches the optimum, by an independent oracle."""

import warnings

import judge as benchmark_judge
import numpy as np
import pytest
from datasets import (
    FEATURE_GENERATORS,
    make_features,
    make_labels,
    make_regression_targets,
    make_targets,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import ESTIMATOR_CLASSES, KERNELS, assert_case_is_solved, compute_laplacian
from oracle import assert_converged_or_beyond_float64, assert_optimal, compute_kernel_matrix
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, NuSVC


@pytest.mark.parametrize("row_count", [90, 900])  # One working set in float64; many in float32.
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_each_estimator_and_kernel_reaches_the_optimum(estimator_class, kernel, row_count):
    assert_case_is_solved(estimator_class, kernel, row_count)


@pytest.mark.parametrize("tol", [1e-3, 1e-8])
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_each_storage_format_reaches_the_optimum(estimator_class, shape, tol):
    X = FEATURE_GENERATORS[shape](1000).astype(np.float32)
    model = estimator_class(tol=tol)
    y = make_targets(model, X)
    assert_optimal(model.fit(X, y), X, y)


@pytest.mark.parametrize("cache_size", [0.01, 1.5])
def test_small_cache_reaches_the_optimum(cache_size):
    X = FEATURE_GENERATORS["wide"](1500)
    y = make_labels(X, 3)
    assert_optimal(SVC(C=10, cache_size=cache_size).fit(X, y), X, y)


@pytest.mark.parametrize("column_count", [4, 60])  # Support vectors mostly bounded; mostly free.
def test_many_support_vectors_are_certified_without_recomputing_all(column_count):
    X = make_features(8000, column_count)
    y = make_labels(X, noise=3)
    model = SVC(gamma=2 / column_count).fit(X, y)
    objective, violation = benchmark_judge.check_svc(model, X, y)
    assert len(model.support_) > 4096
    assert model.certificate_.kkt_violation == pytest.approx(violation, abs=1e-10)
    assert model.certificate_.objective == pytest.approx(objective, rel=1e-6)
    assert violation <= model.tol


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_duality_gap_bounds_the_distance_to_the_optimum(estimator_class):
    X = make_features(600)
    y = make_targets(estimator_class(), X)
    loose, tight = (estimator_class(tol=tol).fit(X, y).certificate_ for tol in (0.05, 1e-9))
    assert tight.duality_gap < 1e-5 < loose.duality_gap
    # NuSVC's objective is rescaled by its margin, which depends on tol.
    if estimator_class is not NuSVC:
        assert 0 <= loose.objective - tight.objective <= loose.duality_gap


def test_duality_gap_equals_primal_minus_dual():
    X = make_features(300)
    y = make_regression_targets(X)
    model = SVR(C=3, gamma=0.3, tol=0.05).fit(X, y)
    beta, vectors = model.dual_coef_[0], model.support_vectors_
    norm = beta @ compute_kernel_matrix("rbf", vectors, vectors, 0.3) @ beta
    primal = norm / 2 + 3 * np.maximum(np.abs(model.predict(X) - y) - 0.1, 0).sum()
    assert model.certificate_.duality_gap == pytest.approx(primal + model.certificate_.objective)


def test_indefinite_precomputed_kernel_has_no_duality_gap():
    X = make_features(80)
    K = compute_kernel_matrix("sigmoid", X, X, 1.0, coef0=-1)
    assert SVC(kernel="precomputed").fit(K, make_labels(X)).certificate_.duality_gap is None


@settings(max_examples=250)
@given(
    estimator_class=st.sampled_from(ESTIMATOR_CLASSES),
    kernel=st.sampled_from(["rbf", "linear", "poly", "sigmoid", "laplacian"]),
    row_count=st.sampled_from([4, 9, 40, 150, 500]),
    column_count=st.integers(1, 12),
    log_C=st.integers(-3, 4),
    log_scale=st.integers(-3, 3),
    log_tol=st.integers(-8, -2),
    nu=st.sampled_from([0.01, 0.3, 0.6]),
    is_rounded=st.booleans(),
    is_sparse=st.booleans(),
    seed=st.integers(0, 999),
)
def test_certificate_is_valid_for_random_problems(
    estimator_class,
    kernel,
    row_count,
    column_count,
    log_C,
    log_scale,
    log_tol,
    nu,
    is_rounded,
    is_sparse,
    seed,
):
    X = make_features(row_count, column_count, seed)
    X = (X.round() if is_rounded else X) * 10.0**log_scale  # Rounding makes duplicates and zeros.
    model = estimator_class(kernel=kernel, tol=10.0**log_tol, max_iter=200_000)
    parameters = {"C": 10.0**log_C, "nu": nu}
    model.set_params(**{key: parameters[key] for key in parameters if key in model.get_params()})
    y = make_targets(model, X, 2, seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        model.fit(sparse.csr_matrix(X) if is_sparse else X, y)
    assert model.certificate_.converged == (not caught)
    assert np.isfinite(model.predict(X)).all()
    assert_converged_or_beyond_float64(model, X, y)


def test_large_callable_kernel_is_computed_in_blocks():
    X = make_features(2500)
    block_sizes = []

    def compute_kernel(A, B):
        block_sizes.append(len(A) * len(B))
        return compute_laplacian(A, B)

    y = make_labels(X, 3)
    model = SVC(kernel=compute_kernel, cache_size=8).fit(X, y)
    assert model.score(X, y) > 0.7
    assert max(block_sizes) < len(X) ** 2 / 4
    assert_optimal(model, X, y)
