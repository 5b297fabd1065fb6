"""A kernel SVM's decision values as ONNX operators, in float64.

ONNX's own SVM operators use float32, which gives wrong results on unscaled features.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from widemargin.backends.protocols import KernelFunction
from widemargin.core.arrays import Array, Matrix, split_rows, to_dense
from widemargin.estimators.user_kernels import SupportColumns
from widemargin.kernel.model import KernelModel, get_class_pairs
from widemargin.storage.onnx.graph import Tensor

# A function from rows to a [row, support vector] tensor, and the number of elements for each row
# in its largest intermediate tensor.
type PairwiseFunction = tuple[Callable[[Tensor], Tensor], int]

# The rounding error of |x|^2 - 2 <x, v> + |v|^2 grows with gamma |v|^2. A column whose term
# exceeds this is subtracted directly.
_MAX_EXPANDED_EXPONENT = 1e3
_MAX_SPARSE_DENSITY = 0.04  # Below this, gathering columns is faster than a dense product.
_MAX_SPARSE_DENSITY_LAPLACIAN = 0.25  # Higher, as its dense form is no matrix product.
_MAX_PADDING_RATIO = 1.25  # For the sparse rows of a block, which are padded to one length.
_BLOCK_ELEMENTS = 2**15  # Of the support vectors, in one elementwise operation.
_MAX_BLOCK_COUNT = 256  # Each block adds nodes, which slow the runtime's loading.


def apply_affine(x: Tensor, weights: Array, intercepts: Array | float) -> Tensor:
    """Return `x @ weights + intercepts`, without storing the zero rows of sparse `weights`."""
    used = np.flatnonzero(weights.any(axis=1))
    if 0 < len(used) < len(weights) / 2:
        x, weights = x.take(used), weights[used]
    return x @ weights + np.full(weights.shape[1], intercepts, np.float64)


def compute_kernel_decisions(x: Tensor, model: KernelModel, feature_count: int) -> Tensor:
    """Return the decision value of each binary model, in LIBSVM's signs."""
    kernel = model.kernel
    model_count = len(model.intercepts)
    if not model.dual_coef.size:
        return apply_affine(x.take([0]), np.zeros((1, model_count)), model.intercepts)
    if not isinstance(kernel, KernelFunction):
        assert isinstance(kernel, SupportColumns)
        return _apply_dual_coef(x.take(kernel.support), model)
    if kernel.name == "linear":
        return apply_affine(x, model.weights.T, model.intercepts)

    vectors = model.support_vectors
    density = _MAX_SPARSE_DENSITY_LAPLACIAN if kernel.name == "laplacian" else _MAX_SPARSE_DENSITY
    if sparse.issparse(vectors) or np.count_nonzero(vectors) < density * vectors.size:
        vectors = sparse.csr_array(vectors)
    if kernel.is_radial:
        pairwise, elements_per_row = _build_exponents(kernel, vectors)
    else:
        pairwise, elements_per_row = _build_dot_products(vectors, kernel.gamma)

    def compute_chunk(rows: Tensor) -> Tensor:
        values = pairwise(rows)
        if kernel.is_radial:
            values = values.apply("Exp")
        elif kernel.name == "sigmoid":
            values = (values + kernel.coef0).apply("Tanh")
        else:
            values = _raise_to_power(values + kernel.coef0, kernel.degree)
        return _apply_dual_coef(values, model)

    elements_per_row = max(elements_per_row, vectors.shape[0], 2 * model_count, feature_count)
    return x.graph.map_chunks(x, elements_per_row, compute_chunk)


