"""An exported workbench Model predicts from raw columns in ONNX Runtime as it does in Python."""

import json
import re
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from onnx_sessions import assert_close, create_session
from saved_models.make import make_table, write_images, write_libsvm

from widemargin import export_onnx, read
from widemargin.workbench import train


def build_feed(session, frame):
    """Build the session's inputs as docs/deployment.md describes."""
    feed = {}
    for entry in session.get_inputs():
        column = frame[entry.name]
        if entry.type == "tensor(string)":
            column = column.astype("string").fillna("").astype(object)
        elif column.dtype.kind == "M":
            column = (column - pd.Timestamp(0)) / pd.Timedelta(seconds=1)
        else:
            column = column.astype(float)
        feed[entry.name] = column.to_numpy()[:, None]
    return feed


def assert_onnx_matches(model, data, path, X=None):
    session = create_session(model, path)
    outputs = session.run(None, build_feed(session, data) if X is None else {"X": X.astype(float)})
    if not hasattr(model, "classes_"):
        return assert_close(*outputs, model.predict(data), np.float64)
    assert outputs[0].tolist() == model.predict(data).tolist()
    assert_close(outputs[1], model.predict_proba(data), np.float64)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == model.classes_.tolist()


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("grade", {"model": "svm"}),
        ("grade", {"model": "svm", "probability": True}),
        ("grade", {"model": "logistic", "scale": "none", "drop": "price,review,serial date"}),
        ("is_top", {"model": "svm", "scale": "shared", "drop": "price,review,serial date"}),
        ("is_top", {"model": "linear-svm"}),
        ("is_top", {"model": "svm", "class_weight": "balanced"}),
        ("grade", {"model": "logistic", "class_weight": {"top": 5}}),
        ("price", {"model": "svm", "drop": "review"}),
        ("price", {"model": "linear-svm", "drop": "review", "categorical": "sold"}),
    ],
)
def test_missing_values_categories_codes_dates_and_scaling(target, options, tmp_path):
    data, test_data = make_table(150), make_table(90, seed=1)
    if target == "is_top":
        data[target] = 7 * (data.pop("grade") == "top")
    data.loc[:2, "colour"] = "Green."
    model = train(data, target=target, **{"drop": "price,review"} | options).model
    test_data.loc[:8, "colour"] = [
        "Unseen",
        "RED",
        " Green",
        "Green.",
        "?",
        "NA",
        "blé",
        "",
        "Ble\u0301",
    ]
    test_data.loc[9:11, ["shop_id", "serial date"]] = [[5, np.nan], [np.nan, 1.7e9], [101, 1.7e9]]
    test_data.loc[12:30, "sold"] = data["sold"]
    assert_onnx_matches(model, test_data, tmp_path / "model.onnx")


def test_inputs_are_the_used_columns_even_with_reserved_names(tmp_path):
    names = {"size": "label", "colour": "Cast", "sold": "constant"}
    data = make_table(60).rename(columns=names)
    model = train(data, target="grade", drop="review,price", model="logistic").model
    assert_onnx_matches(model, data, tmp_path / "model.onnx")
    session = create_session(model, tmp_path / "model.onnx", dtype=np.float32)
    assert [(entry.name, entry.type[7:-1]) for entry in session.get_inputs()] == [
        ("label", "float"),
        ("serial date", "float"),
        ("Cast", "string"),
        ("shop_id", "double"),
        ("constant", "double"),
    ]


def test_infinite_input_is_an_error(tmp_path):
    data = make_table(60)
    model = train(data, target="grade", drop="review,price", model="logistic").model
    session = create_session(model, tmp_path / "model.onnx")
    with pytest.raises(Exception, match="An input is infinite"):
        session.run(None, build_feed(session, data.assign(size=np.inf)))


@pytest.mark.parametrize("scale", [None, "standard"])
def test_images_and_sparse_rows_are_one_matrix(scale, tmp_path):
    images, labels = write_images(tmp_path, 40)
    model = train(images, labels=labels, model="svm", scale=scale).model
    assert_onnx_matches(model, images, tmp_path / "model.onnx", read(images).matrix)
    rows = write_libsvm(tmp_path, 40)
    model = train(rows, model="svm", scale=scale).model
    assert_onnx_matches(model, rows, tmp_path / "model.onnx", read(rows).matrix.toarray())


@pytest.mark.parametrize(("target", "model"), [("grade", "svm"), ("price", "linear-svm")])
def test_text_among_other_columns(target, model, tmp_path):
    data, test_data = make_table(60), make_table(70, seed=1)
    data.loc[:5, "review"] = "na null value"
    test_data.loc[:5, "review"] = [
        "NA",
        "null",
        "Null",
        "",
        "unheard of",
        "GOOD, good; Très_good très!",
    ]
    trained = train(data, target=target, text="review", model=model).model
    assert_onnx_matches(trained, test_data, tmp_path / "model.onnx")
    session = create_session(trained, tmp_path / "model.onnx")
    assert [len(session.run(None, build_feed(session, test_data[:n]))[0]) for n in (0, 1)] == [0, 1]


