"""The ARFF reader, checked against Weka's output, a random writer and a reference tokenizer."""

import gzip
import json
import random
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from widemargin.io import source
from widemargin.io.dataset import FileError
from widemargin.io.reading import read, read_chunks

CASES_DIRECTORY = Path(__file__).with_name("arff")
TYPES = {"numeric": "number", "nominal": "category", "string": "text", "date": "date"}


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("arff") / "case.arff"

    def write_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def list_rows(data):
    columns = [np.asarray(column, object) for _, column in data.frame.items()]
    return [[None if pd.isna(v) else v for v in row] for row in zip(*columns, strict=True)]


def list_weights(data):
    return [1.0] * len(data) if data.weights is None else data.weights.tolist()


@pytest.mark.parametrize("case", sorted(CASES_DIRECTORY.glob("*.json")), ids=lambda path: path.stem)
def test_matches_weka(case, write_file):
    weka = json.loads(case.read_text("utf-8"))
    columns = weka["columns"]
    expected = [
        [
            pd.Timestamp(v) if v and c["type"] == "date" else v
            for v, c in zip(row, columns, strict=True)
        ]
        for row in weka["rows"]
    ]
    path = case.with_suffix(".arff")
    for data in read(path), read(write_file(gzip.compress(path.read_bytes()))):
        assert list(data.frame) == list(data.names) == [column["name"] for column in columns]
        assert list(data.layout.types) == [TYPES[column["type"]] for column in columns]
        assert list_rows(data) == expected
        assert list_weights(data) == weka["weights"]
        for column in columns:
            if "values" in column:
                assert list(data.table[column["name"]].cat.categories) == column["values"]


def test_byte_order_mark():
    assert list_rows(read(CASES_DIRECTORY / "14_bom.arff")) == [[5, "iron"], [3, "rope"]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("17_relational", "line 3: .*'legs' is relational, which is unsupported"),
        ("18_undeclared_label", "line 6, column 'colour': 'Slate' is not among"),
        ("19_short_row", "line 7: the row has 2 values but the header declares 3"),
        ("21_extra_value", "line 6: the row has 3 values but the header declares 2"),
    ],
)
def test_invalid_files_are_rejected(name, message):
    with pytest.raises(FileError, match=message):
        read(CASES_DIRECTORY / f"{name}.arff")


HEADER = "@relation r\n@attribute x numeric\n@attribute c {a,'b c'}\n@attribute s string\n@data\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "1,a,t\n2,a,'cut of", "line 7: a quote opens[^;]*; it may be cut off$"),
        (HEADER + "1,a,t\n2,a,'not closed\n", "line 7: a quote opens.*in quotes$"),
        (HEADER[:51], "line 3: a quote opens[^;]*; it may be cut off$"),
        (HEADER + "1,a,t\nlots,a,t\n", "line 7, column 'x': 'lots' is not a number"),
        (HEADER + "{0 1}\n{0 lots}\n", "line 7, column 'x': 'lots' is not a number"),
        (HEADER + "{0 1}\n{1 z}\n", "line 7, column 'c': 'z' is not among"),
        (HEADER + "{0 1}\n{0 2, 1 a", "line 7: .*cut off"),
        (HEADER + "{1 a, 0 1}\n", "line 6: the indices .* must rise"),
        (HEADER + "{99999999999999 1}\n", "line 6: .*from 0 to 2"),
        (HEADER + "1,a,t,{-2}\n", "line 6: the row's weight"),
        (HEADER, "no rows"),
        (HEADER[:35], "line 3: expected @attribute"),
        (HEADER[:-6], "line 4: the file ends before @data"),
        ("@relation r\n@attribute x real\n@attribute x real\n", "line 3: .*declared twice"),
        ("@relation r\n@attribute two words real\n", "line 2: .*name that has spaces in quotes"),
        ("@relation r\n@attribute d date 'yyyy G'\n", "line 2: .*letter 'G'"),
        ("@relation r\n@attribute d date yyyy-MM-dd\n@data\n2023-02-45\n", "line 4, column 'd'"),
    ],
)
def test_errors_give_cause_and_location(text, message, write_file):
    with pytest.raises(FileError, match=message):
        read(write_file(text))


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        ("HH:mm", "08:15", "1970-01-01 08:15"),
        ("yyyyMMdd", "20190307", "2019-03-07"),
        ("EEE, d MMMM yy h:mm a", "Thu, 7 March 19 8:15 PM", "2019-03-07 20:15"),
        ("yyyy-MM-dd'T'HH:mmXXX", "2019-03-07T08:15+01:00", "2019-03-07 07:15"),
        ("yyyy h 'o''clock'", "2019 8 o'clock", "2019-01-01 08:00"),
        ("yyyy-MM-dd", "1503-03-07 and more", "1503-03-07"),
        ("d MMM yyyy", "5 January 2020", "2020-01-05"),
        ("d MMMM yyyy", "5 JAN 2020", "2020-01-05"),
        ("EEE MMM dd HH:mm:ss zzz yyyy", "Monday Jul 01 08:00:00 PDT 2019", "2019-07-01 15:00"),
        ("yyyy-MM-dd HH:mm zzz", "2019-03-07 08:15 GMT+05:30", "2019-03-07 02:45"),
        ("yyyy-MM-dd HH:mm zzzz", "2019-03-07 08:15 Eastern Standard Time", "2019-03-07 13:15"),
        ("dd/MM/yy", "3/4/2055", "2055-04-03"),
        ("yyyy-DDD kk", "2020-366 24", "2020-12-31"),
        ("KK:mm a", "00:30 pm", "1970-01-01 12:30"),
        ("ss.SSS", "01.5", "1970-01-01 00:00:01.005"),
    ],
)
def test_java_date_patterns(pattern, text, expected, write_file):
    data = read(write_file(f'@relation r\n@attribute d date "{pattern}"\n@data\n"{text}"\n'))
    assert data.frame["d"][0] == pd.Timestamp(expected)


