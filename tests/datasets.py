"""Generators of small, seeded test problems."""

import numpy as np
from scipy import sparse
from sklearn.base import is_classifier, is_regressor


def make_features(n_rows, n_columns=5, seed=0):
    return np.random.default_rng(seed).normal(size=(n_rows, n_columns))


def make_one_hot(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 8, (n_rows, 4))
    return np.hstack([rng.normal(size=(n_rows, 2)), np.eye(8)[codes].reshape(n_rows, -1)])


def make_pixels(n_rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.random((n_rows, 400)) * (rng.random((n_rows, 400)) < 0.3)


def make_word_counts(n_rows, seed=0):
    """Return sparse text-like rows, with a few frequent columns and many rare ones."""
    rng = np.random.default_rng(seed)
    columns = (3000 * rng.random((n_rows, 40)) ** 4).astype(int)
    values = rng.normal(0.1, 0.15, columns.size)
    entries = values, (np.arange(n_rows).repeat(40), columns.ravel())
    return sparse.csr_matrix(entries, shape=(n_rows, 3000))


# One generator for each row storage format of the CPU backend.
FEATURE_GENERATORS = {
    "narrow": make_features,
    "one_hot": make_one_hot,
    "pixels": make_pixels,
    "wide": lambda n_rows, seed=0: make_features(n_rows, 200, seed),
    "words": make_word_counts,
}


def make_regression_targets(X, noise=0.5, seed=0):
    rng = np.random.default_rng(seed + 1)
    signal = X @ rng.normal(size=X.shape[1])
    signal = (signal - signal.mean()) / (signal.std() or 1)
    return signal + 0.5 * np.sin(3 * signal) + noise * rng.normal(size=len(signal))


def make_labels(X, n_classes=2, noise=0.5, seed=0):
    ranks = make_regression_targets(X, noise, seed).argsort().argsort()
    return ranks * n_classes // len(ranks)


def make_targets(model, X, n_classes=3, seed=0):
    if is_classifier(model):
        return make_labels(X, n_classes, seed=seed)
    return make_regression_targets(X, seed=seed) if is_regressor(model) else None


def make_near_duplicates(copy_count, distance=1e-7, seed=0):
    """Return two classes of duplicate rows that are `distance` apart, and 20 random rows."""
    rng = np.random.default_rng(seed)
    X = np.vstack([np.repeat([[0, 0], [distance] * 2], copy_count, 0), rng.normal(size=(20, 2))])
    return X, np.r_[np.repeat([0, 1], copy_count), rng.integers(0, 2, 20)]


def to_read_only(X):
    X = X.copy()
    for array in (X.data, X.indices, X.indptr) if sparse.issparse(X) else (X,):
        array.flags.writeable = False
    return X


def to_int64_indices(X):
    X = sparse.csr_array(X)
    X.indices, X.indptr = X.indices.astype(np.int64), X.indptr.astype(np.int64)
    return X


def to_noncanonical_csr(X):
    X = sparse.csr_matrix(X[:, ::-1])
    entries = X.data.repeat(2) / 2, (X.shape[1] - 1 - X.indices).repeat(2), 2 * X.indptr
    return to_read_only(sparse.csr_matrix(entries, shape=X.shape))


# Conversions of a matrix of small integers to each supported container and dtype.
CONTAINER_CONVERTERS = [
    to_read_only,
    np.asfortranarray,
    lambda X: X.repeat(2, axis=1)[:, ::2],
    lambda X: X.astype(np.int8),
    lambda X: X.astype(np.int64),
    lambda X: X.astype(">f8"),
    lambda X: X.astype(np.float16),
    lambda X: X.tolist(),
    lambda X: to_read_only(sparse.csr_matrix(X)),
    lambda X: sparse.csc_array(X.astype(int)),
    sparse.coo_matrix,
    sparse.lil_matrix,
    to_int64_indices,
    to_noncanonical_csr,
]
