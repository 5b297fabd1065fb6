"""Evaluate the KKT conditions, and select working sets and active sets from them.

Each variable has a right and a left derivative, which is infinite where a bound blocks the step.
At the optimum, no left derivative in a group exceeds any right derivative in that group, and the
value rho between them determines the intercept.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from widemargin.backends.cpu.smo import get_subgradient_offsets
from widemargin.backends.decomposition import KKTState as KKTState
from widemargin.backends.protocols import Problems
from widemargin.core.arrays import Array, get_segment_sizes
from widemargin.runtime.jit import jit, jit_inline

_RANDOM_FACTOR_COUNT = 2**14  # A power of two, for a fast modulo.


@jit_inline
def _get_variable_range(problems: Problems, p: int) -> range:
    return range(np.uint64(problems.offsets[p]), np.uint64(problems.offsets[p + 1]))


@jit
def _fill_kkt_state(problems: Problems, beta: Array, gradient: Array, out: KKTState) -> None:
    for p in range(len(out.gaps)):
        gap = -np.inf
        epsilon = problems.epsilon[p]
        for group in range(problems.n_groups):
            min_right, max_left = np.inf, -np.inf
            free_count, free_sum = 0, 0.0
            for v in _get_variable_range(problems, p):
                if problems.groups[v] == group:
                    up, down = get_subgradient_offsets(
                        beta[v], problems.lower[v], problems.upper[v], epsilon
                    )
                    right, left = gradient[v] + up, gradient[v] + down
                    out.right_derivatives[v], out.left_derivatives[v] = right, left
                    # These comparisons ignore the NaN entries that a timeout leaves.
                    min_right = right if right < min_right else min_right
                    max_left = left if left > max_left else max_left
                    free_count += right == left
                    free_sum += right if right == left else 0.0
            gap = max_left - min_right if max_left - min_right > gap else gap
            if free_count:
                out.rho[p, group] = free_sum / free_count
            elif min_right == np.inf:
                out.rho[p, group] = max_left if max_left > -np.inf else 0.0
            else:
                out.rho[p, group] = (min_right + max_left) / 2 if max_left > -np.inf else min_right
            out.min_right[p, group], out.max_left[p, group] = min_right, max_left
            out.free_counts[p, group] = free_count
        out.gaps[p] = gap


def compute_kkt_state(problems: Problems, beta: Array, gradient: Array) -> KKTState:
    problem_count = len(problems.epsilon)
    per_group = np.empty((4, problem_count, problems.n_groups))
    state = KKTState(np.empty(len(beta)), np.empty(len(beta)), np.empty(problem_count), *per_group)
    _fill_kkt_state(problems, beta, gradient, state)
    return state


def broadcast_to_variables(problems: Problems, values: Array) -> Array:
    """Expand `values`, of shape (problems, groups), to one entry per variable."""
    sizes = get_segment_sizes(problems.offsets)
    first_group = values[:, 0].repeat(sizes)
    if problems.n_groups == 1:
        return first_group
    return np.where(problems.groups, values[:, 1].repeat(sizes), first_group)


@jit
def _fill_active_mask(problems: Problems, state: KKTState, margins: Array, out: Array) -> None:
    for p in range(len(margins)):
        for v in _get_variable_range(problems, p):
            rho = state.rho[p, problems.groups[v]]
            may_increase = state.right_derivatives[v] < rho + margins[p]
            out[v] = may_increase | (state.left_derivatives[v] > rho - margins[p])


def find_active_variables(problems: Problems, state: KKTState, margins: Array) -> Array:
    """Return the mask of variables that violate rho, or are within `margins` of violating it."""
    is_active = np.empty(len(problems.rows), bool)
    _fill_active_mask(problems, state, margins, is_active)
    return is_active


@jit_inline
def _replace_heap_root(keys: Array, indices: Array, size: int, key: float, index: int) -> None:
    """Replace the root of a max-heap, which holds the `size` smallest keys seen so far."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        if child + 1 < size:
            child += keys[child + 1] > keys[child]
        if keys[child] <= key:
            break
        keys[node], indices[node] = keys[child], indices[child]
        node = child
    keys[node], indices[node] = key, index


@jit
def _fill_working_set_mask(
    problems: Problems,
    state: KKTState,
    new_counts: Array,
    kept_counts: Array,
    last_selected: Array,
    round_number: int,
    random_factors: Array,
    is_selected: Array,
    keys: Array,
    indices: Array,
) -> None:
    direction_count = 2 * problems.n_groups
    shift = np.uint64(round_number * 40503)
    rights, lefts = state.right_derivatives, state.left_derivatives
    for p in range(len(new_counts)):
        # One scan for each group and direction (LIBSVM's I_up and I_low), then the free variables.
        for scan in range(direction_count + 1 if new_counts[p] else 0):
            size = new_counts[p] // direction_count if scan < direction_count else kept_counts[p]
            for k in range(size):
                keys[k], indices[k] = np.inf, -1
            if scan < direction_count:
                group = scan >> 1
                sign = -1.0 if scan & 1 else 1.0
                derivatives = lefts if scan & 1 else rights
                extreme = (state.max_left if scan & 1 else state.min_right)[p, group]
                rho = state.rho[p, group]
                threshold = np.inf
                for v in _get_variable_range(problems, p):
                    factor = random_factors[(v + shift) % np.uint64(_RANDOM_FACTOR_COUNT)]
                    key = sign * (derivatives[v] - rho)
                    key *= factor if (key < 0) & (rights[v] != lefts[v]) else 1.0
                    key = -1e200 * factor if (derivatives[v] == extreme) & (key < np.inf) else key
                    if key < threshold and problems.groups[v] == group:
                        _replace_heap_root(keys, indices, size, key, np.int64(v))
                        threshold = keys[0]
            elif size:
                for v in _get_variable_range(problems, p):
                    key = np.float64(-last_selected[v])
                    if rights[v] == lefts[v] and not is_selected[v] and key < keys[0]:
                        _replace_heap_root(keys, indices, size, key, np.int64(v))
            for k in range(size):
                if indices[k] >= 0:
                    is_selected[indices[k]] = True
                    if scan < direction_count:
                        last_selected[indices[k]] = round_number


@cache
def _get_random_factors() -> Array:
    return np.random.default_rng(0).uniform(1e-6, 1, _RANDOM_FACTOR_COUNT) ** -2


def select_working_sets(
    problems: Problems,
    state: KKTState,
    new_counts: Array,
    kept_counts: Array,
    last_selected: Array,
    round_number: int,
) -> Array:
    """Return a mask of `new_counts` violators and the `kept_counts` most recent free variables.

    The largest violators are highly correlated: updating a few of them satisfies the rest, so the
    round makes little progress. Violators at a bound are therefore sampled, with a probability that
    increases with their violation. The maximal violating pair is always included.
    """
    is_selected = np.zeros(len(last_selected), bool)
    heap_size = max(new_counts.max(), kept_counts.max())
    heap = np.empty(heap_size), np.empty(heap_size, np.int64)
    selection = new_counts, kept_counts, last_selected, round_number, _get_random_factors()
    _fill_working_set_mask(problems, state, *selection, is_selected, *heap)
    return is_selected
