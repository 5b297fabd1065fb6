"""A `LossTerm` whose rows stay on Dask workers. Each query is summed over the shards.

A round trip costs more than most queries, so each iterate prefetches the usual queries in one
round. Every round recomputes the scores from the coefficients, so a lost worker's shards can be
rebuilt from their data alone, regardless of the number of steps taken.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from widemargin.backends.design import Curvature, Design, RowCosts
from widemargin.core.arrays import Array, compute_dot
from widemargin.linear.hessian import LocalLossHessian
from widemargin.linear.losses import Loss, LossFactory
from widemargin.linear.objective import LocalLossTerm, Smoothing

if TYPE_CHECKING:
    from widemargin.backends.dask.design import ShardedDesign
    from widemargin.backends.dask.shards import Shards

Query = Callable[[LocalLossTerm], Any]  # Hashable, since it is also the key of its result.

_MIN_ROUNDS_PER_PASS_TO_SUBSAMPLE = 8  # With a faster pass, latency dominates a sample's steps.
_MAX_ROUNDS_TO_PREFETCH_MATRIX = 3.0


@dataclass(frozen=True)
class _HessianQuery:
    method: Callable[..., Any]  # Of `LocalLossHessian`.
    args: tuple[float, ...] = ()

    def __call__(self, term: LocalLossTerm) -> Any:
        return self.method(term.hessian, *self.args)


_ACTIVE_ROW_COUNT = _HessianQuery(LocalLossHessian.count_active_rows)
_EXACT_MATRIX = _HessianQuery(LocalLossHessian.compute_matrix, (1.0,))


def _create_smoothing(create_loss: LossFactory, row_count: int, *compact: Array) -> Smoothing:
    """Create a shard's loss from the arrays of `ShardedMatrix.split_compressed`."""
    arrays = (np.broadcast_to(array, row_count) for array in compact)
    loss = create_loss(*(a.astype(np.float64 if a.dtype.kind == "f" else np.intp) for a in arrays))
    return Smoothing.create_initial(loss, row_count)


def _subsample_smoothing(smoothing: Smoothing, rows: Array) -> Smoothing:
    loss = smoothing.loss.map_arrays(lambda array: array[rows])
    return Smoothing.create_initial(loss.scale(len(smoothing.multipliers) / len(rows)), len(rows))


def _create_term(design: Design, smoothing: Smoothing, coef: Array) -> LocalLossTerm:
    return LocalLossTerm(design, smoothing, design.multiply(coef), None)


def _run_queries(
    design: Design, smoothing: Smoothing, coef: Array, factors: Array | None, queries: list[Query]
) -> list[Any]:
    term = _create_term(design, smoothing, coef)
    if factors is not None:
        term = term.scale_residuals(factors)
    return [query(term) for query in queries]


def _compute_curvature(direction: Array, term: LocalLossTerm) -> float:
    return term.compute_curvature(term.design.multiply(direction))


def _update_smoothing(
    design: Design, smoothing: Smoothing, coef: Array, rho: float, update_multipliers: bool
) -> Smoothing:
    term = _create_term(design, smoothing, coef)
    return term.with_smoothing(rho, update_multipliers=update_multipliers).smoothing


def _compute_row_curvatures(design: Design, smoothing: Smoothing, coef: Array) -> Curvature:
    return _create_term(design, smoothing, coef).hessian.curvature


def _multiply_hessian(design: Design, curvature: Curvature, direction: Array) -> list[Array]:
    return [LocalLossHessian(design, curvature).multiply(direction)]


