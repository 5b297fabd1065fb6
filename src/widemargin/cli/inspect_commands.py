"""The commands that inspect a table: describe, outliers, cluster and explore."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import widemargin
from widemargin.cli import options as flags
from widemargin.cli.execution import check_output, print_result
from widemargin.cli.options import CsvOutput, DataFile, JsonFlag, KeptColumns, add_options
from widemargin.cli.terminal import show_progress_bar

_UNSUPERVISED_OPTIONS = (
    flags.IGNORED_TARGET,
    flags.COLUMNS,
    flags.SHEET,
    flags.TEXT_FORMAT,
    flags.SEED,
)


@add_options(flags.TARGET, flags.COLUMNS, flags.LABELS, flags.SHEET, flags.TEXT_FORMAT)
def describe(file: DataFile, as_json: JsonFlag = False, **options: Any) -> None:
    """Show each column's type, missing values and range, and the class balance."""
    print_result(widemargin.workbench.describe(file, **options), as_json)


def _run_unsupervised(
    function: Callable[..., Any], file: Path, output: Path | None, as_json: bool, **options: Any
) -> None:
    check_output(output, file, output_format="csv")
    with show_progress_bar() as progress:
        result = function(file, progress=progress, **options)
    if output:
        widemargin.workbench.write_csv(result.table, output)
    print_result(result, as_json)


@add_options(*_UNSUPERVISED_OPTIONS, flags.GAMMA, flags.DEVICE)
def outliers(
    file: DataFile,
    output: CsvOutput = None,
    share: Annotated[
        float,
        Option(
            metavar="X", help="The fraction of rows to flag. By default, 0.05.", show_default=False
        ),
    ] = 0.05,
    keep: KeptColumns = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Find the most anomalous rows of a table, with a one-class SVM."""
    options |= {"share": share, "keep": keep or ()}
    _run_unsupervised(widemargin.workbench.outliers, file, output, as_json, **options)


@add_options(*_UNSUPERVISED_OPTIONS)
def cluster(
    file: DataFile,
    output: CsvOutput = None,
    clusters: Annotated[
        int | None,
        Option(
            "--clusters",
            "--k",
            "-k",
            metavar="N",
            help="The number of clusters. By default, the best of 2 to 10.",
        ),
    ] = None,
    keep: KeptColumns = None,
    as_json: JsonFlag = False,
    **options: Any,
) -> None:
    """Cluster the rows of a table, with k-means."""
    options |= {"clusters": clusters, "keep": keep or ()}
    _run_unsupervised(widemargin.workbench.cluster, file, output, as_json, **options)


@add_options(flags.DEVICE)
def explore(
    file: Annotated[Path | None, Argument(help=flags.DATA_FILE_HELP, metavar="[FILE]")] = None,
    port: Annotated[
        int,
        Option(
            metavar="N",
            help="The port to serve on. By default, any free one.",
            min=0,
            max=65535,
            show_default=False,
        ),
    ] = 0,
    no_browser: Annotated[bool, Option("--no-browser", help="Only print the URL.")] = False,
    **options: Any,
) -> None:
    """Open the workbench as a web page, served on localhost only."""
    from widemargin import explorer

    explorer.explore(file, port=port, open_browser=not no_browser, **options)
