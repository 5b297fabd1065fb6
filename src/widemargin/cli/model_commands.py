"""The commands that use a trained model: predict, plot and export."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer import Argument, Option

import widemargin
from widemargin import report
from widemargin.cli import options as flags
from widemargin.cli.execution import check_output, print_result
from widemargin.cli.options import DataFile, JsonFlag, KeptColumns, ModelFile, add_options
from widemargin.cli.terminal import print_message, show_progress_bar

if TYPE_CHECKING:
    from widemargin.workbench import Filling, Predictions

_PREDICTION_OPTION_NAMES = ("sheet", "separator", "encoding", "device", "cluster")


def _is_model_file(path: Path | None) -> bool:
    if path is None or not path.is_file():
        return False
    try:
        widemargin.load(path)
    except ValueError:
        return False
    return True


def _load_model(path: Path, data_path: Path | None = None) -> Any:
    """Load a model, with a specific error for swapped arguments or a directory."""
    try:
        return widemargin.load(path)
    except (ValueError, IsADirectoryError) as error:
        if _is_model_file(data_path):
            message = f"{data_path} is a model and {path} is not; give the model first"
        elif isinstance(error, IsADirectoryError):
            message = f"{path} is a directory, not a model file from `widemargin train`"
        else:
            raise
    raise ValueError(message)


def _fill_missing_targets(
    file: Path, output: Path | TextIO | None, as_json: bool, **options: Any
) -> Filling:
    try:
        with show_progress_bar() as progress:
            result = widemargin.workbench.fill(file, progress=progress, **options)
    except ValueError:
        if _is_model_file(file):
            raise ValueError(f"{file} is a model; give the file to predict after it") from None
        raise
    if not as_json:
        typer.echo(report.text_of(result), err=True)
    if output:
        widemargin.workbench.write_csv(result.table, output)
    return result


def _predict_with_model(
    model_path: Path, file: Path, output: Path | TextIO | None, **options: Any
) -> Predictions:
    # A progress bar would garble the rows that stream to the same terminal.
    with show_progress_bar(enabled=not (sys.stdout.isatty() and output is sys.stdout)) as progress:
        model = _load_model(model_path, file)
        result = widemargin.workbench.predict(model, file, output, progress=progress, **options)
    for note in result.notes:
        print_message("note", note)
    return result


@add_options(
    flags.TARGET,
    flags.COLUMNS,
    flags.SHEET,
    flags.TEXT_FORMAT,
    flags.FOLDS,
    flags.SEED,
    flags.MODEL,
    flags.PARAMETERS,
    flags.DEVICE,
    flags.CLUSTER,
)
def predict(
    model_or_file: Annotated[Path, Argument(metavar="[MODEL]", help=flags.MODEL_FILE_HELP)],
    file: Annotated[Path | None, Argument(metavar="FILE", help=flags.DATA_FILE_HELP)] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="OUT", help="Write the CSV to this file, not to stdout."),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Add each class's probability.")
    ] = False,
    keep: KeptColumns = None,
    as_json: JsonFlag = False,
    **training_options: Any,
) -> None:
    """Predict a file's rows as CSV. Without a model, train on it and fill in missing targets."""
    check_output(output, model_or_file, file, output_format="csv")
    destination = output or (None if as_json else sys.stdout)
    options = {name: training_options.pop(name) for name in _PREDICTION_OPTION_NAMES}
    options |= {"probabilities": probabilities, "keep": keep or ()}
    result: Filling | Predictions
    if file is None:
        options |= training_options
        result = _fill_missing_targets(model_or_file, destination, as_json, **options)
    else:
        for name, value in training_options.items():
            if value not in (None, []):
                flag = f"--{name.replace('_', '-')}"
                raise ValueError(f"{flag} is for training, but the model is trained")
        result = _predict_with_model(model_or_file, file, destination, **options)
    if as_json:
        print_result(result, as_json)
    sys.stdout.flush()  # A closed pipe or a full disk can be reported here, but not at exit.


@add_options(flags.LABELS, flags.SHEET, flags.TEXT_FORMAT, flags.DEVICE)
def plot(
    model: ModelFile,
    file: DataFile,
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="OUT", help="The image to write: .png, .svg, .pdf or .jpg."
        ),
    ],
    kind: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help=f"{', '.join(report.PLOT_KINDS)}. By default, the first that suits the model.",
        ),
    ] = None,
    columns: Annotated[
        list[str] | None,
        Option(
            "--columns",
            "--column",
            metavar="NAME",
            help="The columns to plot, comma-separated. By default, the most informative.",
        ),
    ] = None,
    at: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Fix another column at this value. Repeatable."),
    ] = None,
    **options: Any,
) -> None:
    """Plot a model over a file's rows: its decision regions, regression tube or performance."""
    check_output(output, model, file, options["labels"])
    options |= {"kind": kind, "columns": columns or (), "at": at or ()}
    for note in report.write_plot(_load_model(model, file), file, output, **options):
        print_message("note", note)
    print_message("saved", output)


def export(
    model: ModelFile,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The ONNX file to write.")
    ],
) -> None:
    """Export a model, with its preprocessing, to ONNX."""
    check_output(output, model, output_format="onnx")
    widemargin.export_onnx(_load_model(model), output)
    print_message("saved", output)
