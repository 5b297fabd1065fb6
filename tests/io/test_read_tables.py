"""The delimited-text reader: dialects, encodings, headers, value formats and errors."""

import bz2
import csv
import gzip
import io
import lzma
import random
import re
from compression import zstd

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from widemargin.io import source
from widemargin.io.dataset import FileError
from widemargin.io.reading import read, read_chunks

EXPECTED_FRAME = pd.DataFrame(
    {
        "name": ["O'Brien", 'Ann "A" Lee', "Kim, Jo; Jr", "two\nlines", "Céline"],
        "born": pd.to_datetime(
            ["2019-03-27", "2020-11-02", None, "2018-07-04", "2018-01-24"]
        ).as_unit("us"),
        "height": [1.75, -1.5, np.nan, 1234.5, 2.0],
        "rent": [25000, 850, 1200, 47000, 5200],
    }
)
TEXT = EXPECTED_FRAME.to_csv(index=False, lineterminator="\n")


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def write_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def list_values(column):
    return [None if pd.isna(value) else value for value in column]


def format_csv(frame=EXPECTED_FRAME, **options):
    return frame.to_csv(index=False, **{"lineterminator": "\n", **options})


def format_column_csv(cells, separator=","):
    return format_csv(pd.DataFrame({"x": cells, "y": "w"}), sep=separator)


CSV_VARIANTS = {
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode()),
    "xz": lzma.compress(TEXT.encode()),
    "zstd": zstd.compress(TEXT.encode()),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16 with tabs": format_csv(sep="\t").encode("utf-16"),
    "UTF-16 without a BOM": TEXT.encode("utf-16-le"),
    "Windows code page": TEXT.encode("cp1252"),
    "decomposed accents": TEXT.replace("é", "e\u0301"),
    "Windows line endings": TEXT.replace("\n", "\r\n"),
    "Mac line endings": TEXT.replace("\n", "\r"),
    "no final line ending": TEXT.strip(),
    "semicolons and decimal commas": format_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "pipes": format_csv(sep="|"),
    "sep line": "sep=;\n" + format_csv(sep=";"),
    "all quoted": format_csv(quoting=csv.QUOTE_ALL),
    "backslashes": format_csv(doublequote=False, escapechar="\\", quoting=csv.QUOTE_NONNUMERIC),
    "spaces": TEXT.replace(",2", " , 2").replace('\n"Kim', '\n  "Kim').replace(",rent", ", rent "),
    "title": "Tenants, by year\n\n" + TEXT,
    "padded title": "Tenants,,,\nExported,2024-01-31,,\n,,,\n" + TEXT,
    "units": TEXT.replace("rent\n", "rent\n-,,m,$ a month\n"),
    "dashes below the header": TEXT.replace("rent\n", "rent\n---,---,---,---\n"),
    "comments": "# From the office, 2024\n" + TEXT + "# The end\n",
    "empty rows": TEXT.replace("\nCé", "\n\n,,,\n \nCé") + ",,,\n\n",
    "empty columns": format_csv(EXPECTED_FRAME.assign(**{"": None})[["", *EXPECTED_FRAME, ""]]),
    "separators after rows": TEXT.replace("0\n", "0,\n"),
    "NA markers": format_csv(na_rep="NA"),
    "question marks": format_csv(na_rep=" ?"),
    "spreadsheet errors": format_csv(na_rep="#DIV/0!"),
    "American dates": format_csv(date_format="%m/%d/%y"),
    "month names": format_csv(date_format="%a, %d %b %Y"),
    "thousands": format_csv(EXPECTED_FRAME.assign(rent=EXPECTED_FRAME["rent"].map("${:,}".format))),
    "totals": TEXT + "Total,,,79250\n",
    "summaries and a source": TEXT + "Summe,,,79250\nAverage,,,15850\n\nSource: the office\n",
    "unlabeled sums": TEXT + ",,1236.75,79250\n",
    "footnotes": TEXT + ",,,\nAll figures are provisional,,,\nAsk Ann,,,\n",
    "a count of rows": TEXT + "(5 rows)\n",
    "many comments": "# Column 1: the name; see below\n#\n" * 200 + TEXT,
    "concatenated files": TEXT.replace('\n"Kim', '\n\ufeffname,born,height,rent\n"Kim'),
    "German dates": format_csv(date_format="%d. %b %Y")
    .replace("Mar", "März")
    .replace("Jan", "Jän."),
    "Japanese dates": format_csv(date_format="%Y年%m月%d日"),
    "spaced dates": format_csv(date_format="%d. %m. %Y"),
}


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_give_the_same_frame(content, write_file):
    data = read(write_file(content))
    (chunk,) = read_chunks(data.path, like=data.layout)
    pd.testing.assert_frame_equal(data.frame, EXPECTED_FRAME)
    pd.testing.assert_frame_equal(chunk.frame, EXPECTED_FRAME)


