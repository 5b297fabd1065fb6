"""The Data tab's column list, and the plots of its inputs or its selected column."""

from functools import partial

from nicegui import events, ui

from widemargin import plot
from widemargin.explorer import elements
from widemargin.explorer.elements import MAX_PREVIEW_COLUMNS, MAX_PREVIEW_ROWS, Box, Card, Hint
from widemargin.explorer.session import Session
from widemargin.explorer.table import Table
from widemargin.explorer.widgets import ErrorLabel, PlotView, coalesce_calls
from widemargin.report.layout import format_number, truncate_text
from widemargin.report.lazy_figure import LazyFigure
from widemargin.report.summaries import format_column_values
from widemargin.workbench import Column

_PAGE_SIZE = 12
_HEADERS = ("Column", "Type", "Use", "Missing", "Distinct", "Values")
_PLOTS = {"Histograms": plot.histograms, "Scatter matrix": plot.scatter_matrix}
# QTable's own checkboxes cannot be disabled by row, and its rows cannot take keyboard focus.
_SLOTS = {
    "header-selection": """<q-checkbox dense aria-label="Use every input"
        :model-value="props.cols[0].selected"
        @update:model-value="$parent.$emit('toggleAll')" />""",
    "body-selection": """<q-checkbox dense :aria-label="'Use ' + props.row.c0"
        :model-value="props.selected" :disable="props.row.locked"
        @update:model-value="value => $parent.$emit('toggle', props.row.id, value)" />""",
    "body-cell-c0": """<td><button type="button" class="link">{{ props.value }}</button></td>""",
}


def _format_role(table: Table, column: Column) -> str:
    if column.role == "target":
        return "target"
    if table.is_input(column):
        return "input"
    return "excluded" if column.role == "input" else f"excluded: {column.role}"


class ColumnList:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._selected_name: str | None = None
        self._schedule_plot = coalesce_calls(self._draw_plot)
        with Card("Columns"):
            self._add_grid()
        with Card() as self._plot_card:
            with Box("toolbar"):
                self._tabs = elements.add_tabs([*_PLOTS, "First rows"], "Histograms")
                self._tabs.on_value_change(self._schedule_plot)
                self._type_controls = Box("toolbar align-right")
            self._error = ErrorLabel(session)
            self._plot = PlotView(session, "multi-panel")
            self._plot.bind_visibility_from(self._tabs, "value", lambda name: name in _PLOTS)
            with Box().bind_visibility_from(self._tabs, "value", value="First rows"):
                elements.rebuild_on(session.columns_changed, self._add_preview)
        session.columns_changed.connect(self._grid, self._update_all)
        self._update_all()

    @property
    def _table(self) -> Table:
        return self._session.table

    def _add_preview(self) -> None:
        elements.add_preview(self._table.get_preview(MAX_PREVIEW_ROWS + 1, MAX_PREVIEW_COLUMNS + 1))

    def _add_grid(self) -> None:
        is_paginated = len(self._table.description.columns) > _PAGE_SIZE
        with Box("toolbar"):
            Hint("Uncheck a column to exclude it. Click one to plot it alone.")
            self._search = ui.input("Find a column", on_change=self._update_rows)
            self._search.props("clearable").classes("align-right").set_visibility(is_paginated)
        pagination = _PAGE_SIZE if is_paginated else None
        self._grid = elements.add_table(_HEADERS, [], selection="multiple", pagination=pagination)
        for name, template in _SLOTS.items():
            self._grid.add_slot(name, template)
        self._grid.classes("column-list").on("row-click", self._handle_row_click, [[], ["id"], []])
        self._grid.on("toggle", self._toggle_input).on("toggleAll", self._toggle_all_inputs)

    def _find_columns(self) -> dict[int, Column]:
        """Return the columns that match the search field, by index."""
        query, columns = (self._search.value or "").casefold(), self._table.description.columns
        return {i: column for i, column in enumerate(columns) if query in column.name.casefold()}

    def _find_default_inputs(self) -> list[Column]:
        columns = self._find_columns().values()
        return [c for c in columns if c.role == "input" and self._table.can_select(c)]

    def _update_rows(self) -> None:
        table, rows = self._table, []
        for index, column in self._find_columns().items():
            cells = [truncate_text(column.name, 48), column.type, _format_role(table, column)]
            cells += [
                f"{column.missing:,}",
                format_number(column.distinct),
                format_column_values(column),
            ]
            rows.append(
                elements.create_row(index, cells) | {"locked": not table.can_select(column)}
            )
        self._grid.rows = rows
        self._grid.selected = [row for row in rows if row["c2"] in ("input", "target")]
        states = {table.is_input(column) for column in self._find_default_inputs()}
        self._grid.columns[0]["selected"] = None if len(states) > 1 else all(states)

    def _update_all(self) -> None:
        self._update_rows()
        self._update_type_controls()
        self._schedule_plot()

    def _toggle_input(self, event: events.GenericEventArguments) -> None:
        index, is_input = event.args
        self._session.select_inputs({self._table.description.columns[index].name: is_input})

    def _toggle_all_inputs(self) -> None:
        """Check the default inputs, or uncheck all listed columns, including identifiers."""
        inputs = self._find_default_inputs()
        if all(map(self._table.is_input, inputs)):
            selection = {c.name: False for c in self._find_columns().values() if c.role != "target"}
        else:
            selection = {column.name: True for column in inputs}
        self._session.select_inputs(selection)

    def _handle_row_click(self, event: events.GenericEventArguments) -> None:
        column = self._table.description.columns[event.args[1]["id"]]
        is_deselected = column.name == self._selected_name or column.distinct is None
        self._select_column(None if is_deselected else column.name)
        card = f"getHtmlElement({self._plot_card.id})"
        ui.run_javascript(f"{card}.scrollIntoView({{block: 'nearest'}})")

    def _select_column(self, name: str | None) -> None:
        self._selected_name = name
        self._tabs.set_value("Histograms")
        self._update_type_controls()
        self._schedule_plot()

    def _update_type_controls(self) -> None:
        async def set_type(event: events.ValueChangeEventArguments) -> None:
            with self._error.catch_errors():
                await self._session.revise_table({column.name: event.value})

        table = self._table
        with self._type_controls.clear():
            matches = [c for c in table.description.columns if c.name == self._selected_name]
            if not matches:
                return
            column = matches[0]
            if column.name in table.data.table and table.can_select(column):
                current = table.types.get(column.name, "")
                options = {"": "As inferred", "categorical": "Categories", "text": "Free text"}
                if current == "use" or table.data.table[column.name].dtype.kind in "iuf":
                    options["use"] = "Numbers"
                select = ui.select(options, label=f"Treat {truncate_text(column.name, 20)} as")
                select.classes("type-select").set_value(current).on_value_change(set_type)
            ui.button("All columns", on_click=lambda: self._select_column(None)).props("flat")

    async def _draw_plot(self) -> None:
        title, name = self._tabs.value, self._selected_name
        if title in _PLOTS:
            columns = [name] if name and title == "Histograms" else None
            draw = partial(self._table.draw, _PLOTS[title], columns)
            await self._plot.show_image(title, LazyFigure(title, title, draw).to_data_url)
