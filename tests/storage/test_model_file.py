"""A loaded model equals the saved one, and a model that cannot be saved completely is rejected."""

import dataclasses
import inspect
from types import SimpleNamespace

import numpy as np
import optax
import pandas as pd
import pytest
from datasets import make_features, make_labels, make_targets, make_word_counts
from deep_equality import assert_identical
from saved_models.make import MODELS_DIRECTORY, make_table, write_images, write_libsvm
from scipy import sparse
from sklearn import model_selection, svm
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import widemargin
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
    load,
    save,
    tune,
)
from widemargin.storage.model_file import RECORD_TYPES
from widemargin.workbench import train

X = make_features(40, 4)
METHODS = ("predict", "predict_proba", "decision_function", "score_samples")


def save_and_load(model, tmp_path):
    save(model, tmp_path / "model")
    return load(tmp_path / "model")


def assert_round_trips(model, X, tmp_path):
    loaded = save_and_load(model, tmp_path)
    assert_identical(loaded, model)
    for method in (name for name in METHODS if hasattr(model, name)):
        assert_identical(getattr(loaded, method)(X), getattr(model, method)(X), method)
    return loaded


@pytest.mark.parametrize("convert", [np.asarray, np.float32, sparse.csr_matrix])
@pytest.mark.parametrize(
    "model",
    [
        *(SVC(kernel=kernel) for kernel in ("rbf", "linear", "poly", "sigmoid", "laplacian")),
        SVC(probability=True, random_state=1, break_ties=True, class_weight={0: 2.5, 2: 0}),
        NuSVC(nu=0.3, probability=True, random_state=np.random.RandomState(3)),
        SVR(kernel="poly", degree=2, coef0=1, C=3),
        SVR(epsilon=100),
        NuSVR(kernel="linear"),
        OneClassSVM(nu=0.2, gamma="auto"),
        LogisticRegression(class_weight="balanced", l1_ratio=0.5),
        LogisticRegression(C=np.inf),
        LinearSVC(multi_class="crammer_singer", class_weight={1: 0}),
        LinearSVC(fit_intercept=False),
        LinearSVR(epsilon=0.1),
    ],
    ids=lambda model: repr(model).split(" at 0x")[0],
)
def test_estimator_round_trip(model, convert, tmp_path):
    data = convert(X)
    model = clone(model).fit(data, make_targets(model, X))
    loaded = assert_round_trips(model, data, tmp_path)
    assert_identical(loaded.to_sklearn().predict(data), model.to_sklearn().predict(data))


@pytest.mark.parametrize("model", [SVC(kernel="precomputed"), SVR(kernel="precomputed")], ids=repr)
def test_precomputed_kernel_round_trip(model, tmp_path):
    assert_round_trips(model.fit(X @ X.T, make_targets(model, X)), X[:7] @ X.T, tmp_path)


