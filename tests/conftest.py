import gc
import logging
import os
import signal
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

pytest.register_assert_rewrite("kernel_cases", "oracle")

# Deadlines are disabled because a test's first example may trigger JIT compilation.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws literals from the imported source files. That would make the examples depend
# on which tests a worker has run before, and it parses every module.
assert hasattr(providers, "_get_local_constants")
providers._get_local_constants = lambda: providers._local_constants

# Test workers share the cores, so idle threads must not spin and Dask must not profile itself.
os.environ |= {
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "OMP_WAIT_POLICY": "passive",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}

# A shell starts background jobs with SIGINT ignored, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(items):
    """Run the Dask tests last, so that the cluster is not running during the other tests."""
    items.sort(key=lambda item: "scheduler" in item.fixturenames)
    gc.freeze()  # Full collections would otherwise traverse every imported library.


@pytest.fixture(scope="session")
def scheduler():
    """A loopback Dask cluster of two single-threaded workers, which restart if killed."""
    from distributed import LocalCluster

    options = {"host": "127.0.0.1", "silence_logs": logging.CRITICAL}
    options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with patch.dict(os.environ):  # Dask's Nanny sets OMP_NUM_THREADS in this process.
        local_cluster = LocalCluster(
            n_workers=2, threads_per_worker=1, memory_limit="2GB", **options
        )
    with local_cluster:
        yield local_cluster


@pytest.fixture
def cluster(scheduler):
    """A default Client for one test. The scheduler's address is `cluster.scheduler.address`."""
    from distributed import Client

    with patch.dict(os.environ), Client(scheduler) as client:
        client.wait_for_workers(2, timeout=120)
        yield client
