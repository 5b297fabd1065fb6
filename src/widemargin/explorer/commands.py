"""The command line that is equivalent to an action on the page."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from widemargin.explorer.shells import quote_argument
from widemargin.explorer.table import UserFile
from widemargin.report.layout import escape_control_characters

_COLUMN_OPTIONS = ("target", "drop", "use", "categorical", "text", "keep", "group", "time")
# Windows PowerShell 5 corrupts quotes and final backslashes in a program's arguments. On Windows
# the argument parser also expands variables, ~ and wildcards, however they were quoted.
_UNSAFE_ON_WINDOWS = frozenset('"\\%$~*?[')


def format_value(value: Any) -> str:
    if isinstance(value, UserFile):
        return f"./{value.argument}" if value.argument.startswith("-") else value.argument
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


@dataclass(frozen=True)
class Command:
    """A `widemargin` command. `options` are workbench options; a list repeats its flag."""

    arguments: Sequence[Any]
    options: Mapping[str, Any]
    column_names: Sequence[str] = ()

    def format(self, shell: str) -> str:
        tokens = "widemargin", *map(format_value, self.arguments), *self._iter_flags(shell)
        return " ".join(quote_argument(escape_control_characters(token), shell) for token in tokens)

    def _iter_flags(self, shell: str) -> Iterator[str]:
        for option, values in self.options.items():
            for value in values if isinstance(values, list) else [values]:
                if value is None or value is False:
                    continue
                yield f"--{option.replace('_', '-')}"
                if option in _COLUMN_OPTIONS:
                    yield self._format_column(value, shell)
                elif value is not True:
                    yield format_value(value)

    def _format_column(self, name: str, shell: str) -> str:
        """Return `name`, or the column's number if quoting cannot make `name` safe to paste."""
        is_unsafe = shell in ("PowerShell", "cmd") and not _UNSAFE_ON_WINDOWS.isdisjoint(name)
        if (name.isprintable() and not is_unsafe) or name not in self.column_names:
            return name
        number = str(self.column_names.index(name) + 1)
        while number in self.column_names:
            number = f"0{number}"
        return number
