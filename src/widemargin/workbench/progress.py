"""Progress callbacks."""

from collections.abc import Callable

# Takes the completed fraction and the name of the next step. It may raise to cancel the work.
type Progress = Callable[[float, str], None]


def ignore_progress(done: float, step: str) -> None:
    """Discard a progress update."""


def create_subtask_progress(
    progress: Progress, index: int, count: int, title: str = ""
) -> Progress:
    """Return the callback for subtask `index` of `count` equal subtasks."""
    return lambda done, step: progress(
        (index + done) / count, f"{title}: {step}" if title else step
    )
