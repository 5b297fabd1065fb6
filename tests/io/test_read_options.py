"""Separators, encodings, per-column options, empty rows and units."""

from dataclasses import replace

import pandas as pd
import pytest

from widemargin.io import source
from widemargin.io.dataset import FileError
from widemargin.io.inference.units import check_units
from widemargin.io.reading import from_frame, read, read_chunks


@pytest.fixture
def write_file(tmp_path):
    def write_content(text, encoding="utf-8"):
        (path := tmp_path / "table.csv").write_bytes(text.encode(encoding))
        return path

    return write_content


def list_rows(frame):
    return [[None if pd.isna(value) else value for value in row] for row in frame.to_numpy(object)]


CARS = [[18, 8, 3504, "ford torino, gt"], [15.5, 6, 693, "amc"], [9, None, 2100, "vw rabbit"]]
ALIGNED = (
    '18.0   8   3504.\t"ford torino, gt"\n15.5   6    693.\t"amc"\n 9.0   ?   2100.\t"vw rabbit"\n'
)


@pytest.mark.parametrize(
    "text",
    [
        ALIGNED,
        ALIGNED.replace('"', ""),
        ALIGNED.replace("\t", "  "),
        "mpg cylinders weight\tname\n" + ALIGNED,
        "mpg\tcylinders\tweight\tname\n" + ALIGNED,
        "18\t8\t\t3504\tford torino, gt\n15.5\t6\t693\tamc\n9\t?\t2100\tvw rabbit\n",
        "a\t\tb\tc\td\n18\t8\t3504\tford torino, gt\n15.5\t\t\t6\t693\tamc\n9\t\t2100\tvw rabbit\n",
    ],
)
def test_aligned_columns(text, write_file):
    assert list_rows(read(write_file(text)).frame) == CARS


def test_aligned_columns_without_missing_values(write_file):
    text = '18.0   8   3504.\t"ford"\n15.5   6    693.\t"amc"\n'
    expected = [[18, 8, 3504, "ford"], [15.5, 6, 693, "amc"]]
    assert list_rows(read(write_file(text)).frame) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("point\ty\n1.5 2.5\ta\n3.5 4.5\tb\n", [["1.5 2.5", "a"], ["3.5 4.5", "b"]]),
        ("1 234\ta\n5 678\tb\n", [[1234, "a"], [5678, "b"]]),
        ("1,5;2,5\n3,5;4,5\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("1,a|b,2\n3,c|d,4\n", [[1, "a|b", 2], [3, "c|d", 4]]),
        ("id,tags\nx,a;b;c\ny,d;e;f\n", [["x", "a;b;c"], ["y", "d;e;f"]]),
        ("name;n\nLee, Ann;1\nKim, Jo;2\n", [["Lee, Ann", 1], ["Kim, Jo", 2]]),
        ('path,n\n"C:\\a\\",1\n"D:\\",2\n', [["C:\\a\\", 1], ["D:\\", 2]]),
        ("era,n\n'90s,1\nthe boys',2\n", [["'90s", 1], ["the boys'", 2]]),
        ("a,b\n'it\\'s, ok',1\n'z',2\n", [["it's, ok", 1], ["z", 2]]),
    ],
)
def test_dialect_detection(text, expected, write_file):
    assert list_rows(read(write_file(text)).frame) == expected


def test_separator_overrides_detection(write_file):
    path = write_file("a;b,c\n1;2,3\n")
    assert read(path, separator=";").names == ("a", "b,c")
    assert read(path, separator="comma").names == ("a;b", "c")
    assert list_rows(read(write_file("a\tb  c\n1 \t2 3\n"), separator="space").frame) == [[1, 2, 3]]
    with pytest.raises(ValueError, match="--separator must be one character"):
        read(path, separator="ab")


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        ("Ł5", "cp1250"),
        ("£5", "cp1252"),
        ("Šiauliai", "cp1257"),
        ("é", "utf-16-be"),
        ("é", "cp500"),
    ],
)
def test_encoding_overrides_detection(word, encoding, write_file):
    data = read(write_file(f"x,n\nb{word},1\n", encoding), encoding=encoding)
    assert list_rows(data.frame) == [[f"b{word}", 1]] and not data.notes


def test_encoding_messages_name_the_option(write_file):
    path = write_file("x,n\nŁódź,1\n", "cp1250")
    assert "Windows-1250" in (note := read(path).notes[0]) and "--encoding" in note
    with pytest.raises(FileError, match=r"line 2: .*not in utf-8; give --encoding"):
        read(path, encoding="utf-8")
    for encoding in "klingon", "base64":
        with pytest.raises(ValueError, match="--encoding must name a text encoding"):
            read(path, encoding=encoding)
    assert read(write_file('"x,y",n\n1,2\n', "utf-8-sig"), encoding="utf-8").names == ("x,y", "n")


