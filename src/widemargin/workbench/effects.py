"""The largest effects of a linear model, in the units of the input columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from widemargin.core.arrays import Array, Matrix, to_dense
from widemargin.io.dataset import Dataset
from widemargin.workbench.model import Model
from widemargin.workbench.preprocessing.encoders import (
    Categories,
    Dates,
    Numbers,
    Pixels,
    SparseNumbers,
    Words,
)
from widemargin.workbench.preprocessing.encoders.outliers import OutlierRule, get_tail_width
from widemargin.workbench.preprocessing.encoders.words import NGRAM_PREFIX
from widemargin.workbench.preprocessing.target_types import Quantity

MAX_EFFECT_COUNT = 30
_DEVIATION_SAMPLE_ROWS = 20_000
_REFERENCE_WEEKDAY = "Wednesday"


@dataclass(frozen=True)
class Effect:
    """`change` in `column`, with all else equal, changes the output by `size`.

    The output is the target itself or, for a classifier, the score of the class `label`, which is
    its log odds in a logistic model. `strength` is the effect of a change of one standard
    deviation, and ranks effects whose units differ.
    """

    column: str
    change: str
    label: str | None
    size: float
    strength: float


def get_linear_weights(model: Model) -> Array | None:
    """Return a row of weights for the target, the positive class or each class, if linear."""
    estimator = model.estimator
    if len(layers := getattr(estimator, "coefs_", [])) == 1:
        weights = np.atleast_2d(np.asarray(layers[0], np.float64).T)
    elif hasattr(estimator, "coef_") and len(getattr(estimator, "n_support_", ())) <= 2:
        coef = estimator.coef_
        weights = np.atleast_2d(to_dense(coef))
    else:
        return None
    if isinstance(model.target, Quantity):
        return weights * model.target.scale
    return np.diff(weights, axis=0) if len(weights) == 2 else weights


def _describe_tail(encoder: Any, k: int, data: Dataset) -> tuple[str, str, float]:
    """Like `_describe_feature`, for tail feature `k`: from the last inlier to an outlier."""
    rule: OutlierRule = encoder.outliers
    index, saturation = rule.tail_columns[k], rule.tail_saturations[k]
    column = encoder.used_columns[index] if isinstance(encoder, SparseNumbers) else index
    name = (encoder.columns or data.matrix_columns)[column]
    bound = (rule.maximum if saturation > 0 else rule.minimum)[index]
    side = "above" if saturation > 0 else "below"
    bound_text = np.datetime64(round(bound), "D") if isinstance(encoder, Dates) else f"{bound:g}"
    if rule.tail_is_indicator[k]:
        return name, f"an outlier {side} {bound_text}", rule.tail_heights[k]
    unit = "+1 day" if isinstance(encoder, Dates) else "+1"
    return name, f"{unit} {side} {bound_text}", rule.tail_heights[k] / saturation


def _describe_feature(encoder: Any, k: int, data: Dataset) -> tuple[str, str, float]:
    """Return the column of feature `k`, a change in it, and the resulting change in the feature."""
    names = encoder.columns or data.matrix_columns
    if k >= (tail_start := encoder.width - get_tail_width(getattr(encoder, "outliers", None))):
        return _describe_tail(encoder, k - tail_start, data)
    match encoder:
        case Numbers() if k >= len(encoder.scale):
            return names[encoder.indicator_columns[k - len(encoder.scale)]], "missing", 1.0
        case Numbers():
            return names[k], "+1", 1 / encoder.scale[k]
        case Pixels():
            return names[k], "+1", 1 / encoder.scale
        case SparseNumbers():
            return names[encoder.used_columns[k]], "+1", 1 / encoder.scale[k]
        case Categories():
            value = repr(encoder.values[k]) if k < len(encoder.values) else "missing"
            return names[0], f"{value}, not {encoder.values[encoder.mode_index]!r}", 1.0
        case Dates() if k == 0:
            return names[0], "+1 day", 1 / encoder.scale
        case Dates():
            change = encoder.periodic_names[k - 1]
            if k > 2 * len(encoder.periods):
                change += f", not {_REFERENCE_WEEKDAY}"
            return names[0], change, 1.0
    assert isinstance(encoder, Words)
    return names[0], f"the word {encoder.vocabulary[k].removeprefix(NGRAM_PREFIX)!r}", 1.0


def compute_effects(model: Model, X: Matrix, data: Dataset) -> tuple[Effect, ...]:
    """Return the effects, strongest first, or none if nonlinear. `X` has the training rows."""
    if (weights := get_linear_weights(model)) is None:
        return ()
    encoders = model.features.encoders
    weights = weights.copy()
    offsets = np.cumsum([0, *(encoder.width for encoder in encoders)])
    X = X[:: X.shape[0] // _DEVIATION_SAMPLE_ROWS + 1].astype(np.float64)
    deviations = np.sqrt(np.maximum((X * X).mean(axis=0) - X.mean(axis=0) ** 2, 0))
    for encoder, start, stop in zip(encoders, offsets, offsets[1:], strict=False):
        # Only differences between categories are identifiable.
        if isinstance(encoder, Categories) and encoder.values:
            weights[:, start:stop] -= weights[:, [start + encoder.mode_index]]
        elif isinstance(encoder, Dates) and encoder.has_weekdays:
            end = start + 1 + len(encoder.periodic_names)
            reference = start + 1 + encoder.periodic_names.index(_REFERENCE_WEEKDAY)
            weights[:, end - 7 : end] -= weights[:, [reference]]
        elif isinstance(encoder, Words):  # A word should rank by its weight, not its frequency.
            deviations[start:stop] = deviations[start:stop].max(initial=0)
    strengths = np.abs(weights) * deviations
    labels: Sequence[str | None] = (
        [None] if isinstance(model.target, Quantity) else model.target.labels
    )
    effects = []
    for flat_index in np.argsort(-strengths, axis=None, kind="stable")[:MAX_EFFECT_COUNT]:
        row, feature = divmod(int(flat_index), weights.shape[1])
        if strengths[row, feature] > 0:
            index = offsets.searchsorted(feature, side="right") - 1
            k = int(feature - offsets[index])
            column, change, step = _describe_feature(encoders[index], k, data)
            size, strength = float(weights[row, feature] * step), float(strengths[row, feature])
            effects.append(Effect(column, change, labels[row - len(weights)], size, strength))
    return tuple(effects)
