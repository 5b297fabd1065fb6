"""Connect to a Dask cluster, and fail early with the cause if that is impossible."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from widemargin import __version__
from widemargin.core.extras import require_extra

if TYPE_CHECKING:
    from distributed import Client

_CONNECT_TIMEOUT_SECONDS = 5
_WORKER_TIMEOUT_SECONDS = 10


def _create_client(address: str) -> Client:
    from distributed import Client

    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_SECONDS)
    except OSError as error:
        remedy = "give the address that `dask scheduler` prints, such as tcp://10.0.0.1:8786"
        raise ConnectionError(f"no Dask scheduler answers at {address!r}; {remedy}") from error
    except (ValueError, TypeError) as error:
        problem = f"--cluster takes an address such as tcp://10.0.0.1:8786, not {address!r}"
        raise ValueError(f"{problem} ({error})") from error


def _check_workers(client: Client, address: str) -> None:
    """Require at least one worker, and this release of widemargin on every worker."""

    # A nested function is pickled by value, so it also runs on a worker without widemargin.
    def get_version() -> str | None:
        from importlib import import_module, util

        return import_module("widemargin").__version__ if util.find_spec("widemargin") else None

    try:
        client.wait_for_workers(1, timeout=_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        remedy = f"start one with: dask worker {address}"
        raise ConnectionError(f"the scheduler at {address} has no workers; {remedy}") from None
    for worker, worker_version in client.run(get_version).items():
        if worker_version != __version__:
            status = f"has widemargin {worker_version}" if worker_version else "lacks widemargin"
            remedy = f"install {__version__} on every one"
            raise ImportError(f"the worker at {worker} {status}; {remedy}")


def _should_log(record: logging.LogRecord) -> bool:
    """Filter out the traceback that Dask logs for each pending result after Ctrl-C."""
    return not record.exc_info or type(record.exc_info[1]).__name__ != "AllExit"


@contextmanager
def connect_cluster(address: str) -> Iterator[int]:
    """Run Dask's tasks on the scheduler at `address`, and yield its total thread count."""
    require_extra("dask", "--cluster", "dask", "distributed")
    import dask

    logging.getLogger("asyncio").addFilter(_should_log)
    # A Client that fails to connect would otherwise remain Dask's default scheduler.
    restore_scheduler = dask.config.set(scheduler=dask.config.get("scheduler", None))
    with restore_scheduler, _create_client(address) as client, warnings.catch_warnings():
        # Models are embedded in the tasks so that they survive the loss of a worker.
        warnings.filterwarnings("ignore", "Sending large graph")
        _check_workers(client, address)
        yield sum(client.nthreads().values())
