"""The supervised commands: evaluate, compare and train."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import widemargin
from widemargin import report
from widemargin.cli import options as flags
from widemargin.cli.execution import check_output, print_result
from widemargin.cli.options import DataFile, HtmlOutput, JsonFlag, add_options
from widemargin.cli.terminal import print_message, show_progress_bar

_TRAINING_OPTIONS = (
    flags.TARGET,
    flags.COLUMNS,
    flags.LABELS,
    flags.SHEET,
    flags.TEXT_FORMAT,
    flags.FOLDS,
    flags.SEED,
    flags.DEVICE,
    flags.CLUSTER,
)


def _run_evaluation(
    function: Callable[..., Any], file: Path, html_path: Path | None, as_json: bool, **options: Any
) -> None:
    check_output(html_path, file, options["test"], options["labels"], options["test_labels"])
    if html_path:
        report.check_html_suffix(html_path)
    with show_progress_bar() as progress:
        result = function(file, progress=progress, **options)
    print_result(result, as_json)
    if html_path:
        report.write_html(result, html_path)
        print_message("saved", html_path)


@add_options(flags.SCORING, *_TRAINING_OPTIONS, flags.MODEL, flags.PARAMETERS)
def evaluate(
    file: DataFile, html_path: HtmlOutput = None, as_json: JsonFlag = False, **options: Any
) -> None:
    """Score a model on held-out rows: by cross-validation, a train/test split or a test file."""
    _run_evaluation(widemargin.workbench.evaluate, file, html_path, as_json, **options)


@add_options(flags.SCORING, *_TRAINING_OPTIONS, flags.MODELS, flags.PARAMETERS)
def compare(
    file: DataFile, html_path: HtmlOutput = None, as_json: JsonFlag = False, **options: Any
) -> None:
    """Score the baseline and each model on the same folds."""
    _run_evaluation(widemargin.workbench.compare, file, html_path, as_json, **options)


@add_options(*_TRAINING_OPTIONS, flags.MODEL, flags.PARAMETERS)
def train(
    file: DataFile,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The model file to write.")
    ],
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Train on every labeled row, and save the model with its preprocessing."""
    check_output(output, file, options["labels"], output_format="model")
    with show_progress_bar() as progress:
        result = widemargin.workbench.train(file, progress=progress, **options)
    widemargin.save(result.model, output)
    print_result(result, as_json)
    print_message("saved", output)
