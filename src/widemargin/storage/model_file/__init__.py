"""Save and load models without pickle. docs/deployment.md defines the format."""

import os
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from widemargin.core.suffixes import check_output_suffix
from widemargin.core.writing import AnyPath
from widemargin.storage.model_file.archive import read_archive, write_archive
from widemargin.storage.model_file.checks import convert_to_file_error, require
from widemargin.storage.model_file.estimator_records import COMPONENT_RECORDS, ESTIMATOR_RECORDS
from widemargin.storage.model_file.records import deserialize, serialize
from widemargin.storage.model_file.workbench_records import WORKBENCH_RECORDS
from widemargin.workbench.model import Model

RECORD_TYPES = COMPONENT_RECORDS + ESTIMATOR_RECORDS + WORKBENCH_RECORDS
_MODEL_CLASSES = {Model, *(record_type.cls for record_type in ESTIMATOR_RECORDS)}


def save(model: Any, path: AnyPath) -> None:
    """Write a fitted estimator or a workbench Model to a file, atomically.

    A fitted search is saved as its best estimator. A model that holds a Python callable, such as
    a kernel function, raises ValueError.
    """
    model = unwrap_model(model)
    check_output_suffix(path, "model")
    try:
        document, arrays = serialize(model, RECORD_TYPES)
        # Validate first, so that a file that would not load never replaces one that does.
        deserialize(document, arrays, RECORD_TYPES)
        write_archive(path, document, arrays)
    except (AttributeError, ValueError) as error:
        raise ValueError(f"Cannot save this {type(model).__name__}: {error}") from None


def load(path: AnyPath) -> Any:
    """Load a model that `save` wrote, in this or any earlier release. No code in the file is run.

    A file that is corrupt, too large or of a newer format version raises ValueError.
    """
    with convert_to_file_error(path):
        model = deserialize(*read_archive(path), RECORD_TYPES)
        require(type(model) in _MODEL_CLASSES, "it holds no model")
    return model


def unwrap_model(model: Any) -> BaseEstimator | Model:
    """Return the fitted model that `model` is, or that it holds as a search or workbench result."""
    if isinstance(getattr(model, "model", None), Model):
        return model.model
    if hasattr(model, "refit") or hasattr(model, "best_params_"):
        if not hasattr(model, "best_estimator_"):
            raise ValueError("This search has no best estimator; fit it with refit=True first.")
        model = model.best_estimator_
    if type(model) not in _MODEL_CLASSES:
        raise TypeError(_explain_unsupported_type(model))
    if isinstance(model, BaseEstimator):
        check_is_fitted(model)
    return model


def _explain_unsupported_type(model: object) -> str:
    if isinstance(model, str | os.PathLike):
        return "The model comes first, and then the path."
    if hasattr(model, "named_steps"):
        return (
            "A Pipeline cannot be saved or exported, as its steps depend on the version of "
            "scikit-learn. Use widemargin.workbench.train, whose model includes its scaling and "
            "encoding, or pass the last step alone and transform its inputs yourself."
        )
    return (
        "Expected one of widemargin's own estimators, a fitted search over one, or a model from "
        "the workbench's train or evaluate, but got "
        f"{type(model).__module__}.{type(model).__qualname__}."
    )
