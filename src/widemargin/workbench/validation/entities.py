"""Detect repeated measurements of one entity from the values, where no column name shows them.

These groups only shape the folds. Their columns stay inputs, since an integer that is constant
within each entity, such as an income, may be a real predictor.
"""

import numpy as np
import pandas as pd
from scipy import sparse

from widemargin.core.arrays import Array
from widemargin.workbench.datasets.loading import resolve_columns
from widemargin.workbench.preprocessing.associations import (
    compute_autocorrelation,
    compute_intraclass_correlation,
)
from widemargin.workbench.preprocessing.encoders import Categories, Numbers
from widemargin.workbench.preprocessing.identifiers import CATEGORY_ID_NAME, split_name
from widemargin.workbench.problem import Problem

_MIN_ENTITIES = 15
_MIN_ENTITIES_PER_CLASS = 4  # With fewer, the groups are the classes themselves.
_MAX_COLUMNS = 30
_MIN_IDENTIFIER_CORRELATION = 0.9
_MAX_IDENTIFIER_AUTOCORRELATION = 0.5
_MIN_TARGET_CHANGES = 5
_MIN_EQUAL_SIZE_FRACTION = 0.8

_MAX_ROWS = 200_000
_MIN_DIMENSIONS, _MAX_DIMENSIONS = 2, 10
_MIN_CONTINUOUS_VALUES = 20
_MAX_COLUMN_CORRELATION = 0.95
_QUERY_ROWS = 300
_NEIGHBOR_COUNT = 40
# Without clusters, a radius this much larger has at least that many times the neighbors.
_RADIUS_RATIO = 1.3
_MAX_NEIGHBOR_GROWTH = 1.15
_MIN_Z_SCORE = 4
_MIN_CLUSTERED_FRACTION = 0.25
_MAX_SATURATED_FRACTION = 0.1
_MIN_CLUSTER_CORRELATION = 0.8


def _list_inputs(problem: Problem, encoder: type) -> list[str]:
    names = [n for group in problem.groups if group.encoder is encoder for n in group.columns]
    return names[:_MAX_COLUMNS]


def _has_enough_entities(problem: Problem, sizes: Array) -> bool:
    minimum = max(_MIN_ENTITIES, _MIN_ENTITIES_PER_CLASS * len(problem.labels))
    return bool(np.sum(sizes > 1) >= minimum)


def _is_identifier(problem: Problem, column: pd.Series, *, is_category: bool) -> bool:
    """Return whether each value fixes the target, in no relation to the order of the values."""
    is_numeric = pd.api.types.is_numeric_dtype(column)
    if is_numeric and (is_category or (column % 1).any()):
        return False
    column, y = column.dropna(), problem.y[column.notna()]
    codes, values = pd.factorize(column if is_numeric else column.astype(str), sort=True)
    sizes = np.bincount(codes)
    if 2 * len(sizes) > len(codes) or not _has_enough_entities(problem, sizes):
        return False
    if not is_numeric:  # Words may be a real category that fixes the target, as a species does.
        is_balanced = np.mean(sizes == np.median(sizes)) >= _MIN_EQUAL_SIZE_FRACTION
        is_code = values.str.contains(r"\d").all()
        if not (is_code or (is_balanced and problem.labels)):
            return False
    if compute_intraclass_correlation(codes, y) < _MIN_IDENTIFIER_CORRELATION:
        return False
    means = np.bincount(codes, y) / sizes
    return bool(
        np.count_nonzero(np.diff(means)) >= _MIN_TARGET_CHANGES
        and abs(compute_autocorrelation(means)) < _MAX_IDENTIFIER_AUTOCORRELATION
    )


