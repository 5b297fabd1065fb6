"""Run the `widemargin` command in the test's own process."""

import json
import re

import pytest
from typer.testing import CliRunner

from widemargin.cli import app


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def get_stdout(*arguments):
    """Run a command that must succeed, and return its output."""
    result = run_command(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def get_json(*arguments):
    """Run a command with --json, and parse its output, which must hold no NaN or Infinity."""
    return json.loads(get_stdout(*arguments, "--json"), parse_constant=pytest.fail)


def get_error(*arguments):
    """Run a command that must fail with a one-line error, and return that line."""
    result = run_command(*arguments)
    assert result.exit_code != 0
    assert result.stdout == ""
    error = re.sub(r"(?m)^\[[# ]+\] .*\n", "", result.stderr)  # A slow run logs its progress.
    assert re.fullmatch(r"error: (?!an unexpected).*\n", error)
    return error
