"""Save a small model of each record type, trained on synthetic data, with its predictions.

An existing file is never overwritten: once released, it represents the files that users have.
"""

import json
import struct
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn import config_context
from sklearn.datasets import dump_svmlight_file

import widemargin as wm
from widemargin.workbench import train

MODELS_DIRECTORY = Path(__file__).parent
METHODS = ("predict", "predict_proba", "decision_function")


def make_table(row_count, seed=0):
    """Return numbers, categories, codes, dates and text, with missing values and two targets."""
    rng = np.random.default_rng(seed)
    size, color = rng.normal(size=row_count), rng.integers(0, 3, row_count)
    frame = pd.DataFrame(
        {
            "size": size.round(3),
            "serial date": 1.7e9 + rng.normal(size=row_count).round(3),
            "colour": np.array(["Red", "Green", "Blé"])[color],
            "shop_id": rng.choice([101, 2**40 + 1, 2**40 + 2], row_count),
            "sold": pd.Timestamp("1969-06-01")
            + pd.to_timedelta(rng.integers(0, 500 * 86_400, row_count), "s"),
            "review": [
                " ".join(rng.choice(["good", "poor", "très", "value", "for", "money"], 5))
                for _ in range(row_count)
            ],
        }
    )
    frame = frame.mask(rng.random(frame.shape) < [0.1, 0, 0.1, 0.1, 0.1, 0.1])
    score = size + color + 0.3 * rng.normal(size=row_count)
    frame["grade"] = np.array(["low", "mid", "top"])[np.digitize(score, [0.4, 1.6])]
    frame["price"] = (25_000 + 5_000 * score).round(2)
    return frame


def make_outlier_table(row_count, seed=0):
    """Return a table with outliers, a unit, text without spaces, and a boolean target."""
    frame = make_table(row_count, seed)
    frame["weight"] = [f"{2 + index % 7} kg" for index in range(row_count)]
    frame["review"] = frame["review"].str.replace("good", "非常好看")
    frame["sold"] = frame["sold"].astype("M8[us]")
    frame.loc[:6, "size"] = [-999, -999, 1e4, 2e4, 3e5, 4e5, 999_999]
    frame.loc[7:8, "sold"] = np.datetime64("9999-12-31", "us")
    return frame[["size", "weight", "sold", "review"]].assign(is_top=frame["grade"] == "top")


def write_idx(path, values):
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    path.write_bytes(header + values.astype(np.uint8).tobytes())
    return path


