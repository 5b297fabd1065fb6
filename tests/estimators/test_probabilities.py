"""`probability=True` on the kernel classifiers."""

import numpy as np
import pytest
from datasets import make_features, make_labels
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss

from widemargin import SVC, LinearSVC, NuSVC


@pytest.mark.filterwarnings("ignore:The `probability` parameter:FutureWarning")
@pytest.mark.parametrize(("n_classes", "kernel"), [(2, "rbf"), (4, "rbf"), (2, "linear")])
@pytest.mark.parametrize("estimator_class", [SVC, NuSVC])
def test_log_loss_matches_libsvm(estimator_class, n_classes, kernel):
    X = make_features(4000)
    y = make_labels(X, n_classes)
    options = {"probability": True, "random_state": 0, "kernel": kernel}
    if estimator_class is NuSVC:
        options["nu"] = 0.7
    model, reference = (
        cls(**options).fit(X[:800], y[:800])
        for cls in (estimator_class, getattr(svm, estimator_class.__name__))
    )
    probabilities = model.predict_proba(X[800:])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert log_loss(y[800:], probabilities) < 1.01 * log_loss(
        y[800:], reference.predict_proba(X[800:])
    )
    # LIBSVM stops its coupling early.
    np.testing.assert_allclose(model.to_sklearn().predict_proba(X[800:]), probabilities, atol=0.01)


def test_calibration_uses_out_of_fold_decisions():
    X, y = make_features(400), np.arange(400) % 2
    model = SVC(C=1e3, gamma=5, probability=True, random_state=0).fit(X, y)
    assert model.score(X, y) == 1
    assert abs(model.predict_proba(make_features(400, seed=1)) - 0.5).mean() < 0.05


@pytest.mark.parametrize("n_rows", [2, 3, 4, 7, 30])
@pytest.mark.parametrize("seed", range(4))
def test_probability_is_monotonic_in_the_decision_value(n_rows, seed):
    y = np.array(["yes", "no"])[np.arange(n_rows) % 2]
    model = SVC(probability=True, random_state=seed).fit(make_features(n_rows, seed=seed), y)
    X_test = make_features(200, seed=9)
    probabilities = model.predict_proba(X_test)[model.decision_function(X_test).argsort(), 1]
    assert (np.diff(probabilities) >= 0).all() and 0 < probabilities[0] <= probabilities[-1] < 1


def test_calibration_is_seeded_and_does_not_change_the_model():
    X = make_features(150)
    y = make_labels(X, 3)
    first, repeated, other = (SVC(probability=True, random_state=s).fit(X, y) for s in (0, 0, 1))
    np.testing.assert_array_equal(first.predict_proba(X), repeated.predict_proba(X))
    assert (first.probA_ != other.probA_).all()
    np.testing.assert_array_equal(first.dual_coef_, SVC().fit(X, y).dual_coef_)


def test_class_with_zero_weight_has_zero_probability():
    X = make_features(150)
    y = make_labels(X, 3)
    probabilities = SVC(probability=True).fit(X, y, sample_weight=y != 1).predict_proba(X)
    assert not probabilities[:, 1].any()
    assert np.mean(probabilities.argmax(axis=1)[y != 1] == y[y != 1]) > 0.8


def test_predict_proba_requires_fitting_with_probability():
    model = SVC().fit(make_features(10), np.arange(10) % 2)
    assert not hasattr(model, "predict_proba")
    with pytest.raises(NotFittedError, match="fitted with probability=False"):
        model.set_params(probability=True).predict_proba(make_features(10))


@pytest.mark.parametrize("model", [SVC(), LinearSVC()])
def test_calibrated_classifier_cv_accepts_the_estimators(model):
    X = make_features(300)
    y = make_labels(X, 3)
    assert log_loss(y, CalibratedClassifierCV(model).fit(X, y).predict_proba(X)) < np.log(3)
