"""Rows whose norms are orders of magnitude above the others'.

Each adds huge eigenvalues to the Hessian, which degrade diagonal or block preconditioners and
stall coordinate descent. Conjugate gradients therefore precondition the other rows as usual, and
add these rows' low-rank term U U' exactly, by Woodbury's identity.
"""

from __future__ import annotations

import numpy as np

from widemargin.backends.design import Curvature, Design, LinearOperator
from widemargin.core.arrays import Array, to_dense
from widemargin.linear.hessian import LocalLossHessian, compute_relative_squared_norms
from widemargin.linear.preconditioners import factorize

_MAX_RELATIVE_SQUARED_NORM = 3e3
_MAX_RANK = 256  # Each column of U costs one preconditioner solve.
_MAX_FACTOR_VALUES = 2**24


def find_outlier_rows(design: Design) -> Array:
    """Return a mask over all rows."""
    return compute_relative_squared_norms(design) > _MAX_RELATIVE_SQUARED_NORM


def split_outlier_rows(hessian: LocalLossHessian) -> tuple[LocalLossHessian, Array] | None:
    """Return the other rows' Hessian and U's columns, or None if U is empty or too large."""
    design = hessian.design
    rows, weights, probabilities = hessian.curvature
    is_outlier = find_outlier_rows(design)[rows]
    output_count = 1 if probabilities is None else probabilities.shape[1]
    rank = np.count_nonzero(is_outlier) * output_count
    if not 0 < rank <= min(_MAX_RANK, _MAX_FACTOR_VALUES / (design.shape[1] * output_count)):
        return None
    X = to_dense(design.to_matrix(rows[is_outlier])) * np.sqrt(weights[is_outlier])[:, None]
    factors = X[:, :, None]
    if probabilities is not None:
        # diag(p) - p p' is the sum over classes j of p[j] (e_j - p)(e_j - p)'.
        p, probabilities = probabilities[is_outlier], probabilities[~is_outlier]
        roots = np.sqrt(p)[:, :, None] * (np.eye(output_count) - p[:, None, :])
        factors = np.einsum("id,ijk->ijdk", X, roots).reshape(rank, -1, output_count)
    regular = Curvature(rows[~is_outlier], weights[~is_outlier], probabilities)
    return LocalLossHessian(design, regular), factors


def add_low_rank_term(inverse: LinearOperator, factors: Array) -> LinearOperator:
    """Return the inverse of M + U U', given the `inverse` of M."""
    columns = factors.reshape(len(factors), -1)
    solved = np.array([inverse(factor).ravel() for factor in factors])
    solve_capacitance = factorize(np.eye(len(factors)) + columns @ solved.T)

    def solve(vector: Array) -> Array:
        correction = solve_capacitance(solved @ vector.ravel()) @ solved
        return inverse(vector) - correction.reshape(vector.shape)

    return solve
