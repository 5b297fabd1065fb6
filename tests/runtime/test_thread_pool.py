"""Thread counts and task execution."""

import pytest

from widemargin.runtime.thread_pool import get_thread_count, run_tasks


def test_default_thread_count_respects_the_limit_of_a_joblib_worker(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert get_thread_count(None) == 1 == get_thread_count(-1000)
    assert get_thread_count(-1) == get_thread_count(1000)


def test_a_task_error_reaches_the_caller_and_cancels_the_queued_tasks():
    results = []
    with pytest.raises(ZeroDivisionError):
        run_tasks(lambda task: results.append(1 / task), range(-3, 10**6), 2)
    assert len(results) < 10**6


def test_nested_calls_run_every_task_once():
    results = []
    run_tasks(lambda start: run_tasks(results.append, range(start, start + 10), 2), [0, 10, 20], 2)
    assert sorted(results) == list(range(30))
