"""An exported estimator predicts in ONNX Runtime as it does in Python."""

import sys

import numpy as np
import pytest
from datasets import (
    FEATURE_GENERATORS,
    make_features,
    make_labels,
    make_pixels,
    make_targets,
    make_word_counts,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx_sessions import assert_close, create_session
from saved_models.make import MODELS_DIRECTORY
from scipy import sparse
from sklearn.base import clone, is_classifier, is_regressor

from widemargin import (
    SVC,
    SVR,
    GridSearchCV,
    LinearSVC,
    LinearSVR,
    LogisticRegression,
    NuSVC,
    NuSVR,
    OneClassSVM,
    export_onnx,
    load,
)
from widemargin.storage.onnx import graph, kernels

KERNELS = ("rbf", "linear", "poly", "sigmoid", "laplacian")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx") / "model.onnx"


def assert_onnx_matches(model, X, path, dtype=np.float64):
    X = (X.toarray() if sparse.issparse(X) else X).astype(dtype)
    outputs = create_session(model, path, dtype=dtype).run(None, {"X": X})
    if is_regressor(model):
        return assert_close(*outputs, model.predict(X), dtype)
    np.testing.assert_array_equal(outputs[0].ravel(), model.predict(X))
    method = getattr(model, "predict_proba", None) or model.decision_function
    values = method(X)
    is_binary = is_classifier(model) and values.ndim == 1
    assert_close(outputs[1], np.column_stack([-values, values]) if is_binary else values, dtype)


@pytest.mark.parametrize(
    ("model", "outputs"),
    [
        (SVC(), [("label", "int64"), ("scores", "float", 3)]),
        (SVC(probability=True), [("label", "int64"), ("probabilities", "float", 3)]),
        (LogisticRegression(), [("label", "int64"), ("probabilities", "float", 3)]),
        (SVR(), [("variable", "float", 1)]),
        (OneClassSVM(), [("label", "int64", 1), ("scores", "float", 1)]),
    ],
    ids=repr,
)
def test_input_and_output_signature(model, outputs, path):
    X = make_features(40).astype(np.float32)
    session = create_session(model.fit(X, make_targets(model, X)), path)
    signature = [
        (e.name, e.type[7:-1], *e.shape[1:]) for e in session.get_inputs() + session.get_outputs()
    ]
    assert signature == [("X", "float", 5), *outputs]
    assert [len(session.run(None, {"X": X[:n]})[0]) for n in (0, 1)] == [0, 1]
    with pytest.raises(Exception, match="X contains NaN or infinity"):
        session.run(None, {"X": np.where(X > 2, np.float32("nan"), X)})


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize(
    "model",
    [
        SVC(probability=True, random_state=0),
        SVC(kernel="poly", degree=0),
        SVC(kernel="poly", degree=5, coef0=0.7, decision_function_shape="ovo"),
        NuSVC(nu=0.8, kernel="linear", break_ties=True),
        SVR(epsilon=100),
        NuSVR(kernel="laplacian"),
        OneClassSVM(nu=0.2),
        LogisticRegression(),
        LogisticRegression(l1_ratio=1.0, C=1e-4),
        LinearSVC(fit_intercept=False),
        LinearSVR(),
    ],
    ids=repr,
)
def test_every_estimator(model, class_count, path):
    X = make_features(60)
    assert_onnx_matches(
        clone(model).fit(X, make_targets(model, X, class_count)), make_features(99, seed=1), path
    )


@pytest.mark.parametrize("shape", ["one_hot", "pixels", "words"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_in_many_chunks_and_blocks(kernel, shape, path, monkeypatch):
    monkeypatch.setattr(graph, "_MAX_CHUNK_ELEMENTS", 2**11)
    monkeypatch.setattr(kernels, "_BLOCK_ELEMENTS", 2**9)
    X = FEATURE_GENERATORS[shape](60)
    model = SVC(kernel=kernel, coef0=-0.3).fit(X, make_labels(X, 3))
    assert_onnx_matches(model, FEATURE_GENERATORS[shape](71, seed=1), path)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("DescentClassifier", "cross_entropy"),
        ("DescentClassifier", "hinge"),
        ("DescentRegressor", lambda predicted, actual: abs(predicted - actual)),
    ],
)
def test_networks(name, loss, path):
    assert_onnx_matches(
        load(MODELS_DIRECTORY / f"{name}.wm").set_params(loss=loss), make_features(50, 3), path
    )


def test_precomputed_kernel(path):
    X = make_features(50)
    model = SVC(kernel="precomputed").fit(X @ X.T, make_labels(X, 3))
    assert_onnx_matches(model, make_features(20, seed=1) @ X.T, path)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix])
