"""The encoding of each column type, and the effects of a linear model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from sklearn import datasets, feature_extraction, impute, preprocessing

from widemargin import export_onnx, workbench
from widemargin.workbench.preprocessing import encoders
from widemargin.workbench.preprocessing.value_matching import match_values, merge_spellings

ROW_COUNT = 120
RANDOM = np.random.default_rng(0)
BASE = pd.DataFrame(
    {"size": RANDOM.normal(size=ROW_COUNT), "kind": ["ash", "elm"] * (ROW_COUNT // 2)}
)


def train_classifier(table, **options):
    return workbench.train(table, **{"model": "logistic", "target": "kind"} | options)


def to_dense(matrix):
    return matrix.toarray() if sparse.issparse(matrix) else matrix


def test_encoding_matches_scikit_learn():
    words = np.array(["oak", "Bark", "leaf", "élan", "root", "sap"])
    table = BASE.assign(
        size=BASE["size"].mask(np.arange(ROW_COUNT) % 7 == 0),
        soil=RANDOM.choice(["clay", "loam", "sand"], ROW_COUNT),
        note=[" ".join(RANDOM.choice(words, 6)) + "!" for _ in range(ROW_COUNT)],
    )
    train, test = table[:80], table[80:]
    mean, deviation = train["size"].mean(), train["size"].std(ddof=0)
    filled = impute.SimpleImputer(add_indicator=True).fit(train[["size"]]).transform(test[["size"]])
    encode_one_hot = preprocessing.OneHotEncoder().fit(train[["soil"]]).transform(test[["soil"]])
    tf_idf = feature_extraction.text.TfidfVectorizer(sublinear_tf=True).fit(train["note"])
    blocks = (filled - [mean, 0]) / [deviation, 1], encode_one_hot, tf_idf.transform(test["note"])
    expected = np.hstack([to_dense(block) for block in blocks])
    np.testing.assert_allclose(
        to_dense(train_classifier(train).model.transform(test)), expected, atol=1e-12
    )


@pytest.mark.parametrize(
    ("name", "values", "is_used"),
    [
        ("n", np.arange(1, ROW_COUNT + 1), False),
        ("n", RANDOM.permutation(ROW_COUNT), False),
        ("PassengerId", RANDOM.integers(10**6, size=ROW_COUNT), False),
        ("code", [f"A-{k * 7919:x}" for k in range(ROW_COUNT)], False),
        ("Phone no.", RANDOM.integers(10**9, 10**10, ROW_COUNT), False),
        ("customerid", RANDOM.integers(10**6, size=ROW_COUNT), False),
        ("patient_id", np.arange(ROW_COUNT) // 2 * 7, False),
        ("lines of code", RANDOM.integers(10**6, size=ROW_COUNT), True),
        ("phone_minutes", RANDOM.integers(10**6, size=ROW_COUNT), True),
        ("same", 3.5, False),
        ("year", np.arange(1900, 1900 + ROW_COUNT), True),
        ("salary", RANDOM.choice(10**5, ROW_COUNT, replace=False), True),
        ("humid", RANDOM.integers(100, size=ROW_COUNT), True),
        ("shop_id", RANDOM.integers(4, size=ROW_COUNT), True),
    ],
)
def test_identifiers_are_excluded_and_reported(name, values, is_used):
    training = train_classifier(BASE.assign(**{name: values}))
    assert (name in training.model.columns) == is_used
    assert is_used or any(f"'{name}'" in note and "Left out" in note for note in training.notes)


@pytest.mark.parametrize(
    ("name", "values", "encoder"),
    [
        ("zip", 94_000 + np.arange(ROW_COUNT) % 9, encoders.Categories),
        ("town", [f"New Town{k % 30}" for k in range(ROW_COUNT)], encoders.Categories),
        ("review", [f"good film{k}" for k in range(ROW_COUNT)], encoders.Words),
        ("said", [f"we liked the film{k % 12}" for k in range(ROW_COUNT)], encoders.Words),
    ],
)
def test_codes_are_distinguished_from_short_or_repeated_text(name, values, encoder):
    training = train_classifier(BASE.assign(**{name: values}))
    assert isinstance(training.model.features.encoders[1], encoder)
    assert any(f"'{name}' (--" in note for note in training.notes)


@pytest.mark.parametrize(
    ("positive", "negative", "filler"),
    [
        ("喜欢", "讨厌", "我们今天看了这部电影觉得真的"),
        ("すごい", "だめ", "わたしはこの映画がとてもー"),
        ("ดีมาก", "แย่", "ฉันว่าหนังเรื่องนี้"),
    ],
    ids=["Chinese", "Japanese", "Thai"],
)
def test_text_without_spaces_is_learned_and_exported(positive, negative, filler, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    padding = np.random.default_rng(0).choice(list(filler), (ROW_COUNT, 2, 6))
    pairs = zip([positive, negative] * (ROW_COUNT // 2), padding, strict=True)
    texts = [f"{''.join(start)}{word}{''.join(end)}, ok *" for word, (start, end) in pairs]
    table = BASE.assign(said=texts).drop(columns="size")
    model = train_classifier(table[:80]).model
    assert np.mean(model.predict(table[80:]) == table["kind"][80:]) > 0.95
    export_onnx(model, path := tmp_path / "model.onnx")
    outputs = onnxruntime.InferenceSession(path).run(None, {"said": np.c_[texts].astype(object)})
    np.testing.assert_allclose(outputs[1], model.predict_proba(table), atol=1e-9)


def test_missing_values_absent_from_training_are_reported():
    model = train_classifier(
        BASE.assign(age=BASE["size"].mask(np.arange(ROW_COUNT) < 3) ** 2)
    ).model
    new = pd.DataFrame({"size": [np.nan, np.nan, 1], "age": np.nan})
    (note,) = workbench.predict(model, new).notes
    assert note == "The training mean replaces missing values in 'size' (2 rows)."


def test_outliers_that_mark_a_rare_class_are_learned():
    amount = np.where(np.arange(300) < 2, 1e6, np.arange(300) % 7 + 0.5)
    table = pd.DataFrame({"amount": amount, "kind": np.where(amount > 9, "fraud", "fair")})
    assert train_classifier(table).model.predict(table).tolist() == table["kind"].tolist()


def test_options_override_inferred_roles():
    table = BASE.assign(
        id=np.arange(ROW_COUNT),
        zone=np.arange(ROW_COUNT) % 3,
        tag=["red oak", "red elm"] * (ROW_COUNT // 2),
    )
    model = train_classifier(table, use="ID", drop=["size"], categorical="zone", text="tag").model
    encoder_names = {e.columns: type(e).__name__ for e in model.features.encoders}
    assert encoder_names == {("id",): "Numbers", ("zone",): "Categories", ("tag",): "Words"}


def test_excluded_column_may_be_absent_or_change_type(tmp_path):
    model = train_classifier(BASE.assign(id=np.arange(ROW_COUNT))).model
    (path := tmp_path / "new.csv").write_text("id,size\nnew-1,0.5\n")
    assert model.predict(path) == model.predict(pd.DataFrame({"size": [0.5]}))


def test_categories_match_by_value_and_unseen_ones_are_counted():
    model = train_classifier(
        BASE.assign(soil=["Clay", "sand", "Clay", "clay "] * (ROW_COUNT // 4))
    ).model
    assert model.features.encoders[1].values == ("Clay", "sand")
    new = pd.DataFrame({"size": 0.0, "soil": ["CLAY", "peat", "peat", None]})
    assert model.transform(new)[:, 1:].tolist() == [[1, 0], [0, 0], [0, 0], [0, 0]]
    assert (
        "'soil' not seen in training, so ignored: 'peat' (2 rows)"
        in workbench.predict(model, new).notes[-1]
    )


def test_chunked_encoding_gives_the_same_predictions(monkeypatch):
    table = BASE.assign(soil=RANDOM.choice(["clay", "loam", "sand"], ROW_COUNT))
    model = train_classifier(table).model
    monkeypatch.setattr(workbench.model, "_CHUNK_VALUE_COUNT", 28)
    assert max(map(len, model.features.iter_encoded_chunks(model.parse(table)))) == 7
    expected = model.estimator.predict_proba(model.transform(table))
    np.testing.assert_allclose(model.predict_proba(table), expected)
    np.testing.assert_array_equal(model.predict(table), model.classes_[expected.argmax(axis=1)])


def test_high_cardinality_encoding_is_bounded_and_sparse(monkeypatch):
    monkeypatch.setattr(encoders.categories, "MAX_CATEGORY_COUNT", 300)
    table = pd.DataFrame({"town": [f"t{k % 500}" for k in range(2000)], "kind": ["a", "b"] * 1000})
    X = train_classifier(table).model.transform(table)
    assert (sparse.issparse(X), X.shape, X.nnz) == (True, (2000, 300), 1200)


def test_dates_encode_weekdays_and_seasons():
    days = pd.date_range("2021-01-01", periods=730)
    for kind in (days.day_of_week >= 5, days.month.isin([5, 6, 7, 8])):
        table = pd.DataFrame({"day": days.strftime("%Y-%m-%d"), "kind": kind})
        table.loc[3, "day"] = None
        result = workbench.evaluate(table[:500], table[500:], model="logistic")
        assert result.metrics["accuracy"] > 0.95


def test_pixels_in_a_table_share_one_scale_wherever_the_label_is():
    digits = datasets.load_digits()
    table = pd.DataFrame(digits.data[:200]).add_prefix("c")
    table.insert(0, "digit", digits.target[:200])
    model = workbench.train(table, model="svm").model
    assert model.target.name == "digit"
    np.testing.assert_array_equal(model.transform(table), digits.data[:200] / 16)
    standard = workbench.train(table, model="svm", scale="standard").model.transform(table)
    assert standard[:, 20].std() == pytest.approx(1)


def test_a_sparse_file_stays_sparse(tmp_path):
    rows = (f"{(-1) ** k:+} {1 + k % 2}:4 {10 + 9_000 * k}:1\n" for k in range(400))
    (path := tmp_path / "rows.svm").write_text("".join(rows))
    result = workbench.evaluate(path, model="linear-svm", folds=2)
    assert result.metrics["accuracy"] == 1
    X = result.model.transform(path)
    assert (sparse.issparse(X), X.shape, X.max()) == (True, (400, 402), 1)


def test_sparse_numeric_target_is_not_an_input_and_may_be_absent(tmp_path):
    def write_arff(name, columns, rows):
        head = "".join(f"@attribute {column} numeric\n" for column in columns)
        (tmp_path / name).write_text(f"@relation r\n{head}@data\n{''.join(rows)}")
        return tmp_path / name

    path = write_arff("a.arff", "yab", (f"{{0 {3.5 * k},{1 + k % 2} {k}}}\n" for k in range(1, 30)))
    model = workbench.train(path, target="y", model="linear-svm", C=100).model
    assert model.transform(path).shape == (29, 2)
    assert workbench.train(path, model="linear-svm").model.target.name == "b"
    assert workbench.describe(path).target == "b"
    assert model.predict(write_arff("b.arff", "ba", ["{0 10}\n"])) == pytest.approx([35], abs=0.1)
    with pytest.raises(ValueError, match="lacks the column 'b'"):
        model.predict(write_arff("c.arff", "a", ["{0 10}\n"]))


def test_effects_are_in_the_units_of_the_columns():
    area, zone = (
        RANDOM.uniform(500, 3000, ROW_COUNT),
        RANDOM.choice(["east", "east", "west"], ROW_COUNT),
    )
    day = pd.Timestamp("2020-01-06") + pd.to_timedelta(7 * RANDOM.integers(20, size=ROW_COUNT), "D")
    rent = 12 * area + 4000 * (zone == "west") + 10 * (day - day.min()).days
    table = pd.DataFrame({"area": area, "zone": zone, "day": day, "rent": rent})
    effects = workbench.train(table, model="linear-svm", C=1000).effects
    assert [(e.column, e.change, e.size) for e in effects] == [
        ("area", "+1", pytest.approx(12, rel=1e-3)),
        ("zone", "'west', not 'east'", pytest.approx(4000, rel=1e-3)),
        ("day", "+1 day", pytest.approx(10, rel=1e-2)),
    ]


def test_weekday_effect_is_relative_to_wednesday():
    days = pd.date_range("2024-03-01", periods=ROW_COUNT)
    table = pd.DataFrame({"day": days, "sold": 100.0 + 30 * (days.day_of_week == 5)})
    effect = workbench.train(table, model="linear-svm", C=1000, task="regression").effects[0]
    assert (effect.change, effect.size) == ("Saturday, not Wednesday", pytest.approx(30, rel=1e-2))


def test_a_logistic_effect_is_the_change_in_log_odds():
    training = train_classifier(BASE.assign(size=50 * BASE["size"] + 40 * (BASE["kind"] == "elm")))
    probabilities = training.model.predict_proba(pd.DataFrame({"size": [0, 1]}))
    (effect,) = training.effects
    assert effect.label == "elm"
    assert effect.size == pytest.approx(
        np.diff(np.log(probabilities[:, 1] / probabilities[:, 0]))[0]
    )


def test_infinite_input_is_reported_with_its_row():
    with pytest.raises(ValueError, match=r"column 'size'.*row 4"):
        train_classifier(BASE.assign(size=BASE["size"].mask(np.arange(ROW_COUNT) == 3, np.inf)))


@settings(max_examples=80)
@given(st.lists(st.text("aAb1.0 ", min_size=1, max_size=4), min_size=1, max_size=8, unique=True))
def test_matching_agrees_with_merging_of_spellings(spellings):
    values, indices = merge_spellings(spellings, np.ones(len(spellings), int), False)
    assert len(set(values)) == len(values)
    np.testing.assert_array_equal(match_values(spellings, values), indices)
