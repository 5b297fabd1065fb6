"""The decomposition loop on the GPU: agreement with the host's scans, and transfer counts."""

from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets import make_features, make_labels, make_word_counts
from oracle import assert_optimal, compute_kernel_matrix

from widemargin import SVC
from widemargin.backends.common import newton
from widemargin.backends.decomposition import ACTIVE_MARGIN, RoundPlan
from widemargin.backends.gpu.backend import GpuBackend
from widemargin.backends.gpu.device import IS_INTERPRETED, Device
from widemargin.backends.gpu.variables import GpuVariables
from widemargin.backends.protocols import KernelFunction, Problems
from widemargin.core.arrays import Ragged, compute_offsets, reduce_segments
from widemargin.kernel.working_set_selection import compute_kkt_state, find_active_variables


def build_kernel(X, gamma=0.3):
    order = Ragged.from_single(np.arange(X.shape[0]))
    return GpuBackend(1).create_gram(KernelFunction("rbf", gamma), X, order, None, np.inf).exact


def make_problems(sizes, group_count, epsilon, row_count, seed=0):
    """Return rng problems, and an iterate with free, at-bound, zero and fixed variables."""
    rng, total = np.random.default_rng(seed), sum(sizes)
    upper = rng.choice([0.0, 1.0], total, p=[0.05, 0.95])
    beta = upper * rng.choice([-1, 0, 0.5, 1], total, p=[0.45, 0.05, 0.05, 0.45])
    groups = rng.integers(0, group_count, total, np.uint8)
    rows, gradient = rng.integers(0, row_count, total), rng.normal(size=total) - 5 * beta
    columns = rows, gradient.copy(), -upper, upper, groups, np.full(len(sizes), epsilon)
    return Problems(compute_offsets(np.array(sizes)), *columns, group_count), beta, gradient


@pytest.mark.parametrize(("group_count", "epsilon"), [(1, 0.0), (1, 0.2), (2, 0.0)])
def test_kkt_state_and_shrinking_match_the_host(group_count, epsilon, select_size):
    problems, beta, gradient = make_problems(
        [3, 0, select_size(1100, 300_000), 40], group_count, epsilon, 9
    )
    expected, is_running = (
        compute_kkt_state(problems, beta, gradient),
        np.array([True, False, True, False]),
    )
    with build_kernel(make_features(9)).hold_variables(
        problems, beta, gradient, Mock()
    ) as variables:
        state = variables.compute_state()
        assert variables.shrink(state, is_running, 0.0) is None
        active = variables.shrink(state, is_running, 1.0)
        active_gradient = active.download()[1]
    for actual_values, expected_values in zip(state[2:], expected[2:], strict=True):
        np.testing.assert_allclose(actual_values, expected_values, atol=1e-12)
    margins = np.where(is_running, ACTIVE_MARGIN * expected.gaps, -np.inf)
    np.testing.assert_array_equal(
        active_gradient, gradient[find_active_variables(problems, expected, margins)]
    )