@pytest.mark.parametrize(
    "word",
    [
        "£ España crème",
        "Tromsø",
        "café",
        "5 °C",
        "José",
        "£5",
        "Peña Muñoz Ibáñez",
        "España",
        "mañana",
        "Genève",
        "Hélène",
        "naïve",
        "Camões",
    ],
)
def test_western_text_is_decoded_as_cp1252(word, write_file):
    data = read(write_file(("place,n\n" + "Paris,2\n" * 300 + f"{word},1\n").encode("cp1252")))
    assert data.frame["place"][300] == word
    # Several code pages encode é alike.
    named_encoding = re.search(r"Windows-\d+", data.notes[0])[0]
    assert word.encode(named_encoding) == word.encode("cp1252")


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Москва Казань Самара"),
        ("cp1253", "Αθήνα Πάτρα Λάρισα"),
        ("cp1254", "İstanbul Eskişehir Diyarbakır"),  # noqa: RUF001
        ("cp1255", "ירושלים חיפה אילת"),
        ("cp1256", "القاهرة بغداد دمشق"),
        ("cp932", "東京都 さいたま市 大阪府"),
        ("gbk", "北京市 上海市 广州市"),
        ("cp950", "臺北市 高雄市 臺中市"),
        ("utf-16", "上海市 东京上野 上上"),  # In UTF-16, 上 contains the byte 0x0A.
        ("cp949", "서울특별시 부산광역시 인천"),
        ("cp1250", "Łódź Białystok Gdańsk"),
        *(("cp1250", word) for word in ["Łódź", "Wrocław", "Plzeň", "Győr", "Timişoara"]),
        ("cp1254", "Eskişehir"),
    ],
)
def test_other_code_pages(encoding, words, write_file):
    text = "place,n\n" + "".join("Newcastle,2\n" * 1999 + f"{w},1\n" for w in words.split())
    assert (
        read(write_file(text.encode(encoding))).frame["place"][1999::2000].tolist() == words.split()
    )


SMALL = "a,b,c\n1,2.5,x\n2,3.5,y\n3,4.5,x\n"


