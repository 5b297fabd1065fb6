"""A workbench Model as an ONNX graph: an input for each column, its encoders, its estimator."""

import itertools
import unicodedata

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike

from widemargin.io.dataset import Layout
from widemargin.io.reading import from_frame
from widemargin.io.strings import BLANK_MARKERS, NA_MARKERS
from widemargin.storage.model_file.workbench_records import get_matrix_width
from widemargin.storage.onnx.estimators import (
    add_label_output,
    compute_probabilities,
    compute_raw_outputs,
    compute_softmax,
)
from widemargin.storage.onnx.graph import Graph, Operand, Tensor
from widemargin.storage.onnx.strings import find_categories, match_markers
from widemargin.storage.onnx.tfidf import compute_tfidf
from widemargin.workbench.model import Model
from widemargin.workbench.preprocessing.encoders import (
    Categories,
    Dates,
    Numbers,
    Pixels,
    SparseNumbers,
    Words,
)
from widemargin.workbench.preprocessing.encoders.outliers import OutlierRule
from widemargin.workbench.preprocessing.target_types import Quantity

type Inputs = dict[str | None, Tensor]  # By column name. A pixel or sparse matrix is under None.

_MISSING_MARKERS = [*BLANK_MARKERS, *NA_MARKERS]
_SECONDS_PER_DAY = 86_400.0
_ELEMENTS_PER_TEXT = 2**16  # An allowance for the characters of a long text.


def build_model_graph(model: Model, dtype: DTypeLike) -> Graph:
    graph = Graph(model.columns)
    inputs = _add_inputs(graph, model, dtype)
    if any(isinstance(encoder, Words) for encoder in model.features.encoders):
        raw = _apply_model_in_chunks(graph, inputs, model)
    else:
        raw = _apply_model(graph, inputs, model)
    target = model.target
    if isinstance(target, Quantity):
        graph.add_output("variable", raw * np.full((1, 1), target.scale) + target.centre, dtype, 1)
        return graph
    add_label_output(raw, model.estimator, target.values)
    if model.sharpness is None:
        probabilities = compute_probabilities(raw, model.estimator)
    else:
        probabilities = compute_softmax(raw, model.estimator, model.sharpness, model.class_offsets)
    if probabilities:
        graph.add_output("probabilities", probabilities, dtype, len(target.labels))
    return graph


def _add_inputs(graph: Graph, model: Model, dtype: DTypeLike) -> Inputs:
    """Add the matrix, if there is one, and then the columns in the training file's order."""
    inputs: Inputs = {}
    if any(not encoder.columns for encoder in model.features.encoders):
        inputs[None] = graph.add_input(
            graph.create_name("X"), dtype, get_matrix_width(model.layout)
        )
    encoders = {name: encoder for encoder in model.features.encoders for name in encoder.columns}
    for name, column_type in zip(model.layout.names, model.layout.types, strict=True):
        if isinstance(encoders.get(name), Numbers | Pixels):
            inputs[name] = graph.add_input(name, dtype, 1)
        elif name in encoders:
            # float32 would round a date by minutes, and merge long numeric codes.
            is_numeric = column_type in ("number", "date")
            inputs[name] = graph.add_input(name, np.float64 if is_numeric else object, 1)
    return inputs


def _apply_model(graph: Graph, inputs: Inputs, model: Model) -> Tensor:
    """Encode the `inputs`, and return the estimator's raw outputs."""
    blocks = []
    for encoder in model.features.encoders:
        columns = [inputs[name] for name in encoder.columns] or [inputs[None]]
        match encoder:
            case Numbers():
                blocks += _encode_numbers(graph.concatenate(columns).astype(np.float64), encoder)
            case Pixels():
                values = graph.concatenate(columns).astype(np.float64)
                blocks.append(_encode_pixels(values, encoder))
            case SparseNumbers():
                values = columns[0].take(encoder.used_columns).astype(np.float64)
                clipped, tails = _clip_outliers(_fill_nan(values, 0.0), encoder.outliers)
                blocks += [clipped / encoder.scale[None], *tails]
            case Categories():
                blocks.append(_encode_categories(columns[0], encoder, model.layout))
            case Dates():
                blocks.append(_encode_dates(columns[0], encoder))
            case Words() if encoder.vocabulary:
                blocks.append(_encode_text(columns[0], encoder, model.layout))
    x = graph.assert_finite(graph.concatenate(blocks), "An input is infinite")
    return compute_raw_outputs(x, model.estimator)


def _apply_model_in_chunks(graph: Graph, inputs: Inputs, model: Model) -> Tensor:
    """Bound the memory of text, whose TF-IDF is dense and whose rows are padded to one length."""
    row_count = next(iter(inputs.values())).apply("Shape").take(0, axis=0)
    # The last chunk is padded with the index 0, so an empty row takes that index.
    indices = graph.apply("Range", 1, row_count + 1, 1).reshape(-1, 1).astype(np.float64)
    padded = {name: graph.prepend_empty_row(column) for name, column in inputs.items()}

    def compute_chunk(chunk: Tensor) -> Tensor:
        rows = chunk.astype(np.int64).reshape(-1)
        columns = {name: column.take(rows, axis=0) for name, column in padded.items()}
        return _apply_model(graph, columns, model)

    elements_per_row = max(model.estimator.n_features_in_, _ELEMENTS_PER_TEXT)
    return graph.map_chunks(indices, elements_per_row, compute_chunk)


