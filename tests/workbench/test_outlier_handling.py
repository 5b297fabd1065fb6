"""Extreme values in the inputs and in a regression target."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.datasets import dump_svmlight_file

from widemargin import export_onnx, load, save, workbench
from widemargin.workbench.preprocessing.encoders import Cells, Numbers

ROW_COUNT = 400


def make_ages(seed=0):
    rng = np.random.default_rng(seed)
    age = rng.integers(18, 80, ROW_COUNT).astype(float)
    table = pd.DataFrame({"age": age, "noise": rng.normal(size=ROW_COUNT)})
    return table.assign(label=np.where(age > 50, "old", "young"))


def make_prices(seed=0):
    table = make_ages(seed).drop(columns="label")
    return table.assign(price=3 * table["age"] + np.random.default_rng(9).normal(size=ROW_COUNT))


def corrupt_column(table, name, values):
    table = table.copy()
    table.loc[6 + 2 * np.arange(len(values)), name] = values
    return table


def fit_numbers(values):
    cells = Cells(np.asarray(values, float)[:, None])
    encoder = Numbers.fit(("x",), cells, np.ones(len(values)), True)
    return encoder, encoder.encode(cells)


CORRUPTIONS = {
    "one": [999_999],
    "five": [999_999] * 5,
    "5%": [999_999] * 20,
    "30%": [999_999] * 120,
    "999": [999] * 20,
    "both sides": [-999, 999_999] * 10,
    "wrong unit": list(1_000.0 * np.arange(30, 50)),
    "extra digit": list(10.0 * np.arange(18, 78, 3)),
    "a distant quarter": list(np.linspace(1e5, 1e6, 100)),
    "no gap": list(np.geomspace(300, 1e9, 20)),
}


@pytest.mark.parametrize("model", ["logistic", "svm"])
@pytest.mark.parametrize("values", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_outliers_do_not_flatten_their_column(values, model):
    training = workbench.train(corrupt_column(make_ages(), "age", values), model=model)
    test = make_ages(seed=1)
    assert np.mean(training.model.predict(test) == test["label"]) > 0.93
    assert training.n_used == ROW_COUNT
    assert any(f"{values[0]:g} in 'age' (row 7)" in note for note in training.notes)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(1, 20), st.floats(4, 100), st.sampled_from([-1, 1]))
def test_inliers_are_encoded_alike_however_extreme_the_outliers(seed, count, exponent, sign):
    values = np.random.default_rng(seed).normal(size=ROW_COUNT)
    values[:count] = sign * 10**exponent
    _, X = fit_numbers(values)
    assert 0.75 < X[count:, 0].std() < 1.01
    assert np.corrcoef(X[count:, 0], values[count:])[0, 1] == pytest.approx(1)
    assert np.abs(X).max() < 21


@pytest.mark.parametrize(
    "make_values",
    [
        lambda rng: rng.normal(size=ROW_COUNT),
        lambda rng: rng.exponential(size=ROW_COUNT),
        lambda rng: np.exp(2 * stats.norm.ppf(np.linspace(0.001, 0.999, ROW_COUNT))),
        lambda rng: rng.poisson(0.2, ROW_COUNT),
        lambda rng: rng.random(ROW_COUNT) < 0.01,
        lambda rng: rng.choice([1, 10, 100, 1_000], ROW_COUNT),
        lambda rng: (rng.random(ROW_COUNT) < 0.05) * rng.uniform(1_000, 9_000, ROW_COUNT),
    ],
    ids=["normal", "exponential", "log-normal", "counts", "rare flag", "levels", "mostly zero"],
)
def test_ordinary_column_is_only_standardized(make_values):
    values = make_values(np.random.default_rng(0)).astype(float)
    expected = (values - values.mean()) / values.std()
    np.testing.assert_allclose(fit_numbers(values)[1], expected[:, None], atol=1e-12)


@pytest.mark.parametrize("inliers", [[0, 1], [0] * 19 + [1], [1, 2, 3, 4, 5]])
def test_a_placeholder_among_few_values_is_an_outlier(inliers):
    encoder, _ = fit_numbers(np.r_[np.resize(inliers, 380), [999] * 20])
    assert encoder.outliers.maximum.tolist() == [max(inliers)]


@pytest.mark.parametrize("seed", range(3))
def test_a_linear_relation_holds_through_a_heavy_tail(seed):
    rng = np.random.default_rng(seed)
    size = np.exp(2.5 * rng.normal(size=ROW_COUNT))
    table = pd.DataFrame({"size": size, "cost": 3 * size * rng.normal(1, 0.01, ROW_COUNT)})
    model = workbench.train(table, model="linear-svm", C=100).model
    assert np.std(model.predict(table) - table["cost"]) < 0.05 * table["cost"].std()


def test_effects_agree_with_predictions():
    table = corrupt_column(make_prices(), "age", [999_999] * 20)
    training = workbench.train(table, model="linear-svm", C=100)
    effects = {effect.change: effect.size for effect in training.effects if effect.column == "age"}
    predicted = training.model.predict(pd.DataFrame({"age": [78, 79, 999_999], "noise": 0.0}))
    assert effects["+1"] == pytest.approx(3, rel=0.02)
    assert [effects["+1"], effects["an outlier above 79"]] == pytest.approx(np.diff(predicted))


def test_new_rows_extrapolate_until_they_are_outliers():
    model = workbench.train(make_prices(), model="linear-svm", C=100).model
    result = workbench.predict(model, pd.DataFrame({"age": [1_000, 999_999], "noise": 0.0}))
    assert result.table["prediction"].tolist() == pytest.approx([3_000, 3 * 79], rel=0.02)
    assert result.notes == ("Outliers are clipped to the training range in 'age' (1 row).",)


@pytest.mark.parametrize("model", ["svm", "linear-svm"])
@pytest.mark.parametrize("values", [[999_999], [-9_999] * 20, [123_456, 2e5, 3e7, 4e4]])
def test_erroneous_target_is_reported_and_does_not_affect_the_fit(values, model):
    training = workbench.train(corrupt_column(make_prices(), "price", values), model=model)
    test = make_prices(seed=1)
    assert np.std(training.model.predict(test) - test["price"]) < 0.15 * test["price"].std()
    assert training.n_used == ROW_COUNT
    assert any(f"in 'price'; check {values[0]:g} (row 7)" in note for note in training.notes)


def test_large_targets_that_an_input_explains_are_learned():
    table = make_prices().assign(plan=np.where(np.arange(ROW_COUNT) % 20, "basic", "enterprise"))
    table["price"] += 50_000 * (table["plan"] == "enterprise")
    model = workbench.train(table, target="price", model="linear-svm", C=100).model
    assert model.predict(table[:1]) == pytest.approx(50_000, rel=0.05)


def make_date_table():
    table = make_ages()
    born = pd.Timestamp("2020-01-01") - pd.to_timedelta(365 * table.pop("age"), "D")
    table.insert(0, "born", born.astype("M8[us]"))
    return corrupt_column(table, "born", [np.datetime64("9999-12-31", "us")] * 20)


def write_sparse_file(path):
    table = corrupt_column(make_ages(), "age", [999_999] * 20)
    X = np.c_[table["age"], np.eye(8)[np.arange(ROW_COUNT) % 8]]
    dump_svmlight_file(X, table["label"] == "old", str(path))
    return X, (table["label"] == "old").to_numpy()


def test_a_placeholder_date_does_not_flatten_the_trend():
    table = make_date_table()
    training = workbench.train(table, model="logistic")
    assert np.mean(training.model.predict(table) == table["label"]) > 0.9
    assert any("outliers in 'born'" in note for note in training.notes)


def test_an_outlier_does_not_flatten_a_sparse_column(tmp_path):
    _, y = write_sparse_file(path := tmp_path / "ages.svm")
    assert np.mean(workbench.train(path, model="logistic").model.predict(path) == y) > 0.9


def test_cluster_centers_are_means_of_the_original_values():
    table = corrupt_column(make_ages()[["age"]], "age", [999_999] * 20)
    result = workbench.cluster(table, clusters=2)
    expected = table["age"].groupby(result.table["cluster"]).mean()
    np.testing.assert_allclose(result.centres["age"], expected)


def assert_exports_agree(model, data, feed, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    expected = model.predict_proba(data)
    save(model, tmp_path / "model.wm")
    np.testing.assert_array_equal(load(tmp_path / "model.wm").predict_proba(data), expected)
    export_onnx(model, tmp_path / "model.onnx")
    _, probabilities = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)
    np.testing.assert_allclose(probabilities, expected, atol=1e-9)


def test_model_files_and_onnx_clip_numbers_and_dates_alike(tmp_path):
    table = make_date_table().assign(age=make_ages(seed=2)["age"])
    table = corrupt_column(table, "age", [-999, -999, np.nan, *CORRUPTIONS["wrong unit"]])
    model = workbench.train(table, target="label", model="logistic").model
    new = corrupt_column(table, "noise", [1e9, -1e9, 50, np.nan])
    new.loc[:5, "age"] = [1e12, 100, 500, -20, -1e5, np.nan]
    new.loc[3, "born"] = pd.NaT
    seconds = (new["born"].to_numpy() - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    feed = {name: new[[name]].to_numpy() for name in ("age", "noise")} | {"born": seconds[:, None]}
    assert_exports_agree(model, new, feed, tmp_path)


def test_model_files_and_onnx_clip_sparse_columns_alike(tmp_path):
    X, _ = write_sparse_file(path := tmp_path / "ages.svm")
    assert_exports_agree(workbench.train(path, model="logistic").model, path, {"X": X}, tmp_path)


@pytest.mark.parametrize("has_test_data", [False, True])
def test_placeholder_target_is_named_and_not_scored(has_test_data):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    table = pd.DataFrame({"x": x, "y": 50 + 10 * x + noise})
    table.loc[6, "y"] = 999_999
    sources = (table[100:], table[:100]) if has_test_data else (table,)
    result = workbench.evaluate(*sources, model="linear-svm")
    assert result.metrics["r2"] > 0.95
    assert abs(result.baseline["r2"]) < 0.2
    assert 6 not in result.held_out.rows
    assert result.warnings == ("Left out of the scores: 1 outlier in 'y'; check 999999 (row 7).",)
