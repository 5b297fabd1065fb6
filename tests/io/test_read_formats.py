"""Excel, Parquet, LIBSVM, IDX and DataFrames, and the limits on size."""

import gzip
import pickle
import random
import struct
import uuid
import zipfile
from dataclasses import replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xlsxwriter
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from scipy import sparse
from sklearn.datasets import dump_svmlight_file, load_svmlight_file

from widemargin.io import limits, source
from widemargin.io.dataset import FileError
from widemargin.io.reading import from_frame, read, read_chunks


@pytest.fixture
def write_file(tmp_path):
    def write_content(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write_content


def to_column_lists(frame):
    return {name: [None if pd.isna(v) else v for v in column] for name, column in frame.items()}


def write_workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for start_cell, row in rows.items():
                sheet.write_row(start_cell, row)
    return path


def test_excel(tmp_path, write_file):
    rows = {
        "A1": ["Flats"],
        "B3": ["id", "seen", "size", "let"],
        "B4": ["007", date(2024, 2, 1), 1.625, True],
        "B6": ["012", datetime(2024, 2, 3, 8, 15), None, False],
    }
    path = write_workbook(tmp_path / "a.xlsx", About={"A1": ["Notes"], "A2": ["none"]}, Flats=rows)
    for data in read(path), read(write_file(gzip.compress(path.read_bytes()))):
        assert to_column_lists(data.frame) == {
            "id": ["007", "012"],
            "seen": [datetime(2024, 2, 1), datetime(2024, 2, 3, 8, 15)],
            "size": [1.625, None],
            "let": ["True", "False"],
        }
        assert data.lines.tolist() == [4, 6] and "'Flats', and not from 'About'" in data.notes[0]
    assert to_column_lists(read(path, sheet="About").frame) == {"Notes": ["none"]}
    with pytest.raises(FileError, match="its sheets are 'About', 'Flats'"):
        read(path, sheet="Rents")
    with pytest.raises(FileError, match="cut off"):
        read(write_file(path.read_bytes()[:-200]))


def test_excel_numbers_typed_as_text(tmp_path):
    rows = {"A1": ["a", "b", "c"], "A2": ["0,5", "25.000", 1.625], "A3": ["1,5", "1.250", 2.125]}
    data = read(write_workbook(tmp_path / "a.xlsx", Sheet=rows))
    assert to_column_lists(data.frame) == {"a": [0.5, 1.5], "b": [25000, 1250], "c": [1.625, 2.125]}


def write_formatted_workbook(path, cells):
    """Write a column "rate" of (value, number format) cells, and a column "y"."""
    if path.suffix == ".xls":
        sheet = (book := xlwt.Workbook()).add_sheet("Sheet")
        make_style = lambda code: xlwt.easyxf(num_format_str=code)  # noqa: E731
    else:
        sheet = (book := xlsxwriter.Workbook(path)).add_worksheet()
        make_style = lambda code: book.add_format({"num_format": code})  # noqa: E731
    for row, (value, code) in enumerate([("rate", "General"), *cells]):
        sheet.write(row, 0, value, make_style(code))
        sheet.write(row, 1, "a" if row else "y")
    if path.suffix == ".xls":
        book.save(path)
    else:
        book.close()
    return path


@pytest.mark.parametrize("name", ["a.xlsx", "a.xls"])
def test_percent_cells_use_the_displayed_value(name, tmp_path, write_file):
    like = read(write_file("rate,y\n12%,a\n7.5%,b\n")).layout
    path = write_formatted_workbook(tmp_path / name, [(0.9, "0%"), (0.07, "0.0%"), (1, "General")])
    assert read(path, like=like).frame["rate"].tolist() == [90, 7, 100]
    assert read(path).layout.units == like.units == (("rate", "%"),)
    assert read(path, like=replace(like, units=None)).frame["rate"].tolist() == [0.9, 0.07, 1]
    path = write_formatted_workbook(tmp_path / name, [(90, '0"%"'), (7, "0\\%")])
    assert read(path, like=like).frame["rate"].tolist() == [90, 7]


def test_time_cells_agree_with_their_text(tmp_path, write_file):
    text = read(write_file("rate,y\n18:55,a\n26:00:01,a\n"))
    cells = [(time(18, 55), "hh:mm"), (timedelta(hours=26, seconds=1), "[h]:mm:ss")]
    path = write_formatted_workbook(tmp_path / "a.xlsx", cells)
    for data in text, read(path), read(path, like=text.layout):
        assert data.frame["rate"].tolist() == [68100, 93601]


@pytest.mark.parametrize("stored_result", ["", 0])
def test_formulas_without_stored_results(stored_result, tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "double", "computed"])
        for row in range(1, 4):
            sheet.write(row, 0, row)
            sheet.write_formula(row, 1, f"=2*A{row + 1}", None, stored_result)
            sheet.write_formula(row, 2, f"=A{row + 1}-1", None, row - 1)
        sheet.write(4, 0, "Total")
        sheet.write_formula(4, 1, "=SUM(B2:B4)", None, stored_result)
    with pytest.raises(FileError, match=r"line 2, column 'double': .*formulas with no stored"):
        read(path)
    assert read(path, lenient_columns=["double"]).frame["computed"].tolist() == [0, 1, 2]


