"""Hill climbing on a logarithmic grid of hyperparameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

type Point = tuple[int, ...]  # An exponent for each axis.

_MAX_MOVES = 6


class ParameterAxis(NamedTuple):
    """A parameter that takes the values `unit * 2**exponent`, for exponents within `limits`."""

    name: str
    unit: float
    initial_exponents: tuple[int, ...]
    limits: tuple[int, int]


def to_parameters(axes: Sequence[ParameterAxis], point: Point, digits: int) -> dict[str, float]:
    """Return the parameter values at `point`, rounded to `digits` significant digits."""
    return {
        axis.name: float(f"{axis.unit * 2.0**exponent:.{digits}g}")
        for axis, exponent in zip(axes, point, strict=True)
    }


def _is_within_limits(axes: Sequence[ParameterAxis], point: Point) -> bool:
    pairs = zip(axes, point, strict=True)
    return all(axis.limits[0] <= exponent <= axis.limits[1] for axis, exponent in pairs)


def climb(
    axes: Sequence[ParameterAxis],
    start: Point,
    moves: Sequence[Point],
    evaluate: Callable[[list[Point]], None],
    select_next: Callable[[Point], Point | None],
) -> None:
    """Evaluate the neighbors of `start`, move to a better point and repeat.

    `moves` are the offsets of a point's neighbors. `select_next(current)` returns the point to move
    to, or None to stop.
    """
    current = start
    for _ in range(_MAX_MOVES):
        neighbors = [tuple(map(sum, zip(current, move, strict=True))) for move in moves]
        evaluate([point for point in neighbors if _is_within_limits(axes, point)])
        next_point = select_next(current)
        if next_point is None:
            return
        current = next_point
