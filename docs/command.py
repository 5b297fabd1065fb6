"""Generate command.md from the CLI's definitions: python docs/command.py"""

from collections import defaultdict
from pathlib import Path

from typer.main import get_command

from widemargin.cli import app

INTRODUCTION = """# Command reference

Every command and flag of `widemargin`, as shown by `COMMAND --help`. `python docs/command.py`
generates this page. [The workbench](workbench.md) explains the inferred settings, the models and
the report.

Results go to stdout, and notes and progress to stderr. An error is one line. The exit status is 0
for success, 2 for a usage error, 130 after Ctrl-C, and 1 for any other failure.
`widemargin --version` prints the version.

A flag that takes a column name also accepts its 1-based number, `first` or `last`. An output path
with another format's suffix, such as `export -o m.model`, is an error. A CSV output path that ends
in `.tsv` is written tab-separated.
"""


def format_table(header, rows):
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def format_usage(name, command):
    words = [p.metavar for p in command.params if p.param_type_name == "argument"]
    words += [f"{p.opts[-1]} OUT" for p in command.params if p.required and p.opts[0][0] == "-"]
    return f"`{' '.join([name, *words])}`"


def format_flag(flag):
    *aliases, name = flag.opts
    usage = name if flag.is_flag else f"{name} {flag.metavar}"
    return ", ".join(f"`{text}`" for text in [*aliases, usage])


def generate_reference():
    commands = get_command(app).commands
    panels = defaultdict(lambda: defaultdict(list))  # Title -> (flag, help) -> command names.
    for name, command in commands.items():
        for flag in (p for p in command.params if p.param_type_name == "option"):
            panels[flag.rich_help_panel or "Output"][format_flag(flag), flag.help].append(name)
    rows = [[format_usage(name, command), command.help] for name, command in commands.items()]
    sections = [INTRODUCTION, "## Commands\n", format_table(["Command", "Description"], rows)]
    for title, flags in panels.items():
        rows = [[*flag, ", ".join(names)] for flag, names in flags.items()]
        sections += [f"## {title}\n", format_table(["Flag", "Meaning", "Commands"], rows)]
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text(generate_reference(), encoding="utf-8")
