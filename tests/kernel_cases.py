"""The estimator and kernel combinations that each backend must solve."""

import numpy as np
from datasets import make_features, make_targets
from oracle import assert_optimal, compute_kernel_matrix

from widemargin import SVC, SVR, NuSVC, NuSVR, OneClassSVM

ESTIMATOR_CLASSES = [SVC, NuSVC, SVR, NuSVR, OneClassSVM]


def compute_laplacian(A, B):
    return compute_kernel_matrix("laplacian", A, B, 0.2)


KERNELS = ["rbf", "linear", "poly", "sigmoid", "laplacian", "precomputed", compute_laplacian]


def assert_case_is_solved(estimator_class, kernel, row_count, **options):
    X = make_features(row_count) + 0.5
    model = estimator_class(
        kernel=kernel, gamma=0.02 if kernel == "sigmoid" else "scale", **options
    )
    if estimator_class is NuSVC:
        model.set_params(nu=0.8)
    y, weights = make_targets(model, X), np.random.default_rng(0).integers(0, 4, row_count)
    X = compute_laplacian(X, X) if kernel == "precomputed" else X
    assert_optimal(model.fit(X, y, sample_weight=weights), X, y, weights)
    assert (model.certificate_.duality_gap is None) == (kernel == "sigmoid")
