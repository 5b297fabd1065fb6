"""End-to-end tests of the commands, from input files to what they print and write."""

import csv
import errno
import gzip
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cli_runner import get_error, get_json, get_stdout, run_command
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import datasets, svm

import widemargin
from widemargin import workbench
from widemargin.estimators.base import CertifiedEstimator
from widemargin.workbench.result_tables import escape_cell

IRIS, RENT = (Path(__file__).parents[2] / "examples" / name for name in ("iris.arff", "rent.csv"))
SOILS = "clay", "sand", "loam"
TREES = "code,length,soil,kind\n" + "".join(
    f"{k:03},{1.5 + k % 2 * 4 + k / 100},{SOILS[k % 3]},{('ash', 'elm')[k % 2]}\n"
    for k in range(24)
)


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        content = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write_file


@pytest.fixture
def model(write_file, tmp_path):
    get_stdout(
        "train", write_file("trees.csv", TREES), "-o", tmp_path / "trees.wm", "--model", "svm"
    )
    return tmp_path / "trees.wm"


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def to_idx_bytes(array):
    sizes = np.array(array.shape, ">u4").tobytes()
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


def test_default_iris_report_fits_one_screen():
    text = get_stdout("evaluate", IRIS)
    assert float(re.search(r"Accuracy +([\d.]+)%", text)[1]) >= 94
    for phrase in (
        "150 rows read",
        "Baseline  33.33%",
        "Kappa",
        "Log loss",
        "PR area",
        "converged",
    ):
        assert phrase in text
    assert len(text.splitlines()) <= 40
    assert max(map(len, text.splitlines())) <= 100


def test_idx_images_score_as_in_scikit_learn(write_file):
    digits = datasets.load_digits()
    images, y = (digits.images * 255 / 16).astype(np.uint8), digits.target
    train = write_file("train-images-idx3-ubyte.gz", to_idx_bytes(images[:600]))
    write_file("train-labels-idx1-ubyte.gz", to_idx_bytes(y[:600]))
    test, test_labels = (
        write_file("held.idx", to_idx_bytes(images[600:])),
        write_file("answers.idx", to_idx_bytes(y[600:])),
    )
    flags = (
        "--test",
        test,
        "--test-labels",
        test_labels,
        "--model",
        "svm",
        "--C",
        10,
        "--gamma",
        0.2,
    )
    text, X = get_stdout("evaluate", train, *flags), images.reshape(len(y), -1) / 255
    oracle = svm.SVC(C=10, gamma=0.2, break_ties=True).fit(X[:600], y[:600])
    assert f"Accuracy  {oracle.score(X[600:], y[600:]):.2%}" in text
    assert re.search(r"Certificate: converged\n.*duality gap.*KKT violation", text)
    matrix = re.findall(r"^\d((?: +\d+){10})$", text, re.M)
    assert [sum(map(int, row.split())) for row in matrix] == np.bincount(y[600:]).tolist()
    assert "(64 columns)" in get_stdout("describe", train)
    assert (
        get_json("cluster", write_file("lone.idx", to_idx_bytes(images[:30])), "-k", 2)["rows"]
        == 30
    )


def test_json_is_strict_and_matches_the_python_api(write_file):
    result = get_json("evaluate", IRIS, "--model", "logistic", "--split", "66%")
    expected = workbench.evaluate(IRIS, model="logistic", split=0.66)
    assert result["metrics"]["kappa"] == expected.metrics["kappa"]
    assert result["metrics"]["accuracy_std"] is None
    assert result["rows"] == {"read": 150, "used": 99, "scored": 51}
    assert result["confusion"] == expected.confusion.tolist()
    assert result["effects"][0]["column"].startswith("petal")
    assert get_json("evaluate", RENT, "--model", "svm")["metrics"]["rmse"] > 1000


def test_regression_reports_its_errors_and_effects():
    text = get_stdout("evaluate", RENT, "--model", "linear-svm")
    for phrase in ("RMSE", "MAE", "R2", "correlation", "Relative", "leave-one-out", "Sq. feet"):
        assert phrase in text