def test_empty_sheet_rows_can_be_kept(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Sheet={"A1": ["x", "y"], "A2": [1, 2], "A4": [3, 4]})
    assert to_column_lists(read(path, keep_empty_rows=True).frame)["x"] == [1, None, 3]


def test_unsupported_formats_are_identified(tmp_path):
    np.savez(tmp_path / "a.npz", X=np.eye(2))
    np.save(tmp_path / "a.npy", np.eye(2))
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([1.5] * 9))
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("table.csv", "x\n1\n")
    for path, description in {
        tmp_path / "a.npz": "NumPy or SciPy archive",
        tmp_path / "a.npy": "NumPy array",
        tmp_path / "a.pkl": "pickle",
        tmp_path / "a.zip": "ZIP archive of 'table.csv'",
        min((Path(__file__).parents[1] / "saved_models").rglob("*.wm")): "widemargin model file",
    }.items():
        with pytest.raises(FileError, match=description):
            read(path)


def test_parquet_int96_dates_past_2262(tmp_path):
    expected = [datetime(9999, 12, 31), datetime(1, 1, 1), datetime(2024, 2, 1, 8, 15)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    parquet.write_table(pa.table({"until": expected}), path := tmp_path / "a.parquet", **options)
    assert read(path).frame["until"].tolist() == expected


def test_parquet_uncommon_types_and_duplicate_names(tmp_path):
    key = uuid.UUID(int=2**127 + 255)
    fields = [
        ("point", pa.array([{"a": 1, "b": "x"}, None])),
        ("view", pa.array(["é", None], pa.string_view())),
        ("blob", pa.array([b"ok", b"\xff\xfe"])),
        ("bytes", pa.array([b"ok", None])),
        ("key", pa.array([key.bytes, None], pa.uuid())),
        ("month", pa.array(pd.array(["2020-01", None], "period[M]"))),
        ("band", pa.array(pd.arrays.IntervalArray.from_breaks([0, 1, 2]))),
        ("tags", pa.array([["a"], []])),
        ("x", pa.array([1, 2])),
        ("x", pa.array(["a", "b"])),
    ]
    table = pa.table([array for _, array in fields], [name for name, _ in fields])
    parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    data = read(path)
    assert to_column_lists(data.frame) == {
        "view": ["é", None],
        "bytes": ["ok", None],
        "key": [str(key), None],
        "month": ["2020-01", None],
        "band": ["(0, 1]", "(1, 2]"],
        "x": [1, 2],
        "x (2)": ["a", "b"],
    }
    assert [note.split("'")[1] for note in data.notes] == ["point", "blob", "tags"]
    data = from_frame(pd.DataFrame({"tags": [[1], []], "blob": [b"\xff", b""], "y": [True, False]}))
    assert data.names == ("y",) and data.boolean_columns == {"y"} and len(data.notes) == 2


@pytest.mark.parametrize(
    "first_row", ["1 qid:1", "1.5e-05", "-1.5E+3 1:1", "1 qid:1 # no features", "2 qid:3 2:1"]
)
def test_svmlight_first_rows(first_row, write_file):
    path = write_file(f"{first_row}\n0 qid:4 1:2 3:4\n")
    X, y = load_svmlight_file(path)
    data = read(path)
    assert np.array_equal(data.matrix.toarray(), X.toarray())
    assert data.table["label"].tolist() == y.tolist()


def test_svmlight_costs_are_row_weights(write_file):
    data = read(write_file("1 cost:2.5 1:2\n\n-1 1:3 # cost:9\n1 qid:1 cost:0\n"))
    assert data.weights.tolist() == [2.5, 1, 0]
    assert data.matrix.toarray().tolist() == [[2], [3], [0]]


@pytest.mark.parametrize("text", ["1,2 1:1\n", "1,2\n3 1:1\n", "3 1:1\n0,4 2:1\n"])
def test_multilabel_files_are_rejected_as_such(text, write_file):
    with pytest.raises(FileError, match="multilabel"):
        read(write_file(text))


def test_precomputed_kernel_format(write_file):
    train = read(write_file("1 0:1 1:4 2:6 3:1\n2 0:2 1:6 2:18 3:0\n1 0:3 1:1 2:0 3:1\n"))
    assert train.matrix.toarray().tolist() == [[4, 6, 1], [6, 18, 0], [1, 0, 1]]
    for serial_number in "?", "7":
        test = read(write_file(f"1 0:{serial_number} 1:2 2:0 3:1\n"), like=train.layout)
        assert test.matrix.toarray().tolist() == [[2, 0, 1]]
    zero_based = read(write_file("1 0:1 1:4 2:6\n2 0:2 1:7 2:18\n"))
    assert zero_based.matrix.toarray().tolist() == [[1, 4, 6], [2, 7, 18]]


def test_parquet(tmp_path, write_file):
    table = pa.table(
        {
            "count": pa.array([1, None], pa.int8()),
            "key": [2**60 + 1, 5],
            "price": [Decimal("1.25"), None],
            "day": [date(2024, 2, 1), None],
            "moment": pa.array([3600, None], pa.timestamp("s", "Asia/Tokyo")),
            "zip": ["12", "34"],
            "size": pa.array(["S", None]).dictionary_encode(),
            "let": [True, None],
            "__index_level_0__": [7, 9],
        }
    )
    parquet.write_table(table, path := tmp_path / "a.parquet", row_group_size=1)
    expected = {
        "count": [1, None],
        "key": [str(2**60 + 1), "5"],
        "price": [1.25, None],
        "day": [datetime(2024, 2, 1), None],
        "moment": [datetime(1970, 1, 1, 1), None],
        "zip": ["12", "34"],
        "size": ["S", None],
        "let": ["True", None],
    }
    for data in read(path), read(write_file(gzip.compress(path.read_bytes()))):
        assert to_column_lists(data.frame) == expected
    chunks = [chunk.frame for chunk in read_chunks(path, like=data.layout)]
    assert to_column_lists(pd.concat(chunks)) == expected
    with pytest.raises(FileError, match="cut off"):
        read(write_file(path.read_bytes()[:-20]))
    parquet.write_table(pa.table({"x": np.arange(37)}), path)
    with pytest.raises(FileError, match="not as many as it states"):  # The footer's row counts.
        read(write_file(path.read_bytes().replace(b"\x16\x4a", b"\x16\x4c")))
    parquet.write_table(pa.table({"parts": [[1, 2]]}), path)
    with pytest.raises(FileError, match="it holds only lists"):
        read(path)


@pytest.mark.parametrize(("index", "kept"), [("id", ["id"]), ("__null_dask_index__", [])])
def test_a_parquet_index_is_never_the_last_column(index, kept, tmp_path):
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 4]}, pd.Index([9, 7], name=index))
    frame.to_parquet(path := tmp_path / "a.parquet", index=True)
    assert to_column_lists(read(path).frame) == to_column_lists(
        frame.reset_index()[[*kept, "x", "y"]]
    )
    assert list(read(path).names) == [*kept, "x", "y"]