def test_tokens_match_in_any_script_and_case(tmp_path):
    rng = np.random.default_rng(0)
    fragments = [
        *"a I ab AB iB \u0130 \u0131 É é ß \u1e9e \u212a k 7 ² _ \u01c5 Жж 語 \U00020000".split(),
        *("\U00010400", "\u0915\u093f", "\u0394\u03a3 ", "\u0394\u03a3\u03a9", "\u03c2"),
        *" \t\n'-.\0\xa0\u2014\U0001f600" * 2,
    ]
    texts = [
        "".join(fragments[k] for k in rng.integers(len(fragments), size=30)) for _ in range(300)
    ]
    data = pd.DataFrame({"text": texts, "y": rng.normal(size=300)})
    model = train(data[:200], text="text", model="linear-svm").model
    assert_onnx_matches(model, data, tmp_path / "model.onnx")


def test_categories_match_in_any_case_padding_and_unicode_form(tmp_path):
    rng = np.random.default_rng(0)
    values = ["New York", "St. Ives", "Łódź", "O'Hare (2)", "a|b*", "na", "1", "-2.5", None]
    values += [f"{word} {k}" for k in range(150) for word in ("long name of a site", "Évry")]
    data = pd.DataFrame({"site": values * 2, "gene": rng.choice(["AA", "Aa", "b"], 618)})
    data["y"] = rng.normal(size=len(data))
    model = train(data, categorical="site,gene", model="linear-svm").model
    variants = [
        *("01", "+1,00", "\u22122.50", "o\u2019hare (2).", "\uff4eew york", "  NA  ", "  nA  "),
        *("   ", "New", "New Yorker", "a", "11"),
    ]
    for value in filter(None, values):
        mixed = "".join(rng.choice([letter.lower(), letter.upper()]) for letter in value)
        variants.append(f"\t{unicodedata.normalize('NFD', mixed).replace(' ', '  ')}   ")
    genes = rng.choice(["AA   ", "  Aa", "  aa", "  B"], len(variants))
    test_data = pd.DataFrame({"site": variants, "gene": genes})
    unseen = {value for _, value in model.count_unseen(model.parse(test_data))}
    assert unseen == {"New", "New Yorker", "a", "11", "aa"}
    assert_onnx_matches(model, test_data, tmp_path / "model.onnx")
    session = create_session(model, tmp_path / "model.onnx")
    assert len(session.run(None, build_feed(session, test_data[:0]))[0]) == 0


def test_decomposed_text_has_the_words_of_composed_text(tmp_path):
    rng = np.random.default_rng(0)
    words = "café CAFÉ cafe re sume Việt Viêt \u0130ki ki 한국어 하구 \u1f82\u03bd がっこう".split()
    texts = [" ".join(rng.choice(words, 4)) for _ in range(100)]
    data = pd.DataFrame({"text": texts, "y": rng.normal(size=100)})
    model = train(data, text="text", model="linear-svm").model
    texts += ["résumé", "학국 é", "é", ""]
    test_data = pd.DataFrame({"text": [unicodedata.normalize("NFD", text) for text in texts]})
    assert_onnx_matches(model, test_data, tmp_path / "model.onnx")
    assert_onnx_matches(model, test_data[-1:], tmp_path / "model.onnx")


def test_word_too_long_for_the_runtime_is_rejected(tmp_path):
    def train_with_word(word):
        data = pd.DataFrame({"text": [word, "so so", "no no", "go go"], "y": [1.5, 2, 3, 4]})
        return train(data, text="text", task="regression", model="linear-svm").model, data

    with pytest.raises(ValueError, match="'text' has a word of 2,001 characters"):
        export_onnx(train_with_word("a" * 2001)[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())
    assert_onnx_matches(*train_with_word("a" * 2000), tmp_path / "model.onnx")


def test_sparse_arff_with_target_in_the_matrix(tmp_path):
    header = "".join(f"@attribute {name} numeric\n" for name in "abcy")
    rows = "".join(f"{{{k % 3} {k + 1}, 3 {k / 7}}}\n" for k in range(30))
    (path := tmp_path / "rows.arff").write_text(f"@relation r\n{header}@data\n{rows}")
    X = read(path).matrix.toarray()
    X[:, 3] = np.nan
    assert_onnx_matches(
        train(path, target="y", model="svm").model, path, tmp_path / "model.onnx", X
    )


def test_documented_examples_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    root, namespace = Path(__file__).parents[2], {}
    shutil.copytree(root / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    export_onnx(train("examples/iris.arff", model="logistic"), "iris.onnx")
    for name in "train.csv", "test.csv":
        shutil.copy("examples/rent.csv", name)
    for page in "files.md", "deployment.md":
        text = (root / "docs" / page).read_text(encoding="utf-8")
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, namespace)
    assert len(namespace["test"]) == 6 and namespace["coef"].shape == (3, 4)
    assert (namespace["labels"] == namespace["frame"].iloc[:, -1]).mean() > 0.9