def test_report_stays_short_with_many_classes(write_file):
    rows = "".join(f"{k % 40 + k / 90},c{k % 40}\n" for k in range(160))
    text = get_stdout(
        "evaluate", write_file("many.csv", f"x,y\n{rows}"), "--model", "svm", "--split", 50
    )
    assert "most frequent errors" in text
    assert len(text.splitlines()) <= 45


def test_describe(write_file):
    path = write_file("trees.csv", TREES + "024,?,,elm\n")
    result = get_json("describe", path)
    summaries = [(c["name"], c["type"], c["role"], c["missing"]) for c in result["columns"]]
    assert summaries == [
        ("code", "text", "identifier", 0),
        ("length", "number", "input", 1),
        ("soil", "category", "input", 1),
        ("kind", "category", "target", 0),
    ]
    assert result["classes"] == {"ash": 12, "elm": 13}
    assert re.search(r"length +number +input +1 +24 +1.5 to 5.73", get_stdout("describe", path))


def test_sheets_of_one_workbook_serve_as_training_and_test_files(tmp_path):
    table, path = pd.read_csv(io.StringIO(TREES)), tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        for name, rows in {"old": table[:8], "new": table[8:14], "all": table}.items():
            rows.to_excel(book, sheet_name=name, index=False)
    flags = "--sheet", "old", "--test", path, "--test-sheet", "new", "--model", "logistic"
    assert get_json("evaluate", path, *flags)["rows"] == {"read": 8, "used": 8, "scored": 6}
    assert get_json("cluster", path, "--sheet", "new", "-k", 2)["rows"] == 6


def test_reports_stay_narrow_with_long_names(write_file):
    rows = "".join(
        f"{k % 18 + k / 90},{'town ' * 3}{k % 9},{'kind' * 9}{k % 18}\n" for k in range(72)
    )
    path = write_file("wide.csv", f"{'length' * 5},town,kind\n{rows}")
    for text in (
        get_stdout("describe", path),
        get_stdout("evaluate", path, "--model", "svm", "--folds", 2),
    ):
        assert max(map(len, text.splitlines())) <= 100


def test_compare(write_file):
    path = write_file("trees.csv", TREES)
    result = get_json("compare", path, "--split", 0.5)
    assert list(result["models"]) == ["svm", "linear-svm", "logistic", "auto"]
    assert result["models"]["logistic"]["metrics"]["accuracy"] == 1
    text = get_stdout("compare", RENT, "--model", "svm", "--model", "linear-svm")
    assert re.search(r"^baseline .*\nsvm .*\nlinear-svm ", text, re.M)


def test_predict_matches_columns_by_name_and_keeps_text_as_written(write_file, model, tmp_path):
    new = write_file("new.csv", "Soil;extra;LENGTH;code\npeat;x;5,5;007\nclay;y;1,5;\n")
    result = run_command("predict", model, new, "--keep", "code")
    assert result.stdout == "code,prediction\n007,elm\n,ash\n"
    assert "'peat' (1 row)" in result.stderr
    assert get_stdout("predict", model, new, "-o", tmp_path / "out.csv") == ""
    assert (tmp_path / "out.csv").read_text() == "prediction\nelm\nash\n"


@pytest.mark.parametrize("name", ["svm", "linear-svm", "logistic"])
def test_probabilities_do_not_change_the_predictions(tmp_path, name):
    flags = "--model", name, "--drop", "petal_length,petal_width", "--C", 0.05
    get_stdout("train", IRIS, "-o", tmp_path / "m", *flags)
    table = pd.read_csv(io.StringIO(get_stdout("predict", tmp_path / "m", IRIS, "--probabilities")))
    probabilities = table.drop(columns="prediction")
    assert get_stdout("predict", tmp_path / "m", IRIS).split()[1:] == table["prediction"].tolist()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert probabilities.iloc[:50, 0].mean() > 0.7