@pytest.mark.parametrize("year_offset", [-79, -72, 0, 19])
def test_two_digit_years_start_80_years_ago(year_offset, tmp_path):
    year = datetime.now().year + year_offset
    path = tmp_path / "dates"
    for header in '@relation r\n@attribute d date "dd/MM/yy"\n@data\n', "d\n":
        path.write_text(f"{header}03/04/{year % 100:02}\n")
        data = read(path)
        assert data.frame["d"][0].year == year
        legacy_year = read(path, like=replace(data.layout, units=None)).frame["d"][0].year
        assert legacy_year == 1969 + (year - 1969) % 100


def test_sparse_rows_stay_sparse(write_file):
    width = 20_000
    header = "".join(f"@attribute w{k} numeric\n" for k in range(width))
    data = read(
        write_file(f"@relation r\n{header}@attribute y {{n,p}}\n@data\n{{7 2.5,{width} p}}\n{{}}")
    )
    assert data.kind == "sparse" and sparse.issparse(data.matrix)
    assert (data.matrix.shape, data.matrix.nnz, data.matrix[0, 7]) == ((2, width), 1, 2.5)
    assert data.table["y"].tolist() == ["p", "n"]
    assert data.lines.tolist() == [width + 4, width + 5]


def test_dense_and_sparse_layouts_are_interchangeable(write_file):
    dense = read(write_file(HEADER + "0,a,t\n2,'b c',u\n"))
    sparse_data = read(write_file(HEADER + "{2 t}\n{0 2,1 'b c',2 u}\n"))
    as_dense = read(sparse_data.path, like=dense.layout)
    as_sparse = read(
        write_file("S,X,c\nt,0,a\nu,2,b c\n").rename(sparse_data.path.with_suffix(".csv")),
        like=sparse_data.layout,
    )
    assert as_dense.matrix is None
    pd.testing.assert_frame_equal(as_dense.frame[list(dense.names)], dense.frame)
    assert (
        as_sparse.matrix.toarray().tolist() == sparse_data.matrix.toarray().tolist() == [[0], [2]]
    )
    assert as_sparse.matrix_columns == ("x",) and as_sparse.table["c"].tolist() == ["a", "b c"]


def format_value(value, rng):
    """Format `value` for ARFF, with random quoting."""
    if value is None:
        return "?"
    text = value.isoformat() if isinstance(value, datetime) else str(value)
    if text not in ("", "?") and not set(text) & set(" \t\n\r,%'\"{}") and rng.random() < 0.7:
        return text
    quote = rng.choice("'''\"")
    for character, escape in {"\\": "\\", quote: quote, "\n": "n", "\r": "r"}.items():
        text = text.replace(character, "\\" + escape)
    return quote + text + quote


STRINGS = st.text("ab1?\\'\"%,{} \t\n\ré茶", max_size=5)


@st.composite
def generate_tables(draw):
    names = draw(st.lists(STRINGS.filter(bool), min_size=1, max_size=4, unique=True))
    attribute_types = [
        draw(
            st.sampled_from(["real", "string", "date"])
            | st.lists(STRINGS, min_size=1, max_size=3, unique=True)
        )
        for _ in names
    ]
    values = {
        "real": st.floats(allow_nan=False, allow_infinity=False),
        "string": STRINGS,
        "date": st.datetimes(datetime(1700, 1, 1)).map(lambda d: d.replace(microsecond=0)),
    }
    cells = [
        st.none() | (values[k] if isinstance(k, str) else st.sampled_from(k))
        for k in attribute_types
    ]
    return names, attribute_types, draw(st.lists(st.tuples(*cells), min_size=1, max_size=5))