def write_images(directory, row_count, seed=0):
    images = np.random.default_rng(seed).integers(0, 256, (row_count, 3, 3))
    labels = write_idx(directory / "labels.idx", images[:, 0, 0] // 86)
    return write_idx(directory / "images.idx", images), labels


def write_libsvm(directory, row_count, seed=0):
    X = np.random.default_rng(seed).integers(-30, 5, (row_count, 12)).clip(0)
    X[:, 4], X[0, -1] = 0, 1
    dump_svmlight_file(
        X, X[:, :6].any(axis=1) * 2 - 1, str(directory / "rows.libsvm"), zero_based=False
    )
    return directory / "rows.libsvm"


def write_sparse_outliers(path, row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.integers(-90, 5, (row_count, 20)).clip(0)
    X[:, 0] = rng.integers(1, 30, row_count)
    X[0, -1] = 1
    y = X[:, 0] > 15
    X[:2, 0] = 999_999
    dump_svmlight_file(X, y, str(path), zero_based=False)
    return path


def iter_estimators():
    """Yield (name, fitted estimator, rows to predict)."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24, 3))
    X_test = rng.normal(size=(4, 3))
    y = X @ [1, -2, 0.5]
    labels = np.array(["low", "mid", "top"])[np.digitize(X[:, 0], [-0.6, 0.1])]
    sparse_X = sparse.csr_matrix(X.clip(0))
    is_positive = y > 0
    random_state = np.random.RandomState(0)
    frame = pd.DataFrame(X, columns=["a", "b", "größe"])
    fitted = {
        "SVC": wm.SVC(probability=True, class_weight={"low": 2.0}, random_state=random_state).fit(
            frame, labels
        ),
        "NuSVC": wm.NuSVC(kernel="poly", degree=np.int64(2), coef0=1.0).fit(sparse_X, is_positive),
        "SVR": wm.SVR(kernel="laplacian").fit(X, y),
        "NuSVR": wm.NuSVR(kernel="linear").fit(X, y),
        "OneClassSVM": wm.OneClassSVM(kernel="sigmoid", gamma=0.1).fit(X),
        "LogisticRegression": wm.LogisticRegression(l1_ratio=0.5).fit(X, labels.astype(object)),
        "LinearSVC": wm.LinearSVC(fit_intercept=False, max_time=np.inf)
        .fit(X, is_positive)
        .sparsify(),
        "LinearSVR": wm.LinearSVR().fit(X, y),
        "DescentClassifier": wm.DescentClassifier((4,), optimizer="adam", steps=20).fit(X, labels),
        "DescentRegressor": wm.DescentRegressor(steps=20).fit(X, y),
    }
    yield from ((name, estimator, X_test) for name, estimator in fitted.items())
    with config_context(sparse_interface="sparray"):
        sparse_array = wm.SVR().fit(sparse_X, y)
    yield "sparse_array", sparse_array, X_test
    yield "precomputed", wm.SVC(kernel="precomputed").fit(X @ X.T, labels), X_test @ X.T


def iter_workbench_models(temporary_directory):
    """Yield (name, Model, file to predict)."""
    data, rows = make_table(80), MODELS_DIRECTORY / "table.csv"
    if not rows.exists():
        make_table(8, seed=1).replace({"Red": "Unseen"}).to_csv(rows, index=False)
        write_images(MODELS_DIRECTORY, 4, seed=1)[1].unlink()
        write_libsvm(MODELS_DIRECTORY, 4, seed=1)
    data.loc[0, "colour"] = "RED"
    options = {"text": "review", "model": "svm"}
    yield "table_classes", train(data, target="grade", drop="price", **options).model, rows
    options["model"] = "linear-svm"
    yield "table_quantity", train(data, target="price", drop="grade", **options).model, rows
    outliers, outlier_rows = make_outlier_table(80), MODELS_DIRECTORY / "table_outliers.csv"
    if not outlier_rows.exists():
        make_outlier_table(12, seed=1).to_csv(outlier_rows, index=False)
    options = {"text": "review", "model": "logistic", "class_weight": "balanced", "shuffle": True}
    yield "table_outliers", train(outliers, **options).model, outlier_rows
    images, labels = write_images(temporary_directory, 30)
    yield (
        "images",
        train(images, labels=labels, model="logistic").model,
        MODELS_DIRECTORY / "images.idx",
    )
    yield (
        "sparse",
        train(write_libsvm(temporary_directory, 40), model="svm").model,
        MODELS_DIRECTORY / "rows.libsvm",
    )
    test_path = MODELS_DIRECTORY / "sparse_outliers.libsvm"
    if not test_path.exists():
        write_sparse_outliers(test_path, 6, seed=1)
    train_path = write_sparse_outliers(temporary_directory / test_path.name, 80)
    yield "sparse_outliers", train(train_path, model="logistic").model, test_path


def compute_predictions(model, rows):
    """Return each method's output for `rows`: a matrix, or the name of a file in this directory."""
    if isinstance(rows, str):
        data = MODELS_DIRECTORY / rows
    elif hasattr(model, "feature_names_in_"):
        data = pd.DataFrame(rows, columns=model.feature_names_in_)
    else:
        data = np.array(rows)
    is_regressor = not hasattr(model, "classes_") and not hasattr(model, "decision_function")
    methods = ["predict"] if is_regressor else [name for name in METHODS if hasattr(model, name)]
    return {name: getattr(model, name)(data).tolist() for name in methods}


def resume_training(network):
    """Train on one more batch, which depends on the optimizer's saved state."""
    X = np.random.default_rng(1).normal(size=(24, 3))
    return network.partial_fit(X, network.classes_[np.arange(24) % 3])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, model, data in (
            *iter_estimators(),
            *iter_workbench_models(Path(temporary_directory)),
        ):
            if not (path := MODELS_DIRECTORY / f"{name}.wm").exists():
                wm.save(model, path)
                rows = data.name if isinstance(data, Path) else data.tolist()
                expected = {"rows": rows, "outputs": compute_predictions(model, rows)}
                if name == "DescentClassifier":
                    expected["trained_on"] = compute_predictions(resume_training(model), rows)
                path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