def test_libsvm_test_file_takes_the_base_and_width_of_training(write_file):
    train = read(write_file("# Zero-based\n+1 0:1 3:4 # a remark\n\n-1\n"))
    assert (train.layout.base, train.layout.width, train.lines.tolist()) == (0, 4, [2, 4])
    assert to_column_lists(train.frame) == {
        "0": [1, 0],
        "1": [0, 0],
        "2": [0, 0],
        "3": [4, 0],
        "label": [1, -1],
    }
    test = read(write_file(gzip.compress(b"1 1:5 2:6\n? 2:7\n1:8 9:1\n")), like=train.layout)
    assert test.matrix.toarray().tolist() == [[0, 5, 6, 0], [0, 0, 7, 0], [0, 8, 0, 0]]
    assert to_column_lists(test.table) == {"label": [1, None, None]} and "left out" in test.notes[0]


@settings(max_examples=20)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_libsvm_matches_scikit_learn(tmp_path_factory, seed, has_queries):
    rng = np.random.default_rng(seed)
    path = tmp_path_factory.getbasetemp() / "rows.svm"
    X = rng.normal(size=(8, 6)) * 10.0 ** rng.integers(-30, 30, (8, 6)) * (rng.random((8, 6)) < 0.3)
    X[0, :2] = 1
    queries = np.arange(8) if has_queries else None
    dump_svmlight_file(X, rng.normal(size=8), str(path), comment="A 1:2", query_id=queries)
    X, y = load_svmlight_file(path)
    data = read(path)
    assert np.array_equal(data.matrix.toarray(), X.toarray())
    assert data.table["label"].tolist() == y.tolist()


