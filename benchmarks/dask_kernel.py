"""A kernel SVM on all of flights: in this process, and on one and two one-thread Dask workers.

python benchmarks/dask_kernel.py [ROWS]
"""

from __future__ import annotations

import pickle
import sys
import time
from collections import Counter
from typing import Any
from unittest.mock import patch

import benchdata
import dask.array as da
from distributed import Client
from harness import measure_best_time, print_environment, print_header, print_row, print_target
from kernel import compute_scale_gamma

from widemargin import SVC
from widemargin.kernel.distributed_decomposition import DistributedDecomposition

_REPEATS = 2


def measure_fit(model: SVC, X: Any, y: Any) -> tuple[float, Counter[str]]:
    """The seconds, and what the rounds cost: bytes each way, and the time spent waiting."""
    costs: Counter[str] = Counter()
    exchange = DistributedDecomposition._exchange

    def count_exchange(self: DistributedDecomposition, update: Any, *args: Any) -> Any:
        start_time = time.perf_counter()
        subproblem = exchange(self, update, *args)
        costs["waiting"] += time.perf_counter() - start_time
        candidates = subproblem.X, subproblem.positions, subproblem.gradient
        costs.update(rounds=1, out=len(pickle.dumps(update)), back=len(pickle.dumps(candidates)))
        return subproblem

    with patch.object(DistributedDecomposition, "_exchange", count_exchange):
        return measure_best_time(lambda: model.fit(X, y), 1), costs


def main() -> None:
    print_environment()
    X, y, _, _ = benchdata.load("flights")
    n_rows = int(sys.argv[1]) if sys.argv[1:] else len(y)
    X, y, model = X[:n_rows], y[:n_rows], SVC(gamma=compute_scale_gamma(X))
    print_header("Where", "Fit, s", "Objective", "Rounds", "In rounds, s", "MB out", "MB back")
    model.fit(X[::50], y[::50])
    seconds = {0: min(measure_best_time(lambda: model.fit(X, y), 1) for _ in range(_REPEATS))}
    print_row("In process", seconds[0], f"{model.certificate_.objective:.2f}", *[""] * 4)
    for n_workers in (1, 2):
        with Client(
            n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ):
            blocks = da.from_array(X, chunks=(20_000, -1)).persist()
            model.fit(blocks[::50], y[::50])
            fits = (measure_fit(model, blocks, y) for _ in range(_REPEATS))
            seconds[n_workers], costs = min(fits, key=lambda fit: fit[0])
        assert model.certificate_.converged
        print_row(
            f"Workers: {n_workers}", seconds[n_workers], f"{model.certificate_.objective:.2f}",
            costs["rounds"], costs["waiting"], costs["out"] / 1e6, costs["back"] / 1e6,
        )  # fmt: skip
    print()
    print_target("Two workers against one", seconds[1] / seconds[2], minimum=1.5)
    print_target("Two workers' time over the in-process time", seconds[2] / seconds[0], maximum=1.5)


if __name__ == "__main__":
    main()
