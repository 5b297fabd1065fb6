"""Infer the role of each input column, which determines its encoder."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd
from scipy import sparse

from widemargin.io.dataset import Dataset, FileError, format_names
from widemargin.workbench.datasets.concatenation import MultiFileDataset
from widemargin.workbench.datasets.loading import resolve_column_name, resolve_columns
from widemargin.workbench.datasets.row_counters import MIN_UNIQUE_ROWS, is_row_counter
from widemargin.workbench.formatting import format_count
from widemargin.workbench.preprocessing.associations import depends_on_counter, find_restatements
from widemargin.workbench.preprocessing.encoders import (
    Categories,
    Dates,
    Encoder,
    Numbers,
    Pixels,
    SparseNumbers,
    Words,
)
from widemargin.workbench.preprocessing.encoders.categories import MAX_CATEGORY_COUNT
from widemargin.workbench.preprocessing.encoders.words import UNSPACED_LETTER
from widemargin.workbench.preprocessing.identifiers import (
    IDENTIFIER_NAME,
    find_group_columns,
    has_few_rows_per_value,
    is_named_counter,
    is_overflow_column,
    is_row_index,
    split_name,
)
from widemargin.workbench.settings import Settings

_TEXT_NAME = re.compile(r"text|review|comment|message|tweet|sentence|description|feedback", re.I)
_MEASUREMENT_NAME = re.compile(
    r"(dose|dosage|age|temperature|temp|concentration|height|weight|length|width|depth|distance"
    r"|speed|size|angle|pressure|voltage)( .*)?"
)
UNUSED_ROLES = frozenset({"identifier", "group", "restatement", "overflow", "constant"})
_SAMPLE_ROWS = 2_000
_LETTERS_PER_WORD = 3  # In a script without spaces.
_MIN_PIXEL_COUNT = 64
_MAX_DENSE_VALUES = 2**27

_NOTES = {
    "identifier": "Left out as identifiers: {} (--use NAME keeps one).",
    "group": "Left out as identifiers of groups of rows: {} (--use NAME keeps one).",
    "restatement": "Left out for restating the target one to one: {} (--use NAME keeps one).",
    "overflow": "Left out as unnamed and nearly empty: {} (--use NAME keeps one).",
    "constant": "Left out for never varying: {}.",
    "text": "Turned into TF-IDF as free text: {} (--categorical NAME changes it).",
    "category": "Taken as categories: {} (--text NAME or --drop NAME changes it).",
    "code": "Taken as categories, not numbers: {} (--use NAME changes it).",
    "date": "Dates give a trend and the cycles that they cover: {} (--categorical changes it).",
    "many": f"Only the {MAX_CATEGORY_COUNT:,} most frequent repeated values count in {{}}.",
}


class ColumnGroup(NamedTuple):
    """Columns and their encoder class. Empty `columns` stands for the Dataset's matrix."""

    encoder: type[Encoder]
    columns: tuple[str, ...]


def _infer_numeric_role(name: str, values: pd.Series) -> str:
    if (values % 1).any():
        return "number"
    if IDENTIFIER_NAME.search(name):
        return "identifier" if has_few_rows_per_value(values) else "code"
    return "counter" if is_row_counter(values) or is_named_counter(name, values) else "number"


