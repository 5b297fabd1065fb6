"""The size and speed of model files and ONNX exports, and their agreement with the model."""

from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import benchdata
import joblib
import numpy as np
import onnxruntime
from harness import measure_best_time, print_environment, print_header, print_row
from scipy import sparse

from widemargin import SVC, SVR, LogisticRegression, export_onnx, load, read, save
from widemargin.workbench import train

_TRAINING_ROWS, _TEST_ROWS = 10_000, 1_000
# A string is the workbench's --model, trained on the raw CSV file.
_CASES = [
    ("adult", SVC()),
    ("california", SVR()),
    ("letter", SVC(C=10, probability=True)),
    ("mnist", SVC(C=10)),
    ("imdb", SVC()),
    ("imdb", LogisticRegression()),
    ("adult", "svm"),
    ("imdb", "logistic"),
]
Case = tuple[Any, Any, dict[str, np.ndarray]]  # The model, test rows, and those as ONNX's inputs.


def prepare_matrix_case(name: str, estimator: Any) -> Case:
    X, y, test, _ = benchdata.load(name)
    estimator.fit(X[:_TRAINING_ROWS], y[:_TRAINING_ROWS])
    test = test[:_TEST_ROWS].astype(np.float32)
    return estimator, test, {"X": test.toarray() if sparse.issparse(test) else test}


def prepare_table_case(name: str, model_name: str) -> Case:
    benchdata.build(name)
    directory = benchdata.CACHE / "raw" / name
    model = train(read(directory / "train.csv").frame[:_TRAINING_ROWS], model=model_name).model
    test = read(directory / "test.csv", like=model.layout).frame[:_TEST_ROWS]
    feed = {
        column: test[[column]].to_numpy(float)
        if test[column].dtype.kind in "if"
        else test[[column]].to_numpy(object, na_value="")
        for column in model.columns
    }
    return model, test, feed


def measure_case(model: Any, test: Any, feed: dict[str, np.ndarray], directory: Path) -> list[Any]:
    file, exported = directory / "model.wm", directory / "model.onnx"
    storage_seconds = (
        measure_best_time(partial(save, model, file)),
        measure_best_time(partial(load, file)),
    )
    export_seconds = measure_best_time(partial(export_onnx, model, exported), 2)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = joblib.cpu_count()
    create_session = partial(onnxruntime.InferenceSession, exported, options)
    session_seconds, run = (
        measure_best_time(create_session, 1),
        partial(create_session().run, None, feed),
    )
    # The graph always gives scores or probabilities too, so that is the work to compare.
    methods = "predict_proba", "decision_function", "predict"
    method = next(getattr(model, name) for name in methods if hasattr(model, name))
    times = measure_best_time(run, 2), measure_best_time(partial(method, test))
    onnx_predictions, our_predictions = run()[0].ravel(), model.predict(test)
    differs = (
        ~np.isclose(onnx_predictions, our_predictions, 1e-6, 0)
        if our_predictions.dtype.kind == "f"
        else onnx_predictions != our_predictions
    )
    sizes = [path.stat().st_size / 1e6 for path in (file, exported)]
    return [
        sizes[0],
        *storage_seconds,
        sizes[1],
        export_seconds,
        session_seconds,
        *times,
        differs.sum(),
    ]


def main(names: list[str], directory: Path) -> None:
    print_environment()
    print_header(
        *("Set", "Model", "File, MB", "Save, s", "Load, s", "ONNX, MB", "Export, s", "Open, s"),
        *("ONNX Runtime, s", "widemargin, s", "Rows that differ"),
    )
    for name, model in _CASES:
        if not names or name in names:
            is_table = isinstance(model, str)
            case = (prepare_table_case if is_table else prepare_matrix_case)(name, model)
            print_row(
                name, f"--model {model}" if is_table else model, *measure_case(*case, directory)
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(sys.argv[1:], Path(temporary))
