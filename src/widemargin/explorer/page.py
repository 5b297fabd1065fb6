"""The page's header and its four tabs."""

from importlib.resources import files

from nicegui import ui

from widemargin.explorer.boundary_tab import add_boundary_tab
from widemargin.explorer.data_tab import add_data_tab, add_welcome_card
from widemargin.explorer.elements import Box, rebuild_on
from widemargin.explorer.predict_tab import PredictTab
from widemargin.explorer.session import Session
from widemargin.explorer.train_tab import add_train_tab
from widemargin.plot.palette import COLORS
from widemargin.report.layout import truncate_text

TITLE = "widemargin Explorer"
ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 32 32">'
    '<rect width="32" height="32" rx="7" fill="white"/>'
    '<path d="M5 27L27 5" stroke="#12304a" stroke-width="3" stroke-linecap="round"/>'
    f'<circle cx="9" cy="9" r="4.5" fill="{COLORS[0]}"/>'
    f'<circle cx="23" cy="23" r="4.5" fill="{COLORS[1]}"/></svg>'
)
_TABS = {
    "Data": ("table_chart", add_data_tab),
    "Train": ("model_training", add_train_tab),
    "Boundary": ("tune", add_boundary_tab),
    "Predict": ("online_prediction", PredictTab),
}


def _add_file_summary(session: Session) -> None:
    if session.has_table:
        data = session.table.data
        ui.label(truncate_text(session.table.file.path.name, 48)).classes("name")
        ui.label(f"{len(data):,} rows, {len(data.names):,} columns")


def build_page(session: Session) -> None:
    def build_tab() -> None:
        """Build only the selected tab, so that hidden plots cost nothing."""
        with body.clear():
            if session.has_table or tabs.value == "Predict":
                _TABS[tabs.value][1](session)
            else:
                add_welcome_card(session)

    def show_new_table() -> None:
        if tabs.value != "Predict":  # That tab does not depend on the open table.
            build_tab()

    ui.colors(primary=COLORS[0], negative="#b3261e")
    ui.add_css(files(__package__).joinpath("page.css").read_text("utf-8"))
    with ui.header():
        with Box("brand"):
            ui.html(ICON, sanitize=False)
            ui.label(TITLE)
        with ui.tabs().props("inline-label") as tabs:
            for name, (icon, _) in _TABS.items():
                ui.tab(name, icon=icon)
        rebuild_on(session.table_changed, _add_file_summary, session, classes="file-summary")
    body = Box()
    ui.context.client.storage["tabs"] = tabs.set_value(session.tab)
    tabs.bind_value_to(session, "tab").on_value_change(build_tab)  # A reload restores the tab.
    tabs.on("update:model-value", js_handler="() => window.scrollTo(0, 0)")
    session.table_changed.connect(body, show_new_table)
    build_tab()
