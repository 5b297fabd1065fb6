"""The CPU's optimality cases with device="cuda", against the same independent oracles."""

from unittest.mock import Mock

import numpy as np
import pytest
from datasets import (
    FEATURE_GENERATORS,
    make_features,
    make_labels,
    make_one_hot,
    make_regression_targets,
    make_targets,
    make_word_counts,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_cases import ESTIMATOR_CLASSES, KERNELS, assert_case_is_solved
from oracle import assert_optimal
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from widemargin import SVC, SVR, GridSearchCV, LogisticRegression, NuSVR, OneClassSVM
from widemargin.backends.common import newton, schedule
from widemargin.backends.gpu.tiles import STORED


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("model_class", ESTIMATOR_CLASSES)
def test_every_estimator_and_kernel(model_class, kernel, select_size, launches):
    for row_count in select_size([13], [90, 900]):
        assert_case_is_solved(model_class, kernel, row_count, device="cuda")
    assert "solve_working_sets" in {name for name, *_ in launches}


@pytest.mark.parametrize(
    ("model_class", "shape"), list(zip(ESTIMATOR_CLASSES, FEATURE_GENERATORS, strict=True))
)
def test_every_storage_at_a_tight_tolerance(
    model_class, shape, select_size, force_large_problem_path
):
    X, model = (
        FEATURE_GENERATORS[shape](select_size(14, 1000)).astype(np.float32),
        model_class(tol=1e-8, device="cuda"),
    )
    y = make_targets(model, X)
    assert_optimal(model.fit(X, y), X, y)


@pytest.mark.parametrize("cache_size", [None, 0.01])
def test_decomposition_with_and_without_the_full_cache(
    cache_size, select_size, force_large_problem_path, launches
):
    X = make_features(select_size(200, 6000), 3)
    y = make_labels(X, noise=0.1)
    assert_optimal(SVC(cache_size=cache_size, device="cuda").fit(X, y), X, y)
    assert sum(name == "solve_working_sets" for name, *_ in launches) > 1
    is_cached = any(
        name == "fill_blocks" and constants["MEASURE"] == STORED for name, _, constants in launches
    )
    assert is_cached == (cache_size is None)


def test_blocks_that_exceed_the_workspace_are_launched_separately(launches):
    X = make_features(300, 2) / 10
    y = np.arange(300) % 3
    X[:, 0] += 3 * y
    assert_optimal(SVC(cache_size=0.01, tol=0.1, device="cuda").fit(X, y), X, y)
    assert {count for name, count, _ in launches if name == "solve_working_sets"} == {1}


def test_a_linear_kernel_is_solved_through_its_primal():
    X = make_features(600) * [1, 1e3, 1e-2, 1, 30]
    y = make_labels(X)
    model = SVC(kernel="linear", device="cuda").fit(X, y)
    assert model.certificate_.method == "augmented-newton"
    assert_optimal(model, X, y)


def test_newton_is_used_where_smo_converges_slowly(monkeypatch, select_size):
    monkeypatch.setattr(schedule, "SMO_STEPS_PER_VARIABLE", select_size(2, 12))
    refine = Mock(wraps=newton.refine_free_variables)
    monkeypatch.setattr(newton, newton.refine_free_variables.__name__, refine)
    X = make_features(select_size(16, 300), 2)
    y = make_regression_targets(X)
    assert_optimal(SVR(C=1e5, gamma=0.05, device="cuda").fit(X, y), X, y)
    assert refine.called


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_targets_beyond_the_range_of_float32(scale, force_large_problem_path):
    X = make_features(12)
    y = scale * make_regression_targets(X)
    options = {"C": scale, "epsilon": scale / 10, "tol": scale / 1000}
    model, cpu_model = (SVR(**options, device=device).fit(X, y) for device in ("cuda", "cpu"))
    assert model.certificate_.converged
    np.testing.assert_allclose(model.predict(X), cpu_model.predict(X), atol=scale / 200)


def test_max_iter_is_respected():
    X = make_features(40)
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert (SVC(max_iter=3, device="cuda").fit(X, make_labels(X, 3)).n_iter_ == 3).all()


@pytest.mark.parametrize("shape", ["one_hot", "words"])
@pytest.mark.parametrize(
    ("model_class", "class_count"), [(SVC, 2), (SVC, 4), (SVR, 0), (OneClassSVM, 0)]
)
def test_predictions_match_the_cpu(
    model_class, class_count, shape, select_size, force_large_problem_path
):
    X, queries = (
        FEATURE_GENERATORS[shape](row_count, seed)
        for seed, row_count in enumerate(select_size((60, 20), (900, 700)))
    )
    model = model_class().fit(X, make_targets(model_class(), X, class_count))
    methods = [name for name in ("predict", "decision_function") if hasattr(model, name)]
    expected_values = [getattr(model, name)(queries) for name in methods]
    model.set_params(device="cuda")
    for name, expected in zip(methods, expected_values, strict=True):
        np.testing.assert_allclose(getattr(model, name)(queries), expected, atol=1e-11)


def test_probabilities_match_the_cpu(select_size):
    X = make_features(select_size(24, 2000))
    y = make_labels(X, select_size(2, 3))
    models = (SVC(probability=True, random_state=0, device=name) for name in ("cuda", "cpu"))
    np.testing.assert_allclose(*(model.fit(X, y).predict_proba(X) for model in models), atol=0.05)


def test_a_search_solves_all_folds_and_c_values_in_one_launch(select_size, launches):
    X = make_features(select_size(18, 900))
    y, grid = make_regression_targets(X), {"C": [0.1, 1], "gamma": [0.1, 0.4]}
    gpu_search, cpu_search = (
        GridSearchCV(SVR(device=name), grid, cv=2, scoring="neg_mean_absolute_error").fit(X, y)
        for name in ("cuda", "cpu")
    )
    for split in ("split0_test_score", "split1_test_score"):
        np.testing.assert_allclose(
            gpu_search.cv_results_[split], cpu_search.cv_results_[split], atol=2e-3
        )
    assert gpu_search.best_params_ == cpu_search.best_params_
    assert max(count for name, count, _ in launches if name == "solve_working_sets") == 4


def test_a_scorer_receives_each_fit_of_a_batch_with_its_own_c():
    X = make_features(12)

    def compute_bound_slack(model, X, y):
        return model.C - np.abs(model.dual_coef_).max()

    search = GridSearchCV(
        SVC(device="cuda"), {"C": [0.01, 0.1]}, cv=2, scoring=compute_bound_slack, refit=False
    )
    assert not search.fit(X, make_labels(X)).cv_results_["mean_test_score"].any()


def test_batches_on_several_threads_give_the_same_model(monkeypatch, select_size):
    X = make_features(select_size(18, 3000))
    y = make_labels(X, 3)
    monkeypatch.setattr("widemargin.backends.gpu.gram._VARIABLES_PER_BATCH", 0)
    serial, parallel = (SVC(device="cuda", n_jobs=n_jobs).fit(X, y) for n_jobs in (1, 3))
    np.testing.assert_array_equal(serial.dual_coef_, parallel.dual_coef_)


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("shape", ["one_hot", "words"])
def test_every_linear_loss_and_penalty(shape):
    pytest.importorskip("cvxpy")
    import linear_oracle
    from linear_cases import CASES

    X = make_one_hot(100) if shape == "one_hot" else 4 * make_word_counts(40)[:, 100:500]
    for model, class_count in CASES:
        y, weights = make_targets(model, X, class_count), np.arange(X.shape[0]) % 4 * 1.0
        model = clone(model).set_params(device="cuda").fit(X, y, sample_weight=weights)
        linear_oracle.assert_optimal(model, X, y, weights)


@pytest.mark.parametrize(("shape", "solver"), [("pixels", "lbfgs"), ("words", "newton-cg")])
def test_softmax_matches_the_cpu(shape, solver):
    X = FEATURE_GENERATORS[shape](1000)
    y = make_labels(X, 5)
    model, cpu_model = (
        LogisticRegression(device=name, tol=1e-8).fit(X, y) for name in ("cuda", "cpu")
    )
    assert model.solver_.startswith(solver) and model.certificate_.converged
    assert model.certificate_.objective == pytest.approx(cpu_model.certificate_.objective, rel=1e-8)
    np.testing.assert_allclose(model.predict_proba(X), cpu_model.predict_proba(X), atol=1e-3)


@settings(max_examples=8)
@given(
    model_class=st.sampled_from([SVC, SVR, NuSVR, OneClassSVM]),
    kernel=st.sampled_from(["rbf", "sigmoid", "laplacian"]),
    row_count=st.sampled_from([4, 9]),
    column_count=st.sampled_from([1, 16, 17]),
    log_scale=st.integers(-3, 3),
    seed=st.integers(0, 999),
)
def test_random_problems_with_duplicate_rows(
    model_class, kernel, row_count, column_count, log_scale, seed
):
    X = make_features(row_count, column_count, seed).round() * 10.0**log_scale
    X[-1], model = X[0], model_class(kernel=kernel, device="cuda")
    y = make_targets(model, X, 2, seed)
    assert_optimal(model.fit(X, y), X, y)
