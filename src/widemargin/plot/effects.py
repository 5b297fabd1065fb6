"""A bar chart of a linear model's largest weights."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.preprocessing import StandardScaler

from widemargin.core.arrays import Array
from widemargin.plot import palette, style
from widemargin.plot.model_adapter import EstimatorAdapter, adapt_model
from widemargin.workbench.effects import Effect, compute_effects
from widemargin.workbench.model import Model

_STANDARDIZED_LABEL = "effect of one standard deviation"


class _Bars(NamedTuple):
    labels: list[str]
    values: Array
    xlabel: str
    title: str
    annotations: Sequence[str] = ()


def largest_effects(
    model: Any,
    X: Any = None,
    *,
    names: Sequence[Hashable] | None = None,
    top: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Plot the `top` largest weights of a linear model as bars.

    Given X, each weight is multiplied by its column's standard deviation, so that columns in
    different units are comparable. A workbench Model needs X, and each of its bars is annotated
    with the effect in the column's own units. `model` may also be a mapping from name to effect,
    or the workbench's list of Effects.
    """
    if top < 1:
        raise ValueError(f"top must be at least 1, but it is {top}.")
    if isinstance(model, Mapping | pd.Series):
        effects = pd.Series(model, dtype=float)
        bars = _create_weight_bars(effects.to_numpy()[None], list(effects.index), [], top, "effect")
    elif isinstance(model, list | tuple):
        bars = _create_effect_bars(model[:top])
    elif isinstance(model, Model):
        if X is None:
            raise ValueError("largest_effects needs the Model's data too, to compare its columns.")
        data = adapt_model(model).split_data(X, None)[0]
        bars = _create_effect_bars(compute_effects(model, model.transform(data), data)[:top])
    else:
        bars = _create_estimator_bars(adapt_model(model), X, names, top)

    bar_count = len(bars.values)
    ax = style.ensure_axes(ax, (7.2, max(2.4, 1.2 + 0.22 * bar_count)))
    colors = [palette.get_color(1 if value > 0 else 0) for value in bars.values]
    container = ax.barh(range(bar_count), bars.values, color=colors)
    if bars.annotations:
        ax.bar_label(container, bars.annotations, padding=3, fontsize=8)
        ax.use_sticky_edges = False
        ax.margins(x=0.2)
    ax.axvline(0, color=style.BLACK, linewidth=0.8)
    style.set_category_ticks(ax.yaxis, bars.labels, style.get_size_in_points(ax)[1])
    ax.set(xlabel=bars.xlabel, ylim=(bar_count - 0.4, -0.6))
    style.set_title(ax, bars.title)
    return ax


def _create_effect_bars(effects: Sequence[Effect]) -> _Bars:
    if not effects:
        raise ValueError("largest_effects needs a linear model with a nonzero weight.")
    effects = sorted(effects, key=lambda effect: -np.sign(effect.size) * effect.strength)
    is_multiclass = len({effect.label for effect in effects}) > 1
    labels, annotations = [], []
    for effect in effects:
        label = f"{style.format_label(effect.column, 24)}: {style.format_label(effect.change, 32)}"
        if is_multiclass:
            label += f" ({style.format_label(effect.label, 16)})"
        labels.append(label)
        annotations.append(("+" if effect.size > 0 else "") + style.format_number(effect.size))
    if is_multiclass:
        output = "a class's score"
    elif effects[0].label is None:
        output = "the prediction"
    else:
        output = f"the score of {style.format_label(effects[0].label, 16)!r}"
    values = np.array([np.sign(effect.size) * effect.strength for effect in effects])
    title = f"Numbers: the change in {output}"
    return _Bars(labels, values, f"bars: {_STANDARDIZED_LABEL}", title, annotations)


def _create_estimator_bars(
    adapter: EstimatorAdapter, X: Any, names: Sequence[Hashable] | None, top: int
) -> _Bars:
    weights = adapter.get_weights("largest_effects")
    if X is not None:
        weights = weights * np.sqrt(StandardScaler(with_mean=False).fit(adapter.transform(X)).var_)
    names = _get_feature_names(adapter) if names is None else list(names)
    if names is not None and len(names) != weights.shape[1]:
        raise ValueError(f"There are {len(names):,} names for {weights.shape[1]:,} weights.")
    classes = [] if adapter.classes is None else style.format_unique_labels(adapter.class_names, 20)
    xlabel = "weight" if X is None else _STANDARDIZED_LABEL
    return _create_weight_bars(weights, names, classes, top, xlabel)


def _create_weight_bars(
    weights: Array, names: Sequence[Hashable] | None, classes: list[str], top: int, xlabel: str
) -> _Bars:
    """Divide the `top` bars equally among the rows of `weights`."""
    magnitudes = np.abs(weights)
    rows = np.sort(np.argsort(-magnitudes.max(axis=1), kind="stable")[:top])
    labels, values = [], []
    for row in rows:
        largest = np.argsort(-magnitudes[row], kind="stable")[: top // len(rows)]
        for column in largest[np.argsort(-weights[row, largest], kind="stable")]:
            name = f"x{column}" if names is None else style.format_label(names[column], 32)
            labels.append(f"{name} ({classes[row]})" if len(weights) > 1 else name)
            values.append(weights[row, column])
    title = f"← toward {classes[0]}      toward {classes[1]} →" if len(classes) == 2 else ""
    return _Bars(labels, np.array(values), xlabel, title)


def _get_feature_names(adapter: EstimatorAdapter) -> Sequence[Hashable] | None:
    names = None
    for transformer in adapter.transformers:
        if not hasattr(transformer, "get_feature_names_out"):
            return None
        names = transformer.get_feature_names_out(names)
    return getattr(adapter.estimator, "feature_names_in_", names)