@dataclass(frozen=True, eq=False)
class ShardedLossTerm:
    """A `LossTerm` whose predictor is the coefficients."""

    design: ShardedDesign
    smoothings: Shards
    is_smooth: bool
    predictor: Array
    prefetched: set[Query]  # Shared by all iterates of a fit.
    curvature_query: Query | None = None  # Along the direction that led to this iterate.
    residual_factors: Array | None = None
    results: dict[Query, Any] = field(default_factory=dict, init=False)
    local = None

    @classmethod
    def create(
        cls, design: ShardedDesign, create_loss: LossFactory, arrays: list[Shards], example: Loss
    ) -> ShardedLossTerm:
        """Return the term at zero. Each shard creates a loss like `example` from its `arrays`."""
        shards = design.designs
        factories = shards.from_values([create_loss] * len(shards))
        smoothings = factories.map(
            _create_smoothing, shards.from_values(design.block_sizes), *arrays
        ).persist()
        prefetched: set[Query] = {
            LocalLossTerm.compute_gradient,
            LocalLossTerm.compute_value,
            LocalLossTerm.sum_residuals_by_group,
            _ACTIVE_ROW_COUNT,
        }
        if not example.is_smooth:
            prefetched |= {LocalLossTerm.compute_gap, LocalLossTerm.compute_proximal_term}
        coef = np.zeros((design.shape[1], example.output_count))
        return cls(design, smoothings, example.is_smooth, coef, prefetched)

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.shape

    @property
    def output_count(self) -> int:
        return self.predictor.shape[1]

    @property
    def hessian(self) -> _ShardedLossHessian:
        return _ShardedLossHessian(self)

    def run_query(self, query: Query) -> Any:
        if query not in self.results:
            queries = [query] if self.results else list({query, *self._list_prefetched()})
            iterate = self.smoothings, self.predictor, self.residual_factors
            sums = self.design.map(_run_queries, *iterate, queries).sum_partitions()
            self.results.update(zip(queries, sums, strict=True))
        return self.results[query]

    def _list_prefetched(self) -> list[Query]:
        if self.residual_factors is not None:
            return [LocalLossTerm.compute_gradient, LocalLossTerm.compute_gap]
        return [query for query in (*self.prefetched, self.curvature_query) if query]

    def compute_predictor(self, coef: Array) -> Array:
        return coef

    def with_predictor(self, predictor: Array) -> ShardedLossTerm:
        return replace(self, predictor=predictor, curvature_query=None)

    def with_step(self, change: Array, step_size: float) -> ShardedLossTerm:
        query = partial(_compute_curvature, change)
        return replace(self, predictor=self.predictor + step_size * change, curvature_query=query)

    def with_smoothing(self, rho: float, *, update_multipliers: bool = False) -> ShardedLossTerm:
        args = self.smoothings, self.predictor, rho, update_multipliers
        smoothings = self.design.map(_update_smoothing, *args).persist()
        return replace(self, smoothings=smoothings, curvature_query=None)

    def recompute_scores(self, coef: Array) -> ShardedLossTerm:
        return self

    def scale_residuals(self, factors: Array) -> ShardedLossTerm:
        if self.residual_factors is not None:
            factors = factors * self.residual_factors
        return replace(self, residual_factors=factors)

    def subsample(self, sample_size: int) -> ShardedLossTerm | None:
        pass_cost = self.shape[0] * self.design.estimate_costs(self.output_count).product
        pass_cost += self.design.estimate_communication_cost(0)
        if pass_cost < _MIN_ROUNDS_PER_PASS_TO_SUBSAMPLE * self.design.latency:
            return None
        design, rows = self.design.sample_rows(sample_size)
        smoothings = self.smoothings.map(_subsample_smoothing, rows).persist()
        coef = np.zeros_like(self.predictor)
        return ShardedLossTerm(design, smoothings, self.is_smooth, coef, set(self.prefetched))

    def compute_value(self) -> float:
        return self.run_query(LocalLossTerm.compute_value)

    def compute_gap(self) -> float:
        return self.run_query(LocalLossTerm.compute_gap)

    def compute_gradient(self) -> Array:
        return self.run_query(LocalLossTerm.compute_gradient)

    def compute_slope(self, change: Array) -> float:
        return compute_dot(self.compute_gradient(), change)

    def compute_curvature(self, change: Array) -> float:
        assert self.curvature_query, "`change` must be the one passed to `with_step`"
        return self.run_query(self.curvature_query)

    def compute_proximal_term(self) -> float:
        return self.run_query(LocalLossTerm.compute_proximal_term)

    def count_rows_by_group(self) -> Array:
        return self.run_query(LocalLossTerm.count_rows_by_group)

    def sum_residuals_by_group(self) -> Array:
        return self.run_query(LocalLossTerm.sum_residuals_by_group)

    def count_unseparated(self) -> int:
        self.prefetched.add(LocalLossTerm.count_unseparated)
        return self.run_query(LocalLossTerm.count_unseparated)


class _ShardedLossHessian:
    """A `LossHessian`. For products, the workers keep their rows' second derivatives."""

    local = None

    def __init__(self, term: ShardedLossTerm) -> None:
        self._term, self._design = term, term.design
        self._curvatures: Shards | None = None

    def count_active_rows(self) -> int:
        return self._term.run_query(_ACTIVE_ROW_COUNT)

    def estimate_costs(self) -> RowCosts:
        return self._design.estimate_costs(self._term.output_count)

    def estimate_communication_cost(self, value_count: int) -> float:
        return self._design.estimate_communication_cost(value_count)

    def multiply(self, direction: Array, *, use_float32: bool = False) -> Array:
        if self._curvatures is None:
            self._term.prefetched.discard(_EXACT_MATRIX)
            iterate = self._term.smoothings, self._term.predictor
            self._curvatures = self._design.map(_compute_row_curvatures, *iterate).persist()
        return self._design.map(_multiply_hessian, self._curvatures, direction).sum_partitions()[0]

    def compute_diagonal(self) -> Array:
        return self._term.run_query(_HessianQuery(LocalLossHessian.compute_diagonal))

    def compute_matrix(self, fraction: float, l2: Array | None = None) -> Array:
        term = self._term
        cost = self.count_active_rows() * self.estimate_costs().gram * term.output_count**2
        cost += self.estimate_communication_cost(term.predictor.size**2)
        max_cost = _MAX_ROUNDS_TO_PREFETCH_MATRIX * self.estimate_communication_cost(0)
        if fraction >= 1 and cost <= max_cost:
            term.prefetched.add(_EXACT_MATRIX)
        return term.run_query(_HessianQuery(LocalLossHessian.compute_matrix, (fraction,))).copy()

    def compute_class_blocks(self, fraction: float, n_threads: int = 1) -> Array:
        query = _HessianQuery(LocalLossHessian.compute_class_blocks, (fraction,))
        return self._term.run_query(query).copy()