def test_sparse_column_names_are_lazy(write_file, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 64)
    data = read(write_file("1 1:2\n" * 300 + "0 1000000:3\n"))
    assert sparse.issparse(data.matrix) and data.matrix.shape == (301, 10**6)
    assert data.matrix[300, 10**6 - 1] == 3 and len(pickle.dumps(data.layout)) < 500
    assert data.names[-2:] == ["1000000", "label"] and data.names.index("1000000") == 10**6 - 1
    assert "0" not in data.names and "01" not in data.names


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1 2:1 1:1", "rising order"),
        ("1 2:1 2:1", "rising order"),
        ("1 2:1:3 4", "expected a number"),
        ("1 -2:1", "expected a number"),
        ("1 2:", "expected a number"),
        ("1 2000000000:1", "past the limit of 67,108,864 columns"),
        ("1 99999999999999999999:1", "past the limit"),
    ],
)
def test_libsvm_errors(row, message, write_file):
    with pytest.raises(FileError, match=f"line 3: .*{message}"):
        read(write_file(f"1 1:1\n\n{row}\n1 1:1\n"))


def encode_idx(array, code=8):
    return struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()


def test_idx(write_file, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 25)
    images, labels = np.arange(60, dtype="u1").reshape(10, 2, 3), np.arange(10, dtype="u1")
    path = write_file(gzip.compress(encode_idx(images)), "t-images-idx3-ubyte.gz")
    assert list(read(path).table) == [] and len(read(path)) == 10
    given = read(path, labels=write_file(encode_idx(labels[::-1]), "other"))
    assert given.table["label"].tolist() == labels[::-1].tolist()
    write_file(encode_idx(labels), "t-labels.idx1-ubyte")
    data = read(path)
    assert (data.kind, data.image_shape, data.matrix.dtype) == ("images", (2, 3), np.uint8)
    assert data.frame.iloc[1].tolist() == [6, 7, 8, 9, 10, 11, 1]
    chunks = list(read_chunks(path, like=data.layout))
    assert len(chunks) > 1 and pd.concat([c.frame for c in chunks], ignore_index=True).equals(
        data.frame
    )
    assert (from_frame(data.frame.iloc[:, ::-1], like=data.layout).matrix == data.matrix).all()
    assert read(write_file(encode_idx(images.astype(">f4"), 13))).matrix[1, 0] == 6
    with pytest.raises(FileError, match="images are 3 x 2, but in training they were 2 x 3"):
        read(write_file(encode_idx(images.reshape(10, 3, 2))), like=data.layout)
    with pytest.raises(FileError, match="9 labels for 10 images"):
        read(path, labels=write_file(encode_idx(labels[1:])))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((3, 2, 2), "promises 12 bytes of values but it has 8"),
        ((1, 2, 2), "promises 4 bytes of values but it has more"),
        ((2**32 - 1, 28, 28), "by its header, and the limit"),
        ((1, 2**31, 2**31), "in one image, by its header"),
        ((0, 2, 2), "no values"),
    ],
)
def test_inconsistent_idx_headers(sizes, message, write_file):
    with pytest.raises(FileError, match=message):
        read(write_file(struct.pack(">4I", 0x803, *sizes) + bytes(8)))