@settings(max_examples=80)
@given(table=generate_tables(), seed=st.integers(0, 2**32))
def test_round_trip_with_random_formatting(table, seed, write_file):
    names, attribute_types, rows = table
    rng = random.Random(seed)
    lines = ["@relation r"]
    for name, attribute_type in zip(names, attribute_types, strict=True):
        labels = (
            attribute_type
            if isinstance(attribute_type, str)
            else "{" + ",".join(format_value(k, rng) for k in attribute_type) + "}"
        )
        lines.append(f"@attribute {format_value(name, rng)} {labels}")
    lines.append("@data")
    weights = [rng.choice([1.0, 1.0, 0.5]) for _ in rows]
    for row, weight in zip(rows, weights, strict=True):
        separator = rng.choice([",", " , ", "\t", ",,"])
        cells = [format_value(v, rng) for v in row]
        line = separator.join(cells)
        if rng.random() < 0.3:
            zeros = [
                0 if isinstance(attribute_type, str) else attribute_type[0]
                for attribute_type in attribute_types
            ]
            line = (
                "{"
                + separator.join(f"{k} {c}" for k, c in enumerate(cells) if row[k] != zeros[k])
                + "}"
            )
        weight_suffix = f"{separator}{{{weight}}}" if weight != 1 else ""
        lines.append(line + weight_suffix + rng.choice(["", ",", " % it's"]))
    data = read(write_file(rng.choice(["\n", "\r\n"]).join(lines)))
    assert (list(data.names), list_weights(data)) == (names, weights)
    assert list_rows(data) == [list(row) for row in rows]


def tokenize_reference(line):
    """Tokenize `line` character by character, like Java's StreamTokenizer as Weka configures it."""
    tokens, rest = [], list(line)
    while rest and rest[0] != "%":
        first, word = rest.pop(0), ""
        if first in "'\"":
            while (char := rest.pop(0)) != first:
                if char == "\\":
                    char = rest.pop(0)
                    char = {"a": "\a", "b": "\b", "t": "\t", "n": "\n"}.get(char, char)
                word += char
            tokens.append(word)
        elif first in "{}":
            tokens.append((first,))
        elif first not in " ,":
            while rest and rest[0] not in " ,%'\"{}":
                word += rest.pop(0)
            tokens.append(None if first + word == "?" else first + word)
    return tokens


def test_tokenizer_matches_reference(write_file):
    rng = random.Random(0)
    n_read = 0
    header = "@relation r\n@attribute p string\n@attribute q string\n@data\n"
    for _ in range(400):
        parts = ["a", "n", "?", "'", '"', "\\", "%", ",", " ", "'a'", "'\\''", "''", "{"]
        lines = [
            "".join(rng.choices(parts, k=rng.randint(2, 6))) for _ in range(rng.choice([1, 1, 2]))
        ]
        try:
            rows = [row for row in map(tokenize_reference, lines) if row]
        except IndexError:  # A quote is not closed.
            rows = []
        path = write_file(header + "\n".join(lines))
        if rows and all(len(row) == 2 and ("{",) not in row for row in rows):
            assert list_rows(read(path)) == rows, lines
            n_read += 1
        else:
            with pytest.raises(FileError):
                read(path)
    assert n_read > 25


def test_corrupt_files_parse_or_raise_file_error(write_file):
    rng = random.Random(0)
    outcomes = []
    samples = [path.read_bytes() for path in sorted(CASES_DIRECTORY.glob("*.arff"))]
    for _ in range(400):
        content = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(content))
            content[offset : offset + rng.choice([0, 1, 9])] = rng.choices(
                b"{}'\"\\%,?\n\r @0-e\0\xff", k=rng.randint(0, 2)
            )
        try:
            data = read(write_file(content))
        except FileError as error:
            outcomes.append(False)
            assert "\n" not in str(error)
        else:
            outcomes.append(True)
            assert data.frame.shape == (len(data.lines), len(data.names))
    assert 0.05 < np.mean(outcomes) < 0.95


@pytest.mark.parametrize("row", ["{k},'b c','é {k}'", "{{0 {k},2 'é {k}'}}"])
def test_result_is_independent_of_block_size(row, write_file, monkeypatch):
    rows = [row.format(k=k) + (",{2}" if k == 250 else "") for k in range(300)]
    path = write_file((HEADER + "\n".join(rows)).replace("\n", "\r\n"))
    whole = read(path)
    monkeypatch.setattr(source, "BLOCK_BYTES", 101)
    data, chunks = read(path), list(read_chunks(path, like=whole.layout))
    assert len(chunks) > 3
    assert (
        list_rows(whole) == list_rows(data) == [row for chunk in chunks for row in list_rows(chunk)]
    )
    assert data.lines.tolist() == list(range(6, 306)) and list_weights(data).index(2) == 250
