"""The record types of a workbench Model, and the checks that its components are consistent."""

import math
from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from sklearn.base import BaseEstimator, is_regressor

from widemargin.core.arrays import Array
from widemargin.estimators.inputs import MAX_COLUMNS
from widemargin.io.dataset import Layout
from widemargin.storage.model_file.checks import check_array, check_indices, require
from widemargin.storage.model_file.records import Field, RecordType
from widemargin.workbench.model import Features, Model
from widemargin.workbench.preprocessing.encoders import (
    Categories,
    Dates,
    Encoder,
    Numbers,
    Pixels,
    SparseNumbers,
    Words,
)
from widemargin.workbench.preprocessing.encoders.outliers import OutlierRule
from widemargin.workbench.preprocessing.target_types import Classes, Quantity

_Strings = tuple[str, ...]
_StringPairs = tuple[tuple[str, str], ...]
_ColumnTypes = tuple[Literal["number", "category", "date", "text"], ...]


def get_matrix_width(layout: Layout) -> int:
    """Return the number of pixel or sparse columns in a Dataset with this `layout`."""
    return layout.width or (layout.types.count("number") if layout.kind == "sparse" else 0)


def _check_scale(scale: Array | float, center: float = 0.0) -> None:
    is_valid = np.isfinite(scale).all() and np.all(scale > 0) and np.isfinite(center)
    require(is_valid, "a scale or center is out of range")


def _check_unique(name: str, values: Collection[Any]) -> None:
    require(len(set(values)) == len(values), f"{name} has duplicate entries")


def _check_layout(layout: Layout) -> None:
    require(len(layout.names) == len(layout.types), "the columns and their types differ in number")
    _check_unique("the list of columns", layout.names)
    is_in_range = 0 <= layout.base <= layout.base + layout.width < 2**63
    require(is_in_range, "the number of columns is out of range")
    if layout.image_shape:
        is_consistent = math.prod(layout.image_shape) == layout.width
        require(is_consistent, "the image shape does not match the pixel count")


def _check_outlier_rule(rule: OutlierRule) -> None:
    bounds = rule.lower_fence, rule.minimum, rule.maximum, rule.upper_fence
    for bound in bounds:
        check_array("an outlier bound", bound, "f", rule.minimum.size)
    require((np.diff(bounds, axis=0) >= 0).all(), "the outlier bounds are out of order")
    check_indices("tail_columns", rule.tail_columns, rule.minimum.size)
    check_array("tail_saturations", rule.tail_saturations, "f", rule.tail_width)
    check_array("tail_heights", rule.tail_heights, "f", rule.tail_width)
    check_array("tail_is_indicator", rule.tail_is_indicator, "b", rule.tail_width)
    _check_scale(np.abs(rule.tail_saturations))


def _check_rule_width(rule: OutlierRule | None, width: int) -> None:
    require(rule is None or rule.minimum.size == width, "the outlier bounds have the wrong width")


def _check_numbers(encoder: Numbers) -> None:
    width = len(encoder.columns) or encoder.fill.size
    check_array("fill", encoder.fill, "f", width)
    check_array("center", encoder.center, "f", width)
    check_array("scale", encoder.scale, "f", width)
    _check_rule_width(encoder.outliers, width)
    _check_scale(encoder.scale)
    check_indices("flagged", encoder.indicator_columns, encoder.fill.size)


def _check_pixels(encoder: Pixels) -> None:
    _check_scale(encoder.scale)
    require(len(encoder.columns) in (0, encoder.width), "the pixels do not match their columns")


def _check_sparse_numbers(encoder: SparseNumbers) -> None:
    check_array("scale", encoder.scale, "f", encoder.used_columns.size)
    _check_scale(encoder.scale)
    _check_rule_width(encoder.outliers, encoder.used_columns.size)
    require(
        (encoder.used_columns[1:] > encoder.used_columns[:-1]).all(),
        "the kept columns are out of order",
    )


def _check_categories(encoder: Categories) -> None:
    _check_unique("the list of categories", encoder.values)
    is_in_range = 0 <= encoder.mode_index < max(len(encoder.values), 1)
    require(is_in_range, "the most frequent category is out of range")


def _check_dates(encoder: Dates) -> None:
    _check_scale(np.array([encoder.scale, *encoder.periods]), encoder.center)
    _check_rule_width(encoder.outliers, 1)


def _check_words(encoder: Words) -> None:
    _check_unique("the vocabulary", encoder.vocabulary)
    check_array("idf", encoder.idf, "f", len(encoder.vocabulary))
    _check_scale(encoder.idf)


def _check_model(model: Model) -> None:
    require(set(model.columns) <= set(model.layout.names), "an encoder has an unknown column")
    width = get_matrix_width(model.layout)
    for encoder in model.features.encoders:
        if isinstance(encoder, SparseNumbers):
            check_indices("kept", encoder.used_columns, width)
        elif not encoder.columns:
            input_count = len(encoder.scale) if isinstance(encoder, Numbers) else encoder.width
            require(input_count == width <= MAX_COLUMNS, "an encoder does not match the matrix")
    is_consistent = model.features.width == model.estimator.n_features_in_
    require(is_consistent, "the encoders do not match the estimator")

    if isinstance(model.target, Quantity):
        require(is_regressor(model.estimator), "the estimator is not a regressor")
        return
    classes = np.asarray(getattr(model.estimator, "classes_", None)).tolist()
    require(classes == list(range(len(model.target.labels))), "the estimator has other classes")
    if model.sharpness is not None:
        require(0 <= model.sharpness < math.inf, "sharpness is out of range")
    if model.class_offsets is not None:
        check_array("class_offsets", model.class_offsets, "f", len(classes))


