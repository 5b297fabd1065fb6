"""Fast, exact support vector machines and logistic regression that certify their optimum."""

from __future__ import annotations

# These register exit handlers, which Python forbids after the main thread ends. SciPy and joblib
# import them, and the lazy imports below can first run in a thread that outlives the main thread.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from widemargin import descent as descent
    from widemargin import plot as plot
    from widemargin import workbench as workbench
    from widemargin.core.certificate import Certificate as Certificate
    from widemargin.estimators.classifiers import SVC as SVC
    from widemargin.estimators.classifiers import NuSVC as NuSVC
    from widemargin.estimators.descent import DescentClassifier as DescentClassifier
    from widemargin.estimators.descent import DescentRegressor as DescentRegressor
    from widemargin.estimators.linear_svm import LinearSVC as LinearSVC
    from widemargin.estimators.linear_svm import LinearSVR as LinearSVR
    from widemargin.estimators.logistic import LogisticRegression as LogisticRegression
    from widemargin.estimators.one_class import OneClassSVM as OneClassSVM
    from widemargin.estimators.regressors import SVR as SVR
    from widemargin.estimators.regressors import NuSVR as NuSVR
    from widemargin.io.dataset import Dataset as Dataset
    from widemargin.io.dataset import FileError as FileError
    from widemargin.io.reading import read as read
    from widemargin.search.grid import GridSearchCV as GridSearchCV
    from widemargin.search.tuning import tune as tune
    from widemargin.storage.model_file import load as load
    from widemargin.storage.model_file import save as save
    from widemargin.storage.onnx import export_onnx as export_onnx

__version__ = "0.3.0"

# Names load on first use, so that `widemargin --help` need not wait for scikit-learn and Numba.
_MODULE_BY_NAME = {
    "Certificate": "core.certificate",
    "Dataset": "io.dataset",
    "DescentClassifier": "estimators.descent",
    "DescentRegressor": "estimators.descent",
    "FileError": "io.dataset",
    "GridSearchCV": "search.grid",
    "LinearSVC": "estimators.linear_svm",
    "LinearSVR": "estimators.linear_svm",
    "LogisticRegression": "estimators.logistic",
    "NuSVC": "estimators.classifiers",
    "NuSVR": "estimators.regressors",
    "OneClassSVM": "estimators.one_class",
    "SVC": "estimators.classifiers",
    "SVR": "estimators.regressors",
    "export_onnx": "storage.onnx",
    "load": "storage.model_file",
    "read": "io.reading",
    "save": "storage.model_file",
    "tune": "search.tuning",
}
_SUBPACKAGES = ("descent", "plot", "workbench")
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"widemargin.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'widemargin' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"widemargin.{_MODULE_BY_NAME[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES, "__version__"]
