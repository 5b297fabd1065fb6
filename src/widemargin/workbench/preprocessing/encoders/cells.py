"""Parsed columns, before any fitting."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from widemargin.core.arrays import Array


class Cells(NamedTuple):
    """`values` has an entry for each row, which may be an index into `names`."""

    values: Any
    names: Sequence[str] = ()
    is_declared: bool = False

    def take(self, rows: Array | slice) -> Cells:
        return self._replace(values=self.values[rows])
