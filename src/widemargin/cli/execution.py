"""The steps that all commands share: import the workbench, check the output path, print results."""

import gc
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from widemargin import report
from widemargin.core.suffixes import OutputFormat, check_output_suffix


class WorkbenchCommand(TyperCommand):
    """A command that imports the workbench after its arguments are parsed, so --help stays fast."""

    def invoke(self, context: Any) -> Any:
        if "widemargin.workbench" not in sys.modules:
            # The import creates many long-lived objects, which garbage collection need not scan.
            gc.disable()
            try:
                import_module("widemargin.workbench")
            finally:
                gc.freeze()
                gc.enable()
        return super().invoke(context)


def check_output(
    output: Path | None, *inputs: Path | None, output_format: OutputFormat | None = None
) -> None:
    """Reject an unusable `output` before any work is done."""
    from widemargin.workbench.datasets.files import protect_inputs

    if output is None:
        return
    protect_inputs(output, filter(None, inputs))
    if output.is_dir() or not output.parent.is_dir():
        cause = "this is a directory" if output.is_dir() else "its directory does not exist"
        raise ValueError(f"{output}: {cause}; choose another name for the output")
    if output_format:
        check_output_suffix(output, output_format)


def print_result(result: object, as_json: bool) -> None:
    typer.echo(report.json_of(result) if as_json else report.text_of(result))