@pytest.mark.parametrize(
    "model",
    [
        SVC(gamma=0.1, C=100),
        SVC(gamma=0.1, kernel="laplacian"),
        SVR(),
        LinearSVC(penalize_intercept=False),
        LogisticRegression(),
    ],
    ids=repr,
)
def test_unscaled_features(model, convert, path):
    unscaled = make_features(160, 4)
    X = unscaled * [1, 1e-4, 3, 1] + [0, 0, 1e6, 0]
    X[:, 3] = 1.7e9 + 2**25 * (unscaled[:, 3] > 0)
    X = X.astype(np.float32).astype(np.float64)
    model = clone(model).fit(convert(X[:80]), make_targets(model, unscaled)[:80])
    assert_onnx_matches(model, X[80:], path, np.float32)


@pytest.mark.parametrize("break_ties", [False, True])
def test_tied_votes(break_ties, path):
    X, grid = make_features(80, 2), 3 * make_features(2000, 2, seed=1)
    model = SVC(C=10, break_ties=break_ties).fit(X, np.arange(80) % 5)
    votes = np.sort(model.decision_function(grid).round())
    assert (votes[:, -1] == votes[:, -2]).sum() > 50
    assert_onnx_matches(model, grid, path, np.float32)


@pytest.mark.parametrize("model", [SVC(kernel="linear"), LinearSVC(fit_intercept=False)], ids=repr)
def test_decision_value_of_zero(model, path):
    model.fit([[-1.0], [1.0]], [0, 1])
    assert model.decision_function([[0.0]]) == 0
    assert_onnx_matches(model, np.array([[0.0], [2.0]]), path)


@pytest.mark.parametrize("absent_class", [0, 1, 3])
@pytest.mark.parametrize("model", [SVC(probability=True), LogisticRegression()], ids=repr)
def test_class_with_zero_weight(model, absent_class, path):
    X = make_features(60)
    assert_onnx_matches(
        model.set_params(class_weight={absent_class: 0}).fit(X, make_labels(X, 4)), X, path
    )


@pytest.mark.parametrize(
    "classes", [["nö", "yes", ""], np.array(["b", "a"], object), [-7.0, 2e9], [False, True]]
)
def test_label_types(classes, path):
    X = make_features(40)
    assert_onnx_matches(SVC().fit(X, np.array(classes)[make_labels(X, len(classes))]), X, path)


@settings(max_examples=25)
@given(
    kernel=st.sampled_from(KERNELS),
    class_count=st.integers(2, 6),
    width=st.sampled_from([1, 2, 30, 200]),
    density=st.sampled_from([0.01, 0.3, 1.0]),
    is_sparse=st.booleans(),
    probability=st.booleans(),
    seed=st.integers(0, 99),
)
def test_random_models(kernel, class_count, width, density, is_sparse, probability, seed, path):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, width)) * (rng.random((30, width)) < density)
    X[:, 0] = rng.normal(size=30)  # Duplicate rows would make ties.
    model = SVC(kernel=kernel, gamma=0.37, probability=probability, random_state=0)
    model.fit(sparse.csr_matrix(X) if is_sparse else X, np.arange(30) % class_count)
    assert_onnx_matches(model, X + 0.1 * rng.normal(size=X.shape), path)


def test_large_models_stay_compact(path):
    text, images = make_word_counts(300), (make_pixels(300) * 255).round() / 255
    model = SVC().fit(text, make_labels(text))
    export_onnx(model, path)
    assert path.stat().st_size < 14 * model.support_vectors_.nnz

    model = SVC().fit(images, np.arange(300) % 10)
    export_onnx(model, path)
    assert path.stat().st_size < model.support_vectors_.size + 10 * model.dual_coef_.size


def test_search_exports_its_best_estimator(path):
    X = make_features(40)
    search = GridSearchCV(SVC(), {"C": [0.1, 10.0]}, cv=2).fit(X, make_labels(X))
    predicted = create_session(search, path, dtype=np.float64).run(None, {"X": X})[0]
    np.testing.assert_array_equal(predicted, search.predict(X))


def test_export_errors_write_no_file(tmp_path, monkeypatch):
    X, path = make_features(40), tmp_path / "model.onnx"
    with pytest.raises(ValueError, match="kernel is a Python callable"):
        export_onnx(SVC(kernel=lambda a, b: a @ b.T).fit(X, make_labels(X)), path)

    model = SVC().fit(X, make_labels(X))
    monkeypatch.setattr(graph, "_MAX_CONSTANT_BYTES", 100)
    with pytest.raises(ValueError, match="limit is 2 GiB"):
        export_onnx(model, path)

    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"'onnx' extra.*pip install"):
        export_onnx(model, path)
    assert not list(tmp_path.iterdir())
