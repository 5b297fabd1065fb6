"""The caller's options for reading one file, validated once."""

from collections.abc import Sequence
from dataclasses import dataclass

from widemargin.io.dataset import resolve_column

_SEPARATOR_NAMES = {
    "tab": "\t",
    "\\t": "\t",
    "space": " ",
    "comma": ",",
    "semicolon": ";",
    "pipe": "|",
}


def parse_separator(separator: str | None) -> str | None:
    """Return the character that `separator` is or names."""
    if separator is None:
        return None
    character = _SEPARATOR_NAMES.get(separator.lower(), separator)
    if len(character) != 1 or character in '"\r\n':
        raise ValueError(
            "--separator must be one character other than a quote or a line break, or tab, space, "
            f"comma, semicolon or pipe, not {separator!r}"
        )
    return character


def validate_encoding(encoding: str | None) -> None:
    if encoding is None:
        return
    try:
        "a".encode(encoding)  # Also rejects codecs such as base64, which are not text encodings.
    except LookupError, ValueError:
        raise ValueError(
            f"--encoding must name a text encoding, such as utf-8 or cp1250, not {encoding!r}"
        ) from None


def _resolve_columns(names: Sequence[str], requested: Sequence[str]) -> set[str]:
    """Return the matching `names`. An item that is no column's name may be a comma list."""
    resolved = set()
    for item in [requested] if isinstance(requested, str) else requested:
        for reference in [item] if item in names else str(item).split(","):
            if (name := resolve_column(names, reference)) is not None:
                resolved.add(name)
    return resolved


@dataclass(frozen=True)
class ColumnOptions:
    """The per-column arguments of `read`."""

    verbatim: Sequence[str] = ()
    text_columns: Sequence[str] = ()
    lenient_columns: Sequence[str] = ()
    strict_columns: Sequence[str] | None = None
    optional_column: str | None = None

    def resolve_text_columns(self, names: Sequence[str]) -> set[str]:
        return _resolve_columns(names, self.text_columns)

    def resolve_lenient_columns(self, names: Sequence[str]) -> set[str]:
        lenient = _resolve_columns(names, self.lenient_columns)
        if self.strict_columns is None:
            return lenient
        name_set = set(names)  # A model may list 200,000 columns, nearly all by exact name.
        requested = self.strict_columns
        requested = [requested] if isinstance(requested, str) else requested
        inexact = [name for name in requested if name not in name_set]
        return lenient | name_set.difference(requested, _resolve_columns(names, inexact))