WORKBENCH_RECORDS: list[RecordType[Any]] = [
    RecordType[Model](
        "Model",
        Model,
        {
            "layout": Field(Layout, lambda model: model.layout),
            "target": Field(Classes | Quantity, lambda model: model.target),
            "features": Field(Features, lambda model: model.features),
            "estimator": Field(BaseEstimator, lambda model: model.estimator),
            "sharpness": Field(float | None, lambda model: model.sharpness),
            "class_offsets": Field(Array | None, lambda model: model.class_offsets, default=None),
        },
        _check_model,
    ),
    RecordType[Layout](
        "layout",
        Layout,
        {
            "kind": Field(Literal["table", "images", "sparse"], lambda layout: layout.kind),
            "names": Field(_Strings, lambda layout: layout.names),
            "types": Field(_ColumnTypes, lambda layout: layout.types),
            "has_header": Field(bool, lambda layout: layout.has_header),
            "decimal": Field(Literal["", ".", ","], lambda layout: layout.decimal),
            "date_order": Field(Literal["", "dmy", "mdy"], lambda layout: layout.date_order),
            "keeps_na": Field(_Strings, lambda layout: layout.keeps_na),
            "base": Field(int, lambda layout: layout.base),
            "width": Field(int, lambda layout: layout.width),
            "image_shape": Field(tuple[int, ...], lambda layout: layout.image_shape),
            "units": Field(_StringPairs | None, lambda layout: layout.units, default=None),
        },
        _check_layout,
    ),
    RecordType[Classes](
        "classes",
        Classes,
        {
            "name": Field(str, lambda target: target.name),
            "labels": Field(_Strings, lambda target: target.labels),
            "is_numeric": Field(bool, lambda target: target.is_numeric),
            "is_boolean": Field(bool, lambda target: target.is_boolean, default=False),
        },
        lambda target: _check_unique("the list of classes", target.values),
    ),
    RecordType[Quantity](
        "quantity",
        Quantity,
        {
            "name": Field(str, lambda target: target.name),
            "centre": Field(float, lambda target: target.centre),
            "scale": Field(float, lambda target: target.scale),
        },
        lambda target: _check_scale(target.scale, target.centre),
    ),
    RecordType[Features](
        "features",
        Features,
        {
            "encoders": Field(tuple[Encoder, ...], lambda features: features.encoders),
            "is_sparse": Field(bool, lambda features: features.is_sparse),
        },
    ),
    RecordType[OutlierRule](
        "outlier_rule",
        OutlierRule,
        {
            "lower_fence": Field(Array, lambda rule: rule.lower_fence),
            "minimum": Field(Array, lambda rule: rule.minimum),
            "maximum": Field(Array, lambda rule: rule.maximum),
            "upper_fence": Field(Array, lambda rule: rule.upper_fence),
            "tail_columns": Field(Array, lambda rule: rule.tail_columns),
            "tail_saturations": Field(Array, lambda rule: rule.tail_saturations),
            "tail_heights": Field(Array, lambda rule: rule.tail_heights),
            "tail_is_indicator": Field(Array, lambda rule: rule.tail_is_indicator),
        },
        _check_outlier_rule,
    ),
    RecordType[Numbers](
        "numbers",
        Numbers,
        {
            "columns": Field(_Strings, lambda encoder: encoder.columns),
            "fill": Field(Array, lambda encoder: encoder.fill),
            "centre": Field(Array, lambda encoder: encoder.center),
            "scale": Field(Array, lambda encoder: encoder.scale),
            "flagged": Field(Array, lambda encoder: encoder.indicator_columns),
            "outliers": Field(OutlierRule | None, lambda encoder: encoder.outliers, default=None),
        },
        _check_numbers,
    ),
    RecordType[Pixels](
        "pixels",
        Pixels,
        {
            "columns": Field(_Strings, lambda encoder: encoder.columns),
            "scale": Field(float, lambda encoder: encoder.scale),
            "width": Field(int, lambda encoder: encoder.width),
        },
        _check_pixels,
    ),
    RecordType[SparseNumbers](
        "sparse_numbers",
        SparseNumbers,
        {
            "columns": Field(_Strings, lambda encoder: encoder.columns),
            "kept": Field(Array, lambda encoder: encoder.used_columns),
            "scale": Field(Array, lambda encoder: encoder.scale),
            "outliers": Field(OutlierRule | None, lambda encoder: encoder.outliers, default=None),
        },
        _check_sparse_numbers,
    ),
    RecordType[Categories](
        "categories",
        Categories,
        {
            "columns": Field(tuple[str], lambda encoder: encoder.columns),
            "values": Field(_Strings, lambda encoder: encoder.values),
            "aliases": Field(_StringPairs, lambda encoder: encoder.aliases),
            "has_missing": Field(bool, lambda encoder: encoder.has_missing),
            "usual": Field(int, lambda encoder: encoder.mode_index),
        },
        _check_categories,
    ),
    RecordType[Dates](
        "dates",
        Dates,
        {
            "columns": Field(tuple[str], lambda encoder: encoder.columns),
            "centre": Field(float, lambda encoder: encoder.center),
            "scale": Field(float, lambda encoder: encoder.scale),
            "periods": Field(tuple[float, ...], lambda encoder: encoder.periods),
            "has_weekdays": Field(bool, lambda encoder: encoder.has_weekdays),
            "outliers": Field(OutlierRule | None, lambda encoder: encoder.outliers, default=None),
        },
        _check_dates,
    ),
    RecordType[Words](
        "words",
        Words,
        {
            "columns": Field(tuple[str], lambda encoder: encoder.columns),
            "vocabulary": Field(_Strings, lambda encoder: encoder.vocabulary),
            "idf": Field(Array, lambda encoder: encoder.idf),
        },
        _check_words,
    ),
]
