"""A batch's variables, which stay on the GPU during the decomposition loop.

A round uploads its plan, queues selection, SMO, the gradient update and the KKT reduction, and
synchronizes once, to download the table in `report`.
"""

from __future__ import annotations

import math

import numpy as np
import torch
import triton
from torch import Tensor

from widemargin.backends.decomposition import (
    ACTIVE_MARGIN,
    ErrorTracker,
    KKTState,
    RoundPlan,
    RoundResult,
)
from widemargin.backends.gpu import report, scans
from widemargin.backends.gpu.evaluators import Evaluator
from widemargin.backends.gpu.lists import DeviceLists
from widemargin.backends.gpu.working_sets import VariableColumns, WorkingSets
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array, compute_offsets, get_segment_sizes


class Batch:
    """The state that shrinking leaves unchanged. `block_capacity` is in values per launch."""

    def __init__(
        self, evaluator: Evaluator, block_capacity: int, problems: Problems, tracker: ErrorTracker
    ) -> None:
        self.evaluator, self.block_capacity, self.tracker = evaluator, block_capacity, tracker
        self.epsilons, self.group_count = problems.epsilon, problems.n_groups
        self.update_counts = np.zeros(len(self.epsilons), np.int64)
        magnitudes = np.asarray(evaluator.errors.magnitudes, np.float64)
        self.magnitudes, self.device_epsilons = evaluator.gpu.upload(magnitudes, self.epsilons)


