"""A directory of files is read as one table."""

import numpy as np
import pandas as pd
import pytest
from cli_runner import get_error, get_stdout
from directories import make_sales_table, write_files, write_partitions
from hypothesis import given, settings
from hypothesis import strategies as st

import widemargin
from widemargin import workbench
from widemargin.workbench.datasets.loading import load_dataset


@settings(max_examples=8)
@given(st.lists(st.integers(0, 60), max_size=12).map(sorted), st.integers(0, 9))
def test_any_partitioning_reads_as_one_file(tmp_path_factory, boundaries, seed):
    root, table = tmp_path_factory.mktemp("cut"), make_sales_table(60, seed)
    table.loc[: 5 * seed, "price"] = np.nan
    table.to_csv(root / "whole.csv", index=False)
    whole, partitioned = (
        widemargin.read(root / "whole.csv"),
        load_dataset(write_partitions(root / "cut", table, boundaries)),
    )
    pd.testing.assert_frame_equal(partitioned.table, whole.table)
    assert partitioned.layout.types == whole.layout.types


def test_schemas_and_conventions_are_merged(tmp_path):
    files = {
        "a.csv": "day,code,cost,kind\n01/02/2024,10,,x\n03/02/2024,11,,x\n04/02/2024,11,,x\n",
        "b.csv": "KIND,Cost,code,day\nX,1.5,007,25/02/2024\nx,2.5,A7,26/02/2024\n",
        "c.csv": "day,code,cost,kind\n",
        "README.md": "Sales by day.",
        "_SUCCESS": "",
        "old/a.csv": "day\n",
    }
    data = load_dataset(write_files(tmp_path, files))
    assert data.names == ("day", "code", "cost", "kind")
    assert data.table["day"].dt.month.tolist() == [2] * 5
    assert data.table["code"].tolist() == ["10", "11", "11", "007", "A7"]
    assert data.table["cost"].sum() == 4
    assert any("'README.md', 'old'" in note for note in data.notes)


def test_only_the_first_part_of_a_split_file_has_a_header(tmp_path):
    data = load_dataset(
        write_files(tmp_path, {"xaa": "a,b\n1,x\n", "xab": "2,y\n3,x\n", "xac": "4,y\n"})
    )
    assert data.table.to_dict("list") == {"a": [1, 2, 3, 4], "b": list("xyxy")}
    assert sum("no header" in note for note in data.notes) == 1


def test_partition_keys_become_columns(tmp_path):
    table = make_sales_table(90).drop(columns="price").replace("Rye", "Rye & Hythe")
    table.to_parquet(tmp_path / "sales", partition_cols=["town"])
    model = workbench.train(tmp_path / "sales", model="logistic").model
    predictions = workbench.predict(model, tmp_path / "sales", keep="town").table
    table = table.sort_values("town", kind="stable")
    assert "town" in model.columns
    assert predictions["town"].tolist() == table["town"].tolist()
    assert predictions["prediction"].tolist() == model.predict(table).tolist()


def test_counter_that_restarts_in_each_file_is_excluded(tmp_path):
    table = make_sales_table(300).assign(n=np.arange(300) % 100)
    description = workbench.describe(
        write_partitions(tmp_path / "in", table, [100, 200]), target="band"
    )
    assert description.columns[-1].role == "identifier"


def test_errors_name_the_file_in_the_directory(tmp_path):
    rows = "a,b\n" + "1.5,x\n2.5,y\n" * 20
    cases = {
        "2.csv: it lacks the column 'b' of 1.csv": {"1.csv": rows, "2.csv": "a\n1\n"},
        "2.csv, line 2, column 'a'": {"1.csv": rows, "2.csv": "a,b\nlong,x\n"},
        "no rows": {"1.csv": "a,b\n", "2.csv": ""},
        "no files": {"inner/1.csv": rows},
        "only tables": {"1.svm": "1 1:2 2:1\n", "2.svm": "0 1:3 2:1\n"},
    }
    for k, (message, files) in enumerate(cases.items()):
        assert message in get_error("evaluate", write_files(tmp_path / str(k), files))
    directory = write_partitions(tmp_path / "sales", make_sales_table(60), [30])
    get_stdout("train", directory, "-o", directory / "m.wm", "--model", "logistic")
    assert "would join" in get_error(
        "predict", directory / "m.wm", directory, "-o", directory / "out.csv"
    )
    assert "an input" in get_error(
        "predict", directory / "m.wm", directory, "-o", directory / "part.0.csv"
    )


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_directory_written_by_dask_reads_as_its_table(tmp_path, file_format):
    import dask.dataframe as dd

    table = make_sales_table(40).drop(columns="day")
    getattr(dd.from_pandas(table, npartitions=11), f"to_{file_format}")(tmp_path / "sales")
    description = workbench.describe(tmp_path / "sales")
    used = [column.name for column in description.columns if column.role != "identifier"]
    assert (used, description.target) == (list(table.columns), "band")
    assert description.data.table["price"].tolist() == table["price"].tolist()


def test_row_numbers_count_the_empty_rows_of_every_file(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,2.5\n,\n2,4.5\n3,?\n")
    (tmp_path / "b.csv").write_text("x,y\n4,8.5\n,\n5,?\n6,12.5\n")
    assert workbench.fill(tmp_path, model="linear-svm").table["row"].tolist() == [4, 7]