def test_predict_streams_and_a_late_error_keeps_existing_output(write_file, model, monkeypatch):
    rows, output = TREES.split("\n", 1)[1] * 12_000, write_file("out.csv", "old")
    sizes = []
    parse = workbench.Model.parse
    monkeypatch.setattr(workbench.Model, "parse", lambda m, d: sizes.append(len(d)) or parse(m, d))
    bad = write_file("bad.csv", TREES + rows + "1,long,clay,ash\n")
    assert "line 288026, column 'length'" in get_error("predict", model, bad, "-o", output)
    assert 0 < max(sizes) < 288_000
    assert output.read_text() == "old"
    get_stdout("predict", model, write_file("long.csv", TREES + rows), "-o", output)
    assert output.read_text() == "prediction\n" + "ash\nelm\n" * 144_012


def test_predict_without_model_fills_in_regression_targets():
    result = run_command("predict", RENT)
    (row,) = parse_csv(result.stdout)
    assert (row["row"], row["Sq. feet"]) == ("6", "1500")
    assert 19_000 < float(row["prediction"]) < 26_000
    assert 2_000 < float(row["likely_error"]) < 12_000
    assert "likely error" in result.stderr


def test_predict_without_model_fills_in_classes(write_file):
    path = write_file("trees.csv", TREES + "100,5.5,clay,?\n101,1.5,clay,\n")
    text = get_stdout("predict", path, "--model", "logistic", "--keep", "code", "--probabilities")
    assert [(row["code"], row["prediction"]) for row in parse_csv(text)] == [
        ("100", "elm"),
        ("101", "ash"),
    ]
    result = get_json("predict", path, "--model", "logistic")
    assert (result["predictions"][0]["prediction"], result["likely_error"]) == ("elm", 0)


def test_outliers_and_clusters(write_file, tmp_path):
    X, y = datasets.make_blobs([60, 40, 20], centers=[[0, 0], [9, 9], [0, 9]], random_state=0)
    table, output = pd.DataFrame({"a": X[:, 0], "b": 1000 * X[:, 1]}), tmp_path / "out.csv"
    path = write_file("blobs.csv", table.to_csv(index=False))
    assert "3 by k-means" in get_stdout("cluster", path, "-o", output)
    assert pd.read_csv(output)["cluster"].tolist() == (y + 1).tolist()
    centers = [c["centre"]["b"] for c in get_json("cluster", path, "-k", 3)["clusters"]]
    assert centers == pytest.approx(table["b"].groupby(y).mean().tolist())

    table.loc[[7, 8, 70]] = [[30, 0], [30, 100], [4, -25_000]]
    path = write_file("odd.csv", table.to_csv(index=False))
    assert {row["row"] for row in get_json("outliers", path, "--share", 0.025)["outliers"]} == {
        8,
        9,
        71,
    }
    assert "-25,000" in get_stdout("outliers", path, "-o", output).replace("-25000", "-25,000")
    assert pd.read_csv(output)["outlier"].sum() == 6


def test_outliers_and_clusters_of_free_text(write_file):
    topics = "the oak and elm tree", "rain or snow today"
    rows = [f"{topics[k % 2]} {' '.join(f'w{k}x{j}' for j in range(4))}" for k in range(80)]
    path = write_file("notes.csv", "\n".join(["note", *rows, "quite another matter entirely"]))
    assert get_json("outliers", path)["outliers"][0]["row"] == 81
    result = get_json("cluster", path, "-k", 2)
    assert result["assignments"][:80] == result["assignments"][:2] * 40
    assert sorted("oak" in c["centre"]["note"] for c in result["clusters"]) == [False, True]