class GpuVariables:
    """The `Variables` protocol on the GPU."""

    def __init__(
        self,
        batch: Batch,
        offsets: Array,
        columns: VariableColumns,
        last_selected: Tensor,
        path_lengths: Tensor,
    ) -> None:
        self._batch, self._gpu = batch, batch.evaluator.gpu
        self._columns, self._last_selected, self._path_lengths = (
            columns,
            last_selected,
            path_lengths,
        )
        self.sizes = get_segment_sizes(offsets)
        self.seconds_per_value = batch.evaluator.cost_ns * 1e-9
        list_count = len(self.sizes) * scans.LIST_COUNT.value
        first_keys = (np.arange(list_count + 1) << 32) - 2**31
        self._offsets, sizes, self._first_keys = self._gpu.upload(offsets, self.sizes, first_keys)
        self._rows = DeviceLists(columns.rows, self._offsets, sizes, offsets)
        block_count = math.ceil(self.sizes.max() / scans.BLOCK_SIZE.value)
        self._partition_count = min(max(block_count, 1), scans.MAX_PARTITION_COUNT.value)
        self._program_count = len(self.sizes) * self._partition_count
        self._partials = self._gpu.empty(self._program_count, scans.PARTIAL_SIZE.value)
        self._is_active = self._gpu.empty(len(path_lengths), dtype=torch.bool)
        self._reports = self._gpu.zeros(len(self.sizes), report.COLUMN_COUNT.value)
        self._host_reports: Array | None = None  # None while it is out of date.
        self._changed_counts = np.zeros(len(self.sizes), np.int64)
        self._parent_positions = self._offsets  # Set by the parent's `shrink`.

    @classmethod
    def upload(cls, batch: Batch, problems: Problems, beta: Array, gradient: Array) -> GpuVariables:
        gpu, rows = batch.evaluator.gpu, np.asarray(problems.rows, np.int64)
        arrays = beta, problems.lower, problems.upper, gradient
        floats = [np.asarray(array, np.float64) for array in arrays]
        columns = VariableColumns(*gpu.upload(rows, *floats, problems.groups))
        last_selected = gpu.zeros(len(rows), dtype=torch.int32)
        return cls(batch, problems.offsets, columns, last_selected, gpu.zeros(len(rows)))

    def download(self) -> list[Array]:
        """Return beta, the gradient and each variable's sum of |change|."""
        columns = self._columns
        return self._gpu.download_all(columns.beta, columns.gradient, self._path_lengths)

    def _launch_scan(
        self, kernel: triton.JITFunction, *arguments: object, **constants: object
    ) -> None:
        shared = self._offsets, self._batch.device_epsilons, *self._columns[1:], self._reports
        self._gpu.launch(
            kernel, self._program_count, *shared, self._partition_count, *arguments, **constants
        )

    def _get_reports(self) -> Array:
        if self._host_reports is None:
            self._launch_scan(scans.reduce_derivatives, self._partials)
            self._launch_scan(
                scans.compute_kkt_state,
                self._partials,
                self._is_active,
                ACTIVE_MARGIN=ACTIVE_MARGIN,
            )
            self._host_reports = self._gpu.download(self._reports)
        return self._host_reports

    def _get_counts(self, column: triton.language.constexpr) -> Array:
        return self._get_reports()[:, column.value].astype(np.int64)

    def compute_state(self) -> KKTState:
        reports = self._get_reports()
        columns = (
            report.MIN_RIGHT_DERIVATIVE,
            report.MAX_LEFT_DERIVATIVE,
            report.RHO,
            report.FREE_COUNT,
        )
        by_group = (reports[:, column.value :][:, : self._batch.group_count] for column in columns)
        return KKTState(np.empty(0), np.empty(0), reports[:, report.MAX_VIOLATION.value], *by_group)

    def run_round(self, state: KKTState, plan: RoundPlan) -> RoundResult:
        batch = self._batch
        capacities = np.where(plan.new_counts > 0, plan.new_counts + plan.kept_counts, 0)
        capacities = np.where(plan.is_whole, self.sizes, capacities)
        working = WorkingSets(
            batch.evaluator, batch.block_capacity, capacities, plan, batch.group_count
        )
        self._select_working_sets(working, plan)
        step_counts = np.zeros(len(capacities), np.int64)
        is_unfinished = capacities > 0
        while True:
            self._gather_working_sets(working)
            working.run_smo(batch.device_epsilons, self._reports)
            self._apply_changes(working)
            new_steps = np.where(is_unfinished, self._get_counts(report.STEP_COUNT), 0)
            step_counts += new_steps
            is_unfinished &= self._get_counts(report.IS_UNFINISHED) > 0
            is_unfinished = working.plan_next_launch(is_unfinished, new_steps, step_counts)
            if not is_unfinished.any():
                break
            self._gather_working_sets(working)
            free_counts = np.where(is_unfinished, self._get_counts(report.WORKING_FREE_COUNT), 0)
            if working.run_newton(free_counts, batch.epsilons):
                self._apply_changes(working)

        changed_counts = self._get_counts(report.CHANGED_COUNT)
        self._changed_counts += changed_counts
        batch.update_counts += changed_counts
        reports = self._get_reports()
        batch.tracker.add_noise(
            reports[:, report.SQUARED_CHANGE.value], reports[:, report.MAX_MAGNITUDE.value]
        )
        return RoundResult(step_counts, changed_counts, self._get_counts(report.RELEASED_COUNT))

    def _select_working_sets(self, working: WorkingSets, plan: RoundPlan) -> None:
        variable_count = len(self._last_selected)
        list_offsets = ranking = self._offsets  # Placeholders, unused without selection.
        if plan.new_counts.any():
            keys = self._gpu.empty(2 * variable_count, dtype=torch.int64)
            self._launch_scan(
                scans.compute_sort_keys,
                self._last_selected,
                plan.round_number,
                variable_count,
                keys,
            )
            keys, ranking = torch.sort(keys, stable=True)
            list_offsets = torch.searchsorted(keys, self._first_keys)
        self._gpu.launch(
            scans.select_working_sets, len(self.sizes),
            self._offsets, list_offsets, ranking, self._last_selected, plan.round_number,
            variable_count, self._batch.group_count, working.new_counts, working.capacities,
            working.rows.starts, working.rows.counts, working.positions, self._reports,
        )  # fmt: skip

    def _gather_working_sets(self, working: WorkingSets) -> None:
        partition_count = math.ceil(working.rows.capacities.max() / scans.BLOCK_SIZE.value)
        self._gpu.launch(
            scans.gather_working_sets, len(self.sizes) * partition_count,
            *self._columns, self._reports, partition_count,
            working.rows.starts, working.rows.counts, working.positions, *working.columns,
        )  # fmt: skip

    def _commit_changes(
        self, lists: DeviceLists, positions: Tensor, new_beta: Tensor
    ) -> tuple[DeviceLists, Tensor]:
        """Write `new_beta`, laid out as `lists`. Return the changed rows and their changes."""
        gpu, batch = self._gpu, self._batch
        self._host_reports = None
        changed_rows = gpu.zeros(len(new_beta), dtype=torch.int64)
        changes = gpu.zeros(len(new_beta))
        changed_counts = gpu.empty(len(self.sizes), dtype=torch.int64)
        gpu.launch(
            scans.commit_changes, len(self.sizes),
            batch.device_epsilons, *self._columns[:4], batch.magnitudes, self._reports,
            lists.starts, lists.counts, positions, new_beta,
            changed_counts, changed_rows, changes, self._path_lengths,
        )  # fmt: skip
        return DeviceLists(changed_rows, lists.starts, changed_counts, lists.offsets), changes

    def _apply_changes(self, working: WorkingSets) -> None:
        sources, changes = self._commit_changes(
            working.rows, working.positions, working.columns.beta
        )
        self._columns.gradient.add_(self._batch.evaluator.multiply(self._rows, sources, changes))

    def shrink(
        self, state: KKTState, is_running: Array, max_fraction: float
    ) -> GpuVariables | None:
        reports = self._get_reports()
        sizes = np.where(is_running, self._get_counts(report.ACTIVE_COUNT), 0)
        if sizes.sum() >= max_fraction * self.sizes.sum():
            return None
        (running_flags,) = self._gpu.upload(is_running.astype(np.uint8))
        self._is_active &= torch.repeat_interleave(
            running_flags.bool(), self._rows.counts, output_size=len(self._is_active)
        )
        positions = torch.nonzero_static(self._is_active, size=int(sizes.sum())).view(-1)
        active = GpuVariables(
            self._batch,
            compute_offsets(sizes),
            VariableColumns(*(column[positions] for column in self._columns)),
            self._last_selected[positions],
            self._path_lengths[positions],
        )
        # The extreme and the free variables are all active, so the KKT state is unchanged.
        active._reports.copy_(self._reports)
        active._host_reports, active._parent_positions = reports.copy(), positions
        active._host_reports[:, report.ACTIVE_COUNT.value] = sizes
        active._is_active.fill_(True)
        return active

    def unshrink(self, active: GpuVariables) -> Array:
        positions, columns = active._parent_positions, self._columns
        sources, changes = self._commit_changes(active._rows, positions, active._columns.beta)
        # The net change is part of the path that `active` has already recorded.
        self._path_lengths.index_copy_(0, positions, active._path_lengths)
        self._last_selected.index_copy_(0, positions, active._last_selected)
        columns.gradient.index_copy_(0, positions, active._columns.gradient)

        offsets = compute_offsets(self.sizes - active.sizes)
        inactive = torch.nonzero_static(~self._is_active, size=int(offsets[-1])).view(-1)
        starts, counts = self._gpu.upload(offsets[:-1], get_segment_sizes(offsets))
        targets = DeviceLists(columns.rows[inactive], starts, counts, offsets)
        update = self._batch.evaluator.multiply(targets, sources, changes)
        columns.gradient.index_copy_(0, inactive, update.add_(columns.gradient[inactive]))
        self._changed_counts += active._changed_counts
        return np.minimum(active._changed_counts, active.sizes)
