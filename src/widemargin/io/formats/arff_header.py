"""Parse the attribute declarations of an ARFF header."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from widemargin.io import limits
from widemargin.io.dataset import FileError, TruncationError, UnclosedQuoteError
from widemargin.io.formats import java_dates
from widemargin.io.source import Block

QUOTED_PATTERN = r"""'(?:[^'\\\n]++|\\.)*+'|"(?:[^"\\\n]++|\\.)*+\""""
UNCLOSED_QUOTE = "a quote opens here and is not closed; put a value that holds a quote in quotes"
_TOKEN = re.compile(rf"""{QUOTED_PATTERN}|%.*|[^\0- ,%'"{{}}]+|[{{}}'"]""")
# Group 1 is a fast path for numeric attributes, which may number millions. Group 2 is any other
# line.
_LINE = re.compile(r"""(?i)(?:@attribute[ \t]+([^\0- ,%'"{}]+)[ \t]+(?:numeric|real) *|(.*))\n""")
_ESCAPE = re.compile(r"\\([0-3][0-7]{0,2}|[4-7][0-7]?|.)")
_CONTROLS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))
_START = re.compile(rb"(?:\s++|%.*+)*+@(relation|attribute)[\s'\"]", re.IGNORECASE)
_TYPES = {"numeric": "number", "real": "number", "integer": "number", "string": "text"}
_ISO_DATE = "yyyy-MM-dd'T'HH:mm:ss"


class Attribute(NamedTuple):
    type: str
    labels: tuple[str, ...] = ()
    date_pattern: str = ""


_NUMERIC_ATTRIBUTE = Attribute("number")


def is_arff(text: bytes) -> bool:
    return bool(_START.match(text))


def unescape(text: str) -> str:
    return _ESCAPE.sub(
        lambda m: chr(int(m[1], 8)) if m[1][0] in "01234567" else _CONTROLS.get(m[1], m[1]), text
    )


def _unquote(token: str) -> str:
    return unescape(token[1:-1]) if token[0] in "'\"" else token


def _parse_attribute_type(name: str, tokens: list[str]) -> Attribute:
    """Parse the type or raise ValueError. As in Weka, a trailing range is ignored."""
    type_name = _unquote(tokens[0]).lower()
    remainder = tokens[1:]
    if type_name in _TYPES:
        return Attribute(_TYPES[type_name])
    if tokens[0] == "{":
        if "}" not in remainder:
            raise ValueError(f"the labels of {name!r} do not end with }} on the same line")
        labels = tuple(map(_unquote, remainder[: remainder.index("}")]))
        if len(set(labels)) < len(labels):
            raise ValueError(f"the attribute {name!r} declares a label twice")
        return Attribute("category", labels)
    if type_name == "date":
        pattern = _unquote(remainder[0]) if remainder and remainder[0] != "{" else _ISO_DATE
        try:
            java_dates.compile_pattern(pattern)
        except ValueError as error:
            raise ValueError(f"in the date pattern of {name!r}, {error}") from None
        return Attribute("date", date_pattern=pattern)
    if type_name == "relational":
        raise ValueError(f"the attribute {name!r} is relational, which is unsupported; flatten it")
    raise ValueError(
        f"the attribute {name!r} has the type {tokens[0]!r}; use numeric, string, date or "
        "{labels}, and put a name that has spaces in quotes"
    )


def _parse_declaration(tokens: list[str]) -> tuple[str, Attribute]:
    if tokens[0].lower() != "@attribute":
        raise ValueError(f"expected @attribute but found {tokens[0][:40]!r}")
    if len(tokens) < 3:
        raise ValueError("an attribute needs a name and a type")
    name = _unquote(tokens[1])
    return name, _parse_attribute_type(name, tokens[2:])


def read_header(path: Path, blocks: Iterator[Block]) -> tuple[dict[str, Attribute], Block]:
    """Return the attributes by name, and the remainder of the block after @data."""
    attributes: dict[str, Attribute] = {}
    line = 0
    for block in blocks:
        for line, match in enumerate(_LINE.finditer(block.text.decode()), block.line):
            name, attribute = match[1], _NUMERIC_ATTRIBUTE
            if not name:
                tokens = [token for token in _TOKEN.findall(match[2]) if token[0] != "%"]
                if not tokens or tokens[0].lower() == "@relation":
                    continue
                if tokens[0].lower() == "@data" and attributes:
                    # A row may follow on the same line.
                    text = block.split_at_line(line)[1].text
                    return attributes, Block(text[text.index(b"@") + len("@data") :], line)
                if tokens[0].lower() == "@attribute" and ("'" in tokens or '"' in tokens):
                    raise UnclosedQuoteError(path, UNCLOSED_QUOTE, line)
                try:
                    name, attribute = _parse_declaration(tokens)
                except ValueError as error:
                    raise FileError(path, str(error), line) from None
            if name in attributes:
                raise FileError(path, f"the attribute {name!r} is declared twice", line)
            attributes[name] = attribute
        limits.check_count(path, len(attributes), limits.MAX_ATTRIBUTES, "attributes or more")
    raise TruncationError(path, "the file ends before @data; it may be cut off", line)