@pytest.mark.parametrize(
    "text",
    [
        *(SMALL.replace(",", separator) for separator in (":", "^", "\uff0c", "   ")),
        "".join(f'"{line}"\n' for line in SMALL.split()),
        SMALL.replace("\n", ";;\n"),
        SMALL + "Exported on Monday\n",
    ],
)
def test_rare_separators_and_lines_in_one_cell(text, write_file):
    data = read(write_file(text))
    assert data.frame.to_csv(index=False, lineterminator="\n") == SMALL
    assert data.lines.tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["1,234.5", "12,34,567", "-7"], ",", [1234.5, 1234567, -7]),
        (["25,000", "1,250"], ",", [25000, 1250]),
        (["25,000", "850"], "\t", [25000, 850]),
        (["25.000", "850"], ";", [25000, 850]),
        (["1.234", "2.345"], ";", [1.234, 2.345]),
        (["1.234,5 €", "1\xa0000 €", "2"], ";", [1234.5, 1000, 2]),
        (["1'234.5", "\u22123", "(4)", "5-", "\uff16"], ",", [1234.5, -3, -4, -5, 6]),
        (["12%", "7.5 %", "-"], ",", [12, 7.5, None]),
        (["12 kg", "7 kg", "unknown"], ",", [12, 7, None]),
        (["12kg", "7.5kg", "#WERT!"], ",", [12, 7.5, None]),
        ([" $ 1,200.00 ", " $ -   ", " $ (5.00)"], ",", [1200, 0, -5]),
        (["kr 12,-", "kr 7,50"], ";", [12, 7.5]),
        (['="007"', '="12"'], ",", ["007", "12"]),
        (["12a", "14a", "3a"], ",", ["12a", "14a", "3a"]),
        (["0.1", "None", "1e3", "N/A"], ",", [0.1, None, 1000, None]),
        (["007", "12", "?"], ",", ["007", "12", None]),
        (["9007199254740993", "1"], ",", ["9007199254740993", "1"]),
        (["1 day", "2 days", "3 days", "4 days"], ",", ["1 day", "2 days", "3 days", "4 days"]),
        (["$5", "€6"], ",", ["$5", "€6"]),
        (["2", "3", "5more", "5more", "4"], ",", ["2", "3", "5more", "5more", "4"]),
        (["1.2.10", "1.3.11"], ",", ["1.2.10", "1.3.11"]),
        (["Mar 2024", "May 2024"], ",", ["Mar 2024", "May 2024"]),
        (["None", "Some", "NA", "?", "-"], ",", ["None", "Some", None, None, "-"]),
        (["ZA", "NA", "BW", ""], ",", ["ZA", "NA", "BW", None]),
        (["M", "NA", "F"], ",", ["M", None, "F"]),
        (["EMEA", "NA", "APAC"], ",", ["EMEA", "NA", "APAC"]),
        (["Europe", "NA", "Asia"], ",", ["Europe", "NA", "Asia"]),
        (["TRUE", "NA", "FALSE"], ",", ["TRUE", None, "FALSE"]),
        (["YES", "NA", "NO"], ",", ["YES", None, "NO"]),
        (["3.1", "3.10", "3.9", "other"] * 3, ",", ["3.1", "3.10", "3.9", "other"] * 3),
        (["3.1", "3.10", "3.9"], ",", ["3.1", "3.10", "3.9"]),
        (["3.1", "3.10", "3.99"], ",", [3.1, 3.1, 3.99]),
        (["68 kW", "null kW", "70 kW", "kW", "- kW"], ",", [68, None, 70, None, None]),
        (["null bhp", "null bhp", "58.2 bhp"], ",", [None, None, 58.2]),
        (["$5", "$NaN", "$7"], ",", [5, None, 7]),
        (["########", "####", "1.5"], ",", [None, None, 1.5]),
        (["2024-01-31", "########"], ",", [pd.Timestamp("2024-01-31"), None]),
        (["18:55", "6:59:38", "12:05 AM", "1:30 p.m."], ",", [68100, 25178, 300, 48600]),
        (["2h 50m", "19h", "5m", "1 hr 5 mins", "PT1M30S"], ",", [10200, 68400, 300, 3900, 90]),
        (["59:38", "1:02:11", "DNF"], ",", [3578, 3731, None]),
        (["1:23.5", "0:59"], ",", [83.5, 59]),
        (["-0:30", "2 days 01:00:00", "-1 day, 23:00:00"], ",", [-1800, 176400, -3600]),
        (["2d", "3d", "4s"], ",", ["2d", "3d", "4s"]),
        (["45 min", "50 min"], ",", [45, 50]),
        (["09:00", "12:00"] * 5, ",", ["09:00", "12:00"] * 5),
    ],
)
def test_value_parsing(cells, separator, expected, write_file):
    assert list_values(read(write_file(format_column_csv(cells, separator))).frame["x"]) == expected


@pytest.mark.parametrize(
    ("cells", "expected_first", "is_assumed"),
    [
        (["01/02/2024", "13/02/2024"], "2024-02-01", False),
        (["01/02/2024", "01/13/2024"], "2024-01-02", False),
        (["01/02/2024", "03/04/2024"], "2024-01-02", True),
        (["01/11/2023", "01/12/2023", "01/01/2024"], "2023-11-01", True),
        (["01.02.2024", "03.04.2024"], "2024-02-01", True),
        (["March 7th, 2019 8:15 PM", "2019/3/8"], "2019-03-07 20:15", False),
        (["7 de marzo de 2019 8:15 p. m.", "2019-Mar-08 9 AM"], "2019-03-07 20:15", False),
        (["2019-03-07 08.15.30,5", "1er août 2019"], "2019-03-07 08:15:30.5", False),
        (["2019-03-07T00:15:00.5+05:30", "2019-03-07T00:15Z"], "2019-03-06 18:45:00.5", False),
    ],
)
def test_dates(cells, expected_first, is_assumed, write_file):
    data = read(write_file(format_column_csv(cells)))
    assert data.frame["x"][0] == pd.Timestamp(expected_first) and data.frame["x"].notna().all()
    assert any(" first" in note for note in data.notes) == is_assumed


