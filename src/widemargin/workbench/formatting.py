"""Formatting of phrases in notes and error messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from widemargin.io.dataset import format_names


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`."""
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def format_columns(names: Sequence[str]) -> str:
    return f"{'columns' if len(names) > 1 else 'column'} {format_names(names)}"


def format_suggestion(name: str, names: Iterable[str]) -> str:
    names = list(names)
    close = get_close_matches(name, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"there are {format_names(names, 12)}"
