"""The Boundary tab: sliders for an SVM's hyperparameters, and its decision boundary."""

from dataclasses import replace
from functools import partial
from itertools import islice

from nicegui import ui

from widemargin.explorer import elements
from widemargin.explorer.boundary import LOG10_RANGES, BoundaryPlot, from_log10
from widemargin.explorer.commands import format_value
from widemargin.explorer.elements import Box, Button, Card, Hint
from widemargin.explorer.form import KERNELS
from widemargin.explorer.session import Session
from widemargin.explorer.widgets import PlotView, coalesce_calls
from widemargin.report.lazy_figure import LazyFigure

_PARAMETER_HINTS = {
    "C": "A higher C means less regularization and a narrower margin.",
    "gamma": "A higher gamma bends the boundary more sharply.",
    "degree": "The highest power of the inputs.",
    "epsilon": "The tube's half-width, in standard deviations of the target.",
}
_AXIS_LABELS = {"x_axis": "X axis", "y_axis": "Y axis"}
_DEGREE_RANGE = (2, 6)
_MAX_AXIS_OPTIONS = 2000
_FIGURE_INCHES = (9.0, 5.4)


class _BoundaryView:
    def __init__(self, session: Session, axis_names: list[str]) -> None:
        self._session, self._state, self._table = session, session.boundary, session.table
        self._plot = BoundaryPlot(self._table)
        self._schedule_plot = coalesce_calls(self._draw_plot)
        self._state.adapt_to_table(self._table)
        # On wide data, the plot may have chosen axes that are not in `axis_names`.
        self._axis_names = list(dict.fromkeys(axis_names + self._state.get_axes(has_classes=True)))
        self._slider_boxes: dict[str, Box] = {}
        self._axis_selects: list[ui.select] = []
        with Box("sidebar-layout"):
            with Box("stack"):
                with Card("SVM"):
                    self._add_parameter_controls()
                with Card("Axes"):
                    self._add_axis_controls()
            with Card():
                self._metric_box = Box("stack")
                self._view = PlotView(session, "fill-width")
        self._handle_change()

    def _add_parameter_controls(self) -> None:
        toggle = ui.toggle(list(KERNELS))
        toggle.bind_value(self._state, "kernel").on_value_change(self._handle_change)
        for name, hint in _PARAMETER_HINTS.items():
            is_log = name in LOG10_RANGES
            low, high = LOG10_RANGES.get(name, _DEGREE_RANGE)
            with Box("slider-field") as self._slider_boxes[name]:
                ui.label(name).classes("name")
                label = ui.label().classes("name")
                slider = ui.slider(min=low, max=high, step=0.1 if is_log else 1)
                slider.props(f"aria-label={name}").bind_value(self._state, name)
                Hint(hint)
            format_label = (lambda exponent: f"{from_log10(exponent):,g}") if is_log else str
            label.bind_text_from(slider.on_value_change(self._handle_change), "value", format_label)
        Button("Use these in Train", "arrow_forward", self._copy_to_train_tab)

    def _add_axis_controls(self) -> None:
        has_classes = self._table.has_classes
        for name in _AXIS_LABELS if has_classes else ["x_axis"]:
            select = elements.add_column_select(self._axis_names, _AXIS_LABELS[name])
            select.bind_value(self._state, name).on_value_change(self._handle_axis_change)
            self._axis_selects.append(select)
        if self._table.data.matrix is None and len(self._axis_names) > len(self._axis_selects):
            noun = "these columns" if has_classes else "this column"
            checkbox = ui.checkbox(f"Learn from {noun} alone")
            checkbox.bind_value(self._state, "uses_axes_only").on_value_change(self._handle_change)
            Hint("Otherwise the model is trained on every input, and this is a slice of it.")

    def _handle_axis_change(self) -> None:
        if [select.value for select in self._axis_selects if select.value] != self._plot.axis_names:
            self._handle_change()

    def _handle_change(self) -> None:
        parameters = self._state.get_parameters(self._table.has_classes)
        for name, box in self._slider_boxes.items():
            box.set_visibility(name in parameters)
        self._schedule_plot()

    async def _draw_plot(self) -> None:
        state = replace(self._state)  # A copy, because the controls can change during the fit.
        parameters = state.get_parameters(self._table.has_classes)
        title = "SVM with " + ", ".join(f"{name} = {value}" for name, value in parameters.items())
        if state.uses_axes_only:
            title += ", from the axes alone"
        figure = LazyFigure("boundary", title, partial(self._plot.draw, state))
        is_shown = await self._view.show_image(title, partial(figure.to_data_url, _FIGURE_INCHES))
        if self._metric_box.is_deleted:
            return
        with self._metric_box.clear():
            elements.add_metrics(self._plot.metrics)
            elements.add_notes(self._plot.notes)
        # Store the plot's automatic choices, so that moving a slider does not change them.
        if is_shown and not any(select.value for select in self._axis_selects):
            self._state.slice_point = self._plot.slice_point
            for select, name in zip(self._axis_selects, self._plot.axis_names, strict=False):
                select.set_options(list(dict.fromkeys([*self._axis_names, name])), value=name)

    def _copy_to_train_tab(self) -> None:
        """Set every option that the plotted model depends on, and open Train in this window."""
        form = self._session.form
        for name, value in self._state.get_parameters(self._table.has_classes).items():
            form.parameters[name] = format_value(value)
        form.model, form.scale = "svm", ""
        form.tune = form.is_balanced = False
        ui.context.client.storage["tabs"].set_value("Train")
        self._session.select_inputs(self._state.select_inputs(self._table).selection)


def add_boundary_tab(session: Session) -> None:
    def build_view() -> None:
        if names := list(islice(session.table.iter_axis_names(), _MAX_AXIS_OPTIONS)):
            _BoundaryView(session, names)
        else:
            text = "A boundary needs a numeric, date or categorical input, and there is none."
            elements.add_placeholder("tune", text)

    elements.rebuild_on(session.columns_changed, build_view)