def test_addresses_do_not_set_the_decimal_mark(write_file):
    data = read(write_file('host,bytes\n192.168.100.200,"1,250"\n10.0.0.1,"2,500"\n'))
    assert data.frame["bytes"].tolist() == [1250, 2500] and data.layout.decimal != ","


def test_other_columns_then_layout_resolve_ambiguity(write_file):
    train = read(write_file("a;b;c;d\n1,234;0,5;01/02/2024;01/31/2024\n"))
    assert list_values(train.frame.iloc[0])[::2] == [1.234, pd.Timestamp("2024-01-02")]
    test = read(write_file("a;c\n2,345;03/04/2024\n"), like=train.layout)
    assert list_values(test.frame.iloc[0]) == [2.345, pd.Timestamp("2024-03-04")]


@pytest.mark.parametrize(
    ("text", "names", "n_rows"),
    [
        ("5.1,3.5,a\n4.9,3,b\n", ["column 1", "column 2", "column 3"], 2),
        ("  5.1   3.5 1\n 14.9  3.0 2\n", ["column 1", "column 2", "column 3"], 2),
        ("1,,\n2,3,a\n4,5,b\n6,7,a\n", ["column 1", "column 2", "column 3"], 4),
        ('ham\tHi, you\nspam\t"Free\nham\tok, "so" then\n', ["column 1", "column 2"], 3),
        ('ham\t"Hi\nspam\tFree\nham\tbye"\nham\tok\n', ["column 1", "column 2"], 4),
        (",a,b\nr,NA,NA\ns,1,2\nt,3,4\n", ["column 1", "a", "b"], 3),
        ("cap,odour\nx,p\nx,a\nb,p\n", ["cap", "odour"], 3),
        (",x,x,x (2),\n0,1,2,3,4\n", ["column 1", "x", "x (3)", "x (2)", "column 5"], 1),
        ('"a","b"\n"1",2,3\n"2",4,5\n', ["column 1", "a", "b"], 2),
        ("0,1,2\n0.5,0.1,1\n0.2,0.3,0\n", ["0", "1", "2"], 2),
        ("land,2019,2020,2021\nPeru,5,6,7\nChad,1,2,3\n", ["land", "2019", "2020", "2021"], 2),
        ("a,b\n'x, y',1\n'z',2\n", ["a", "b"], 2),
        ("review\nGood film\nSlow\nNo, not this\n", ["review"], 3),
        ("a,b\n?,NA\n1,2\n3,4\n", ["a", "b"], 3),
        ("#id,n\n#1,2\n#2,3\n", ["#id", "n"], 2),
        ("review,mood\nGood,up\nBad,down\n\nNot seen yet,\n", ["review", "mood"], 3),
        ("text,n,y\nI saw it in May,1,a\nBad,2,b\n\nNot seen yet,,\n", ["text", "n", "y"], 3),
        ("grade,a,b\nGood,1,5\nPoor,3,6\nAverage,2,9\n", ["grade", "a", "b"], 3),
        ("name,a,b\nAnn,1,2\nBo,3,4\nCy Lee,,\n", ["name", "a", "b"], 3),
        ('"Town, land"\n"Rome, Italy"\n"Oslo, Norway"\n', ["Town, land"], 2),
        ('"a" "b"\n"1" 2.5 "u v"\n"2" 3.5 "w"\n', ["column 1", "a", "b"], 2),
        ("coin,1h,7d\nA,1,2\nB,3,4\n", ["coin", "1h", "7d"], 2),
        ("00:00,00:30\n1,2\n3,4\n", ["00:00", "00:30"], 2),
        ("start,end\n18:55,19:10\n06:10,07:45\n", ["start", "end"], 2),
        ("18:55,1,a\n06:10,2,b\n", ["column 1", "column 2", "column 3"], 2),
        ("shop,n\nShell,5\nBP,6\nTotal,7\n", ["shop", "n"], 3),
    ],
)
def test_headers(text, names, n_rows, write_file):
    data = read(write_file(text))
    assert (list(data.names), len(data)) == (names, n_rows)


def test_line_numbers_include_titles_blank_lines_and_quoted_newlines(write_file):
    text = "Title\n\n" + TEXT.replace("\nCé", "\n\nCé")
    for content in text, text.replace('"Kim', ' "Kim'):
        assert read(write_file(content)).lines.tolist() == [4, 5, 6, 7, 10]


