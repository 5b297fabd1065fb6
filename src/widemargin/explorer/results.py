"""A run's report, plots and downloads, and the comparison of all runs."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from nicegui import background_tasks, ui

import widemargin
from widemargin import report
from widemargin.explorer import elements
from widemargin.explorer.elements import SINGLE_CLICK_HANDLER, Box, Button, Card, Heading, Hint
from widemargin.explorer.messages import translate_message
from widemargin.explorer.runs import Run, format_differences
from widemargin.explorer.session import Session
from widemargin.explorer.widgets import PlotView, add_command_line, add_shell_select, download_file
from widemargin.report.layout import escape_control_characters, truncate_text
from widemargin.report.lazy_figure import LazyFigure
from widemargin.workbench.formatting import format_count

# These have many small panels, which are unreadable at half the card's width.
_MULTI_PANEL_PLOTS = ("histograms", "scatter-matrix", "misclassified", "weights")
_MAX_CLASSES_AT_HALF_WIDTH = 8


def add_result_list(session: Session) -> None:
    if not session.runs and not session.removed_runs:
        return
    differences = format_differences(session.runs)
    with Card("Result list"):
        with ui.list().classes("run-list"):
            for run in reversed(session.runs):
                with ui.item(on_click=partial(session.select_run, run)) as item:
                    item.props["active"] = run is session.selected_run
                    with ui.item_section():
                        ui.label(f"{run.number}. {run.model_name}")
                        Hint(differences[run])
                    name, value = next(iter(run.format_metrics().items()))
                    with ui.item_section().props("side"):
                        ui.label(value)
                        Hint(name)
        if session.removed_runs:
            run = session.removed_runs[-1]
            with Box("toolbar"):
                Hint(f"Run {run.number} was removed.").props("role=status")
                Button("Undo", "undo", partial(session.restore_run, run)).classes("align-right")


def _add_comparison(session: Session) -> None:
    """Add a table for each `Run.comparison_key`, because other scores are not comparable."""
    groups = defaultdict(list)
    for run in session.runs:
        groups[run.comparison_key].append(run)
    differences = format_differences(session.runs)
    for runs in groups.values():
        first = runs[0].evaluation
        target, row_count = truncate_text(first.model.target.name), len(first.held_out.rows)
        ui.label(f"{target!r} in {truncate_text(first.tested.path.name, 48)}").classes("name")
        Hint(escape_control_characters(f"{format_count(row_count, 'row')} scored {first.method}"))
        rows = [
            [
                str(run.number),
                run.model_name,
                differences[run],
                f"{run.evaluation.training.n_inputs:,}",
                *run.format_metrics().values(),
                run.format_lead(runs),
                f"{run.evaluation.training.seconds:.2f}",
            ]
            for run in runs
        ]
        headers = "Run", "Model", "Settings", "Inputs", *runs[0].format_metrics(), "Lead", "Fit (s)"
        elements.add_table(headers, rows).props("wrap-cells")
    Hint("The runs in one table were scored on the same rows, in the same folds.")


def _add_plots(session: Session, run: Run) -> None:
    def get_image_url(figure: LazyFigure) -> str:
        if figure.kind not in run.image_urls:
            run.image_urls[figure.kind] = figure.to_data_url()
        return run.image_urls[figure.kind]

    async def draw_plots() -> None:
        for figure, view in views:
            await view.show_image(figure.title, partial(get_image_url, figure))

    views = []
    has_many_classes = len(run.evaluation.labels) > _MAX_CLASSES_AT_HALF_WIDTH
    with Box("two-columns"):
        for figure in report.pictures_of(run.evaluation):
            is_large = has_many_classes or figure.kind in _MULTI_PANEL_PLOTS
            with Box("span-columns" if is_large else ""):
                ui.label(figure.title).classes("name")
                views.append((figure, PlotView(session, "multi-panel" if is_large else "")))
                Hint(figure.caption)
    background_tasks.create(draw_plots())


def _add_report(run: Run) -> None:
    result = run.evaluation
    notes = tuple(map(translate_message, result.notes))
    warnings = tuple(map(translate_message, result.warnings))
    splitting = replace(result.splitting, reason=translate_message(result.splitting.reason))
    training = replace(result.training, splitting=splitting)
    ui.html(report.figures_html(replace(result, training=training, notes=notes, warnings=warnings)))


def _add_run_header(session: Session, run: Run) -> None:
    downloads = {
        "Model": (run.model_file.argument, partial(widemargin.save, run.evaluation.model)),
        "Report": ("report.html", partial(report.write_html, run.evaluation)),
    }
    with Box("toolbar"):
        with Box("grow"):
            Heading(run.title)
            Hint(", ".join(run.format_settings(session.runs))).classes("run-settings")
        with Box("toolbar align-right"):
            for name, (file_name, write) in downloads.items():
                action = partial(download_file, session, file_name, write)
                Button(name, "download", action).props(f'aria-label="Download the {name.lower()}"')
            button = ui.button(icon="delete_outline").tooltip("Remove this run")
            button.props('flat round color=grey-7 aria-label="Remove this run"')
            button.on("click", lambda: session.remove_run(run), js_handler=SINGLE_CLICK_HANDLER)


def add_results(session: Session) -> None:
    def build_tab() -> None:
        with body.clear():
            builders[tabs.value]()

    if (run := session.selected_run) is None:
        text = "Choose a model and press Start. Its report appears here."
        return elements.add_placeholder("insights", text)
    builders = {
        "Report": partial(_add_report, run),
        "Plots": partial(_add_plots, session, run),
        "Compare runs": partial(_add_comparison, session),
    }
    with Card():
        _add_run_header(session, run)
        elements.add_metrics(run.format_metrics())
        method = f"Scored {run.evaluation.method}. {run.evaluation.splitting.reason}"
        Hint(escape_control_characters(translate_message(method))).classes("test-method")
        for warning in run.evaluation.warnings:
            ui.label(escape_control_characters(translate_message(warning))).classes(
                "warning-message"
            )
        tabs = elements.add_tabs(builders, session.results_tab)
        body = Box("stack")
    with Card():
        with Box("toolbar"):
            Heading("Equivalent commands")
            add_shell_select(session)
        purposes = "To evaluate the model:", "To train it on every row, and save it:"
        for purpose, command in zip(purposes, run.commands, strict=True):
            with Box():
                Hint(purpose)
                add_command_line(session, command)
    tabs.bind_value_to(session, "results_tab").on_value_change(build_tab)
    build_tab()