def _fill_nan(values: Tensor, fill: Operand) -> Tensor:
    return values.apply("IsNaN").select(fill, values)


def _clip_outliers(values: Tensor, rule: OutlierRule | None) -> tuple[Tensor, list[Tensor]]:
    """Return the clipped `values`, and a list that holds the tail features if there are any."""
    if rule is None:
        return values, []
    clipped = values.apply("Less", rule.lower_fence[None]).select(rule.minimum, values)
    clipped = (values > rule.upper_fence[None]).select(rule.maximum, clipped)
    clipped = values.apply("IsInf").select(values, clipped)  # `assert_finite` must still see it.
    if not rule.tail_width:
        return clipped, []
    fractions = (values - clipped).take(rule.tail_columns) / rule.tail_saturations[None]
    fractions = _fill_nan(fractions, 0.0).apply("Max", 0.0).apply("Min", 1.0)
    return clipped, [fractions * rule.tail_heights[None]]


def _encode_numbers(values: Tensor, encoder: Numbers) -> list[Tensor]:
    clipped, tails = _clip_outliers(values, encoder.outliers)
    blocks = [(_fill_nan(clipped, encoder.fill) - encoder.center) / encoder.scale[None]]
    if len(encoder.indicator_columns):
        blocks.append(values.take(encoder.indicator_columns).apply("IsNaN").astype(np.float64))
    return blocks + tails


def _encode_pixels(values: Tensor, encoder: Pixels) -> Tensor:
    """Divide in float32, as the encoder does."""
    scale = values.graph.add_constant(float(encoder.scale)).astype(np.float32)
    return (_fill_nan(values, 0.0).astype(np.float32) / scale).astype(np.float64)


def _encode_dates(seconds: Tensor, encoder: Dates) -> Tensor:
    days = seconds / _SECONDS_PER_DAY
    clipped, tails = _clip_outliers(days, encoder.outliers)
    blocks = [(clipped - float(encoder.center)) / float(encoder.scale)]
    for period in encoder.periods:
        angles = 2 * np.pi * days / float(period)
        blocks += [angles.apply("Sin"), angles.apply("Cos")]
    if encoder.has_weekdays:
        whole_days = days.apply("Floor")
        weekdays = whole_days - 7.0 * (whole_days / 7.0).apply("Floor")
        blocks.append(weekdays.apply("Equal", np.arange(7.0)).astype(np.float64))
    return seconds.apply("IsNaN").select(0.0, seconds.graph.concatenate(blocks + tails))


def _encode_categories(column: Tensor, encoder: Categories, layout: Layout) -> Tensor:
    """One-hot encode `column`, by a lookup table that the Model's own reader and encoder fill."""
    (name,) = encoder.columns
    column_type = layout.types[layout.names.index(name)]
    if column_type in ("number", "date"):
        values = from_frame(pd.DataFrame({name: encoder.values}), like=layout).table[name]
        if column_type == "date":
            values = (values - pd.Timestamp(0)) / pd.Timedelta(seconds=1)
        indicators = [column.apply("Equal", values.to_numpy(np.float64))]
        if encoder.has_missing:
            indicators.append(column.apply("IsNaN"))
        return column.graph.concatenate(indicators).astype(np.float64)

    variants = _list_common_variants({*encoder.values, *(alias for alias, _ in encoder.aliases)})
    dataset = from_frame(pd.DataFrame({name: variants}), like=layout)
    rows, categories = encoder.encode(encoder.parse(dataset, encoder.columns)).nonzero()
    exact_indices = {variants[row]: int(index) for row, index in zip(rows, categories, strict=True)}
    missing_index = len(encoder.values) if encoder.has_missing else -1
    markers = _get_missing_markers(name, layout)
    indices = find_categories(column, exact_indices, encoder.values, markers, missing_index)
    return indices.apply("Equal", np.arange(encoder.width)).astype(np.float64)


def _encode_text(texts: Tensor, encoder: Words, layout: Layout) -> Tensor:
    is_missing = match_markers(texts, _get_missing_markers(encoder.columns[0], layout))
    return compute_tfidf(texts, encoder) * is_missing.apply("Not").astype(np.float64)


def _get_missing_markers(name: str, layout: Layout) -> list[str]:
    """Return the strings, such as NA, that the reader treats as missing in the column `name`."""
    is_missing = from_frame(pd.DataFrame({name: _MISSING_MARKERS}), like=layout).table[name].isna()
    return list(itertools.compress(_MISSING_MARKERS, is_missing))


def _list_common_variants(values: set[str]) -> list[str]:
    """Return `values` in their usual cases and paddings, as a lookup is faster than a pattern."""
    for change_case in (str.lower, str.upper, str.title, str.capitalize):
        values |= {change_case(value) for value in values}
    values |= {unicodedata.normalize("NFD", value) for value in values}
    values.update(_MISSING_MARKERS)
    return sorted(variant for value in values for variant in (value, f" {value}", f"{value} "))
