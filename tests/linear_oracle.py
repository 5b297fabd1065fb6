"""Each linear objective in CVXPY, and its optimum from a general conic solver."""

import numpy as np
import pytest
from oracle import to_dense


def _get_regularization(model):
    """Return C, the L1 ratio and the intercept scaling, which is None if it is unpenalized."""
    if hasattr(model, "solver"):
        return model.C, model.l1_ratio, None
    l1_ratio = float(getattr(model, "penalty", "l2") == "l1")
    return model.C, l1_ratio, model.intercept_scaling if model.penalize_intercept else None


def _build_losses(model, scores, y):
    """Return a column of losses for each model that the estimator fits."""
    cp = pytest.importorskip("cvxpy")
    if not hasattr(model, "classes_"):
        excess = cp.pos(cp.abs(scores - y[:, None]) - model.epsilon)
        return cp.square(excess) if "squared" in model.loss else excess
    is_true_class = (y[:, None] == model.classes_).astype(float)
    signs = 2 * is_true_class[:, -scores.shape[1] :] - 1
    if scores.shape[1] > 1 and getattr(model, "multi_class", "joint") != "ovr":
        true_scores = cp.sum(cp.multiply(is_true_class, scores), axis=1, keepdims=True)
        if hasattr(model, "solver"):
            return cp.log_sum_exp(scores, axis=1, keepdims=True) - true_scores
        return cp.max(scores + 1 - is_true_class, axis=1, keepdims=True) - true_scores
    if hasattr(model, "solver"):
        return cp.logistic(-cp.multiply(signs, scores))
    excess = cp.pos(1 - cp.multiply(signs, scores))
    return cp.square(excess) if "squared" in model.loss else excess


def _build_objective(model, scores, coef, intercept, y, weights):
    cp = pytest.importorskip("cvxpy")
    C, l1_ratio, scaling = _get_regularization(model)
    loss = cp.sum(weights @ _build_losses(model, scores, y))
    if np.inf == C:
        return loss
    penalized = coef if scaling is None else cp.vstack([coef, intercept / scaling])
    return (
        C * loss
        + l1_ratio * cp.sum(cp.abs(penalized))
        + (1 - l1_ratio) * cp.sum_squares(penalized) / 2
    )


def compute_objective(model, X, y, weights):
    cp = pytest.importorskip("cvxpy")
    coef = np.atleast_2d(to_dense(model.coef_)).T
    intercept = np.broadcast_to(model.intercept_, (1, coef.shape[1]))
    scores = cp.Constant(X @ coef + intercept)
    return _build_objective(
        model, scores, cp.Constant(coef), cp.Constant(intercept), y, weights
    ).value


def compute_optimum(model, X, y, weights):
    """Return the objective at the conic solver's solution, an upper bound on the optimum."""
    cp = pytest.importorskip("cvxpy")
    X, output_count = to_dense(X), len(np.atleast_2d(model.coef_))
    center = X.mean(axis=0, keepdims=True) * model.fit_intercept
    scales = np.maximum(np.abs(X - center).max(axis=0), 1)[:, None]  # The solver needs scaling.
    scaled, intercept = cp.Variable((X.shape[1], output_count)), cp.Variable((1, output_count))
    coef, intercept = cp.multiply(1 / scales, scaled), intercept * float(model.fit_intercept)
    scores = (X - center) / scales.T @ scaled + np.ones((len(X), 1)) @ intercept
    objective = _build_objective(model, scores, coef, intercept - center @ coef, y, weights)

    def minimize(unit):
        problem = cp.Problem(cp.Minimize(objective / unit))
        problem.solve(solver=cp.CLARABEL, canon_backend=cp.SCIPY_CANON_BACKEND)
        return objective.value

    optimum = minimize(1.0)
    # The solver's tolerance is absolute for an objective below 1, so rescale a tiny one.
    return min(optimum, minimize(optimum)) if 0 < optimum < 1e-3 else optimum


def assert_optimal(model, X, y, weights=None):
    """Check the certificate's objective, and that its gap is within `tol` and a valid bound."""
    weights = np.ones(len(y)) if weights is None else weights
    certificate, optimum = model.certificate_, compute_optimum(model, X, y, weights)
    assert certificate.converged
    assert np.isclose(certificate.objective, compute_objective(model, X, y, weights), rtol=1e-7)
    assert certificate.duality_gap <= model.tol * certificate.objective
    assert certificate.objective - certificate.duality_gap <= optimum * (1 + 1e-9)
    assert optimum <= certificate.objective * (1 + 1e-3), "the oracle is inaccurate"
