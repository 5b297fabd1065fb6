"""The reports of the unsupervised commands: describe, outliers and cluster."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from widemargin.io.dataset import Dataset
from widemargin.report.layout import (
    LINE_WIDTH,
    Block,
    Page,
    create_field,
    create_page,
    create_table,
    format_number,
    truncate_text,
)
from widemargin.report.text import format_certificate
from widemargin.workbench import Clusters, Column, Description, Outliers
from widemargin.workbench.formatting import format_count

_MAX_TABLE_ROWS = 40
_MAX_OUTLIER_ROWS = 15


def format_cell(value: Any) -> str:
    if pd.isna(value):
        return "?"
    if isinstance(value, pd.Timestamp):
        return str(value).removesuffix(" 00:00:00")
    return format_number(value, 6) if pd.api.types.is_number(value) else truncate_text(value, 36)


def format_column_values(column: Column, max_length: int = LINE_WIDTH) -> str:
    """Format the range of `column`, or as many frequent values as fit in `max_length`."""
    if column.minimum is not None:
        value_range = f"{format_number(column.minimum, 6)} to {format_number(column.maximum, 6)}"
        mean = "" if column.mean is None else f", mean {format_number(column.mean)}"
        return value_range + mean if len(value_range + mean) <= max_length else value_range
    items = [f"{truncate_text(value, 20)} ({count:,})" for value, count in column.commonest.items()]
    texts = [", ".join([*items[:n], "..."] if len(items) > n else items) for n in (4, 3, 2, 1)]
    return next((text for text in texts if len(text) <= max_length), texts[-1])


def _format_header(data: Dataset, notes: Sequence[str]) -> Block:
    size = f"{format_count(len(data), 'row')}, {format_count(len(data.names), 'column')}"
    return create_field("Data", f"{data.path.name}: {size}") + create_field("Notes", *notes)


def _format_omitted(count: int, noun: str, hint: str = "--json has all") -> Block:
    return [f"and {format_count(count, f'more {noun}')} ({hint})"] if count > 0 else []


def build_description_page(result: Description) -> Page:
    rows = [["Column", "Type", "Use", "Missing", "Distinct"]]
    for c in result.columns:
        use = c.role if c.role in ("input", "target") else f"left out: {c.role}"
        rows.append(
            [truncate_text(c.name, 40), c.type, use, f"{c.missing:,}", format_number(c.distinct)]
        )
    free_width = LINE_WIDTH - sum(max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    values = ["Values", *(format_column_values(column, free_width) for column in result.columns)]
    rows = [[*row, value] for row, value in zip(rows, values, strict=True)]
    total = sum(result.classes.values())
    classes = [
        (truncate_text(label), f"{n:,}", f"{n / total:.1%}") for label, n in result.classes.items()
    ]
    class_table = create_table([("Class", "Rows", "Share"), *classes[:_MAX_TABLE_ROWS]])
    return create_page(
        _format_header(result.data, result.notes),
        create_table(rows, left_columns=(0, 1, 2, 5)),
        class_table + _format_omitted(len(classes) - _MAX_TABLE_ROWS, "class") if classes else [],
    )


def build_outliers_page(result: Outliers) -> Page:
    shown = result.worst[:_MAX_OUTLIER_ROWS]
    columns = [
        ["Row", *(f"{row:,}" for row in result.table["row"].iloc[shown])],
        ["Score", *(f"{score:.3f}" for score in result.table["score"].iloc[shown])],
    ]
    for name in result.columns:
        columns.append(
            [truncate_text(name, 16), *map(format_cell, result.data.table[name].iloc[shown])]
        )
        if sum(max(map(len, column)) + 2 for column in columns) > LINE_WIDTH:
            columns.pop()
            break
    summary = f"the most anomalous {len(result.worst):,} of {len(result.table):,} rows"
    return create_page(
        _format_header(result.data, result.notes)
        + create_field("Outliers", f"{summary} (--share changes it)"),
        create_table(zip(*columns, strict=True), left_columns=())
        + _format_omitted(len(result.worst) - len(shown), "row", "-o writes all"),
        format_certificate(result.certificate),
    )


def build_clusters_page(result: Clusters) -> Page:
    centers = result.centres
    rows = [["Cluster", *map(str, centers.index)], ["Rows", *map(format_number, result.sizes)]]
    for name in centers.columns[:_MAX_TABLE_ROWS]:
        rows.append(
            [
                truncate_text(name),
                *(truncate_text(format_number(value), 36) for value in centers[name]),
            ]
        )
    summary = f"{len(result.sizes)} by k-means"
    if not pd.isna(result.silhouette):
        summary += f", with a silhouette of {result.silhouette:.2f}"
    return create_page(
        _format_header(result.data, result.notes) + create_field("Clusters", summary),
        create_table(rows) + _format_omitted(centers.shape[1] - _MAX_TABLE_ROWS, "column"),
    )
