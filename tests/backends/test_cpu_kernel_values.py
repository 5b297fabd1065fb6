"""Each CPU storage format against a naive kernel, within the error that the format declares."""

import numpy as np
import pytest
from datasets import FEATURE_GENERATORS, make_features, make_labels
from oracle import assert_optimal, compute_kernel_matrix, to_dense
from scipy import sparse

from widemargin import SVC
from widemargin.backends.cpu.gram import CpuGram
from widemargin.backends.protocols import MAX_NOISE_FACTOR, KernelFunction
from widemargin.core.arrays import Ragged

KERNELS = ["rbf", "laplacian", "linear", "poly", "sigmoid"]
ROWS = np.arange(500)
QUANTIZED_DATASETS = {
    "pixels": lambda levels: levels.astype(np.float32) / 255,
    "standardized": lambda levels: (levels.astype(np.float32) / 255 - 0.13) / 0.31,
    "genotypes": lambda levels: sparse.csr_matrix(levels // 100 * 1.0),
    "one value between levels": lambda levels: np.where(
        np.arange(levels.size).reshape(levels.shape) == 777, levels + 0.3, levels
    ),
}


def assert_within_declared_error(kernel, expected):
    """Read a few columns of `kernel`, as products with a unit weight, and check their errors."""
    columns = np.arange(0, len(ROWS), 50)
    targets = Ragged.from_sizes(np.tile(ROWS, len(columns)), np.full(len(columns), len(ROWS)))
    sources = Ragged(columns, np.arange(len(columns) + 1))
    values = kernel.multiply(targets, sources, np.ones(len(columns))).reshape(len(columns), -1)
    errors, bounds = np.abs(values - expected[columns]), kernel.bounds
    # The reference values have float64 errors of their own, within the same bound.
    roundoff = kernel.roundoff + 2.0**-53
    assert (errors <= roundoff * np.outer(bounds.errors[columns], bounds.errors)).all()
    assert (np.abs(expected) <= np.outer(bounds.sizes, bounds.sizes)).all()
    typical = kernel.roundoff * np.outer(kernel.magnitudes[columns], kernel.magnitudes)
    assert (errors / typical).max() <= MAX_NOISE_FACTOR
    assert (errors / typical).mean() <= 1


def generate_levels(row_count, seed=0):
    """Return 203 columns of uint8 levels, with runs of zeros and both extremes."""
    levels = np.random.default_rng(seed).integers(-60, 300, (row_count, 203)).clip(0, 255)
    levels[:, np.arange(203) % 50 < 10] = 0
    return levels


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_values_are_within_their_declared_error(shape, name):
    X = FEATURE_GENERATORS[shape](len(ROWS))
    squares = X.multiply(X) if sparse.issparse(X) else X**2
    gamma = 0.1 if name == "laplacian" else 1 / squares.sum(axis=1).mean()
    gram = CpuGram(KernelFunction(name, gamma, 3, 0.5), X, Ragged.from_single(ROWS), None, 2)
    expected = compute_kernel_matrix(name, X, X, gamma, 3, 0.5)
    assert_within_declared_error(gram.approximate, expected)
    assert_within_declared_error(gram.exact, expected)


@pytest.mark.parametrize("name", ["rbf", "poly"])
@pytest.mark.parametrize("dataset", QUANTIZED_DATASETS)
def test_quantized_values_are_within_their_declared_error(dataset, name):
    X = QUANTIZED_DATASETS[dataset](generate_levels(len(ROWS)))
    gamma = 1 / (to_dense(X) ** 2).sum(axis=1).mean()
    gram = CpuGram(KernelFunction(name, gamma, 3, 0.5), X, Ragged.from_single(ROWS), 0.001, 2)
    assert_within_declared_error(gram.approximate, compute_kernel_matrix(name, X, X, gamma, 3, 0.5))


def test_a_model_of_pixels_predicts_rows_on_between_and_beyond_the_levels():
    X = generate_levels(1500) / 255
    y = make_labels(X, 3)
    model = SVC(C=10).fit(X, y)
    assert_optimal(model, X, y)
    reference = model.to_sklearn()
    for offset in (0, 0.4, 900):
        X_new = generate_levels(3000, seed=1).astype(float)
        X_new[:, 20] += offset
        np.testing.assert_array_equal(model.predict(X_new / 255), reference.predict(X_new / 255))


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("column_count", [4, 200])
@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
def test_columns_with_extreme_values_keep_float64_accuracy(convert, column_count, name):
    X = make_features(len(ROWS), column_count) / np.sqrt(column_count)
    X[:, 0] += 1.7e9 + 1e6 * (ROWS % 3)
    X[:, 1] = np.where(ROWS % 10 == 0, X[:, 1] + 1e7, 0)
    kernel = CpuGram(KernelFunction(name, 0.1), convert(X), Ragged.from_single(ROWS), None, 2).exact
    product = kernel.multiply(
        Ragged.from_single(ROWS), Ragged.from_single(ROWS), np.ones(len(ROWS))
    )
    np.testing.assert_allclose(
        product, compute_kernel_matrix(name, X, X, 0.1).sum(axis=1), rtol=1e-13
    )


@pytest.mark.parametrize("cache_size", [0.001, 0.2, 50])
def test_products_do_not_depend_on_the_cache_contents(cache_size):
    X = FEATURE_GENERATORS["wide"](len(ROWS))
    rng = np.random.default_rng(0)
    segments = Ragged(ROWS, np.array([0, 130, 130, 200, 500]))
    gram = CpuGram(KernelFunction("rbf", 0.005), X, segments, cache_size, 2)
    matrix = compute_kernel_matrix("rbf", X, X, 0.005)
    for iteration in range(30):
        targets, sources = (np.flatnonzero(rng.random(500) < rng.random()) for _ in range(2))
        weights = rng.normal(size=len(sources))
        product = gram.exact.multiply(
            Ragged.from_single(targets), Ragged.from_single(sources), weights
        )
        np.testing.assert_allclose(product, matrix[np.ix_(targets, sources)] @ weights, atol=1e-12)
        if iteration % 7 == 0:
            with gram.open_batch():  # The end of a batch evicts rows.
                pass


@pytest.mark.parametrize("name", ["rbf", "laplacian"])
@pytest.mark.parametrize("shape", FEATURE_GENERATORS)
def test_symmetric_products_match_the_full_matrix(shape, name):
    rows = Ragged.from_single(
        np.arange(1101)
    )  # Several bands and blocks, the last of them partial.
    X = FEATURE_GENERATORS[shape](len(rows.values))
    weights = np.random.default_rng(0).normal(size=len(rows.values))
    kernel = CpuGram(KernelFunction(name, 0.01), X, rows, 0.001, 2).exact
    product = kernel.multiply(rows, rows, weights, reuse=False)
    general = kernel.multiply(rows, Ragged(*rows), weights, reuse=False)
    np.testing.assert_allclose(product, general, atol=1e-11)