def test_export(model, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    get_stdout("export", model, "-o", tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert {entry.name for entry in session.get_inputs()} == {"length", "soil"}


def test_descent_receives_its_parameters(write_file):
    flags = "--hidden", 4, "--optimizer", "adam", "--steps", 200, "--learning-rate", 0.05
    path = write_file("trees.csv", TREES)
    result = get_json("evaluate", path, "--test", path, "--model", "descent", *flags)
    assert (result["metrics"]["accuracy"], result["certificate"]) == (1, None)
    assert result["model"]["parameters"]["hidden"] == [4]


def test_formulas_and_control_characters_are_escaped(write_file, tmp_path):
    text = TREES.replace("ash", "=1+1").replace("elm", "[b]\x1b[2J").replace("soil", "@\x1b[1m")
    path = write_file("odd.csv", text.replace("\n000,", "\n-5,").replace("\n001,", "\n-2+3,"))
    for command in ("describe", "outliers", "cluster"):
        assert "\x1b" not in get_stdout(command, path)
    assert r"[b]\x1b[2J" in get_stdout("train", path, "-o", tmp_path / "m", "--model", "logistic")
    lines = get_stdout(
        "predict", tmp_path / "m", path, "--keep", "code", "--keep", "@\x1b[1m"
    ).split("\n")
    assert lines[:3] == [r"code,'@\x1b[1m,prediction", "-5,clay,'=1+1", r"'-2+3,sand,[b]\x1b[2J"]


@settings(max_examples=150)
@given(st.text("=+-@ \t\r\n\x1b1.eA("), st.floats(allow_nan=False, allow_infinity=False))
def test_only_numbers_and_bare_signs_may_start_like_a_formula(text, number):
    assert escape_cell(str(number)) == str(number)
    cell = escape_cell(text)
    assert not {"\x1b", "\r"} & set(cell)
    if cell.strip().startswith(tuple("=+-@")):
        assert not set("=@A(") & set(cell)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.text(' a,"\n=\xe9'), st.floats(), st.integers(-9, 9)), min_size=1))
def test_csv_round_trip(rows):
    stream = io.StringIO()
    workbench.write_csv(pd.DataFrame(rows, columns=["a,b", "x", "n"]), stream)
    parsed_rows = parse_csv(stream.getvalue())
    assert [(r["a,b"], int(r["n"])) for r in parsed_rows] == [
        (escape_cell(text), n) for text, _, n in rows
    ]
    np.testing.assert_array_equal(
        [float(r["x"] or "nan") for r in parsed_rows], [x for _, x, _ in rows]
    )


def test_every_error_is_one_line(write_file, model, tmp_path):
    trees = tmp_path / "trees.csv"
    (tmp_path / "link.csv").symlink_to(trees)
    cases = {
        "No such file": ("describe", tmp_path / "absent.csv"),
        "No such option": ("evaluate", trees, "--colour"),
        "No such command": ("evalute", trees),
        "Missing option": ("train", trees),
        "one of auto, svm": ("evaluate", trees, "--model", "forest"),
        "a number or scale": ("evaluate", trees, "--gamma", "big"),
        "'C' parameter": ("evaluate", trees, "--C", -1),
        "like yes=5": ("evaluate", trees, "--class-weight", "ash"),
        "--split is the fraction": ("evaluate", trees, "--split", 150),
        "line 4": ("evaluate", trees, "--test", write_file("cut.csv", TREES[:64])),
        "lacks the target": (
            "evaluate",
            trees,
            "--test",
            write_file("bare.csv", "length,soil\n1,clay\n"),
        ),
        "lacks the column 'soil'": ("predict", model, write_file("thin.csv", "length,b\n1,2\n")),
        "no column 'cod'": ("predict", model, trees, "--keep", "cod"),
        "--C is for training": ("predict", model, trees, "--C", 2),
        "no row lacks the target": ("predict", trees),
        "give the file to predict": ("predict", model),
        "no probabilities": ("predict", RENT, "--model", "svm", "--probabilities"),
        "an input file": ("train", trees, "-o", tmp_path / "link.csv"),
        "it ends in .csv": ("train", IRIS, "-o", trees),
        "it ends in .xlsx": ("predict", model, trees, "-o", tmp_path / "out.xlsx"),
        "it ends in .model, but the output is ONNX": ("export", model, "-o", tmp_path / "m.model"),
        "it ends in .wm": ("export", model, "-o", tmp_path / "m.wm"),
        "it ends in .onnx": ("train", trees, "-o", tmp_path / "m.onnx"),
        "it ends in .pkl": ("train", trees, "-o", tmp_path / "m.PKL"),
        "it ends in .json": ("outliers", trees, "-o", tmp_path / "out.json"),
        "give the model first": ("predict", trees, model),
        "not a widemargin model file": ("export", trees, "-o", tmp_path / "m.onnx"),
        "a directory, not a model": ("predict", tmp_path, trees),
        "--seed is for training": ("predict", model, trees, "--seed", 0),
        "cannot go with --group": ("evaluate", trees, "--shuffle", "--group", "soil"),
        "is an input": ("predict", model, trees, "-o", model),
        "directory does not exist": ("cluster", trees, "-o", tmp_path / "no" / "out.csv"),
        "cannot make 99 clusters": ("cluster", trees, "-k", 99),
    }
    for message, arguments in cases.items():
        assert message in get_error(*arguments)
    assert trees.read_text() == TREES


