"""Column references, reader options and new rows behave alike for every type of source."""

import io
import re

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from cli_runner import get_error, get_stdout
from directories import write_files

import widemargin
from widemargin import workbench
from widemargin.io.dataset import FileError
from widemargin.workbench.datasets.loading import load_dataset

ROWS = [(("low", "high")[k % 2], 1 + k % 2 * 8 + k % 5 / 4, k % 3 + 0.5) for k in range(60)]
TABLE = pd.DataFrame(ROWS, columns=["level", "size", "noise"])[["size", "noise", "level"]]


def train_model(data, **options):
    return workbench.train(data, model="logistic", **options).model


def write_csv(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(path, index=False, **options)
    return path


def predict_labels(model, data, **options):
    return workbench.predict(model, data, **options).table["prediction"].tolist()


def add_text_value(table):
    return table.assign(noise=table["noise"].astype(str).mask(table.index == 7, "faulty"))


def add_unit(table, unit):
    return table.assign(size=table["size"].astype(str) + unit)


@pytest.fixture(scope="module")
def model():
    return train_model(TABLE)


@pytest.fixture
def model_path(model, tmp_path):
    widemargin.save(model, tmp_path / "m.wm")
    return tmp_path / "m.wm"


@pytest.mark.parametrize("reference", [1, "1", "first", "SIZE", [1]])
def test_keep_takes_a_number_and_copies_the_text(model, tmp_path, reference):
    write_files(tmp_path, {"new.csv": "size,noise\n1.50,1\n9.00,1\n"})
    table = workbench.predict(model, tmp_path / "new.csv", keep=reference).table
    assert table.to_dict("list") == {"size": ["1.50", "9.00"], "prediction": ["low", "high"]}


def test_options_take_integers():
    model = train_model(TABLE, target=3, drop=2, use=[1])
    assert (model.target.name, model.columns) == ("level", ("size",))
    assert workbench.predict(model, TABLE, keep=3).table["level"].tolist() == list(TABLE["level"])
    assert "level" in workbench.cluster(TABLE, clusters=2, target=3, keep=3).table


def test_column_numbers_refer_to_the_merged_layout(model, tmp_path):
    directory = tmp_path / "data"
    write_csv(directory / "site=a" / "0.csv", add_text_value(TABLE))
    write_csv(directory / "site=b" / "0.csv", add_text_value(TABLE)[:40].iloc[:, ::-1])
    assert train_model(directory, drop="1,3").columns == ("size",)
    table = workbench.predict(train_model(TABLE, drop="noise"), directory, keep=[1, 2]).table
    assert table["site"].tolist() == ["a"] * 60 + ["b"] * 40
    assert table["size"].astype(float).tolist() == [*TABLE["size"], *TABLE["size"][:40]]


def test_headerless_rows_may_lack_a_target_that_is_not_last(tmp_path):
    training = write_csv(tmp_path / "train.csv", pd.DataFrame(ROWS), header=False)
    model = train_model(training, target=1)
    write_files(tmp_path, {"new/0.csv": "1.5,0.5\n9.5,0.5\n"})
    path = tmp_path / "new" / "0.csv"
    for source in (path, path.parent, widemargin.read(path)):
        assert predict_labels(model, source) == model.predict(source).tolist() == ["low", "high"]
    assert predict_labels(model, training) == list(TABLE["level"])


@pytest.mark.parametrize("option", ["drop", "categorical"])
def test_text_is_allowed_in_a_dropped_or_categorical_column(tmp_path, option):
    table = add_text_value(TABLE)
    path = write_csv(tmp_path / "data" / "0.csv", table[:10])
    write_csv(tmp_path / "data" / "1.csv", pd.concat([TABLE] * 4))
    with pytest.raises(FileError, match="'faulty' is not a number"):
        train_model(path.parent)
    for source in (table, write_csv(tmp_path / "all.csv", table), path.parent):
        model = train_model(source, **{option: "noise"})
        assert ("noise" in model.columns) == (option == "categorical")
        assert predict_labels(model, table) == list(TABLE["level"])


def test_new_rows_may_have_words_in_unused_columns(tmp_path):
    path = write_csv(tmp_path / "new.csv", add_text_value(TABLE))
    evaluation = workbench.evaluate(TABLE, test=path, drop="noise", model="logistic")
    assert evaluation.metrics["accuracy"] == 1
    regressor = workbench.train(TABLE, target="noise", task="regression", model="linear-svm").model
    assert len(predict_labels(regressor, path)) == len(TABLE)


def test_each_empty_row_gets_a_prediction(model, model_path, tmp_path):
    write_files(tmp_path, {"new/0.csv": "size,noise\n1,1\n,\n9,1\n", "one.csv": 'size\n1\n""\n9\n'})
    frame = pd.DataFrame({"size": [1, np.nan, 9], "noise": [1, np.nan, 1]})
    frame.to_excel(tmp_path / "new.xlsx", index=False)
    for source in (tmp_path / "new" / "0.csv", tmp_path / "new", tmp_path / "new.xlsx", frame):
        assert predict_labels(model, source)[::2] == ["low", "high"]
        assert len(model.predict(source)) == 3
    assert len(get_stdout("predict", model_path, tmp_path / "new").split()) == 4
    assert predict_labels(train_model(TABLE, drop=2), tmp_path / "one.csv")[::2] == ["low", "high"]


def test_row_numbers_count_the_empty_rows(tmp_path):
    table = TABLE.assign(level=TABLE["level"].mask(TABLE.index == 9)).drop(index=4)
    table.loc[20, "size"] = 40
    path = write_csv(tmp_path / "data.csv", table.reindex(TABLE.index))
    assert workbench.fill(path, model="logistic").table["row"].tolist() == [10]
    assert workbench.cluster(path, clusters=2).table["row"].tolist() == list(table.index + 1)
    assert re.search(r"^ *21 .* 40\b", get_stdout("outliers", path), re.MULTILINE)


def test_unit_mismatch_error_names_both_units(tmp_path):
    kilograms, grams = add_unit(TABLE, " kg"), add_unit(TABLE, " g")
    widemargin.save(train_model(kilograms), tmp_path / "m.wm")
    model, path = widemargin.load(tmp_path / "m.wm"), write_csv(tmp_path / "in" / "0.csv", grams)
    both_units = r"\bg\b.*\bkg\b"
    for source in (path, path.parent, grams, widemargin.read(path)):
        with pytest.raises(FileError, match=both_units):
            model.predict(source)
    with pytest.raises(FileError, match=both_units):
        workbench.evaluate(kilograms, test=path, model="logistic")
    write_csv(tmp_path / "in" / "1.csv", pd.concat([kilograms] * 2))
    with pytest.raises(FileError, match=rf"0\.csv.*{both_units}"):
        train_model(path.parent)
    assert train_model(path.parent, drop="size").columns == ("noise",)


def test_percentages_mean_the_same_in_text_and_in_workbooks(tmp_path):
    text_path = write_csv(tmp_path / "in" / "0.csv", add_unit(TABLE, "%"))
    with xlsxwriter.Workbook(workbook_path := tmp_path / "in" / "1.xlsx") as workbook:
        sheet, percentage = workbook.add_worksheet(), workbook.add_format({"num_format": "0.00%"})
        sheet.write_row(0, 0, TABLE.columns)
        sheet.write_column(1, 0, TABLE["size"] / 100, percentage)
        sheet.write_column(1, 1, TABLE["noise"])
        sheet.write_column(1, 2, TABLE["level"])
    for training, new in ((text_path, workbook_path), (workbook_path, text_path)):
        model = train_model(training)
        for source in (new, widemargin.read(new)):
            np.testing.assert_allclose(model.transform(source), model.transform(training))
    np.testing.assert_allclose(load_dataset(tmp_path / "in").table["size"], list(TABLE["size"]) * 2)


def test_unitless_fractions_are_not_taken_for_percentages(tmp_path):
    percentages, fractions = add_unit(TABLE, "%"), TABLE.assign(size=TABLE["size"] / 100)
    model, path = train_model(percentages), write_csv(tmp_path / "in" / "0.csv", fractions)
    message = r"0\.01 could be 0\.01% or 1%"
    for source in (fractions, path, path.parent, widemargin.read(path)):
        with pytest.raises(FileError, match=message):
            workbench.predict(model, source)
    with pytest.raises(FileError, match=message):
        workbench.evaluate(percentages, test=fractions, model="logistic")
    small = write_csv(tmp_path / "in" / "1.csv", add_unit(fractions, "%"))
    with pytest.raises(FileError, match=message):
        train_model(path.parent)
    assert predict_labels(model, TABLE) == list(TABLE["level"])
    for source in (small, widemargin.read(small)):
        assert set(predict_labels(model, source)) == {"low"}
    assert predict_labels(train_model(small), fractions) == list(TABLE["level"])


def test_separator_and_encoding_reach_every_command(tmp_path):
    table = TABLE.replace({"low": "Łódź", "high": "Żary"})
    path = write_csv(tmp_path / "data.txt", table, sep="~", encoding="iso8859-2")
    flags, model_path = ("--separator", "~", "--encoding", "iso8859-2"), tmp_path / "m.wm"
    assert "Łódź" in get_stdout("describe", path, *flags)
    assert "Łódź" in get_stdout("evaluate", path, "--test", path, "--model", "logistic", *flags)
    get_stdout("train", path, "-o", model_path, "--model", "logistic", *flags)
    assert get_stdout("predict", model_path, path, *flags).split()[1:] == list(table["level"])
    get_stdout("cluster", path, "-k", 2, "--keep", 3, "-o", tmp_path / "out.csv", *flags)
    assert pd.read_csv(tmp_path / "out.csv")["level"].tolist() == list(table["level"])


def test_probabilities_do_not_change_a_tied_vote():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(120, 2))).assign(level=list("abcdef") * 20)
    model = workbench.train(table, model="svm", break_ties=False).model
    votes = model.estimator.decision_function(model.transform(table))
    assert (votes.argmax(axis=1) != model.estimator.predict(model.transform(table))).any()
    assert predict_labels(model, table, probabilities=True) == predict_labels(model, table)