def test_dataframe_types():
    frame = pd.DataFrame(
        {
            0: pd.array([1, None], "Int64"),
            "mixed": [1.5, "?"],
            "grade": pd.Categorical([2, 1], categories=[2, 1, 3]),
            "day": ["2024-02-01", None],
            "let": [True, False],
            "band": pd.cut([1, 5], 2),
        },
        index=["p", "q"],
    )
    before = frame.copy()
    data = from_frame(frame)
    assert data.layout.types == ("number", "number", "category", "date", "text", "text")
    assert list(data.table["grade"].cat.categories) == ["2", "1", "3"]
    test_data = from_frame(pd.DataFrame({"GRADE": [3.0], "0": ["4"]}), like=data.layout)
    assert to_column_lists(test_data.frame) == {"grade": ["3"], "0": [4]}
    with pytest.raises(FileError, match="column 'mixed': in row 2, 'tall' is not a number"):
        from_frame(pd.DataFrame({"mixed": [1, "tall"]}), like=data.layout)
    data.frame.iloc[0, :2] = 9
    pd.testing.assert_frame_equal(frame, before)


def test_sparse_frames_stay_sparse(write_file):
    data = read(write_file("1 1:2 3:4\n0 2:1\n"))
    assert all(isinstance(data.frame[name].dtype, pd.SparseDtype) for name in "123")
    assert (from_frame(data.frame, like=data.layout).matrix != data.matrix).nnz == 0
    without_layout = from_frame(data.frame)
    assert without_layout.kind == "sparse" and to_column_lists(
        without_layout.frame
    ) == to_column_lists(data.frame)


def test_decompression_bombs_are_rejected(tmp_path, write_file, monkeypatch):
    monkeypatch.setattr(limits, "EXPANSION_ALLOWANCE_BYTES", 2**20)
    paths = [write_file(gzip.compress(b"1,2\n" * 2**21))]
    paths.append(write_workbook(tmp_path / "padded.xlsx", Sheet={"A1": ["x"]}))
    with zipfile.ZipFile(paths[-1], "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * 2**23)
    paths.append(write_workbook(tmp_path / "shared.xlsx", Sheet={"A1": ["x" * 30_000] * 1000}))
    long_strings = pa.DictionaryArray.from_arrays(np.zeros(1000, "i4"), ["x" * 10**6])
    for name, column in {"rows": pa.nulls(2 * 10**7, pa.int8()), "text": long_strings}.items():
        paths.append(tmp_path / f"{name}.parquet")
        options = {"compression": "zstd", "store_schema": False}
        parquet.write_table(pa.table({"x": column}), paths[-1], **options)
    for path in paths:
        with pytest.raises(FileError, match="expands more than 400 times"):
            read(path)


def test_corrupt_files_parse_or_raise_file_error(tmp_path, write_file):
    table = pa.table({"n": [1.5, 2, 3], "word": ["é", "b", "é"], "day": ["2024-02-01"] * 3})
    parquet.write_table(table, tmp_path / "a.parquet", compression=None)
    write_workbook(tmp_path / "a.xlsx", Sheet={"A1": ["n", "word"], "A2": [1.5, "é"]})
    samples = [(tmp_path / name).read_bytes() for name in ("a.parquet", "a.xlsx")]
    samples += [b"1 1:2 3:4\n0 2:1.5\n", encode_idx(np.ones((2, 2, 2), "u1"))]
    rng = random.Random(0)
    n_read = 0
    for sample in samples * 50:
        content = bytearray(sample)
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            data = read(write_file(content))
        except FileError as error:
            assert "\n" not in str(error)
        else:
            n_read += 1
            assert data.frame.shape == (len(data), len(data.names))
    assert 20 < n_read < 180


def test_sheet_bounding_box_is_limited(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", Sheet={"A1": [1], "XFD1048576": [2]})
    with pytest.raises(FileError, match="17,179,869,184 cells in a sheet"):
        read(path)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FILE_BYTES", 100, "bytes, and the limit is 100"),
        ("MAX_ROW_BYTES", 5, "line 301: .*bytes in one row"),
        ("MAX_CELLS", 50, "cells"),
        ("MAX_DENSE_COLUMNS", 1, "2 columns"),
    ],
)
def test_limits(limit, value, message, write_file, monkeypatch):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(FileError, match=message):
        read(write_file("1,2\n" * 300 + "3,456789"))


def test_paths_that_are_not_files(tmp_path):
    for path, message in (tmp_path / "none.csv", "No such file"), (tmp_path, "directory|denied"):
        with pytest.raises(FileError, match=message) as caught:
            read(path)
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
