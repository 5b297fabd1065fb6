"""Refit an SVM at interactive speed, and draw its decision boundary on fixed axes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from widemargin import plot
from widemargin.core.sampling import sample_stratified
from widemargin.explorer.form import get_parameter_names
from widemargin.explorer.table import Table
from widemargin.io.dataset import Dataset
from widemargin.plot.model_adapter import adapt_model
from widemargin.plot.slices import FixedValues, Slice
from widemargin.report.layout import format_number
from widemargin.workbench.commands.train import fit_problem
from widemargin.workbench.datasets.concatenation import take_rows
from widemargin.workbench.problem import Problem, build_problem
from widemargin.workbench.progress import ignore_progress
from widemargin.workbench.settings import Settings

LOG10_RANGES = {"C": (-2, 4), "gamma": (-4, 2), "epsilon": (-2, 0.3)}
_MAX_SAMPLE_ROWS = 1000
_MAX_FIT_SECONDS = 2.0


def from_log10(exponent: float) -> float:
    """Return 10 to the power `exponent`, rounded to two significant digits."""
    return float(f"{10**exponent:.2g}")


@dataclass
class BoundaryState:
    """The controls' values, with C, gamma and epsilon as log10. The plot picks an axis of None."""

    kernel: str = "rbf"
    C: float = 0.0
    gamma: float | None = None
    epsilon: float = -1.0
    degree: int = 3
    x_axis: str | None = None
    y_axis: str | None = None
    slice_point: FixedValues = None  # The other columns' values, once the plot has chosen them.
    uses_axes_only: bool = False  # Whether the model is trained on the plotted columns alone.

    def adapt_to_table(self, table: Table) -> None:
        if not all(map(table.has_axis, self.get_axes(has_classes=True))):
            self.x_axis = self.y_axis = self.slice_point = None
        if self.gamma is None:  # Approximately gamma="scale" for standardized columns.
            input_count = max(len(table.inputs) + len(table.data.matrix_columns), 1)
            self.gamma = max(round(-math.log10(input_count), 1), LOG10_RANGES["gamma"][0])

    def get_axes(self, has_classes: bool) -> list[str]:
        names = [self.x_axis, self.y_axis] if has_classes else [self.x_axis]
        return list(dict.fromkeys(filter(None, names)))

    def select_inputs(self, table: Table) -> Table:
        """Return `table` with the inputs of the plotted model."""
        axes = self.get_axes(table.has_classes)
        is_restricted = self.uses_axes_only and axes and table.data.matrix is None
        return table.restrict_inputs(axes) if is_restricted else table

    def get_parameters(self, has_classes: bool) -> dict[str, Any]:
        values = {n: getattr(self, n) for n in get_parameter_names("svm", self.kernel, has_classes)}
        return {n: from_log10(value) if n in LOG10_RANGES else value for n, value in values.items()}


class BoundaryPlot:
    """The SVM's plot. The public attributes describe the last call of `draw`."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._sample_cache: tuple[dict[str, Any], Problem, Dataset] | None = None
        self._layout_cache: tuple[object, Axes] | None = None
        self.slice_point: FixedValues = None
        self.axis_names: list[str] = []
        self.metrics: dict[str, str] = {}
        self.notes: list[str] = []

    def _get_sample(self, options: dict[str, Any]) -> tuple[Problem, Dataset]:
        if self._sample_cache is None or self._sample_cache[0] != options:
            full = build_problem(
                self._table.data, Settings.from_options(options | {"model": "svm"})
            )
            problem = full.take(sample_stratified(full.y, _MAX_SAMPLE_ROWS, 0, min_class_rows=5))
            self._sample_cache = options, problem, take_rows(full.data, problem.rows)
        return self._sample_cache[1:]

    def _reuse_layout(self, ax: Axes) -> None:
        """Skip the layout if its inputs are unchanged: it is slow, and makes the axes jitter."""
        key = self.axis_names, ax.get_title(), ax.get_ylim()
        if self._layout_cache is not None and self._layout_cache[0] == key:
            ax.figure.figure.set_layout_engine(None)
            ax.set_position(self._layout_cache[1].get_position())
        self._layout_cache = key, ax

    def draw(self, state: BoundaryState, ax: Axes) -> None:
        self.metrics, self.notes = {}, []
        has_classes = self._table.has_classes
        axes = state.get_axes(has_classes)
        problem, data = self._get_sample(state.select_inputs(self._table).options)
        parameters = state.get_parameters(has_classes) | {"max_time": _MAX_FIT_SECONDS}
        problem = replace(problem, settings=replace(problem.settings, parameters=parameters))
        training = fit_problem(problem, ignore_progress, with_effects=False)
        model = training.model
        if has_classes:
            plot.decision_regions(model, data, columns=axes or None, at=state.slice_point, ax=ax)
        else:
            plot.tube(model, data, column=axes[0] if axes else None, ax=ax)
        adapter, axis_count = adapt_model(model), 2 if has_classes else 1
        plane = Slice.create(adapter, adapter.split_view(data, None)[0], axis_count, None, None, ax)
        self.axis_names, self.slice_point = [scale.name for scale in plane.scales], plane.at
        if isinstance(plane.at, int):  # An index into the sample means nothing to the user.
            replace(plane, row_name="a borderline row").annotate_axes(ax)
        self._reuse_layout(ax)

        predictions = model.predict_transformed(model.features.encode(problem.cells))
        self.metrics["Support vectors"] = f"{len(model.estimator.support_):,} of {len(problem):,}"
        if has_classes:
            accuracy = np.average(predictions == problem.y, weights=problem.weights)
            self.metrics["Training accuracy"] = f"{accuracy:.1%}"
        else:
            mse = np.average((predictions - problem.y) ** 2, weights=problem.weights)
            self.metrics["Training RMSE"] = format_number(math.sqrt(mse))
        if len(self._table.data) > _MAX_SAMPLE_ROWS:
            self.notes.append(f"For speed, it is trained on a sample of {len(problem):,} rows.")
        if training.certificate and not training.certificate.converged:
            self.notes.append(f"This fit did not converge within {_MAX_FIT_SECONDS:g} s.")
