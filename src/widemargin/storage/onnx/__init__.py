"""Export a model to ONNX. docs/deployment.md lists the inputs and outputs."""

import json
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from widemargin.core.extras import require_extra
from widemargin.core.suffixes import check_output_suffix
from widemargin.core.writing import AnyPath, write_atomically
from widemargin.storage.model_file import unwrap_model
from widemargin.workbench.model import Model


def export_onnx(model: Any, path: AnyPath, *, dtype: DTypeLike | None = None) -> None:
    """Write a fitted estimator or a workbench Model as an ONNX file, atomically.

    An estimator takes one matrix, "X". A Model takes an input for each column, and includes its
    preprocessing. The first output is the predictions; probabilities or scores follow. A fitted
    search is exported as its best estimator.

    `dtype` is the type of the numeric inputs and outputs: by default float32 for an estimator and
    float64 for a Model. The arithmetic is always float64.
    """
    require_extra("onnx", "Export to ONNX", "onnx")
    from widemargin.storage.onnx.estimators import build_estimator_graph
    from widemargin.storage.onnx.preprocessing import build_model_graph

    if dtype is not None and np.dtype(dtype) not in (np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but it is {np.dtype(dtype)}.")
    model = unwrap_model(model)
    check_output_suffix(path, "onnx")
    estimator = model.estimator if isinstance(model, Model) else model
    if callable(getattr(estimator, "kernel", None)):
        raise ValueError(
            "Cannot export this model: its kernel is a Python callable, which ONNX cannot hold. "
            "Use a built-in kernel, or 'precomputed'."
        )
    if isinstance(model, Model):
        graph = build_model_graph(model, np.float64 if dtype is None else dtype)
    else:
        graph = build_estimator_graph(model, np.float32 if dtype is None else dtype)
    metadata = {
        name: json.dumps(getattr(model, f"{name}_").tolist(), default=str)
        for name in ("classes", "feature_names_in")
        if hasattr(model, f"{name}_")
    }
    content = graph.to_model(type(model).__name__, metadata).SerializeToString()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