ROWS = "".join(f"{k}.5,w\n" for k in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"x,y\n{ROWS}7.5", "line 32: the row has 1 values but the table has 2.*cut off"),
        (f"x,y\n{ROWS}7,5,w\n{ROWS}", "line 32: the row has 3 values"),
        (f'x,y\n{ROWS}7.5,"cut o', "line 32: a quote opens[^;]*; it may be cut off$"),
        (f'x,y\n{ROWS}7.5,"two\nlines cut o', "line 32: a quote opens.*it may be cut off$"),
        (f'x,y\n{ROWS}7.5,"not closed\n', "line 32: a quote opens.*inside quotes$"),
        ('x\ty\n1\t"a"\n2\t"cut o', "line 3: a quote opens.*it may be cut off$"),
        (f"x,y\n{ROWS}7.5,w\n".replace(",w", "e+1,w") + "7.5e+,w", "line 33.*it may be cut off$"),
        (zstd.compress(TEXT.encode())[:-9], "zstd data is cut off"),
        (f'x,y\n{ROWS}7,"a\n8,"b\n{ROWS}', "line 32: a quote opens"),
        (f"x,y\n{ROWS}lots,w\n", "line 32, column 'x': 'lots' is not a number like the 30 others"),
        (format_column_csv(["2024-01-05"] * 4 + ["2024-02-30"]), "line 6, column 'x'.*not a date"),
        (
            format_column_csv(["1,234", "2,345"], ";"),
            "line 2, column 'x'.*decimal mark or a thousands",
        ),
        (gzip.compress(TEXT.encode())[:-9], "gzip data is cut off"),
        (f"x,y\n{ROWS}Page two\n{ROWS}", "line 32: the row has 1 values"),
        ("day,n\n5 May 2024,1\n6 May 2024,2\n7 Ma", "line 4: .*cut off"),
        ('a,b,c\nx,y,z\nu,"v\nw",t\nAnn Le', "line 5: .*cut off"),
        (lzma.compress(TEXT.encode())[:-9], "xz data is cut off"),
        (bz2.compress(TEXT.encode()).replace(b"SY", b"SY!"), "bzip2 data is cut off or corrupt"),
        (f"about 7,1,w\n{ROWS.replace(',', ',1,')}", "line 1, .*'about 7' is not a number"),
        (format_column_csv(["2024-01-05"] * 4 + ["45296"]), "line 6, .*format it as a date"),
        ("x,y\n1,é\n2,東".encode()[:-1], "line 3: .*save it as UTF-8"),
        ('{"x": 1, "y": 2}\n', "JSON"),
        ("x,y\n", "no rows"),
        ("\n \n", "no table"),
        ("", "empty"),
        (b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "not an ARFF, CSV"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and "\n" not in value else "",
)
def test_errors_give_cause_and_location(content, message, write_file):
    with pytest.raises(FileError, match=message):
        read(write_file(content))


def test_layout_is_applied_to_a_later_file(write_file):
    like = read(write_file("Zip,Land,Size,Class\nAB1,NA,1.5,yes\n123,ZA,2,no\n")).layout
    path = write_file(" size ,id,ZIP,land\n3,007 ,123,NA\n?,NA,45,NA\n")
    data = read(path, like=like, verbatim=["id", "SIZE"])
    assert {name: list_values(column) for name, column in data.frame.items()} == {
        "Size": [3, None],
        "id": ["007 ", "NA"],
        "Zip": ["123", "45"],
        "Land": ["NA", "NA"],
    }
    assert data.verbatim.to_dict("list") == {"id": ["007 ", "NA"], "SIZE": ["3", "?"]}
    with pytest.raises(FileError, match="no column 'key'"):
        read(path, like=like, verbatim=["key"])
    with pytest.raises(FileError, match="line 2, column 'Size': 'big' is not a number"):
        read(write_file("Size,Zip\nbig,1\n"), like=like)
    assert list(read(write_file("AB1,ZA,3\n"), like=like).names) == ["Zip", "Land", "Size"]
    with pytest.raises(FileError, match="no header, and 5 columns where training had 4"):
        read(write_file("1,AB1,ZA,3,yes\n"), like=like)