@pytest.mark.parametrize("cls", [SVC, LogisticRegression])
@pytest.mark.parametrize(
    "classes",
    [
        np.array(["O'Brien", "née \ud800", '{"float": "nan"}']),
        np.array(["a", "b\0", ""], object),
        np.array([False, True]),
        np.array([-3.0, 1e9], np.float32),
        np.array([2**64 - 1, 5], np.uint64),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_and_feature_names_keep_their_types(cls, classes, tmp_path):
    frame = pd.DataFrame(X, columns=["größe", "a b", "", "kind"])
    model = cls(class_weight={classes.tolist()[0]: 2}).fit(
        frame, classes[make_labels(X, len(classes))]
    )
    loaded = assert_round_trips(model, frame, tmp_path)
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(frame.iloc[:, ::-1])


def test_numpy_scalar_parameters_round_trip(tmp_path):
    model = SVC(C=np.float32(0.1), degree=np.int64(2), class_weight={np.int64(0): np.float64(2)})
    assert save_and_load(model.fit(X, make_labels(X)), tmp_path).get_params() == model.get_params()


def test_sparse_models_stay_sparse(tmp_path):
    text = make_word_counts(60)
    for model in (
        SVC().fit(text, make_labels(text)),
        LinearSVC("l1").fit(text, make_labels(text)).sparsify(),
    ):
        assert_round_trips(model, text, tmp_path)
        assert (tmp_path / "model").stat().st_size < 13 * text.nnz + 3000


def test_set_params_after_fit_does_not_change_saved_predictions(tmp_path):
    assert_round_trips(SVC(gamma=0.3).fit(X, make_labels(X)).set_params(gamma=9.0), X, tmp_path)


def test_manually_assigned_coefficients_round_trip(tmp_path):
    model = LogisticRegression()
    model.coef_, model.intercept_, model.classes_ = np.ones((1, 4)), np.ones(1), np.arange(2)
    assert_identical(save_and_load(model, tmp_path).predict_proba(X), model.predict_proba(X))


@pytest.mark.parametrize(("target", "drop"), [("grade", "price"), ("price", "grade")])
def test_workbench_table_model_round_trip(target, drop, tmp_path):
    training = train(make_table(60), target=target, drop=drop, text="review", model="svm")
    loaded, rows = save_and_load(training, tmp_path), make_table(20, seed=1)
    assert_identical(loaded, training.model)
    assert_identical(loaded.predict(rows), training.model.predict(rows))


def test_workbench_image_and_sparse_models_round_trip(tmp_path):
    images, classes = write_images(tmp_path, 30)
    assert_round_trips(train(images, labels=classes, model="logistic").model, images, tmp_path)
    rows = write_libsvm(tmp_path, 30)
    assert_round_trips(train(rows, model="linear-svm").model, rows, tmp_path)


def test_saving_is_deterministic(tmp_path):
    save(save_and_load(SVC().fit(X, make_labels(X)), tmp_path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()


def test_search_is_saved_as_its_best_estimator(tmp_path):
    search = model_selection.GridSearchCV(SVC(), {"C": [0.1, 10.0]}, cv=2)
    with pytest.raises(ValueError, match="no best estimator"):
        save(search, tmp_path / "model")
    assert_identical(save_and_load(search.fit(X, make_labels(X)), tmp_path), search.best_estimator_)
    tuned = tune(LogisticRegression(), X, make_labels(X), cv=2)
    assert_identical(save_and_load(tuned, tmp_path), tuned.best_estimator_)


def test_support_vectors_are_stored_as_float32_if_lossless(tmp_path):
    float32_X, sizes = make_features(40, 200).astype(np.float32), []
    for data in (float32_X, float32_X + np.float64(1e-12)):
        assert_round_trips(SVC().fit(data, np.arange(40) % 2), data, tmp_path)
        sizes.append((tmp_path / "model").stat().st_size)
    assert sizes[0] < 0.55 * sizes[1]


@pytest.mark.parametrize("record_type", RECORD_TYPES, ids=lambda record_type: record_type.name)
def test_format_covers_every_field_and_parameter(record_type):
    """If this fails, see "Changing the format" in docs/deployment.md."""
    if dataclasses.is_dataclass(record_type.cls):
        # The constructor receives the values positionally, so their order must match too.
        names = [field.name for field in dataclasses.fields(record_type.cls)]
        instance = SimpleNamespace({name: name for name in names})
        assert [field.get(instance) for field in record_type.fields.values()] == names
    elif issubclass(record_type.cls, BaseEstimator):
        # The device is not stored, so a file loads on the CPU wherever it was trained.
        parameters = set(inspect.signature(record_type.cls).parameters) - {"device"}
        assert parameters <= set(record_type.fields)


def test_format_covers_every_estimator():
    modules = widemargin._MODULE_BY_NAME.items()
    names = {name for name, module in modules if module.startswith("estimators.")}
    assert names <= {record_type.name for record_type in RECORD_TYPES}


class Subclass(SVC):
    pass


def make_scaled_svc():
    return make_pipeline(StandardScaler(), SVC())


def load_network(**parameters):
    return load(MODELS_DIRECTORY / "DescentRegressor.wm").set_params(**parameters)


def make_edited_model(**attributes):
    model = LinearSVC().fit(X, make_labels(X))
    vars(model).update(attributes)
    return model


@pytest.mark.parametrize(
    ("make_model", "error", "message"),
    [
        (
            lambda: SVC(kernel=lambda a, b: a @ b.T).fit(X, make_labels(X)),
            ValueError,
            "kernel is a Python callable",
        ),
        (
            lambda: SVR(kernel=lambda a, b: a @ b.T).fit(X, X[:, 0]).set_params(kernel="rbf"),
            ValueError,
            "callable",
        ),
        (lambda: load_network(loss=lambda a, b: a - b), ValueError, "loss is a Python callable"),
        (
            lambda: load_network(optimizer=optax.sgd(0.1)),
            ValueError,
            "optimizer is a Python callable",
        ),
        (SVC, NotFittedError, "not fitted"),
        (lambda: svm.SVC().fit(X, make_labels(X)), TypeError, "widemargin's own.*sklearn.svm"),
        (lambda: Subclass().fit(X, make_labels(X)), TypeError, "Subclass"),
        (lambda: "model.wm", TypeError, "model comes first"),
        (
            lambda: make_scaled_svc().fit(X, make_labels(X)),
            TypeError,
            "Pipeline cannot.*workbench.train",
        ),
        (
            lambda: GridSearchCV(make_scaled_svc(), {"svc__C": [1]}, cv=2).fit(X, make_labels(X)),
            TypeError,
            "Pipeline cannot",
        ),
        (lambda: make_edited_model(C=-1), ValueError, "'C' parameter"),
        (lambda: make_edited_model(coef_=np.ones((2, 4))), ValueError, "coef_ has shape"),
        (lambda: make_edited_model(class_weight={0: {1}}), ValueError, "class_weight holds a set"),
    ],
)
def test_rejected_model_leaves_existing_file_intact(make_model, error, message, tmp_path):
    (path := tmp_path / "model").write_text("old")
    with pytest.raises(error, match=message):
        save(make_model(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
