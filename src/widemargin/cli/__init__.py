"""The `widemargin` command. It wraps `widemargin.workbench`, which is imported on demand."""

from typing import Annotated

import typer
from typer import Option

import widemargin
from widemargin.cli.execution import WorkbenchCommand
from widemargin.cli.inspect_commands import cluster, describe, explore, outliers
from widemargin.cli.model_commands import export, plot, predict
from widemargin.cli.terminal import ErrorReportingGroup
from widemargin.cli.train_commands import compare, evaluate, train

app = typer.Typer(cls=ErrorReportingGroup, add_completion=False, pretty_exceptions_enable=False)
for command in (describe, evaluate, compare, train, predict, outliers, cluster, plot, export):
    app.command(cls=WorkbenchCommand)(command)
app.command()(explore)


@app.callback(invoke_without_command=True)
def main(
    context: typer.Context,
    version: Annotated[bool, Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """From a data file to an evaluated, saved model, with exact SVMs and logistic regression."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"widemargin {widemargin.__version__}" if version else context.get_help())
        raise typer.Exit
