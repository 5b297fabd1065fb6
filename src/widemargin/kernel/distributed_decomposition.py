"""The decomposition method for rows, and gradient entries, that stay on a cluster's workers.

In each round, every partition sends candidates to the driver: its largest violators and its free
variables. The driver runs the ordinary decomposition on that subproblem, and sends back the rows
whose variables changed. The subproblem includes each partition's maximal violating pair, so its
KKT gap equals that of the full problem, and the usual stopping rule applies.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import attrgetter, getitem
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import DTypeLike

from widemargin.backends.decomposition import KKTState, Variables
from widemargin.backends.distributed import DistributedKernel, Partition, Sources
from widemargin.core.arrays import Array, Matrix, Ragged, get_segment_sizes, stack_rows
from widemargin.kernel.decomposition import Decomposition
from widemargin.kernel.host_variables import HostVariables, Iterate
from widemargin.kernel.working_set_selection import select_working_sets

# Violators per subproblem, relative to the rows per worker. This balances driver and worker time.
_VIOLATOR_FRACTION = 1 / 4
_VIOLATOR_COUNT_RANGE = (2**10, 2**16)
_FREE_VARIABLES_PER_VIOLATOR = 3
_MAX_SUBPROBLEM_BYTES = 2**28
_GAP_REDUCTION = 0.25  # The fraction of a subproblem's gap at which the driver stops.
# The scheduler keeps each round's tasks, to replay them if a worker is lost. Scattering the
# variables again truncates that lineage.
_MAX_LINEAGE_ROUNDS = 100
_MAX_LINEAGE_BYTES = 2**28


@dataclass(frozen=True)
class _Shard:
    """The variables of one partition, and their indices in the batch."""

    iterate: Iterate
    indices: Array


class _Update(NamedTuple):
    indices: Array
    beta: Array
    sources: Sources


class _Request(NamedTuple):
    """Per problem: rho, and the fractions of all and of free variables to send as candidates."""

    rho: Array
    new_fractions: Array
    kept_fractions: Array
    round_number: int


class _Candidates(NamedTuple):
    indices: Array
    gradient: Array
    X: Matrix
    free_sums: Array
    free_counts: Array


def _run_worker_round(
    shard: _Shard, partition: Partition, dtype: DTypeLike, update: _Update | None, request: _Request
) -> tuple[_Shard, _Candidates]:
    """Apply `update` to a copy of `shard`, since tasks may be rerun, and select candidates."""
    iterate = shard.iterate.take(np.arange(len(shard.indices)))
    problems = iterate.problems
    if update:
        is_local = np.isin(update.indices, shard.indices)
        iterate.beta[shard.indices.searchsorted(update.indices[is_local])] = update.beta[is_local]
        iterate.gradient += partition.multiply(dtype, problems.variables, update.sources)
    state = iterate.compute_state()
    sizes = get_segment_sizes(problems.offsets)
    is_selected = select_working_sets(
        problems,
        state._replace(rho=request.rho),
        np.ceil(request.new_fractions * sizes).astype(np.int64) + 2 * problems.n_groups,
        np.ceil(request.kept_fractions * state.free_counts.sum(axis=1)).astype(np.int64),
        iterate.last_selected,
        request.round_number,
    )
    selected = np.flatnonzero(is_selected | (request.new_fractions >= 1).repeat(sizes))
    return _Shard(iterate, shard.indices), _Candidates(
        indices=shard.indices[selected],
        gradient=iterate.gradient[selected],
        X=partition.X[problems.rows[selected]],
        free_sums=state.rho * state.free_counts,
        free_counts=state.free_counts,
    )


@dataclass
class _Subproblem(Iterate):
    """The candidates of all partitions. Its state has the full problem's rho and free counts."""

    positions: Array
    X: Matrix
    free_sums: Array
    free_counts: Array

    def compute_state(self) -> KKTState:
        state = super().compute_state()
        np.divide(self.free_sums, self.free_counts, out=state.rho, where=self.free_counts > 0)
        return state._replace(free_counts=self.free_counts)