def test_categories_are_matched_by_value(write_file):
    train = read(write_file("@relation r\n@attribute x real\n@attribute y {b,a,c}\n@data\n1,a\n"))
    test = read(write_file("x,y\n1,c\n2,new\n3,a\n"), like=train.layout)
    assert test.frame["y"].tolist() == ["c", "new", "a"]


def test_one_text_column_keeps_its_commas(write_file):
    like = read(write_file("review,mood\nGood,up\nBad,down\n")).layout
    data = read(write_file('review\nSlow, but good\nNo, "no"\n'), like=like)
    assert data.frame["review"].tolist() == ["Slow, but good", 'No, "no"']


def test_a_wide_table_keeps_its_order_and_types(write_file):
    frame = pd.DataFrame(np.arange(600).reshape(3, 200) + 0.5).add_prefix("x")
    frame = frame.assign(x7=[1, 2, 3], x150=["a", "b", "a"])
    pd.testing.assert_frame_equal(read(write_file(format_csv(frame))).frame, frame)


def test_frame_is_writable(write_file):
    frame = read(write_file(TEXT)).frame
    frame.loc[0, ["height", "rent", "born"]] = [3.0, 4, pd.NaT]
    assert frame["height"][0] == 3


@settings(max_examples=60)
@given(
    rows=st.lists(
        st.tuples(
            st.floats(allow_nan=False, allow_infinity=False), st.text("ab'\",;\t|\n é", max_size=6)
        ),
        min_size=1,
        max_size=6,
    ),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_round_trip_with_csv_writer(rows, separator, quoting, write_file):
    rows = [(number, f"<{text}>") for number, text in rows]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([("x", "note"), *rows])
    assert list(read(write_file(text.getvalue())).frame.itertuples(index=False, name=None)) == rows


def test_corrupt_files_parse_or_raise_file_error(write_file):
    rng = random.Random(0)
    n_read = 0
    like = read(write_file(TEXT)).layout
    samples = [text.encode() for text in CSV_VARIANTS.values() if isinstance(text, str)]
    for _ in range(150):
        content = bytearray(rng.choice(samples))
        offset = rng.randrange(len(content))
        content[offset : offset + rng.choice([0, 1, 30])] = rng.choices(
            b"'\",;.\n\t 0-e/\0\xff", k=rng.randint(0, 3)
        )
        try:
            data = read(write_file(content), like=rng.choice([None, like]))
        except FileError as error:
            assert "\n" not in str(error)
        else:
            n_read += 1
            assert data.frame.shape == (len(data.lines), len(data.names))
    assert 15 < n_read < 135


def test_concatenated_chunks_equal_the_whole_file(write_file, monkeypatch):
    notes = ["plain"] * 150 + ['café\n"so"\n' * (k % 40) + "." for k in range(50)]
    frame = pd.DataFrame({"n": np.arange(200) / 8, "note": notes})
    path = write_file(format_csv(frame).replace("\n", "\r\n").encode("cp1252"))
    like = read(path).layout
    monkeypatch.setattr(source, "BLOCK_BYTES", 199)
    chunks = list(read_chunks(path, like=like))
    assert len(chunks) > 5
    pd.testing.assert_frame_equal(pd.concat([c.frame for c in chunks], ignore_index=True), frame)
    starts = 2 + np.cumsum([0] + [note.count("\n") + 1 for note in notes[:-1]])
    assert np.concatenate([chunk.lines for chunk in chunks]).tolist() == starts.tolist()


def test_footer_is_dropped_across_block_boundaries(write_file, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 64)
    for n_rows in range(200, 260, 7):  # The footer straddles a block boundary.
        path = write_file("shop,n,m\n" + "Ann,1,2\n" * n_rows + f"Total,{n_rows},\n\nSource: us\n")
        chunks = list(read_chunks(path, like=(data := read(path)).layout))
        assert len(chunks) > 1 and len(data) == sum(map(len, chunks)) == n_rows


def test_date_order_is_fixed_across_chunks(write_file, monkeypatch):
    like = read(write_file(format_column_csv(["2024-01-31"]))).layout
    monkeypatch.setattr(source, "BLOCK_BYTES", 64)
    with pytest.raises(FileError, match="line 102, column 'x': '31/01/2024' is not a date"):
        list(
            read_chunks(
                write_file(format_column_csv(["01/02/2024"] * 100 + ["31/01/2024"])), like=like
            )
        )