def test_an_output_has_the_format_of_its_suffix(model, tmp_path):
    table = TABLE[:2].assign(note=["a\tb", "c,d"])
    workbench.predict(model, table, tmp_path / "out.tsv", keep="note")
    assert pd.read_csv(tmp_path / "out.tsv", sep="\t")["note"].tolist() == ["a\tb", "c,d"]
    with pytest.raises(ValueError, match="the output is CSV"):
        workbench.predict(model, table, tmp_path / "out.parquet")
    with pytest.raises(ValueError, match="the output is ONNX"):
        widemargin.export_onnx(model, tmp_path / "m.model")
    with pytest.raises(ValueError, match="the output is a widemargin model"):
        widemargin.save(model, tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["out.tsv"]


def test_a_model_and_data_are_not_mistaken_for_each_other(model, model_path, tmp_path):
    np.savez(tmp_path / "arrays.npz", X=np.ones(3))
    assert "model file" in get_error("evaluate", model_path)
    assert "model file" in get_error("predict", model_path, model_path)
    assert "NumPy" in get_error("describe", tmp_path / "arrays.npz")
    with pytest.raises(ValueError, match="model must be a Model, not a DataFrame"):
        workbench.predict(TABLE, model, io.StringIO())
    with pytest.raises(TypeError, match="not a Model"):
        workbench.describe(model)


def test_distributed_reading_matches_local(cluster, tmp_path):
    table, directory = add_unit(add_text_value(TABLE), " kg"), tmp_path / "data"
    for site, rows in (("a", table), ("b", table[:40].iloc[:, ::-1])):
        write_csv(directory / f"site={site}" / "0.csv", rows, sep="~")
    options = {"separator": "~", "cluster": cluster.scheduler.address}
    evaluation = workbench.evaluate(
        directory, test=directory, drop="1,3", model="logistic", **options
    )
    model = evaluation.model
    assert model.columns == ("size",)
    write_files(tmp_path, {"new/0.csv": "id~size\n01~1 kg\n~\n03~9 kg\n"})
    result = workbench.predict(model, tmp_path / "new", keep=1, **options).table
    assert result["id"].tolist() == ["01", "", "03"]
    assert result["prediction"].tolist()[::2] == ["low", "high"]
    write_files(tmp_path, {"new/1.csv": "id~size\n04~2000 g\n"})
    with pytest.raises(FileError, match=r"\bg\b.*\bkg\b"):
        workbench.predict(model, tmp_path / "new", **options)
