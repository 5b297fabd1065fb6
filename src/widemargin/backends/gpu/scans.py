"""Triton kernels for the KKT state, working set selection, and copies to and from working sets.

`offsets` delimits each problem's variables. A pass over all variables has `partition_count`
programs per problem. Floating-point sums have a fixed order, so that results are reproducible.
"""

from __future__ import annotations

import triton
import triton.language as tl

from widemargin.backends.gpu import report
from widemargin.backends.gpu.smo import INFINITY, compute_derivative_offsets

BLOCK_SIZE = tl.constexpr(512)
MAX_PARTITION_COUNT = tl.constexpr(256)
PARTIAL_SIZE = tl.constexpr(8)  # Four reductions for each of two groups.
# The candidate lists of a problem: right and left violators of each group, then these two.
_FREE_LIST = tl.constexpr(4)
_DISCARD_LIST = tl.constexpr(5)
LIST_COUNT = tl.constexpr(6)


@triton.jit
def _get_partition(
    offsets: tl.tensor, partition_count: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this program's problem, the start of its first block, and the problem's end."""
    problem = tl.program_id(0) // partition_count
    start = tl.load(offsets + problem) + tl.program_id(0) % partition_count * BLOCK_SIZE
    return problem, start, tl.load(offsets + problem + 1)


@triton.jit
def _load_derivatives(
    indices: tl.tensor,
    mask: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    gradient: tl.tensor,
    epsilon: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the right and left derivatives. They are infinite outside the mask."""
    right, left = compute_derivative_offsets(
        tl.load(beta + indices, mask, 0.0),
        tl.load(lower + indices, mask, 0.0),
        tl.load(upper + indices, mask, 0.0),
        epsilon,
    )
    values = tl.load(gradient + indices, mask, 0.0)
    return values + right, values + left


@triton.jit(do_not_specialize=["partition_count"])
def reduce_derivatives(
    offsets: tl.tensor,
    epsilons: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    gradient: tl.tensor,
    groups: tl.tensor,
    reports: tl.tensor,
    partition_count: tl.tensor,
    partials: tl.tensor,
) -> None:
    """Write each partition's extreme derivatives, and the sum and count of the free ones."""
    problem, start, stop = _get_partition(offsets, partition_count)
    epsilon, group_ids = tl.load(epsilons + problem), tl.arange(0, 2)
    min_right = tl.full((2, BLOCK_SIZE), INFINITY, tl.float64)
    max_left = tl.full((2, BLOCK_SIZE), -INFINITY, tl.float64)
    free_sum = tl.full((2, BLOCK_SIZE), 0.0, tl.float64)
    free_count = tl.full((2, BLOCK_SIZE), 0.0, tl.float64)
    while start < stop:
        indices = start + tl.arange(0, BLOCK_SIZE)[None, :]
        right, left = _load_derivatives(
            indices, indices < stop, beta, lower, upper, gradient, epsilon
        )
        is_member = tl.load(groups + indices, indices < stop, 0) == group_ids[:, None]
        # A NaN gradient, which a time limit can leave, fails every comparison and is ignored.
        min_right = tl.where(is_member & (right < min_right), right, min_right)
        max_left = tl.where(is_member & (left > max_left), left, max_left)
        is_free = is_member & (right == left)
        free_sum += tl.where(is_free, right, 0.0)
        free_count += is_free.to(tl.float64)
        start += partition_count * BLOCK_SIZE
    partials += tl.program_id(0).to(tl.int64) * PARTIAL_SIZE + group_ids
    tl.store(partials, tl.min(min_right, 1))
    tl.store(partials + 2, tl.max(max_left, 1))
    tl.store(partials + 4, tl.sum(free_sum, 1))
    tl.store(partials + 6, tl.sum(free_count, 1))
    if tl.program_id(0) % partition_count == 0:
        tl.store(reports + problem * report.COLUMN_COUNT + report.ACTIVE_COUNT, 0.0)


@triton.jit(do_not_specialize=["partition_count"])
def compute_kkt_state(
    offsets: tl.tensor,
    epsilons: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    gradient: tl.tensor,
    groups: tl.tensor,
    reports: tl.tensor,
    partition_count: tl.tensor,
    partials: tl.tensor,
    is_active: tl.tensor,
    ACTIVE_MARGIN: tl.constexpr,
) -> None:
    """Report the KKT state from `partials`, and mark the variables that shrinking would keep."""
    problem, start, stop = _get_partition(offsets, partition_count)
    partitions, group_ids = tl.arange(0, MAX_PARTITION_COUNT)[:, None], tl.arange(0, 2)
    partials += (problem.to(tl.int64) * partition_count + partitions) * PARTIAL_SIZE + group_ids[
        None, :
    ]
    is_partition = partitions < partition_count
    min_right = tl.min(tl.load(partials, is_partition, INFINITY), 0)
    max_left = tl.max(tl.load(partials + 2, is_partition, -INFINITY), 0)
    free_sum = tl.sum(tl.load(partials + 4, is_partition, 0.0), 0)
    free_count = tl.sum(tl.load(partials + 6, is_partition, 0.0), 0)
    low = tl.where(min_right < INFINITY, min_right, tl.where(max_left > -INFINITY, max_left, 0.0))
    midpoint = tl.where(max_left > -INFINITY, (low + max_left) / 2, low)
    rho_by_group = tl.where(free_count > 0, free_sum / free_count, midpoint)
    max_violation = tl.max(max_left - min_right, 0)
    reports += problem * report.COLUMN_COUNT
    if tl.program_id(0) % partition_count == 0:
        tl.store(reports + report.MIN_RIGHT_DERIVATIVE + group_ids, min_right)
        tl.store(reports + report.MAX_LEFT_DERIVATIVE + group_ids, max_left)
        tl.store(reports + report.RHO + group_ids, rho_by_group)
        tl.store(reports + report.FREE_COUNT + group_ids, free_count)
        tl.store(reports + report.MAX_VIOLATION, max_violation)

    first_rho = tl.sum(tl.where(group_ids == 0, rho_by_group, 0.0), 0)
    second_rho = tl.sum(tl.where(group_ids == 1, rho_by_group, 0.0), 0)
    epsilon, margin = tl.load(epsilons + problem), max_violation * ACTIVE_MARGIN
    active_counts = tl.full((BLOCK_SIZE,), 0, tl.int32)
    while start < stop:
        indices = start + tl.arange(0, BLOCK_SIZE)
        right, left = _load_derivatives(
            indices, indices < stop, beta, lower, upper, gradient, epsilon
        )
        is_first = tl.load(groups + indices, indices < stop, 0) == 0
        rho = tl.where(is_first, first_rho, second_rho)
        is_near = (right < rho + margin) | (left > rho - margin)
        tl.store(is_active + indices, is_near, indices < stop)
        active_counts += is_near.to(tl.int32)
        start += partition_count * BLOCK_SIZE
    # Sums of integers are exact, so their order does not matter.
    tl.atomic_add(reports + report.ACTIVE_COUNT, tl.sum(active_counts, 0).to(tl.float64))


@triton.jit(do_not_specialize=["partition_count", "round_number", "variable_count"])
def compute_sort_keys(
    offsets: tl.tensor,
    epsilons: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    gradient: tl.tensor,
    groups: tl.tensor,
    reports: tl.tensor,
    partition_count: tl.tensor,
    last_selected: tl.tensor,
    round_number: tl.tensor,
    variable_count: tl.tensor,
    keys: tl.tensor,
) -> None:
    """Write two sort keys per variable: one as a violator, and one as a free variable.

    A key is 2^32 * its list + an int32 priority, so one sort ranks every list of every problem.
    """
    problem, start, stop = _get_partition(offsets, partition_count)
    epsilon, first_list = tl.load(epsilons + problem), problem.to(tl.int64) * LIST_COUNT
    reports += problem * report.COLUMN_COUNT
    max_violation = tl.load(reports + report.MAX_VIOLATION)
    while start < stop:
        indices = start + tl.arange(0, BLOCK_SIZE)
        mask = indices < stop
        right, left = _load_derivatives(indices, mask, beta, lower, upper, gradient, epsilon)
        group = tl.load(groups + indices, mask, 0).to(tl.int32)
        rho = tl.load(reports + report.RHO + group)
        is_min_right = right == tl.load(reports + report.MIN_RIGHT_DERIVATIVE + group)
        is_max_left = left == tl.load(reports + report.MAX_LEFT_DERIVATIVE + group)
        is_min_right &= right < INFINITY
        is_max_left &= left > -INFINITY
        is_right = is_min_right | (~is_max_left & (right - rho <= rho - left))
        slack = tl.where(is_right, right - rho, rho - left)

        uniform = tl.maximum(tl.rand(round_number, indices.to(tl.int32)), 1e-6)
        random_weight = 1.0 / (uniform * uniform)
        priority = (slack / max_violation).to(tl.float32)
        priority *= tl.where((slack < 0) & (right != left), random_weight, 1.0)
        priority = tl.where(is_min_right | is_max_left, -1e20 * random_weight, priority)
        priority_bits = priority.to(tl.int32, bitcast=True)
        priority_bits ^= (priority_bits >> 31) & 0x7FFFFFFF  # Order the bits as the floats.
        violator_list = tl.where(
            slack < INFINITY, 2 * group + tl.where(is_right, 0, 1), _DISCARD_LIST
        )
        tl.store(keys + indices, ((first_list + violator_list) << 32) + priority_bits, mask)
        free_list = tl.where(right == left, _FREE_LIST, _DISCARD_LIST)
        free_keys = ((first_list + free_list) << 32) - tl.load(last_selected + indices, mask, 0)
        tl.store(keys + variable_count + indices, free_keys, mask)
        start += partition_count * BLOCK_SIZE


@triton.jit(do_not_specialize=["round_number", "variable_count", "group_count"])
def select_working_sets(
    offsets: tl.tensor,
    list_offsets: tl.tensor,
    ranking: tl.tensor,
    last_selected: tl.tensor,
    round_number: tl.tensor,
    variable_count: tl.tensor,
    group_count: tl.tensor,
    new_counts: tl.tensor,
    capacities: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    reports: tl.tensor,
) -> None:
    """Write each working set's `positions` and its count: violators first, then free variables.

    `ranking` is the argsort of the keys. A `new_counts` entry of zero selects the first
    `capacities` variables, which is the whole problem or nothing.
    """
    problem, lanes = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    new_count, capacity = tl.load(new_counts + problem), tl.load(capacities + problem)
    positions += tl.load(starts + problem)
    list_offsets += problem * LIST_COUNT
    count = capacity * 0
    if new_count == 0:
        first = tl.load(offsets + problem)
        while count < capacity:
            tl.store(positions + count + lanes, first + count + lanes, count + lanes < capacity)
            count = tl.minimum(count + BLOCK_SIZE, capacity)
    else:
        list_index = problem * 0
        while list_index < 2 * group_count:
            start = tl.load(list_offsets + list_index)
            stop = tl.load(list_offsets + list_index + 1)
            stop = tl.minimum(stop, start + new_count // (2 * group_count))
            while start < stop:
                mask = start + lanes < stop
                variables = tl.load(ranking + start + lanes, mask, 0)
                tl.store(positions + count + lanes, variables, mask)
                tl.store(last_selected + variables, round_number, mask)
                count += tl.minimum(stop - start, BLOCK_SIZE)
                start += BLOCK_SIZE
            list_index += 1
        tl.debug_barrier()  # `last_selected` now identifies the violators.
        start, stop = tl.load(list_offsets + _FREE_LIST), tl.load(list_offsets + _FREE_LIST + 1)
        limit = count + capacity - new_count
        while (start < stop) & (count < limit):
            mask = start + lanes < stop
            variables = tl.load(ranking + start + lanes, mask, 0) - variable_count
            mask &= tl.load(last_selected + variables, mask, 0) != round_number
            slots = count + tl.cumsum(mask.to(tl.int32), 0) - 1
            tl.store(positions + slots, variables, mask & (slots < limit))
            count = tl.minimum(count + tl.sum(mask.to(tl.int32), 0), limit)
            start += BLOCK_SIZE
    tl.store(counts + problem, count)
    totals = reports + problem * report.COLUMN_COUNT + report.CHANGED_COUNT + tl.arange(0, 4)
    tl.store(totals, 0.0)


@triton.jit(do_not_specialize=["partition_count"])
def gather_working_sets(
    rows: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    gradient: tl.tensor,
    groups: tl.tensor,
    reports: tl.tensor,
    partition_count: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    working_rows: tl.tensor,
    working_beta: tl.tensor,
    working_lower: tl.tensor,
    working_upper: tl.tensor,
    working_gradient: tl.tensor,
    working_groups: tl.tensor,
) -> None:
    """Copy the variables at `positions`. The gradient is centered, to limit float32 errors."""
    problem = tl.program_id(0) // partition_count
    slots = tl.program_id(0) % partition_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = slots < tl.load(counts + problem)
    slots += tl.load(starts + problem)
    variables = tl.load(positions + slots, mask, 0)
    group = tl.load(groups + variables, mask, 0)
    rho = tl.load(reports + problem * report.COLUMN_COUNT + report.RHO + group.to(tl.int32))
    tl.store(working_rows + slots, tl.load(rows + variables, mask), mask)
    tl.store(working_beta + slots, tl.load(beta + variables, mask), mask)
    tl.store(working_lower + slots, tl.load(lower + variables, mask), mask)
    tl.store(working_upper + slots, tl.load(upper + variables, mask), mask)
    tl.store(working_gradient + slots, tl.load(gradient + variables, mask) - rho, mask)
    tl.store(working_groups + slots, group, mask)


@triton.jit
def commit_changes(
    epsilons: tl.tensor,
    rows: tl.tensor,
    beta: tl.tensor,
    lower: tl.tensor,
    upper: tl.tensor,
    magnitudes: tl.tensor,
    reports: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    positions: tl.tensor,
    new_beta: tl.tensor,
    changed_counts: tl.tensor,
    changed_rows: tl.tensor,
    changes: tl.tensor,
    path_lengths: tl.tensor,
) -> None:
    """Write `new_beta` to `positions`, list the nonzero changes, and add them to the report."""
    problem, lanes = tl.program_id(0), tl.arange(0, BLOCK_SIZE)
    epsilon, first = tl.load(epsilons + problem), tl.load(starts + problem)
    start, stop, changed_count = first, first + tl.load(counts + problem), first * 0
    released, free = tl.full((BLOCK_SIZE,), 0, tl.int32), tl.full((BLOCK_SIZE,), 0, tl.int32)
    squares = tl.full((BLOCK_SIZE,), 0.0, tl.float64)
    max_magnitudes = tl.full((BLOCK_SIZE,), 0.0, tl.float64)
    while start < stop:
        mask = start + lanes < stop
        variables = tl.load(positions + start + lanes, mask, 0)
        old = tl.load(beta + variables, mask, 0.0)
        new = tl.load(new_beta + start + lanes, mask, 0.0)
        low, high = tl.load(lower + variables, mask, 0.0), tl.load(upper + variables, mask, 0.0)
        is_changed, change = new != old, new - old
        row = tl.load(rows + variables, is_changed, 0)
        magnitude = tl.load(magnitudes + row, is_changed, 0.0)
        path_length = tl.load(path_lengths + variables, is_changed, 0.0) + tl.abs(change)
        slots = first + changed_count + tl.cumsum(is_changed.to(tl.int32), 0) - 1
        tl.debug_barrier()  # Every thread has read the old values.
        tl.store(changed_rows + slots, row, is_changed)
        tl.store(changes + slots, change, is_changed)
        tl.store(beta + variables, new, is_changed)
        tl.store(path_lengths + variables, path_length, is_changed)

        changed_count += tl.sum(is_changed.to(tl.int32), 0)
        right, left = compute_derivative_offsets(old, low, high, epsilon)
        released += (is_changed & (right != left)).to(tl.int32)
        right, left = compute_derivative_offsets(new, low, high, epsilon)
        free += (right == left).to(tl.int32)
        squares += (change * magnitude) * (change * magnitude)
        max_magnitudes = tl.maximum(max_magnitudes, magnitude)
        start += BLOCK_SIZE
    tl.store(changed_counts + problem, changed_count)
    reports += problem * report.COLUMN_COUNT
    tl.store(reports + report.WORKING_FREE_COUNT, tl.sum(free, 0).to(tl.float64))
    # Only this program writes the row, so the atomics have a fixed order.
    tl.atomic_add(reports + report.CHANGED_COUNT, changed_count.to(tl.float64))
    tl.atomic_add(reports + report.RELEASED_COUNT, tl.sum(released, 0).to(tl.float64))
    tl.atomic_add(reports + report.SQUARED_CHANGE, tl.sum(squares, 0))
    tl.atomic_max(reports + report.MAX_MAGNITUDE, tl.max(max_magnitudes, 0))
