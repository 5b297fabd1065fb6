"""Load the training data as a Problem, in this process or on a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager

from widemargin.workbench.datasets.loading import Source, load_training_data
from widemargin.workbench.distributed.connection import connect_cluster
from widemargin.workbench.preprocessing.identifiers import find_group_columns
from widemargin.workbench.problem import Problem, build_problem
from widemargin.workbench.settings import Settings
from widemargin.workbench.validation.splitter_selection import choose_splitter


@contextmanager
def open_problem(source: Source, settings: Settings) -> Iterator[Problem]:
    """Yield the problem with its splitter. A cluster holds the rows until the block exits."""
    if settings.cluster is None:
        problem = build_problem(load_training_data(source, settings), settings)
        identifiers = find_group_columns(problem.data, settings, problem.target.name)
        yield choose_splitter(problem, identifiers)
        return
    with connect_cluster(settings.cluster):
        from widemargin.workbench.distributed.problem import build_sharded_problem  # It needs Dask.

        yield build_sharded_problem(source, settings)
