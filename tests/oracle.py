"""A naive reference check of fitted kernel SVMs, which reads only their public attributes.

It shares no code with the package. Distances use direct differences, and sums use long double.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist


class Evaluation(NamedTuple):
    objective: float
    violation: float


def to_dense(a):
    return np.asarray(a.toarray() if sparse.issparse(a) else a, dtype=np.float64)


def compute_kernel_matrix(name, A, B, gamma, degree=3, coef0=0.0):
    A, B = to_dense(A), to_dense(B)
    if name in ("rbf", "laplacian"):
        return np.exp(-gamma * cdist(A, B, "sqeuclidean" if name == "rbf" else "cityblock"))
    dots = A @ B.T
    if name == "sigmoid":
        return np.tanh(gamma * dots + coef0)
    return dots if name == "linear" else (gamma * dots + coef0) ** degree


def compute_gram(model, X, weights):
    if callable(model.kernel):
        return to_dense(model.kernel(X, X))
    if model.kernel == "precomputed":
        return to_dense(X)
    X, gamma = to_dense(X), model.gamma
    if gamma == "auto":
        gamma = 1 / X.shape[1]
    elif gamma == "scale":
        mean = np.average(X.mean(axis=1), weights=weights)
        variance = np.average(((X - mean) ** 2).mean(axis=1), weights=weights)
        gamma = 1 / (X.shape[1] * variance) if variance > 1e-25 * mean**2 else 1.0
    return compute_kernel_matrix(model.kernel, X, X, gamma, model.degree, model.coef0)


def multiply_long_double(K, beta):
    support = np.flatnonzero(beta)
    return (K[:, support].astype(np.longdouble) @ beta[support]).astype(np.float64)


def compute_violation(residual, beta, low, high):
    """Return the violation of the maximal violating pair. `residual` includes the intercept."""
    slack = 1e-9 * np.abs(beta).max()
    assert (beta >= low - slack).all() and (beta <= high + slack).all()
    slack /= 100
    can_decrease, can_increase = beta > low + slack, beta < high - slack
    return residual[can_decrease].max(initial=0) - residual[can_increase].min(initial=0)


def assert_sum(values, expected=0.0):
    assert abs(values.sum() - expected) <= 1e-9 * np.abs(values).sum()


def evaluate_classifier(model, K, y, weights):
    flip = -1 if len(model.classes_) == 2 else 1
    coef = np.zeros((len(model.classes_) - 1, len(y)))
    coef[:, model.support_] = flip * to_dense(model.dual_coef_)
    codes = np.searchsorted(model.classes_, y)
    weights = weights * model.class_weight_[codes]
    evaluations = []
    pairs = combinations(range(len(model.classes_)), 2)
    for (i, j), intercept in zip(pairs, flip * model.intercept_, strict=True):
        rows = np.flatnonzero(((codes == i) | (codes == j)) & (weights > 0))
        sign = np.where(codes[rows] == i, 1.0, -1.0)
        if abs(sign.sum()) == len(sign):
            continue
        beta = np.where(sign > 0, coef[j - 1, rows], coef[i, rows])
        assert_sum(beta)
        f = multiply_long_double(K[np.ix_(rows, rows)], beta)
        if "nu" in model.get_params():  # NuSVC equals the SVC with the same sum of alphas.
            C, objective = np.abs(beta).sum() / (model.nu * weights[rows].sum()), beta @ f / 2
        else:
            C, objective = model.C, beta @ (f / 2 - sign)
        bound = sign * C * weights[rows]
        low, high = np.minimum(bound, 0), np.maximum(bound, 0)
        evaluations.append((objective, compute_violation(f + intercept - sign, beta, low, high)))
    objectives, violations = zip(*evaluations, strict=True)
    return Evaluation(sum(objectives), max(violations))


def evaluate_regressor(model, K, y, weights, beta):
    assert_sum(beta)
    f, bound = multiply_long_double(K, beta), model.C * weights
    error = f + model.intercept_ - y

    def compute_tube_violation(epsilon):
        return compute_violation(
            np.r_[error + epsilon, error - epsilon],
            np.r_[np.maximum(beta, 0), np.minimum(beta, 0)],
            np.r_[np.zeros(len(y)), -bound],
            np.r_[bound, np.zeros(len(y))],
        )

    objective = beta @ (f / 2 - y)
    if "nu" not in model.get_params():
        return Evaluation(
            objective + model.epsilon * np.abs(beta).sum(), compute_tube_violation(model.epsilon)
        )
    # NuSVR equals an SVR, whose epsilon is zero unless the constraint on |beta|_1 is active.
    max_l1_norm = model.nu * bound.sum()
    assert np.abs(beta).sum() <= max_l1_norm * (1 + 1e-9)
    if np.abs(beta).sum() < max_l1_norm * (1 - 1e-9):
        return Evaluation(objective, compute_tube_violation(0.0))
    low, high = 0.0, np.abs(error).max()
    for _ in range(100):  # Ternary search, since the violation is convex in epsilon.
        a, b = (2 * low + high) / 3, (low + 2 * high) / 3
        if compute_tube_violation(a) <= compute_tube_violation(b):
            high = b
        else:
            low = a
    return Evaluation(objective, compute_tube_violation(low))


def evaluate_model(model, X, y=None, sample_weight=None):
    weights = np.ones(np.shape(X)[0]) if sample_weight is None else np.asarray(sample_weight, float)
    K = compute_gram(model, X, weights)
    if hasattr(model, "classes_"):
        return evaluate_classifier(model, K, np.asarray(y), weights)
    beta = np.zeros(len(K))
    beta[model.support_] = to_dense(model.dual_coef_)[0]
    if not hasattr(model, "offset_"):
        return evaluate_regressor(model, K, np.asarray(y), weights, beta)
    assert_sum(beta, model.nu * weights.sum())
    f = multiply_long_double(K, beta)
    return Evaluation(
        beta @ f / 2, compute_violation(f + model.intercept_, beta, np.zeros_like(weights), weights)
    )


def get_max_violation(model):
    """Return `tol`, doubled for a nu-SVM: it applies per group, and the oracle pairs across."""
    return model.tol * (2 if type(model).__name__ in ("NuSVC", "NuSVR") else 1)


def assert_optimal(model, X, y=None, sample_weight=None):
    """Assert that the fit converged, and that the oracle confirms its certificate."""
    certificate, evaluation = model.certificate_, evaluate_model(model, X, y, sample_weight)
    assert certificate.converged and certificate.reason == "converged"
    assert certificate.kkt_violation <= model.tol
    assert evaluation.violation <= get_max_violation(model)
    assert evaluation.violation <= certificate.kkt_violation + model.tol / 2
    assert np.isclose(certificate.objective, evaluation.objective, rtol=model.tol / 300, atol=1e-9)


def assert_converged_or_beyond_float64(model, X, y=None, sample_weight=None):
    """Assert that the fit meets `tol`, unless `tol` is near its decisions' rounding error."""
    certificate, evaluation = model.certificate_, evaluate_model(model, X, y, sample_weight)
    weights = np.ones(np.shape(X)[0]) if sample_weight is None else sample_weight
    coefficient_sum = np.abs(to_dense(model.dual_coef_)).sum()
    value_error = 2.0**-53 * np.abs(compute_gram(model, X, weights)).max()
    if certificate.converged:  # The oracle's own kernel values are rounded too.
        assert evaluation.violation <= get_max_violation(model) + coefficient_sum * value_error
        return
    assert certificate.reason == "precision"
    if type(model).__name__ == "NuSVC":
        if evaluation.objective <= 1000 * coefficient_sum**2 * value_error:
            return  # |w| is zero, so there is no margin to rescale by.
        coefficient_sum = max(coefficient_sum, model.nu * weights.sum())  # Before the rescaling.
    assert max(model.tol, evaluation.violation) <= 1000 * coefficient_sum * value_error
