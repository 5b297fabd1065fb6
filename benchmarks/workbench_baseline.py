"""The pandas and scikit-learn script that does what a command does, for workbench.py to time.

    workbench_baseline.py train NAME FILE MODEL
    workbench_baseline.py evaluate NAME FILE TEST
    workbench_baseline.py predict MODEL FILE OUTPUT [--probabilities]

Each step imports only what it needs, as its start-up is timed too.
"""

from __future__ import annotations

import sys
from typing import Any

import joblib
import pandas as pd


def create_estimator(model_name: str) -> Any:
    """With probabilities, as the commands' models have."""
    if model_name == "logistic":
        from sklearn.linear_model import LogisticRegression

        return LogisticRegression(max_iter=1000)
    if model_name == "descent":
        from sklearn.linear_model import SGDClassifier

        return SGDClassifier(loss="log_loss", random_state=0)
    from sklearn.calibration import CalibratedClassifierCV
    from sklearn.svm import SVC, LinearSVC

    if model_name == "auto":
        from sklearn.model_selection import GridSearchCV

        grid = {"C": [0.1, 1, 10], "gamma": [0.01, 0.1]}
        return GridSearchCV(SVC(), grid, cv=3, n_jobs=-1)
    return CalibratedClassifierCV(SVC() if model_name == "svm" else LinearSVC(), ensemble=False)


def fit_pipeline(model_name: str, file: str) -> Any:
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    columns = make_column_transformer(
        (numbers, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    )
    table = pd.read_csv(file)
    return make_pipeline(columns, create_estimator(model_name)).fit(
        table.iloc[:, :-1], table.iloc[:, -1]
    )


def run_train(model_name: str, file: str, model: str) -> None:
    joblib.dump(fit_pipeline(model_name, file), model)


def run_evaluate(model_name: str, file: str, test: str) -> None:
    from sklearn import metrics

    model, table = fit_pipeline(model_name, file), pd.read_csv(test)
    actual, predicted = table.iloc[:, -1], model.predict(table)
    print(metrics.classification_report(actual, predicted))
    print(metrics.confusion_matrix(actual, predicted))
    if hasattr(model, "predict_proba"):
        print(metrics.log_loss(actual, model.predict_proba(table)))


def run_predict(path: str, file: str, output: str, probabilities: str = "") -> None:
    model, table = joblib.load(path), pd.read_csv(file)
    if probabilities:
        results = pd.DataFrame(model.predict_proba(table), columns=model.classes_)
        results.insert(0, "prediction", model.classes_[results.to_numpy().argmax(axis=1)])
    else:
        results = pd.DataFrame({"prediction": model.predict(table)})
    results.to_csv(output, index=False)


if __name__ == "__main__":
    {"train": run_train, "evaluate": run_evaluate, "predict": run_predict}[sys.argv[1]](
        *sys.argv[2:]
    )
