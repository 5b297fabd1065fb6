"""Private APIs of scikit-learn and Dask are confined to adapters, and still behave as expected."""

import ast
from pathlib import Path

import dask.dataframe as dd
import pytest
from sklearn.metrics import check_scoring
from sklearn.svm import SVC

import widemargin
from widemargin.backends.dask import compat
from widemargin.core.sklearn_compat.search import get_response_methods, unwrap_scorer

PACKAGE_DIRECTORY = Path(widemargin.__file__).parent


def iter_imported_names(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_only_the_adapters_import_private_names():
    importers = {
        path.relative_to(PACKAGE_DIRECTORY).as_posix()
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        for name in iter_imported_names(path)
        if name.startswith(("sklearn.", "dask.", "distributed.")) and "._" in name
    }
    assert importers == {
        "backends/dask/compat.py",
        "core/sklearn_compat/__init__.py",
        "core/sklearn_compat/search.py",
    }


@pytest.mark.parametrize(
    ("scoring", "expected"),
    [
        (None, ["predict"]),
        ("roc_auc", ["decision_function"]),
        (["accuracy", "neg_log_loss"], ["predict", "predict_proba"]),
        (lambda estimator, X, y: 0.0, None),
    ],
)
def test_response_methods_of_scorers(scoring, expected):
    assert get_response_methods(check_scoring(SVC(), scoring)) == expected


def test_multimetric_scorer_unwraps_to_a_dict():
    assert list(unwrap_scorer(check_scoring(SVC(), ["accuracy", "f1"]))) == ["accuracy", "f1"]


@pytest.mark.parametrize(
    ("transform", "is_row_wise", "is_partition_wise"),
    [
        (lambda frame: frame[frame.a > 1].dropna() + 1, True, True),
        (lambda frame: frame.map_partitions(lambda block: block.head(1)), False, True),
        (lambda frame: frame.shuffle("a"), False, False),
    ],
)
def test_dataframe_operations_are_classified(transform, is_row_wise, is_partition_wise):
    frame = transform(dd.from_dict({"a": range(6)}, npartitions=2))
    assert compat.is_row_wise(frame) == is_row_wise
    assert compat.is_partition_wise(frame) == is_partition_wise


def test_local_scheduler_has_no_client():
    assert compat.get_client() is None


def test_current_client_is_found(cluster):
    assert compat.get_client() is cluster
