"""Inference of the target column and of the input columns' roles."""

import numpy as np
import pandas as pd
import pytest

from widemargin import load, save, workbench
from widemargin.io.reading import from_frame
from widemargin.workbench.preprocessing import associations
from widemargin.workbench.preprocessing.identifiers import find_group_columns
from widemargin.workbench.settings import Settings


def make_noise(row_count, seed=0):
    return np.random.default_rng(seed).normal(size=row_count)


def get_roles(data, **options):
    return {column.name: column.role for column in workbench.describe(data, **options).columns}


def make_visits(name, group_count, visit_count, id_format, *, is_label_shared=True):
    groups = np.arange(group_count).repeat(visit_count)
    labels = make_noise(group_count)[groups] if is_label_shared else make_noise(len(groups))
    ids = groups if id_format is None else [id_format.format(k) for k in groups]
    return pd.DataFrame({name: ids, "x": make_noise(len(groups), 1), "y": labels > 0})


@pytest.mark.parametrize("shape", [(60, 5), (30, 12), (20, 50)])
@pytest.mark.parametrize(
    ("name", "id_format"),
    [
        ("patient_id", None),
        ("PatientID", "P{:03}"),
        ("subject", None),
        ("Customer No.", None),
        ("machine_id", None),
        ("name", "Anna{}x"),
        ("anything", "S-{}"),
    ],
)
def test_repeating_identifier_is_a_group_not_an_input(name, id_format, shape):
    table = make_visits(name, *shape, id_format)
    assert find_group_columns(from_frame(table), Settings(drop=(name,)), "y") == [name]
    assert get_roles(table)[name] == "group"
    assert get_roles(table, use=name)[name] == "input"


@pytest.mark.parametrize(
    ("name", "shape", "id_format"),
    [
        ("store_id", (12, 100), None),
        ("category_id", (30, 12), None),
        ("zip", (30, 12), None),
        ("age", (60, 5), None),
        ("town", (30, 12), "T{}"),
        ("subject", (6, 50), "topic {}"),
    ],
)
def test_category_is_not_a_group(name, shape, id_format):
    table = make_visits(name, *shape, id_format, is_label_shared=False)
    assert find_group_columns(from_frame(table), Settings(), "y") == []
    assert get_roles(table)[name] == "input"


def test_explicit_group_is_neither_input_nor_target():
    table = make_visits("ward", 4, 10, None)[["x", "y", "ward"]]
    assert get_roles(table, group="ward") == {"x": "input", "y": "target", "ward": "group"}