@pytest.mark.parametrize("group_count", [1, 2])
def test_a_shrunk_round_updates_the_gradient_and_records_its_changes(group_count, select_size):
    X, tracker, size = make_features(50), Mock(), select_size(200, 5000)
    problems, beta, gradient = make_problems([size, 30, size], group_count, 0.1, 50)
    old_beta, is_running = beta.copy(), np.array([True, False, True])
    counts, max_steps = select_size(16, 1200) * is_running, np.full(3, select_size(4, 500))
    plan = RoundPlan(1, False, np.zeros(3, bool), counts, counts // 2, np.zeros(3), max_steps)
    kernel = build_kernel(X)
    with kernel.hold_variables(problems, beta, gradient, tracker) as variables:
        active = variables.shrink(state := variables.compute_state(), is_running, 1.0)
        result = active.run_round(state, plan)
        variables.unshrink(active)

    change, K = Ragged(beta - old_beta, problems.offsets), compute_kernel_matrix("rbf", X, X, 0.3)
    expected = [
        K[np.ix_(problems.variables.get_segment(p), problems.variables.get_segment(p))]
        @ change.get_segment(p)
        for p in range(3)
    ]
    np.testing.assert_allclose(gradient - problems.linear, np.concatenate(expected), atol=1e-10)
    assert ((beta >= problems.lower) & (beta <= problems.upper)).all()
    for group in range(group_count):
        sums = reduce_segments(np.add, change.values * (problems.groups == group), problems.offsets)
        np.testing.assert_allclose(sums, 0, atol=1e-10)
    moved_counts = [np.count_nonzero(change.get_segment(p)) for p in range(3)]
    assert result.moved_counts.tolist() == moved_counts and min(moved_counts[::2]) > 0
    _, path_lengths, update_counts = tracker.add_path.call_args.args
    np.testing.assert_array_equal(path_lengths, np.abs(change.values))
    assert update_counts.tolist() == moved_counts
    squares = (change.values * kernel.magnitudes[problems.rows]) ** 2
    np.testing.assert_allclose(
        tracker.add_noise.call_args.args[0], reduce_segments(np.add, squares, problems.offsets)
    )


def test_conjugate_steps_solve_a_small_quadratic_in_few_steps(monkeypatch):
    """With no active bound, SMO without conjugate steps needs about 870 steps here."""
    monkeypatch.setattr(newton, "estimate_startup_cost", lambda _: np.inf)
    X, size, one = make_features(8, 2), 8, np.ones(1, np.int64)
    bounds, linear = np.full(size, 1e9), np.random.default_rng(1).normal(size=size)
    columns = np.arange(size), linear, -bounds, bounds, np.zeros(size, np.uint8), np.zeros(1)
    problems = Problems(np.array([0, size]), *columns, 1)
    plan = RoundPlan(1, False, one > 0, 0 * one, 0 * one, np.full(1, 1e-6), 150 * one)
    with build_kernel(X).hold_variables(problems, np.zeros(size), linear, Mock()) as variables:
        variables.run_round(variables.compute_state(), plan)
        assert variables.compute_state().gaps[0] <= 1.01e-6


@pytest.fixture
def transfers(monkeypatch):
    """The method name and transfer totals of each call to `GpuVariables`."""
    records, totals = [], Counter()

    def count_calls(name, measure):
        method = getattr(Device, name)

        def count_call(gpu, *arrays):
            totals[name] += measure(arrays)
            if name == "synchronize" and not IS_INTERPRETED:
                return synchronize_unchecked(gpu, method)
            return method(gpu, *arrays)

        monkeypatch.setattr(Device, name, count_call)

    def synchronize_unchecked(gpu, synchronize):
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(0)
        synchronize(gpu)
        torch.cuda.set_sync_debug_mode(mode)

    def record_calls(name):
        method = getattr(GpuVariables, name)

        def record_call(variables, *arguments):
            totals.clear()
            if not IS_INTERPRETED:  # PyTorch then raises on any implicit synchronization.
                torch.cuda.set_sync_debug_mode("error")
            try:
                return method(variables, *arguments)
            finally:
                if not IS_INTERPRETED:
                    torch.cuda.set_sync_debug_mode(0)
                records.append((name, totals.copy()))

        monkeypatch.setattr(GpuVariables, name, record_call)

    count_calls("synchronize", lambda _: 1)
    for name in ("upload", "download_all"):
        count_calls(name, lambda arrays: sum(array.nbytes for array in arrays))
    for name in ("compute_state", "run_round", "shrink", "unshrink"):
        record_calls(name)
    return records


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize(
    ("storage", "cache_size"), [("dense", None), ("dense", 0.01), ("sparse", 0.01)]
)
def test_a_round_synchronizes_once_and_transfers_a_fixed_size(
    storage, cache_size, select_size, force_large_problem_path, transfers, monkeypatch
):
    monkeypatch.setattr("widemargin.kernel.decomposition._MAX_ACTIVE_FRACTION", 0.95)
    row_count = select_size(180, 6000) if storage == "dense" else select_size(20, 1500)
    X = make_features(row_count, 3) if storage == "dense" else make_word_counts(row_count)
    y = make_labels(X, noise=0.1)
    assert_optimal(SVC(cache_size=cache_size, device="cuda").fit(X, y), X, y)

    calls = Counter(name for name, _ in transfers)
    assert (calls["run_round"] > 1 and calls["unshrink"] > 0) or storage == "sparse"
    assert max(totals["synchronize"] for _, totals in transfers) == 1
    # Each pass and each call of `unshrink` adds one synchronization.
    pass_count = 2
    synchronization_count = sum(totals["synchronize"] for _, totals in transfers)
    assert synchronization_count <= calls["run_round"] + calls["unshrink"] + pass_count
    assert max(totals["upload"] + totals["download_all"] for _, totals in transfers) <= 1200