def _raise_to_power(base: Tensor, degree: int) -> Tensor:
    """Exponentiate by squaring, which is many times faster than the Pow operator."""
    if degree < 2:
        return base if degree else base.apply("Pow", 0.0)
    root = _raise_to_power(base, degree // 2)
    return root * root * base if degree % 2 else root * root


def _apply_dual_coef(kernel_values: Tensor, model: KernelModel) -> Tensor:
    class_count = len(model.n_support)
    if class_count <= 2:
        return kernel_values @ model.dual_coef.T + model.intercepts
    # Each class's support vectors give a block with a column for every other class. The classes
    # that have no support vectors share a last block of zeros.
    has_vectors = model.n_support > 0
    sizes = model.n_support[has_vectors]
    coefficients = np.split(model.dual_coef.T, sizes.cumsum()[:-1])
    blocks = [
        values @ weights
        for values, weights in zip(kernel_values.split(sizes, 1), coefficients, strict=True)
    ]
    blocks.append(kernel_values.take([0]) @ np.zeros((1, class_count - 1)))
    sums = kernel_values.graph.concatenate(blocks)
    offsets = (np.where(has_vectors, has_vectors.cumsum(), len(blocks)) - 1) * (class_count - 1)
    first, second = get_class_pairs(class_count)
    decisions = sums.take(offsets[first] + second - 1) + sums.take(offsets[second] + first)
    return decisions + model.intercepts


def _build_dot_products(vectors: Matrix, factor: float) -> PairwiseFunction:
    """Build factor <x, v>."""
    # ONNX Runtime would fuse a scalar factor into the product, and round it to float32.
    factors = np.full((1, vectors.shape[1]), factor)
    if sparse.issparse(vectors):
        if vectors.nnz < _MAX_SPARSE_DENSITY * np.prod(vectors.shape, dtype=float):
            multiply, elements_per_row = _build_sparse_reduction(
                vectors, lambda x, values: values.swapaxes(1, 2) @ x
            )
            return lambda x: multiply(x * factors), elements_per_row
        vectors = vectors.toarray()
    return lambda x: (x * factors) @ vectors.T, 0


def _build_sparse_reduction(
    vectors: sparse.csr_array, reduce: Callable[[Tensor, Array], Tensor]
) -> PairwiseFunction:
    """Build a sum over each vector's nonzeros, by gathering columns: ONNX has no sparse product.

    `reduce` takes the rows' values as [vector, entry, row] and the vectors' as [vector, entry, 1].
    A padding entry is a zero in column 0, and must add nothing.
    """
    lengths = np.diff(vectors.indptr)
    buckets = np.log(np.maximum(lengths, 1)) // np.log(_MAX_PADDING_RATIO)
    block_size = max(_BLOCK_ELEMENTS, vectors.nnz // _MAX_BLOCK_COUNT)
    blocks: list[Array] = []
    for bucket in np.unique(buckets):
        rows = np.flatnonzero(buckets == bucket)
        blocks += [rows[chunk] for chunk in split_rows(len(rows), lengths[rows].max(), block_size)]
    columns = np.append(vectors.indices, 0)
    values = np.append(vectors.data, 0.0)

    def compute(x: Tensor) -> Tensor:
        transposed = x.apply("Transpose")
        sums = []
        for rows in blocks:
            offsets = np.arange(max(lengths[rows].max(), 1))
            is_entry = offsets < lengths[rows, None]
            entries = np.where(is_entry, vectors.indptr[rows, None] + offsets, -1)
            sums.append(reduce(transposed.take(columns[entries], axis=0), values[entries, None]))
        ordered = x.graph.concatenate(sums, axis=0).take(np.concatenate(blocks).argsort(), axis=0)
        return ordered.reshape(0, -1).apply("Transpose")

    return compute, max(len(rows) * lengths[rows].max() for rows in blocks)


def _build_exponents(kernel: KernelFunction, vectors: Matrix) -> PairwiseFunction:
    """Build -gamma |x - v|^2 or, for the laplacian kernel, -gamma |x - v|_1."""
    is_rbf = kernel.name == "rbf"
    vector_count, feature_count = vectors.shape
    magnitudes = abs(vectors).max(axis=0)
    if sparse.issparse(magnitudes):
        magnitudes = magnitudes.toarray().ravel()
    exponents = kernel.gamma * (magnitudes**2 if is_rbf else magnitudes)
    direct = np.flatnonzero(exponents > _MAX_EXPANDED_EXPONENT)
    if sparse.issparse(vectors):  # Densify the largest columns, as many as memory allows.
        direct = direct[np.argsort(-exponents[direct])][: max(vectors.nnz, 2**22) // vector_count]
    elif not is_rbf:
        direct = np.arange(feature_count)
    if not len(direct):
        return _build_expanded_exponents(kernel, vectors)

    dense = to_dense(vectors[:, direct])
    block_size = max(_BLOCK_ELEMENTS, dense.size // _MAX_BLOCK_COUNT)
    blocks = split_rows(vector_count, len(direct), block_size)
    norm = "ReduceSumSquare" if is_rbf else "ReduceL1"
    expanded = np.delete(np.arange(feature_count), direct)
    compute_expanded, elements_per_row = None, 0
    if len(expanded):
        compute_expanded, elements_per_row = _build_expanded_exponents(kernel, vectors[:, expanded])

    def compute(x: Tensor) -> Tensor:
        rows = x.take(direct).reshape(0, 1, len(direct))
        distances = [(rows - dense[block]).apply(norm, [2], keepdims=False) for block in blocks]
        total = x.graph.concatenate(distances) * -kernel.gamma
        return total + compute_expanded(x.take(expanded)) if compute_expanded else total

    return compute, max(elements_per_row, dense[blocks[0]].size)


def _build_expanded_exponents(kernel: KernelFunction, vectors: Matrix) -> PairwiseFunction:
    """Build the exponents from the norm of x and a term that needs only the nonzeros of v."""
    gamma = kernel.gamma
    if kernel.name == "laplacian":
        correct, elements_per_row = _build_sparse_reduction(
            vectors, lambda x, values: ((x - values).apply("Abs") - x.apply("Abs")).sum(1)
        )
        return lambda x: (correct(x) + x.apply("ReduceL1", [1])) * -gamma, elements_per_row

    multiply, elements_per_row = _build_dot_products(vectors, 2 * gamma)
    squared_norms = (vectors * vectors).sum(axis=1)

    def compute(x: Tensor) -> Tensor:
        return multiply(x) - gamma * squared_norms - x.apply("ReduceSumSquare", [1]) * gamma

    return compute, elements_per_row
