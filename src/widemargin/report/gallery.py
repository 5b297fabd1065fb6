"""Selection of the plots that apply to a model, its data and its task."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import pandas as pd
from matplotlib.axes import Axes

from widemargin import plot
from widemargin.io.dataset import Dataset
from widemargin.plot.column_selection import is_plottable
from widemargin.plot.model_adapter import adapt_model
from widemargin.plot.table_view import TableView
from widemargin.report.lazy_figure import LazyFigure
from widemargin.report.plot_kinds import TITLES_AND_CAPTIONS
from widemargin.workbench import Classes, Comparison, Description, Evaluation, Model, Training
from widemargin.workbench.datasets.concatenation import take_rows
from widemargin.workbench.effects import get_linear_weights
from widemargin.workbench.preprocessing.encoders import Pixels, Words

type _Plots = dict[str, Callable[..., Axes]]

# A wider matrix is typically a bag of words, of which a single column is uninformative.
_MAX_MATRIX_COLUMNS = 1000
_MIN_PIXEL_COUNT = 8 * 8
_DISTRIBUTION_PLOTS: _Plots = {"histograms": plot.histograms, "scatter-matrix": plot.scatter_matrix}
SLICE_KINDS = ("regions", "tube")
COLUMN_KINDS = (*SLICE_KINDS, *_DISTRIBUTION_PLOTS)


@dataclass(frozen=True)
class Gallery:
    """The plots of `model` over `data`. `training` is given if `data` is the training set.

    The performance plots use `evaluation`, or else `data` unless that is the training set.
    """

    model: Model
    data: Dataset
    training: Training | None = None
    evaluation: Evaluation | None = None
    columns: Sequence[str] | None = None
    at: Mapping[str, object] | None = None

    def list_available(self) -> list[LazyFigure]:
        return _wrap_plots(
            self._get_column_plots() | self._get_performance_plots() | self._get_model_plots()
        )

    def list_defaults(self) -> list[LazyFigure]:
        """Return the available plots that are informative for this data."""
        if self._has_images:
            excluded: Sequence[str] = (*COLUMN_KINDS, "effects")
        else:
            excluded = _find_uninformative_kinds(self.data, self.model.columns)
        return [entry for entry in self.list_available() if entry.kind not in excluded]

    @property
    def _has_images(self) -> bool:
        """Whether the rows come from an image file, or have a square number of pixel columns."""
        if self.model.layout.image_shape:
            return True
        names, encoder = self.model.columns, self.model.features.encoders[0]
        is_square = len(encoder.columns) == len(names) == math.isqrt(len(names)) ** 2
        are_pixels = isinstance(encoder, Pixels) or all("pix" in name.lower() for name in names)
        return is_square and are_pixels and len(names) >= _MIN_PIXEL_COUNT

    @property
    def has_target(self) -> bool:
        name, table = self.model.target.name, self.data.table
        return name in self.data.names and (name not in table or table[name].notna().any())

    def _get_column_plots(self) -> _Plots:
        model, data, columns = self.model, self.data, self.columns
        if all(isinstance(encoder, Words) for encoder in model.features.encoders):
            return {}

        def draw_inputs(function: Callable[..., Axes], ax: Axes) -> Axes:
            return function(*adapt_model(model).split_data(data, None), columns=columns, ax=ax)

        plots: _Plots = {kind: partial(draw_inputs, f) for kind, f in _DISTRIBUTION_PLOTS.items()}
        if isinstance(model.target, Classes):
            regions = partial(plot.decision_regions, model, data, columns=columns, at=self.at)
            return plots | {"regions": regions}
        curve = plot.tube if self.has_target else plot.prediction_curve
        column = columns[0] if columns else None
        return plots | {"tube": partial(curve, model, data, column=column, at=self.at)}

    def _get_performance_plots(self) -> _Plots:
        if self.evaluation is None and (self.training or not self.has_target):
            return {}  # Scores on the training set would be optimistically biased.
        plots: _Plots = {}
        if not isinstance(self.model.target, Classes):
            plots["predicted"] = plot.predicted_against_actual
        else:
            plots["confusion"] = plot.confusion_matrix
            plots["roc"] = plot.roc_curve
            plots["precision-recall"] = plot.precision_recall_curve
            plots["calibration"] = plot.calibration_curve
            is_data_local = not self.training or self.training.settings.cluster is None
            if self._has_images and is_data_local:
                plots["misclassified"] = plot.misclassified
        arguments = (self.evaluation,) if self.evaluation else (self.model, self.data)
        return {kind: partial(function, *arguments) for kind, function in plots.items()}

    def _get_model_plots(self) -> _Plots:
        model, training = self.model, self.training
        plots: _Plots = {}
        is_linear = get_linear_weights(model) is not None
        if training and training.effects:
            plots["effects"] = partial(plot.largest_effects, training.effects)
        elif is_linear and not training:
            plots["effects"] = partial(plot.largest_effects, model, self.data)
        if self._has_images and (is_linear or hasattr(model.estimator, "coefs_")):
            plots["weights"] = partial(plot.weight_images, model)
        if len(getattr(model.estimator, "history_", {}).get("cost", ())) > 1:
            plots["cost"] = partial(plot.cost_curve, model.estimator.history_)
        if training and training.choice.candidates:
            params = pd.DataFrame(training.choice.cv_results_["params"])
            if searched := [name for name in params if params[name].nunique() > 1]:
                axes = dict(zip("xy", searched, strict=False))
                plots["search"] = partial(plot.search_map, training.choice, **axes)
        return plots


def _find_uninformative_kinds(data: Dataset, names: Sequence[str]) -> Sequence[str]:
    """Return the plot kinds for which `names` and the matrix have too few plottable columns."""
    view = TableView.from_data(data)
    plottable = (name for name in names if is_plottable(view, view.find_column(name)))
    axis_count = len(list(islice(plottable, 2)))
    if data.kind != "images" and len(data.matrix_columns) <= _MAX_MATRIX_COLUMNS:
        axis_count += len(data.matrix_columns)
    if axis_count == 0:
        return COLUMN_KINDS
    return ["scatter-matrix"] if axis_count == 1 else []


def _wrap_plots(plots: _Plots) -> list[LazyFigure]:
    return [
        LazyFigure(kind, title, plots[kind], caption)
        for kind, (title, caption) in TITLES_AND_CAPTIONS.items()
        if kind in plots
    ]


def _get_description_plots(description: Description) -> _Plots:
    unused = [c.name for c in description.columns if c.role in ("identifier", "group", "overflow")]
    data = replace(description.data, table=description.data.table.drop(columns=unused))
    target = description.target
    excluded = _find_uninformative_kinds(data, [name for name in data.table if name != target])
    return {
        k: partial(f, data, target) for k, f in _DISTRIBUTION_PLOTS.items() if k not in excluded
    }


def pictures_of(result: object) -> list[LazyFigure]:
    """Return the plots for an Evaluation, a Training, a Description or a Comparison's best model.

    Each plot is drawn only on demand. Other results have no plots.
    """
    if isinstance(result, Description):
        return _wrap_plots(_get_description_plots(result))
    if isinstance(result, Comparison):
        result = result.leading_evaluation
    evaluation = result if isinstance(result, Evaluation) else None
    training = evaluation.training if evaluation else result
    if not isinstance(training, Training):
        return []
    data = take_rows(training.data, training.rows)
    return Gallery(training.model, data, training, evaluation).list_defaults()