class DistributedDecomposition(Decomposition):
    _kernel: DistributedKernel
    _uses_shrinking = False

    def run(self, iterate: Iterate, stopping_gaps: Array | float = 0.0) -> KKTState:
        state = iterate.compute_state()
        is_running = self._is_running & ~self._limits.is_exhausted
        if not (is_running & (state.gaps > self._get_tolerance(state))).any():
            return state
        self._iterate = iterate
        self._scatter_variables()
        super().run(self._exchange(None, state, self._is_running), stopping_gaps)
        self._gather_gradient()
        return iterate.compute_state()

    def _scatter_variables(self) -> None:
        layout = self._kernel.gram
        problems = self._iterate.problems
        local_problems = problems._replace(rows=layout.local_indices[problems.rows])
        local = replace(self._iterate, problems=local_problems)
        self._shard_indices = layout.split_by_partition(problems.rows)
        self._shards = layout.scatter(_Shard(local.take(i), i) for i in self._shard_indices)
        self._lineage_rounds = 0
        self._lineage_bytes = 0.0

    def _gather_gradient(self) -> None:
        gradients = self._shards.map(attrgetter("iterate.gradient")).collect()
        self._iterate.gradient[np.concatenate(self._shard_indices)] = np.concatenate(gradients)

    def _create_request(self, state: KKTState, is_running: Array) -> _Request:
        layout = self._kernel.gram
        sizes = get_segment_sizes(self._iterate.problems.offsets)
        max_rows = _MAX_SUBPROBLEM_BYTES / layout.bytes_per_row
        max_new_count = max_rows / (1 + _FREE_VARIABLES_PER_VIOLATOR) / max(is_running.sum(), 1)
        new_counts = np.clip(_VIOLATOR_FRACTION * sizes / layout.n_workers, *_VIOLATOR_COUNT_RANGE)
        new_counts = np.where(is_running, np.minimum(new_counts, max_new_count), 0)
        free_counts = np.maximum(state.free_counts.sum(axis=1), 1)
        new_fractions = np.minimum(new_counts / sizes, 1)
        kept_fractions = np.minimum(_FREE_VARIABLES_PER_VIOLATOR * new_counts / free_counts, 1)
        self._round_count += 1
        return _Request(state.rho, new_fractions, kept_fractions, self._round_count)

    def _exchange(self, update: _Update | None, state: KKTState, is_running: Array) -> _Subproblem:
        """Send `update` to the workers and collect the next subproblem, in one round trip."""
        request = self._create_request(state, is_running)
        results = self._shards.map(
            _run_worker_round, self._kernel.gram.partitions, self._kernel.dtype, update, request
        ).persist()
        self._shards = results.map(getitem, 0)
        candidates = results.map(getitem, 1).collect()
        indices, gradients, blocks, free_sums, free_counts = zip(*candidates, strict=True)
        positions, order = np.unique(np.concatenate(indices), return_index=True)
        iterate = self._iterate.take(positions)
        iterate.gradient = np.concatenate(gradients)[order]
        return _Subproblem(
            **vars(iterate),
            positions=positions,
            X=stack_rows(list(blocks))[order],
            free_sums=np.sum(free_sums, axis=0),
            free_counts=np.sum(free_counts, axis=0),
        )

    def _run_round(
        self,
        variables: Variables,
        state: KKTState,
        is_running: Array,
        tolerance: Array,
        stopping_gaps: Array | float,
    ) -> Array:
        host_variables = cast(HostVariables, variables)
        subproblem = cast(_Subproblem, host_variables.iterate)
        problems = subproblem.problems
        rows, firsts, local_rows = np.unique(problems.rows, return_index=True, return_inverse=True)
        X = subproblem.X[firsts]
        gram, kernel = self._kernel.create_driver_gram(rows, X)
        beta = subproblem.beta.copy()
        local_problems = problems._replace(rows=local_rows)
        local = Iterate(local_problems, beta, subproblem.gradient, subproblem.last_selected)
        is_whole = variables.sizes == get_segment_sizes(self._iterate.problems.offsets)
        with gram.open_batch():
            solver = Decomposition(kernel, lambda _: 0.9 * tolerance, self._limits, is_running)
            local_state = solver.run(local, np.where(is_whole, 0.0, _GAP_REDUCTION * state.gaps))

        moved = np.flatnonzero(beta != subproblem.beta)
        moved_rows = problems.variables.take(moved)
        moved_counts = get_segment_sizes(moved_rows.offsets)
        change = beta[moved] - subproblem.beta[moved]
        self.tracker.record_update(moved_rows, change)
        self._is_running &= ~is_running | (moved_counts > 0)
        if self._lineage_rounds > _MAX_LINEAGE_ROUNDS or self._lineage_bytes > _MAX_LINEAGE_BYTES:
            self._gather_gradient()
            self._scatter_variables()
        source_rows, source_indices = np.unique(local_rows[moved], return_inverse=True)
        self._lineage_rounds += 1
        self._lineage_bytes += len(source_rows) * self._kernel.gram.bytes_per_row
        sources = Sources(X[source_rows], Ragged(source_indices, moved_rows.offsets), change)
        update = _Update(subproblem.positions[moved], beta[moved], sources)
        self._iterate.beta[update.indices] = update.beta
        next_state = local_state._replace(free_counts=state.free_counts)
        host_variables.iterate = self._exchange(update, next_state, is_running)
        return moved_counts