@pytest.mark.parametrize("index_label", [None, "Unnamed: 0", "X", "level_0"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_saved_index_with_gaps_is_excluded(tmp_path, index_label, is_shuffled):
    table = pd.DataFrame({"noise": make_noise(300), "kind": np.repeat(["a", "b", "c"], 100)})
    table = table[make_noise(300, 1) > 0]
    table = table.sample(frac=1, random_state=0) if is_shuffled else table
    table.to_csv(path := tmp_path / "filtered.csv", index_label=index_label)
    assert list(get_roles(path).values()) == ["identifier", "input", "target"]


COUNTER = np.arange(1, 61)


@pytest.mark.parametrize(
    ("y", "role"),
    [
        (2 * COUNTER + 5 * make_noise(60), "input"),
        (2 * COUNTER + 0.1 * make_noise(60), "input"),
        (2.5 * COUNTER, "input"),
        ((COUNTER - 30) ** 2 + 30 * make_noise(60), "input"),
        (np.sin(COUNTER / 4), "input"),
        (np.where(COUNTER + 12 * make_noise(60) > 30, "cured", "ill"), "input"),
        (np.repeat(["a", "b", "c"], 20), "identifier"),
        (np.repeat([0, 1, 0, 1], 15), "identifier"),
        (np.sort(make_noise(60)), "identifier"),
        (np.cumsum(make_noise(60)), "identifier"),
        (make_noise(60), "identifier"),
    ],
)
def test_a_counter_is_an_input_only_if_the_target_has_a_trend_in_it(y, role):
    table = pd.DataFrame({"level": COUNTER, "noise": make_noise(60, 1), "y": y})
    assert get_roles(table)["level"] == role
    assert get_roles(table.rename(columns={"level": "id"}))["id"] == "identifier"


def test_consecutive_doses_are_an_input():
    table = pd.DataFrame(
        {"dose": COUNTER, "z": make_noise(60), "y": 2 * COUNTER + make_noise(60, 1)}
    )
    assert workbench.evaluate(table, model="linear-svm", folds=3).metrics["r2"] > 0.98


def test_dropping_every_input_does_not_promote_an_identifier():
    table = pd.DataFrame({"id": COUNTER, "x": make_noise(60), "y": make_noise(60, 1)})
    with pytest.raises(ValueError, match="no input column is left, only 'id'"):
        workbench.train(table, drop="x")


IS_POSITIVE = make_noise(60) > 0
PRICE = np.exp(make_noise(60) + 9).round(2)


@pytest.mark.parametrize(
    ("copy", "y"),
    [
        (np.where(IS_POSITIVE, "yes", "no"), IS_POSITIVE.astype(int)),
        (np.where(IS_POSITIVE, np.resize(["Yes", "yes"], 60), "no"), IS_POSITIVE.astype(int)),
        (np.where(IS_POSITIVE, "closed", None), IS_POSITIVE.astype(int)),
        (np.where(COUNTER % 9, IS_POSITIVE + 0.5, np.nan), np.where(IS_POSITIVE, "a", "b")),
        (COUNTER % 3, np.array(["oak", "ash", "elm"])[COUNTER % 3]),
        ((PRICE * 0.92).round(2), PRICE),
        (np.log(PRICE), PRICE),
    ],
    ids=["words", "spellings", "blank", "missing", "codes", "currency", "logarithm"],
)
def test_restatement_of_the_target_is_excluded(copy, y):
    table = pd.DataFrame({"copy": copy, "noise": make_noise(60, 1), "y": y})
    training = workbench.train(table, model="linear-svm")
    assert training.model.columns == ("noise",)
    assert any("restating the target one to one: 'copy'" in note for note in training.notes)
    assert get_roles(table, use="copy")["copy"] == "input"
    assert get_roles(table[["copy", "y"]])["copy"] == "input"


def test_dates_are_compared_without_formatting_each_value(monkeypatch):
    monkeypatch.delattr(associations, "factorize_as_text")
    dates = pd.Series(pd.to_datetime(["2024-01-02", None, "2024-01-01", "2024-01-02"]))
    assert associations.encode_values(dates).tolist() == [0, -1, 1, 0]


def test_strong_predictor_is_not_a_restatement():
    table = pd.DataFrame({"near": IS_POSITIVE ^ (COUNTER == 5), "score": make_noise(60)})
    roles = get_roles(table.assign(y=IS_POSITIVE))
    assert roles == {"near": "input", "score": "input", "y": "target"}


@pytest.mark.parametrize(
    "labels",
    [("NA", "EMEA", "APAC"), ("3.1", "3.10", "3.9", "other"), ("07", "7", "7a", "8a", "x")],
)
def test_distinct_labels_stay_distinct(tmp_path, labels):
    rows = (f"{k % len(labels) + k / 1000},{labels[k % len(labels)]}\n" for k in range(60))
    (path := tmp_path / "labels.csv").write_text("x,label\n" + "".join(rows))
    model = workbench.train(path, model="svm", C=100).model
    assert model.predict(path).tolist() == np.resize(labels, 60).tolist()


@pytest.mark.parametrize("dtype", [bool, "boolean", object, str])
def test_a_target_keeps_its_type(tmp_path, dtype):
    table = pd.DataFrame({"x": IS_POSITIVE + make_noise(60) / 9, "y": IS_POSITIVE})
    model = workbench.train(table.astype({"y": dtype}), model="logistic").model
    save(model, tmp_path / "model.wm")
    expected = IS_POSITIVE.astype(str if dtype is str else bool).tolist()
    for each in (model, load(tmp_path / "model.wm")):
        assert each.predict(table).tolist() == expected
        assert type(each.predict(table).tolist()[0]) is type(expected[0])


def write_messages(path, header, overflow=""):
    lines = [header]
    for k in range(200):
        kind, words = [("ham", "see you at lunch"), ("spam", "win a free prize")][k % 2]
        padding = "," * overflow.count(",")
        lines.append(f"{kind},{words} today {k}{overflow if k % 40 == 7 else padding}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(("header", "overflow"), [("kind,body", ""), ("kind,body,,", ",or else,5")])
def test_the_only_possible_target_is_used(tmp_path, header, overflow):
    path = write_messages(tmp_path / "messages.csv", header, overflow)
    for data in (path, pd.read_csv(path)):
        training = workbench.train(data, model="logistic")
        assert (training.model.target.name, training.model.columns) == ("kind", ("body",))
        assert training.n_used == 200


def test_ambiguous_target_is_rejected(tmp_path):
    table = pd.read_csv(write_messages(tmp_path / "messages.csv", "kind,body"))
    table.insert(0, "length", make_noise(200))
    with pytest.raises(ValueError, match="--target, such as 'kind'"):
        workbench.train(table)


def test_describe_reports_the_type_that_the_model_sees():
    table = pd.DataFrame({"zone": COUNTER % 3, "y": make_noise(60)})
    zone = workbench.describe(table, categorical="zone").columns[0]
    assert (zone.type, zone.minimum) == ("category", None)
    assert zone.commonest == {"0": 20, "1": 20, "2": 20}


def test_a_cluster_infers_the_same_roles(tmp_path, cluster):
    table = make_visits("patient_id", 30, 4, "P{}").assign(level=np.arange(120))
    table["y"] = (2 * table["level"] + make_noise(120, 2)).round(2)
    table = table.assign(cents=100 * table["y"], **{"": np.nan})
    table.loc[6, "x"], table.loc[9, ""] = 999_999, 1
    table[["patient_id", "x", "level", "cents", "y", ""]].to_csv(path := tmp_path / "visits.csv")
    local, remote = (
        workbench.train(path, model="linear-svm", cluster=address)
        for address in (None, cluster.scheduler.address)
    )
    assert (remote.model.target.name, remote.model.columns) == ("y", ("x", "level"))
    assert set(local.notes) < set(remote.notes)
    assert any("999999 in 'x' (row 7)" in note for note in remote.notes)


def test_counter_with_a_curved_response_is_an_input():
    workers = np.arange(1, 61)
    y = 20 * np.log(workers) + make_noise(60) / 2
    table = pd.DataFrame({"workers": workers, "noise": make_noise(60, 1), "y": y})
    assert get_roles(table)["workers"] == "input"


def test_categorical_boolean_target_gives_booleans():
    table = pd.DataFrame({"x": make_noise(30), "y": pd.Categorical(make_noise(30) > 0)})
    assert workbench.train(table, model="logistic").model.predict(table).dtype == bool