def _infer_text_role(name: str, values: pd.Series) -> str:
    distinct_count = values.nunique()
    sample = values.iloc[:: len(values) // _SAMPLE_ROWS + 1].astype(str)
    word_count = sample.str[:200].str.findall(re.compile(r"(?:^|\s)\W*[^\W\d]{2}")).str.len().mean()
    word_count += sample.str[:200].map(UNSPACED_LETTER.findall).str.len().mean() / _LETTERS_PER_WORD
    if IDENTIFIER_NAME.search(name) and has_few_rows_per_value(values):
        return "identifier"
    is_varied, is_named = 2 * distinct_count > len(values), bool(_TEXT_NAME.search(name))
    if is_varied and word_count >= (1.2 if is_named else 2.5):
        return "text"
    # Repeated sentences.
    if distinct_count >= MIN_UNIQUE_ROWS and word_count >= (1.5 if is_named else 4):
        return "text"
    if distinct_count >= 0.95 * len(values) and len(values) >= MIN_UNIQUE_ROWS:
        return "identifier"
    return "many" if distinct_count > MAX_CATEGORY_COUNT else "category"


def _infer_role(name: str, column: pd.Series, *, is_requested: bool = False) -> str:
    """Return "number", "counter" or a key of `_NOTES`; never "identifier" if `is_requested`."""
    values = column.dropna()
    if values.empty or (len(values) == len(column) > 1 and (values == values.iloc[0]).all()):
        return "constant"
    if pd.api.types.is_datetime64_any_dtype(column):
        return "date"
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype == bool:
        is_unique = len(values) >= 2 * MIN_UNIQUE_ROWS and values.is_unique
        return "identifier" if is_unique and not is_requested else "category"
    if pd.api.types.is_numeric_dtype(column):
        return "number" if is_requested else _infer_numeric_role(name, values)
    role = _infer_text_role(name, values)
    return "text" if role == "identifier" and is_requested else role


def is_free_text(name: str, column: pd.Series) -> bool:
    return _infer_role(name, column) == "text"


def _resolve_counter(data: Dataset, name: str, target: str | None) -> str:
    """Return the role of consecutive integers: "number" for a measurement, such as a dose."""
    if IDENTIFIER_NAME.search(name) or is_row_index(data, name):
        return "identifier"
    is_input = _MEASUREMENT_NAME.fullmatch(split_name(name)) or (
        target in data.table and depends_on_counter(data.table[name], data.table[target])
    )
    return "number" if is_input else "identifier"


def _is_image_table(table: pd.DataFrame) -> bool:
    """Return whether the columns form a square grayscale or RGB image of bytes or fractions."""
    width = table.shape[1]
    is_square = any((width / channels) ** 0.5 % 1 == 0 for channels in (1, 3))
    is_named = all(name.lower().startswith(("pix", "px")) for name in table.columns)
    if width < _MIN_PIXEL_COUNT or not (is_square or is_named):
        return False
    sample = table.iloc[:: len(table) // _SAMPLE_ROWS + 1]
    maxima, minimum = sample.max(), sample.min().min()
    is_in_range = (minimum >= 0 and maxima.max() <= 255) or (minimum >= -1 and maxima.max() <= 1)
    return bool(is_in_range and (is_named or (maxima >= 0.75 * maxima.max()).mean() >= 0.4))


def _create_matrix_group(data: Dataset, settings: Settings, excluded: set[Any]) -> ColumnGroup:
    matrix: Any = data.matrix
    if excluded - {None, *data.table.columns}:  # Only this encoder can exclude matrix columns.
        return ColumnGroup(SparseNumbers, ())
    if not sparse.issparse(matrix):
        return ColumnGroup(Numbers if settings.scale == "standard" else Pixels, ())
    size = matrix.shape[0] * matrix.shape[1]
    if size <= _MAX_DENSE_VALUES and (settings.scale == "standard" or 2 * matrix.nnz > size):
        return ColumnGroup(Pixels if settings.scale == "shared" else Numbers, ())
    return ColumnGroup(SparseNumbers, ())


def _get_scaling_notes(groups: list[ColumnGroup], settings: Settings) -> list[str]:
    notes = {
        Numbers: "Numbers are standardized (--scale changes it).",
        Pixels: "Pixels share one scale, their largest value (--scale changes it).",
        SparseNumbers: "Sparse columns are scaled to lie within 1 (--scale none leaves them).",
    }
    encoders = [] if settings.scale else [group.encoder for group in groups]
    return [note for encoder, note in notes.items() if encoder in encoders]


def infer_roles(data: Dataset, settings: Settings, target: str | None) -> dict[str, str]:
    """Return "pixel", "number" or a `_NOTES` key for each column but the target and dropped."""
    drop, use, categorical, text = (
        resolve_columns(data, names)
        for names in (settings.drop, settings.use, settings.categorical, settings.text)
    )
    if target in drop:
        raise FileError(data.path, "the target cannot be dropped", column=target)
    if matrix_names := sorted((categorical | text) - set(data.table.columns)):
        problem = "a pixel or sparse number must stay a number"
        raise FileError(data.path, problem, column=matrix_names[0])
    names = [name for name in data.table.columns if name != target and name not in drop]
    forced = dict.fromkeys(categorical, "category") | dict.fromkeys(text, "text")

    numeric = data.table[[name for name in names if name not in forced]].select_dtypes("number")
    numeric = numeric.loc[:, [not IDENTIFIER_NAME.search(name) for name in numeric.columns]]
    is_image = settings.scale != "standard" and _is_image_table(numeric)
    pixels = dict.fromkeys(numeric.columns if is_image else (), "pixel")
    # Fast path for wide tables: a column with varying fractions is always a number.
    is_fractional = (numeric.iloc[:50] % 1 > 0).any() & (numeric.min() < numeric.max())
    counters = data.counters - use if isinstance(data, MultiFileDataset) else ()
    known = dict.fromkeys(numeric.columns[is_fractional], "number") | pixels
    known |= dict.fromkeys(counters, "counter") | forced
    roles = {n: known.get(n) or _infer_role(n, data.table[n], is_requested=n in use) for n in names}
    inferred = [name for name in names if name not in use and name not in forced]
    counter_names = {name for name, role in roles.items() if role == "counter"}
    groups = set(find_group_columns(data, settings, target))
    for name in inferred:
        if name in groups:
            roles[name] = "group"
        elif name in counter_names:
            roles[name] = _resolve_counter(data, name, target)
        elif roles[name] == "number" and is_row_index(data, name):
            roles[name] = "identifier"
        elif roles[name] != "constant" and is_overflow_column(data, name):
            roles[name] = "overflow"
    named_group = settings.group and resolve_column_name(data, settings.group)
    if named_group in roles and named_group not in use:
        roles[named_group] = "group"

    inputs = {name for name, role in roles.items() if role not in UNUSED_ROLES}
    if target in data.table and not is_image:
        # An exact function of evenly spaced values is an experiment's response, not their copy.
        candidates = [name for name in inferred if name in inputs and name not in counter_names]
        restatements = find_restatements(data.table[candidates], data.table[target])
        if data.matrix is not None or len(restatements) < len(inputs):
            roles |= dict.fromkeys(restatements, "restatement")
    # No input remains, so identifiers are used after all.
    if data.matrix is None and not inputs and not drop:
        others = (name for name in inferred if name != named_group and roles[name] != "overflow")
        roles |= {name: _infer_role(name, data.table[name], is_requested=True) for name in others}
    return roles


def group_columns(
    data: Dataset, settings: Settings, target: str | None
) -> tuple[list[ColumnGroup], list[str]]:
    """Return the input columns grouped by encoder, and notes on the inferred roles."""
    roles = infer_roles(data, settings, target)
    by_role = defaultdict(list)
    drop = resolve_columns(data, settings.drop)
    forced = resolve_columns(data, (*settings.categorical, *settings.text))
    for name, role in roles.items():
        by_role[role].append(name)

    groups = [] if data.matrix is None else [_create_matrix_group(data, settings, {target, *drop})]
    numeric_encoder = Pixels if settings.scale == "shared" else Numbers
    for role, encoder in (("pixel", Pixels), ("number", numeric_encoder)):
        if by_role[role]:
            groups.append(ColumnGroup(encoder, tuple(by_role[role])))
    encoders: dict[str, type[Encoder]] = {"date": Dates, "text": Words}
    encoders |= dict.fromkeys(("category", "code", "many"), Categories)
    groups += [
        ColumnGroup(encoders[role], (name,)) for name, role in roles.items() if role in encoders
    ]
    if not groups and (unused := [name for name, role in roles.items() if role != "constant"]):
        problem = f"no input column is left, only {format_names(unused)}; keep one with --use NAME"
        raise FileError(data.path, problem)
    if not groups:
        raise FileError(data.path, "it has no input column that varies, so nothing can be learned")

    declared = {
        name for name in by_role["category"] if data.table[name].dtype in ("category", bool)
    }
    explicit = forced | declared
    inferred = {role: [name for name in by_role[role] if name not in explicit] for role in _NOTES}
    notes = [_NOTES[role].format(format_names(names)) for role, names in inferred.items() if names]
    if missing_count := int(data.table[by_role["number"]].isna().sum().sum()):
        count = format_count(missing_count, "missing number")
        notes.append(f"The training mean, and a flag, stand in for {count}.")
    return groups, notes + _get_scaling_notes(groups, settings)