def find_identifier_inputs(problem: Problem) -> list[str]:
    """Return the inputs whose values behave like repeating identifiers, whatever their names."""
    settings = problem.settings
    declared = resolve_columns(problem.data, (*settings.categorical, *settings.use))
    return [
        name
        for encoder in (Numbers, Categories)
        for name in _list_inputs(problem, encoder)
        if name not in declared
        and not CATEGORY_ID_NAME.fullmatch(split_name(name))
        and _is_identifier(problem, problem.read_column(name), is_category=encoder is Categories)
    ]


def _read_percentiles(problem: Problem) -> list[Array]:
    """Return the percentiles of the continuous inputs, which outliers do not distort."""
    columns: list[Array] = []
    for column in map(problem.read_column, _list_inputs(problem, Numbers)):
        counts = column.value_counts(dropna=False)
        if len(counts) < _MIN_CONTINUOUS_VALUES or 2 * counts.max() > len(column):
            continue
        percentiles = column.rank(pct=True).fillna(0.5).to_numpy(np.float64)
        # A function of another column is no further evidence that two rows are the same.
        correlations = (np.corrcoef(percentiles, other)[0, 1] for other in columns)
        if all(abs(value) < _MAX_COLUMN_CORRELATION for value in correlations):
            columns.append(percentiles)
        if len(columns) == _MAX_DIMENSIONS:
            break
    return columns


def _find_cluster_radius(distances: Array) -> float | None:
    """Return a radius within which many rows have neighbors, and just beyond which few do.

    Each row of `distances` has one point's ascending distances to its nearest neighbors.
    """
    radii = np.sort(distances, axis=None)
    inner, outer = (radii.searchsorted(scale * radii, "right") for scale in (1, _RADIUS_RATIO))
    standard_errors = np.sqrt(2 * (_RADIUS_RATIO - 1) * inner)  # A pair may be counted twice.
    is_gap = (
        (outer <= _MAX_NEIGHBOR_GROWTH * inner)
        & (outer <= _RADIUS_RATIO * inner - _MIN_Z_SCORE * standard_errors)
        & (radii >= np.quantile(distances[:, 0], _MIN_CLUSTERED_FRACTION))
        & (_RADIUS_RATIO * radii < np.quantile(distances[:, -1], _MAX_SATURATED_FRACTION))
    )
    return float(radii[is_gap][np.argmin((outer / inner)[is_gap])]) if is_gap.any() else None


def find_near_duplicate_groups(problem: Problem) -> Array | None:
    """Return a group for each row if the rows form many tight clusters that share a target."""
    if len(problem) > _MAX_ROWS or len(columns := _read_percentiles(problem)) < _MIN_DIMENSIONS:
        return None
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    points, point_indices = np.column_stack(columns), np.arange(len(problem))
    distinct, inverse = np.unique(points, axis=0, return_inverse=True)
    value_counts = [len(pd.unique(column)) for column in columns]
    if len(columns) == _MIN_DIMENSIONS or 2 * np.median(value_counts) < len(distinct):
        points, point_indices = distinct, inverse  # On a coarse grid, rows are equal by chance.
    if len(points) <= _NEIGHBOR_COUNT:
        return None
    tree = KDTree(points)
    distances = tree.query(points[:: len(points) // _QUERY_ROWS + 1], _NEIGHBOR_COUNT + 1)[0]
    if (radius := _find_cluster_radius(distances[:, 1:])) is None:
        return None
    upper_bound = _RADIUS_RATIO * radius + 1e-9  # The gap may hold a cluster's farthest row.
    distances, neighbors = tree.query(points, _NEIGHBOR_COUNT, distance_upper_bound=upper_bound)
    is_edge = np.isfinite(distances)
    edges = is_edge.nonzero()[0], neighbors[is_edge]
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (len(points), len(points)))
    groups = connected_components(graph, directed=False)[1][point_indices]
    is_leak = (
        _has_enough_entities(problem, np.bincount(groups))
        and compute_intraclass_correlation(groups, problem.y) >= _MIN_CLUSTER_CORRELATION
    )
    return groups if is_leak else None
