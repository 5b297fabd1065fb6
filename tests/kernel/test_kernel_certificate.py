"""Error bounds and certificates hold on inputs whose rounding errors do not cancel."""

import warnings
from fractions import Fraction
from unittest.mock import Mock

import judge as benchmark_judge
import numpy as np
import pytest
from datasets import (
    FEATURE_GENERATORS,
    make_features,
    make_labels,
    make_near_duplicates,
    make_targets,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import ESTIMATOR_CLASSES
from oracle import (
    assert_converged_or_beyond_float64,
    assert_optimal,
    compute_kernel_matrix,
    evaluate_model,
    multiply_long_double,
    to_dense,
)
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, GridSearchCV, NuSVC, NuSVR
from widemargin.backends.cpu.backend import CpuBackend
from widemargin.backends.cpu.gram import CpuGram
from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Ragged
from widemargin.core.monitor import Monitor
from widemargin.kernel import duals, solver, verification
from widemargin.kernel.dual_solver import solve_dual
from widemargin.kernel.rounding_error import bound_product_errors
from widemargin.kernel.warm_start import warm_start_from_c

KERNELS = ["rbf", "laplacian", "linear", "poly", "sigmoid"]
ROW_COUNT = 450  # Enough for the solver to start in float32.


def make_clusters(X, rng):
    """Repeat six rows with float32-sized perturbations, so that rounding errors are correlated."""
    X = X[rng.integers(0, 6, len(X))]
    return X * (1 + 1e-7 * rng.integers(0, 3, (len(X), 1)))


def make_constant_terms(X, rng):
    """Make all terms of each dot product equal, so that their roundings are correlated."""
    return (X != 0) * rng.uniform(0.1, 1, (len(X), 1))


def scale_few_rows(X, rng):
    X[rng.choice(len(X), 3)] *= [[30], [1e3], [1e-6]]
    return X


def shift_half(X, rng):
    X[::2, 0] += 1e3
    return X


DISTORTIONS = [make_clusters, make_constant_terms, scale_few_rows, shift_half]


def make_inputs(shape, distort, seed, row_count=ROW_COUNT):
    """Return X, and a gamma for which a typical kernel value is neither 0 nor 1."""
    X = to_dense(FEATURE_GENERATORS[shape](row_count, seed=seed))
    X = distort(X[:, :1100].copy(), np.random.default_rng(seed))
    gamma = 1 / np.quantile((X**2).sum(axis=1), 0.4)
    return sparse.csr_matrix(X) if shape == "words" else X, gamma


@pytest.mark.parametrize("distort", DISTORTIONS)
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_products_with_weights_of_one_sign_are_within_their_bounds(shape, distort):
    X, gamma = make_inputs(shape, distort, seed=0)
    rows, weights = Ragged.from_single(np.arange(ROW_COUNT)), np.full(ROW_COUNT, 0.1)
    targets = Ragged.from_single(np.arange(0, ROW_COUNT, 5))
    for name in KERNELS:
        gram = CpuGram(KernelFunction(name, gamma, 3, 0.5), X, rows, None, 1)
        expected = multiply_long_double(
            compute_kernel_matrix(name, X[targets.values], X, gamma, 3, 0.5), weights
        )
        for kernel in filter(None, (gram.approximate, gram.exact)):
            errors = np.abs(kernel.multiply(targets, rows, weights) - expected)
            assert (errors <= bound_product_errors(kernel, targets, rows, weights, ROW_COUNT)).all()


@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_symmetric_product_equals_the_full_product(shape):
    X = FEATURE_GENERATORS[shape](1300)
    segments = np.r_[np.arange(1237), np.arange(40), np.arange(1300)[:-801:-1]]
    rows = Ragged.from_single(np.arange(1300))
    exact = CpuGram(KernelFunction("rbf", 0.01), X, rows, None, 2).exact
    segments = Ragged.from_sizes(segments, np.array([1237, 0, 40, 800]))
    weights = make_features(len(segments.values), 1).ravel()
    expected = exact.multiply(Ragged(*segments), segments, weights, reuse=False)
    product = exact.multiply(segments, segments, weights, reuse=False)
    np.testing.assert_allclose(product, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("is_callable", [False, True])
def test_indefinite_kernel_with_a_zero_diagonal_is_bounded(is_callable):
    X, rows = make_features(ROW_COUNT), Ragged.from_single(np.arange(ROW_COUNT))
    K = np.log(compute_kernel_matrix("laplacian", X, X, 1.0))
    source = (lambda i, j: K[np.ix_(i, j)]) if is_callable else K
    exact = CpuGram(source, X, rows, None, 1).exact
    exact.multiply(rows, rows, np.ones(ROW_COUNT))
    assert (np.abs(K) <= np.outer(exact.bounds.sizes, exact.bounds.sizes)).all()


@pytest.mark.parametrize("seed", [0, 36])
def test_thousands_of_near_duplicates_get_a_valid_certificate(seed):
    X, y = make_near_duplicates(4000, seed=seed)
    model = SVC(C=1000, gamma=0.5).fit(X, y)
    certificate = model.certificate_
    objective, violation = benchmark_judge.check_svc(model, X, y)
    assert certificate.converged and violation <= model.tol
    assert certificate.kkt_violation == pytest.approx(violation, abs=1e-6)
    assert certificate.objective == pytest.approx(objective, rel=model.tol / 1000)


def test_objective_stays_accurate_over_several_float32_passes(monkeypatch):
    monkeypatch.setattr(verification, "_FULL_RECOMPUTE_BUDGET_NS", 0)
    bound_violations = Mock(wraps=verification.bound_violations)
    monkeypatch.setattr(solver, "bound_violations", bound_violations)
    X = make_features(900)
    y = make_labels(X, noise=2)
    model = SVC(C=100, tol=1e-6).fit(X, y)
    assert bound_violations.call_count > 1
    assert_optimal(model, X, y)
    assert model.certificate_.objective == pytest.approx(
        evaluate_model(model, X, y).objective, rel=1e-9
    )


@settings(max_examples=60)
@given(
    estimator_class=st.sampled_from(ESTIMATOR_CLASSES),
    kernel=st.sampled_from([*KERNELS, "precomputed"]),
    shape=st.sampled_from(list(FEATURE_GENERATORS)),
    distort=st.sampled_from(DISTORTIONS),
    log_C=st.integers(-1, 3),
    log_weight_range=st.sampled_from([0, 0, 3]),
    seed=st.integers(0, 999),
)
def test_converged_fit_is_within_tol(
    estimator_class, kernel, shape, distort, log_C, log_weight_range, seed
):
    X, gamma = make_inputs(shape, distort, seed)
    model = estimator_class(kernel=kernel, gamma=gamma, max_iter=20_000)
    if "C" in model.get_params():
        model.set_params(C=10.0**log_C)
    y = make_targets(model, make_features(ROW_COUNT, seed=seed), 2)
    weights = np.logspace(-log_weight_range, log_weight_range, ROW_COUNT)
    if estimator_class is NuSVC:
        model.set_params(nu=0.2)
    X = compute_kernel_matrix("rbf", X, X, gamma) if kernel == "precomputed" else X
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore", ConvergenceWarning)
        # As in a large fit, only the bounds decide which rows are recomputed.
        patch.setattr(verification, "_FULL_RECOMPUTE_BUDGET_NS", 0)
        model.fit(X, y, sample_weight=weights)
    if model.certificate_.reason != "max_iter":
        assert_converged_or_beyond_float64(model, X, y, weights)


@pytest.mark.parametrize("distort", DISTORTIONS)
@pytest.mark.parametrize("shape", ["narrow", "wide"])
def test_every_gradient_entry_is_within_its_bound_along_a_path_of_warm_starts(shape, distort):
    X, gamma = make_inputs(shape, distort, seed=0, row_count=900)
    rows, signs = (
        Ragged.from_single(np.arange(900)),
        2.0 * make_labels(make_features(900) + X[:, :5]) - 1,
    )
    gram = CpuGram(KernelFunction("rbf", gamma), X, rows, None, 1)
    K = compute_kernel_matrix("rbf", X, X, gamma)
    previous = None
    for C in (0.3, 3, 30):
        dual = duals.build_svc_dual(rows, signs, np.full(900, C))
        dual = warm_start_from_c(dual, *previous, 10.0) if previous else dual
        solution = solve_dual(gram, dual, 1e-3, -1, Monitor())
        beta, gradient, errors = solution.point
        assert solution.reasons.tolist() == ["converged"]
        assert (np.abs(gradient - (multiply_long_double(K, beta) - signs)) <= errors).all()
        previous = dual.problems, solution.point


def test_search_scores_on_near_duplicates_match_separate_fits():
    X, y = make_near_duplicates(500, distance=1e-3)
    split = np.arange(len(y)), np.arange(len(y))
    search = GridSearchCV(SVC(gamma=0.5, tol=1e-6), {"C": [0.1, 1, 10]}, cv=[split]).fit(X, y)
    expected = [SVC(gamma=0.5, tol=1e-6, C=C).fit(X, y).score(X, y) for C in (0.1, 1, 10)]
    assert search.cv_results_["mean_test_score"].tolist() == expected


@pytest.mark.parametrize("segment_sizes", [[1500], [1100, 100, 300]])
@pytest.mark.parametrize("distort", DISTORTIONS)
@pytest.mark.parametrize("name", ["rbf", "poly"])
def test_float32_predictions_are_within_their_bounds(name, distort, segment_sizes):
    X, gamma = make_inputs("one_hot", distort, seed=0, row_count=4000)
    support, X, segments = X[:1500], X[1500:], np.cumsum([0, *segment_sizes])
    coefficients = np.full((1500, max(len(segment_sizes) - 1, 1)), 0.1)
    function = KernelFunction(name, gamma, 1, 0.5)
    expansion = CpuBackend(1).create_expansion(function, support, segments, coefficients)
    products, row_factors, support_factors = expansion.compute_float32_products(X, 1)
    errors = np.abs(products - expansion.compute_products(X, 1))
    assert (errors <= np.multiply.outer(row_factors, support_factors)).all()


@pytest.mark.parametrize("storage", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize("estimator_class", [SVC, SVR, NuSVR])
def test_linear_kernel_on_unscaled_columns_is_certified(estimator_class, storage):
    X = make_features(500, 4)
    y = make_targets(estimator_class(), X, 2)
    X = X * [1, 10, 2e4, 1] + [0, 40, 6e4, 0]
    model = estimator_class(kernel="linear").fit(storage(X), y)
    assert model.certificate_.converged
    # Use rational arithmetic, since float64 loses six digits to cancellation here.
    to_fractions = np.vectorize(Fraction)
    beta = np.zeros(len(X))
    beta[model.support_] = to_dense(model.dual_coef_)[0]
    weights = to_fractions(beta) @ to_fractions(X)
    residuals = (to_fractions(X) @ weights).astype(float) + model.intercept_
    residuals -= 2 * y - 1 if estimator_class is SVC else y
    free_residuals = (residuals * np.sign(beta))[(beta != 0) & (np.abs(beta) < model.C)]
    assert len(free_residuals) > 1
    assert np.ptp(free_residuals) <= model.tol
    if estimator_class is not NuSVR:
        dual_targets = 2 * y - 1 if estimator_class is SVC else y - model.epsilon * np.sign(beta)
        objective = float(weights @ weights) / 2 - beta @ dual_targets
        assert model.certificate_.objective == pytest.approx(objective, rel=1e-9)


def test_precomputed_kernel_of_unscaled_columns_is_certified():
    X = make_features(150, 3)
    y = make_labels(X, noise=2)
    X = X + np.array([0, 0, 4e4])
    model = SVC(kernel="precomputed").fit(X @ X.T, y)
    assert model.certificate_.converged
    assert evaluate_model(model, X @ X.T, y).violation <= model.tol


def test_tolerance_below_the_float64_error_bound_is_not_certified():
    X = make_features(200)
    y = make_labels(X, noise=2)
    with pytest.warns(ConvergenceWarning, match="precision"):
        model = SVC(C=1e3, tol=1e-13).fit(X, y)
    assert model.certificate_.reason == "precision"
    assert evaluate_model(model, X, y).violation < 1e-9