def test_missing_gpu_is_reported_before_any_work(model, tmp_path, monkeypatch):
    def create_backend(device, n_threads):
        raise ValueError("there is no GPU")

    monkeypatch.setattr(workbench.settings, "create_backend", create_backend)
    absent, output = tmp_path / "absent.csv", ("-o", tmp_path / "out.png")
    commands = [(name, absent) for name in ("evaluate", "compare", "predict", "outliers")]
    commands += [("train", absent, "-o", tmp_path / "out.wm"), ("predict", model, absent)]
    for command in [*commands, ("plot", model, absent, *output)]:
        assert "no GPU" in get_error(*command, "--device", "CUDA")
    assert "not to descent" in get_error(
        "evaluate", absent, "--device", "cuda", "--model", "descent"
    )


def test_device_reaches_every_fit_and_prediction(model, tmp_path, monkeypatch):
    devices, backend = set(), CertifiedEstimator._backend.fget
    recording_property = property(
        lambda estimator: devices.add(estimator.device) or backend(estimator)
    )
    monkeypatch.setattr(CertifiedEstimator, "_backend", recording_property)
    trees, other = tmp_path / "trees.csv", tmp_path / "other.wm"
    for command in ("train", trees, "-o", other), ("predict", model, trees), ("outliers", trees):
        devices.clear()
        assert "device" not in get_stdout(*command, "--device", "auto")
        assert devices == {"auto"}
    loaded = widemargin.load(other)
    assert (loaded.on("auto").estimator.device, loaded.estimator.device) == ("auto", "cpu")


def test_missing_extra_is_a_one_line_error(model, tmp_path, monkeypatch):
    def export_onnx(*_):
        raise ImportError("pip install 'widemargin[onnx]'")

    monkeypatch.setitem(vars(widemargin), "export_onnx", export_onnx)
    assert "widemargin[onnx]" in get_error("export", model, "-o", tmp_path / "m.onnx")


def test_ctrl_c_leaves_no_traceback_and_no_file(tmp_path, monkeypatch):
    def interrupt(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(widemargin.SVC, "fit", interrupt)
    assert (
        get_error("train", IRIS, "-o", tmp_path / "m", "--model", "svm") == "error: interrupted\n"
    )
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("cause", ["interrupted", "No space left"])
def test_write_failure_keeps_existing_file(model, write_file, tmp_path, monkeypatch, cause):
    def fsync(_):
        if cause == "interrupted":
            signal.raise_signal(signal.SIGINT)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    trees, output = tmp_path / "trees.csv", write_file("old", "kept")
    before = set(tmp_path.iterdir())
    monkeypatch.setattr(os, "fsync", fsync)
    for command in (
        ("train", trees, "--model", "svm"),
        ("predict", model, trees),
        ("outliers", trees),
    ):
        assert cause in get_error(*command, "-o", output)
        assert (output.read_text(), set(tmp_path.iterdir())) == ("kept", before)


def test_closed_pipe_prints_no_error(model, tmp_path):
    command = [sys.executable, "-m", "widemargin", "predict", model, tmp_path / "trees.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        # A slow start prints a progress line.
        assert [line for line in process.stderr if not line.startswith(b"[")] == []


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_on_stdout_is_a_one_line_error(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "widemargin", "--version"]
        process = subprocess.run(command, stdout=full, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (1, b"error: No space left on device\n")


def test_help_does_not_import_numpy_or_pandas():
    program = "import sys, widemargin.cli; assert not {'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "evaluate" in get_stdout()
    assert "--class-weight" in get_stdout("evaluate", "--help")
