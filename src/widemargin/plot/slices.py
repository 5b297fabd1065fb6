"""A slice of the input space: one or two columns vary, and the others are fixed."""

import textwrap
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.text import Text

from widemargin.core.arrays import Array
from widemargin.plot import style
from widemargin.plot.column_selection import select_by_permutation
from widemargin.plot.model_adapter import EstimatorAdapter
from widemargin.plot.scales import Limits, Scale
from widemargin.plot.table_view import TableView, is_numeric

_MAX_BATCH_CELLS = 2**22
_MAX_TITLE_COLUMNS = 4

# The values of some fixed columns, or the index of a row that supplies all of them.
type FixedValues = Mapping[Any, Any] | int | None
# The slice that each Axes shows. The key is its title, because `ax.clear()` replaces that.
_SLICES_BY_TITLE: WeakKeyDictionary[Text, tuple[list[str], FixedValues]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Slice:
    """The `columns` of `view` vary along `scales`; the others take their values in `fixed_row`."""

    view: TableView
    columns: list[int]
    scales: list[Scale]
    fixed_row: TableView
    at: FixedValues
    row_name: str = ""  # Replaces the row index `at` in the title.

    @classmethod
    def create(
        cls,
        adapter: EstimatorAdapter,
        view: TableView,
        axis_count: int,
        columns: Sequence[Hashable] | None,
        at: FixedValues,
        ax: Axes | None = None,
    ) -> Slice:
        """Create a slice. `columns` and `at` default to those that `ax` already shows."""
        if ax is not None and ax.title in _SLICES_BY_TITLE:
            current_columns, current_at = _SLICES_BY_TITLE[ax.title]
            columns = current_columns if columns is None else columns
            at = current_at if at is None else at
        fixed = {}
        if isinstance(at, Mapping):
            fixed = {view.find_column(column): value for column, value in at.items()}
        if columns is None:
            indices = select_by_permutation(adapter, view, axis_count, set(fixed))
        else:
            indices = view.find_columns(columns)
        if len(set(indices)) != len(indices) or not 1 <= len(indices) <= axis_count:
            raise ValueError(f"Give {axis_count} different columns to draw, not {columns!r}.")
        for index, value in fixed.items():
            _check_fixed_value(view, index, value, is_axis=index in indices)
        scales = [Scale.from_axis_values(view.get_column(j), view.get_name(j)) for j in indices]
        if at is None or isinstance(at, Mapping):
            row = view.compute_typical_row().replace_columns({j: [fixed[j]] for j in fixed})
        elif isinstance(at, int | np.integer) and 0 <= at < len(view):
            row = view.take_rows([at])
        else:
            raise ValueError(
                f"at must map columns to values, or be a row from 0 to {len(view) - 1}, not {at!r}."
            )
        return cls(view, indices, scales, row, at)

    def evaluate(self, predict: Callable[[Any], Any], *coordinates: Array) -> Array:
        """Return `predict` at each point, with one array of `coordinates` per axis."""
        pairs = zip(self.scales, coordinates, strict=False)
        points = np.column_stack([scale.snap_to_categories(values) for scale, values in pairs])
        inverse: slice | Array = slice(None)
        if any(scale.is_categorical for scale in self.scales):  # Skip the duplicate points.
            inverse, unique_keys = pd.factorize(points[:, 0] + 1j * points[:, -1])
            points = np.c_[unique_keys.real, unique_keys.imag][:, : len(self.scales)]
        cell_count = len(points) * (self.fixed_row.table.size + self.fixed_row.matrix.size)
        outputs = []
        for batch in np.array_split(points, 1 + cell_count // _MAX_BATCH_CELLS):
            axes = zip(self.columns, self.scales, batch.T, strict=True)
            columns = {index: scale.to_values(values) for index, scale, values in axes}
            rows = self.fixed_row.take_rows(np.zeros(len(batch), int)).replace_columns(columns)
            outputs.append(predict(rows.data))
        return np.concatenate(outputs)[inverse]

    def set_up_axes(self, ax: Axes, row_indices: Array | None = None) -> list[Limits]:
        """Label the axes, fit any unset limits to the given rows, and return the limits."""
        limits = [ax.get_xlim(), ax.get_ylim()][: len(self.scales)]
        is_autoscaled = ax.get_autoscalex_on(), ax.get_autoscaley_on()
        for dimension, scale in enumerate(self.scales):
            if is_autoscaled[dimension]:
                limits[dimension] = scale.compute_inlier_limits(row_indices)
            scale.label_axis(ax, dimension)
            (ax.set_xlim, ax.set_ylim)[dimension](limits[dimension])
        return limits

    def annotate_axes(self, ax: Axes) -> None:
        """Put the fixed values in the title, and record the slice for later plots on `ax`."""
        _SLICES_BY_TITLE[ax.title] = [scale.name for scale in self.scales], self.at
        fixed_count = self.view.column_count - len(self.columns)
        if not fixed_count:
            return
        listed = self.view.find_columns(list(self.at)) if isinstance(self.at, Mapping) else []
        if fixed_count <= _MAX_TITLE_COLUMNS:
            listed = [j for j in range(self.view.column_count) if j not in self.columns]
        parts = [self._format_fixed_value(index) for index in listed]
        if fixed_count > len(listed):
            source = "the median"
            if isinstance(self.at, int | np.integer):
                source = f"{self.row_name or f'row {self.at:,}'}'s values"
            elif not all(map(is_numeric, self.fixed_row.table.dtypes)):
                source = "the median or mode"
            parts.append(f"{source} of {fixed_count - len(listed):,} other columns")
        width = max(int(style.get_size_in_points(ax)[0] / 6), 30)
        # No-break spaces keep a name and its value on one line, if they fit.
        parts = [part.replace(" ", "\xa0") if len(part) < width else part for part in parts]
        title = textwrap.fill("Slice at " + ", ".join(parts), width, break_on_hyphens=False)
        style.set_title(ax, title.replace("\xa0", " "))

    def _format_fixed_value(self, index: int) -> str:
        column = self.fixed_row.get_column(index)
        value = column.iloc[0]
        if pd.isna(value):
            text = "missing"
        elif isinstance(value, pd.Timestamp):
            text = str(value.floor("s")).removesuffix(" 00:00:00")
        elif is_numeric(column):
            text = style.format_number(value)
        else:
            text = style.format_label(value, 24) or "no text"
        return f"{style.format_label(self.view.get_name(index), 24)} = {text}"


def _check_fixed_value(view: TableView, index: int, value: Any, *, is_axis: bool) -> None:
    name, column = view.get_name(index), view.get_column(index)
    if is_axis:
        raise ValueError(f"Column {name!r} is an axis, so it cannot be fixed at {value!r} too.")
    if pd.isna(value):
        return
    if is_numeric(column) and not isinstance(value, int | float | np.number):
        raise ValueError(f"Column {name!r} is numeric, so it cannot be fixed at {value!r}.")
    if isinstance(column.dtype, pd.CategoricalDtype) and value not in column.cat.categories:
        known = ", ".join(style.format_unique_labels(column.cat.categories[:12]))
        raise ValueError(f"Column {name!r} has no category {value!r}. It has {known}.")