@pytest.mark.parametrize(
    "options",
    [
        {"lenient_columns": ["SENSOR", "absent"]},
        {"lenient_columns": ["1,2"]},
        {"strict_columns": ["last"]},
        {"text_columns": ["sensor"]},
    ],
)
def test_invalid_value_is_accepted_in_lenient_columns(options, write_file):
    rows = "sensor,y\n" + "".join(f"{k}.5,{k}\n" for k in range(49))
    like = read(write_file(rows)).layout
    path = write_file(rows + "faulty,0\n")
    with pytest.raises(FileError, match="'faulty' is not a number"):
        read(path, strict_columns=["sensor"])
    for data in read(path, **options), next(read_chunks(path, like=like, **options)):
        assert list_rows(data.frame)[-2:] == [["48.5", 48], ["faulty", 0]]


def test_verbatim_and_optional_columns_of_a_headerless_file(write_file):
    like = read(write_file("a,1.5,2\nb,2.5,3\na,0.5,4\n")).layout
    data = read(write_file("1.50,2\n"), like=like, optional_column="column 1", verbatim=["1"])
    assert data.frame.to_dict("list") == {"column 2": [1.5], "column 3": [2]}
    assert data.verbatim.to_dict("list") == {"column 2": ["1.50"]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,y\n1,a\n,\n3,b\n", [1, None, 3]),
        ('x,y\n"",""\n1, "a"\n\n3,b\n', [None, 1, 3]),
        ("x,y\n1,a\n\n3,b\n,\n\n", [1, 3, None]),
        ("x,y\n1,a\n,\n,\n,\n", [1]),
        ("x,y\n1,a\n3,b\n,\nSource: us,\n", [1, 3]),
        ("x,y\n,\n,\n", [None, None]),
        (",\n1,a\n", [None, 1]),
        ('x\n1\n""\n3\n', [1, None, 3]),
        ('x\n1\n""\n', [1, None]),
        ("x\n1\n\n3\n\n", [1, None, 3]),
        ('x\r\r\n1\r\r\n""\r\r\n3\r\r\n', [1, None, 3]),
    ],
)
def test_empty_rows_can_be_kept(text, expected, write_file):
    like = read(write_file("x,y\n1,a\n")).layout
    path, options = write_file(text), {"like": like, "keep_empty_rows": True}
    chunks = pd.concat(chunk.frame for chunk in read_chunks(path, **options))
    for frame in read(path, **options).frame, chunks:
        assert [row[0] for row in list_rows(frame)] == expected


def test_empty_rows_keep_their_position_across_blocks(write_file, monkeypatch):
    expected = [[k, "a"] if k % 3 == 0 and not 300 < k < 900 else [None] * 2 for k in range(1201)]
    path = write_file("x,y\n" + "".join(",\n" if k is None else f"{k},a\n" for k, _ in expected))
    monkeypatch.setattr(source, "BLOCK_BYTES", 64)
    chunks = list(read_chunks(path, like=read(path).layout, keep_empty_rows=True))
    assert len(chunks) > 2 and list_rows(pd.concat(chunk.frame for chunk in chunks)) == expected


@pytest.mark.parametrize(
    ("trained", "predicted", "message"),
    [
        ("2 kg", ["2000 g"], "line 2, column 'x': the unit is 'g', but in training it was 'kg'"),
        ("2 kg", ["2 kg", "3 kg", "2000 g"], "line 4, .*'g', but in training it was 'kg'"),
        ("$5", ["€5"], r"'€', but in training it was '\$'"),
        ("5 mW", ["5 MW"], "'MW', but in training it was 'mW'"),
        ("0.12", ["90%"], "'%', but in training there was none"),
    ],
)
def test_a_changed_unit_is_an_error(trained, predicted, message, write_file):
    like = read(write_file(f"x,y\n{trained},a\n")).layout
    path = write_file("x,y\n" + "".join(f"{value},a\n" for value in predicted))
    with pytest.raises(FileError, match=message):
        read(path, like=like)
    with pytest.raises(FileError, match="in training"):
        from_frame(pd.DataFrame({"x": predicted}), like=like)
    if len(predicted) == 1:
        with pytest.raises(FileError, match="in training"):
            check_units(data := read(path), like)
        assert read(path, like=replace(like, units=None)).frame.equals(data.frame)


@pytest.mark.parametrize(
    ("trained", "predicted", "expected"),
    [
        (["2 kg"], "3", 3),
        (["2 kg"], "3 Kg", 3),
        (["2 lbs"], "3 lb", 3),
        (["2 kg"], "null kg", None),
        (["$5"], "USD 6", 6),
        (["2h 50m"], "45m", 2700),
        (["59:38", "1:02:11"], "18:55", 1135),
        (["6:59:38"], "18:55", 68100),
    ],
)
def test_compatible_units(trained, predicted, expected, write_file):
    like = from_frame(pd.DataFrame({"x": trained})).layout
    assert list_rows(read(write_file(f"x\n{predicted}\n"), like=like).frame) == [[expected]]


def test_assumed_conventions(write_file):
    assert read(write_file("d,n\n01/02/2024,1\n")).assumed_conventions == {"date_order"}
    assert not read(write_file("d;n\n13/02/2024;1,5\n")).assumed_conventions
