"""Conversion of workbench results to JSON values."""

import math
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from functools import singledispatch
from typing import Any

import numpy as np
import pandas as pd

from widemargin.workbench import (
    Classes,
    Clusters,
    Comparison,
    Description,
    Evaluation,
    Filling,
    Outliers,
    Predictions,
    Training,
)


@singledispatch
def _to_record(result: object) -> Any:
    return asdict(result) if is_dataclass(result) and not isinstance(result, type) else str(result)


@_to_record.register
def _(result: Training) -> dict[str, Any]:
    choice, target = result.choice, result.model.target
    return {
        "file": result.data.path,
        "task": "classification" if isinstance(target, Classes) else "regression",
        "target": target.name,
        "rows": {"read": result.n_read, "used": result.n_used},
        "inputs": result.n_inputs,
        "model": {
            "name": choice.name,
            "parameters": choice.parameters,
            "seconds": result.seconds,
            "candidates": choice.candidates,
        },
        "splitting": result.splitting,
        "effects": result.effects,
        "certificate": result.certificate,
        "notes": result.notes,
    }


@_to_record.register
def _(result: Evaluation) -> dict[str, Any]:
    record = _to_record(result.training)
    record["rows"]["scored"] = len(result.held_out.rows)
    record["model"]["chosen_in_folds"] = result.chosen
    return record | {
        "method": result.method,
        "metrics": result.metrics,
        "baseline": result.baseline,
        "beats_baseline": result.beats_baseline,
        "overlap_count": result.overlap_count,
        "labels": result.labels,
        "classes": result.classes,
        "confusion": result.confusion,
        "certificate": result.certificate,
        "notes": result.notes,
        "warnings": result.warnings,
    }


@_to_record.register
def _(result: Comparison) -> dict[str, Any]:
    records = {name: _to_record(evaluation) for name, evaluation in result.evaluations.items()}
    data_keys = ("file", "task", "target", "rows", "inputs")
    shared_keys = (*data_keys, "method", "splitting", "overlap_count", "baseline", "notes")
    model_keys = ("model", "metrics", "beats_baseline", "certificate", "warnings")
    models = {name: {key: record[key] for key in model_keys} for name, record in records.items()}
    return {key: records[result.lowest_loss][key] for key in shared_keys} | {
        "best": result.best,
        "tied": result.tied,
        "models": models,
    }


@_to_record.register
def _(result: Filling) -> dict[str, Any]:
    fields = {"predictions": result.table, "likely_error": result.likely_error}
    return _to_record(result.evaluation) | fields | {"notes": result.notes}


@_to_record.register
def _(result: Predictions) -> dict[str, Any]:
    return {"rows": result.n_rows, "predictions": result.table, "notes": result.notes}


@_to_record.register
def _(result: Description) -> dict[str, Any]:
    fields = {key: getattr(result, key) for key in ("columns", "target", "classes", "notes")}
    return {"file": result.data.path, "rows": len(result.data), **fields}


@_to_record.register
def _(result: Outliers) -> dict[str, Any]:
    return {
        "file": result.data.path,
        "rows": len(result.data),
        "outliers": result.table.iloc[result.worst].drop(columns="outlier"),
        "certificate": result.certificate,
        "notes": result.notes,
    }


@_to_record.register
def _(result: Clusters) -> dict[str, Any]:
    pairs = enumerate(zip(result.sizes, result.centres.iterrows(), strict=True), 1)
    return {
        "file": result.data.path,
        "rows": len(result.data),
        "clusters": [{"cluster": k, "size": n, "centre": dict(row)} for k, (n, (_, row)) in pairs],
        "assignments": result.table["cluster"].to_numpy(),
        "silhouette": result.silhouette,
        "notes": result.notes,
    }


def to_json_value(value: object) -> object:
    """Convert `value` recursively to dicts, lists, strings, finite numbers and None."""
    if isinstance(value, pd.DataFrame):
        value = value.to_dict("records")
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str | int):
        return value
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    return to_json_value(_to_record(value))
