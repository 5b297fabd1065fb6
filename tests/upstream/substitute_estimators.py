"""A pytest plugin that runs scikit-learn's own tests on widemargin's estimators."""

from pathlib import Path

import pytest
import sklearn.linear_model
import sklearn.svm

import widemargin

SVM_CLASS_NAMES = ["SVC", "NuSVC", "SVR", "NuSVR", "OneClassSVM", "LinearSVC", "LinearSVR"]
for name in SVM_CLASS_NAMES:
    setattr(sklearn.svm, name, getattr(widemargin, name))
# LogisticRegressionCV instantiates scikit-learn's class, so its module is patched only during
# test collection.
LOGISTIC_MODULE = sklearn.linear_model._logistic
SKLEARN_LOGISTIC_REGRESSION = LOGISTIC_MODULE.LogisticRegression
sklearn.linear_model.LogisticRegression = LOGISTIC_MODULE.LogisticRegression = (
    widemargin.LogisticRegression
)


@pytest.hookimpl(trylast=True)
def pytest_collection_finish():
    LOGISTIC_MODULE.LogisticRegression = SKLEARN_LOGISTIC_REGRESSION


def pytest_collection_modifyitems(items):
    sections = Path(__file__).with_name("differences.txt").read_text().split("\n\n")
    reasons = {
        name: section.split("\n")[0] for section in sections for name in section.split("\n")[1:]
    }
    for item in items:
        if reason := reasons.get(item.originalname):
            item.add_marker(pytest.mark.xfail(reason=reason))
