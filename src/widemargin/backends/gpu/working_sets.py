"""One round's working sets on the GPU: SMO in one launch, and Newton steps where SMO is slow."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from widemargin.backends.common import newton, schedule
from widemargin.backends.decomposition import RoundPlan
from widemargin.backends.gpu import smo
from widemargin.backends.gpu.device import ALIGNMENT
from widemargin.backends.gpu.evaluators import BlockLayout, Evaluator
from widemargin.backends.gpu.lists import DeviceLists
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array, compute_offsets, round_up
from widemargin.runtime.thread_pool import limit_blas_threads, run_tasks

# For each precision: the working set sizes that SMO is compiled for, and their warp counts.
# The largest size fills the register file of one multiprocessor.
WARP_COUNTS = {
    torch.float32: {512: 4, 1024: 4, 2048: 8, 4096: 8, 8192: 16},
    torch.float64: {512: 4, 2048: 8, 4096: 16},
}


class VariableColumns(NamedTuple):
    """One entry per variable. `rows` is int64, `groups` is uint8, and the others are float64."""

    rows: Tensor
    beta: Tensor
    lower: Tensor
    upper: Tensor
    gradient: Tensor
    groups: Tensor


def _group_blocks(areas: Array, capacity: int) -> list[slice]:
    """Partition the blocks into the fewest consecutive groups that each fit in `capacity`."""
    ends, boundaries = areas.cumsum(), [0]
    while (first := boundaries[-1]) < len(areas):
        limit = ends[first] - areas[first] + capacity
        boundaries.append(max(int(ends.searchsorted(limit, "right")), first + 1))
    return [slice(*pair) for pair in pairwise(boundaries) if areas[slice(*pair)].any()]


class WorkingSets:
    """Buffers for sets of up to `capacities` variables, which the caller selects and gathers.

    A set that one SMO launch leaves unfinished gets a Newton step and another launch.
    """

    def __init__(
        self,
        evaluator: Evaluator,
        block_capacity: int,
        capacities: Array,
        plan: RoundPlan,
        group_count: int,
    ) -> None:
        self._evaluator, self._gpu, self._group_count = evaluator, evaluator.gpu, group_count
        gpu, widths = self._gpu, round_up(capacities, ALIGNMENT)
        self._areas, offsets = capacities * widths, compute_offsets(capacities)
        self._launches = _group_blocks(self._areas, block_capacity)
        block_starts = np.zeros(len(capacities), np.int64)
        for problems in self._launches:
            block_starts[problems] = compute_offsets(self._areas[problems])[:-1]
        self._step_ns = 1000 + int(widths.max()) * evaluator.dtype.itemsize / 30
        self._steps_per_launch = np.minimum(
            schedule.SMO_STEPS_PER_VARIABLE * widths, int(schedule.ROUND_BUDGET_NS / self._step_ns)
        )
        self._max_steps = plan.max_steps
        self._spent_ns = self._smo_ns_since_newton = 0.0

        step_limits = np.minimum(self._steps_per_launch, plan.max_steps)
        arrays = plan.new_counts, capacities, offsets[:-1], step_limits, block_starts, widths
        *tensors, counts, self._tolerances = gpu.upload(
            *(np.asarray(array, np.int64) for array in arrays),
            np.zeros(len(capacities), np.int64),
            np.asarray(plan.tolerance, np.float64),
        )
        self.new_counts, self.capacities, starts, self._step_limits, *device_layout = tensors
        self._layout = BlockLayout(block_starts, widths, *device_layout)

        size = round_up(int(offsets[-1]), ALIGNMENT)
        self.positions, rows = gpu.zeros(2, size, dtype=torch.int64).unbind()
        self._floats = gpu.zeros(4, size)
        self.columns = VariableColumns._make(
            [rows, *self._floats, gpu.zeros(size, dtype=torch.uint8)]
        )
        self.rows = DeviceLists(rows, starts, counts, offsets)

    def run_smo(self, epsilons: Tensor, reports: Tensor) -> None:
        """Update `columns.beta`."""
        gpu, dtype = self._gpu, self._evaluator.dtype

        def launch_smo(problems: slice) -> None:
            rows, area = self.rows.slice_lists(problems), int(self._areas[problems].sum())
            # Power-of-two sizes let PyTorch's allocator reuse the buffer in each round.
            grams = gpu.empty(1 << (area - 1).bit_length(), dtype=dtype)
            grams[:area].zero_()
            self._evaluator.fill(rows, None, grams, self._layout.slice_blocks(problems))
            size = min(size for size in WARP_COUNTS[dtype] if size >= rows.capacities.max())
            problem_count = problems.stop - problems.start
            codes = gpu.empty(problem_count, 2 * self._group_count, size, dtype=torch.float16)
            gpu.launch(
                smo.solve_working_sets, problem_count,
                problems.start, grams, self._layout.device_starts, self._layout.device_widths,
                self.rows.starts, self.rows.counts, self._step_limits, self._tolerances,
                epsilons, *self.columns[1:], codes, reports,
                ROUNDOFF=torch.finfo(dtype).eps / 2, GROUP_COUNT=self._group_count, SIZE=size,
                num_warps=WARP_COUNTS[dtype][size],
            )  # fmt: skip

        # `run_tasks` checks between launches for an interrupt in another thread.
        run_tasks(launch_smo, self._launches, 1)

    def plan_next_launch(
        self, is_unfinished: Array, last_steps: Array, total_steps: Array
    ) -> Array:
        """Return which unfinished sets have steps and time left for another SMO launch."""
        self._spent_ns += last_steps.max() * self._step_ns
        self._smo_ns_since_newton += last_steps.max() * self._step_ns
        remaining_steps = self._max_steps - total_steps
        can_continue = (
            is_unfinished & (remaining_steps > 0) & (self._spent_ns < schedule.ROUND_BUDGET_NS)
        )
        if can_continue.any():
            step_limits = np.where(
                can_continue, np.minimum(self._steps_per_launch, remaining_steps), 0
            )
            (self._step_limits,) = self._gpu.upload(step_limits)
        return can_continue

    def run_newton(self, free_counts: Array, epsilons: Array) -> bool:
        """Update `columns.beta` on the free variables. Return whether any set was attempted.

        The host solves the sets sequentially, whereas SMO solves them in parallel. They therefore
        share one budget: twice the time spent in SMO since the last Newton step.
        """
        cost_ns = 0.0
        budget_ns = schedule.compute_newton_budget(self._spent_ns)
        for problem in np.flatnonzero(free_counts).tolist():
            if schedule.is_newton_worthwhile(
                free_counts[problem], self._smo_ns_since_newton, cost_ns
            ):
                span = slice(*self.rows.offsets[problem : problem + 2].tolist())
                cost_ns += self._refine(
                    span, int(free_counts[problem]), epsilons[problem], budget_ns
                )
        if cost_ns:
            self._spent_ns, self._smo_ns_since_newton = self._spent_ns + cost_ns, 0.0
        return cost_ns > 0

    def _refine(self, span: slice, free_count: int, epsilon: float, budget_ns: float) -> float:
        """Refine one set's free variables on the host. Return the cost in nanoseconds."""
        rows, beta, lower, upper, _, groups = (column[span] for column in self.columns)
        is_free = (beta > lower) & (beta < upper)
        if epsilon:
            is_free &= beta != 0
        free = torch.nonzero_static(is_free, size=free_count).view(-1)
        gram, floats, free_groups = self._gpu.download_all(
            self._evaluator.compute_block(rows[free])[:, :free_count],
            self._floats[:, span][:, free],
            groups[free],
        )
        free_beta, free_lower, free_upper, gradient = floats
        problem = Problems(
            np.array([0, free_count]), np.arange(free_count), gradient, free_lower, free_upper,
            free_groups, np.array([epsilon]), self._group_count,
        )  # fmt: skip
        with limit_blas_threads():
            cost_ns = newton.refine_free_variables(problem, gram, free_beta, gradient, budget_ns)
        beta.index_copy_(0, free, self._gpu.upload(free_beta)[0])
        return cost_ns
