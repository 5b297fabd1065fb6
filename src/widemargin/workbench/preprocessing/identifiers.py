"""Detect the columns that number the rows, or identify the entity that a row describes."""

import re

import numpy as np
import pandas as pd

from widemargin.io.dataset import Dataset
from widemargin.workbench.datasets.loading import resolve_columns
from widemargin.workbench.datasets.row_counters import MIN_UNIQUE_ROWS
from widemargin.workbench.preprocessing.associations import is_constant_within
from widemargin.workbench.settings import Settings

_NUMBER = r"no\.?|nr\.?|num|number|#"
_NUMBERED = (
    "row|serial|sr|sl|s|roll|case|record|sample|subject|patient|student|employee|member|customer"
    "|client|user|account|order|invoice|ticket|policy|transaction|product|item"
)
_CODES = r"(tele)?phone|ssn|isbn|zip|(zip|post|pin|bar)code|(?<!of[\W_])code"
IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|guid)($|[\W_])|^(index|row|#|no\.?|nr\.?|key|unnamed.*)$"
    rf"|^({_NUMBERED})[\W_]*(id|{_NUMBER})$|^row[\W_]*names?$"
    rf"|(^|[\W_])({_CODES})[\W_]*({_NUMBER})?$)|[a-z](Id|ID)$"
)
_SMALL_VALUE_COUNT = 50
_MAX_ROWS_PER_IDENTIFIER = 10

# The following patterns match the output of `split_name`.
_ID_SUFFIX = r"id|uuid|guid|identifier|key|no|nr|num|number|#|code|ref"
_SUBJECTS = (
    "patient|subject|subj|participant|respondent|volunteer|person|individual|donor|child|student"
    "|pupil|employee|member|customer|cust|client|user|account|household|family|speaker|writer"
    "|player|athlete|animal|mouse|rat|specimen"
)
_SUBJECT_ID_NAME = re.compile(
    rf"(.* )?({_SUBJECTS}) ?({_ID_SUFFIX})|id ({_SUBJECTS})|id|uuid|guid|[psu]id|mrn|ssn|usubjid"
)
_SUBJECT_NAME = re.compile(rf"({_SUBJECTS})( ?name)?")
_ENTITY_ID_NAME = re.compile(
    rf"(.* )?(id|uuid|guid|identifier)( .*)?|({_NUMBERED}|batch|lot|unit) ?({_ID_SUFFIX})"
    r"|(tele)?phone( no| number)?|e ?mail( address)?"
)
_ENTITY_NAME = re.compile(
    r"(.* )?(name|case|device|machine|sensor|engine|unit|batch|lot|session|recording|sample|site"
    r"|plot|tree|plant|vehicle|company|firm|school|hospital)"
)
# Foreign keys into small lookup tables, whose values recur in new data.
CATEGORY_ID_NAME = re.compile(
    r"(.* )?(category|type|class|status|region|country|state|city|zone|department|dept|channel"
    r"|brand|genre|segment|level|source|method|colou?r|currency|language|location) ?(id|name)"
)
_ROW_INDEX_NAME = re.compile(r"unnamed.*|level \d|index level \d|index|idx|row ?(names?)?")
_COUNTER_NAME = re.compile(r"[inx]|x \d|1|c0|column ?1|obs|observation|seq|sequence|line|entry")
_GENERATED_NAME = re.compile(r"column (\d+)")
_SERIAL_VALUE = re.compile(r"[A-Za-z]*[-_ #]?\d+|[0-9a-fA-F-]{8,}")
_MIN_SUBJECTS = 5
_MIN_ENTITIES = 10
_MIN_UNNAMED_ENTITIES = 20
_SAMPLED_VALUES = 200
_MAX_OVERFLOW_FRACTION = 0.25


def split_name(name: str) -> str:
    """Return `name` as lowercase words: `PatientID` and `patient_id` give "patient id"."""
    return " ".join(re.findall(r"[^\W_]+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def is_unnamed(data: Dataset, name: str) -> bool:
    """Return whether the header leaves this column blank, so that the reader has named it."""
    if name.startswith("Unnamed: "):  # As pandas names it.
        return True
    match = _GENERATED_NAME.fullmatch(name)
    if not (match and data.layout.has_header):
        return False
    index = int(match[1]) - 1
    is_generated = index < len(data.names) and data.names[index] == name
    return is_generated and not all(map(_GENERATED_NAME.fullmatch, data.names))


def is_overflow_column(data: Dataset, name: str) -> bool:
    """Return whether this column is unnamed and nearly empty, as from a few unquoted separators."""
    is_candidate = is_unnamed(data, name) and name in data.table
    return is_candidate and data.table[name].count() <= _MAX_OVERFLOW_FRACTION * len(data)


def is_row_index(data: Dataset, name: str) -> bool:
    """Return whether a numeric column is a saved DataFrame index, even filtered or reordered."""
    is_first_unnamed = name == "column 1" and is_unnamed(data, name)
    if not (is_first_unnamed or _ROW_INDEX_NAME.fullmatch(split_name(name))):
        return False
    values = data.table[name].dropna()
    is_varied = values.nunique() > 2 if is_first_unnamed else has_few_rows_per_value(values)
    return is_varied and not (values % 1).any()


def is_named_counter(name: str, values: pd.Series) -> bool:
    """Return whether the integer `values` are distinct and `name` is that of a row counter."""
    if name == "x":  # R names the row numbers X, but x is a variable.
        return False
    row_count = len(values)
    is_dense = row_count >= MIN_UNIQUE_ROWS and 0 <= values.min() <= values.max() < 20 * row_count
    return bool(is_dense and _COUNTER_NAME.fullmatch(split_name(name)) and values.is_unique)


def has_few_rows_per_value(values: pd.Series) -> bool:
    """Return whether each value identifies one row or a few, as a patient number does."""
    distinct_count = values.nunique()
    max_rows_per_value = _MAX_ROWS_PER_IDENTIFIER if distinct_count > _SMALL_VALUE_COUNT else 2
    return len(values) < distinct_count * max_rows_per_value


def _find_non_fractional_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns with no fraction in their first rows, which may be identifiers."""
    head = table.head(_SAMPLED_VALUES).select_dtypes("floating")
    values = head.to_numpy(np.float64)
    fractional = set(head.columns[(np.floor(values) < values).any(axis=0)])
    return [name for name in table.columns if name not in fractional]


def _has_serial_values(values: pd.Series) -> bool:
    """Return whether these strings are codes such as P017, or hashes."""
    return all(_SERIAL_VALUE.fullmatch(str(value)) for value in values.iloc[:_SAMPLED_VALUES])


def _rank_group_column(name: str, column: pd.Series, target: pd.Series | None) -> int | None:
    """Return 0 for the identifier of a person or animal, 1 for another entity's, else None."""
    words, is_numeric = split_name(name), pd.api.types.is_numeric_dtype(column)
    is_subject_id, is_subject = _SUBJECT_ID_NAME.fullmatch(words), _SUBJECT_NAME.fullmatch(words)
    is_entity_id, is_entity = _ENTITY_ID_NAME.fullmatch(words), _ENTITY_NAME.fullmatch(words)
    is_named = is_subject_id or is_subject or is_entity_id or is_entity
    if CATEGORY_ID_NAME.fullmatch(words) or column.dtype.kind in "bM":
        return None
    if not is_named and (is_numeric or not _has_serial_values(column.head(1_000).dropna())):
        return None
    values = column.dropna()
    value_count = values.nunique()
    if not _MIN_SUBJECTS <= value_count < len(values) or (is_numeric and (values % 1).any()):
        return None
    if is_subject_id:
        return 0
    if is_entity_id and value_count >= MIN_UNIQUE_ROWS and has_few_rows_per_value(values):
        return 1
    if is_subject:  # A "subject" may also be a school subject, or an email's subject line.
        is_short = values.iloc[:_SAMPLED_VALUES].astype(str).str.count(" ").mean() < 2
        if value_count >= (_MIN_ENTITIES if _has_serial_values(values) else _MIN_UNNAMED_ENTITIES):
            return 0 if is_short else None
    # Few values with many rows each, as of shops, are categories unless they fix the target.
    if is_entity_id and value_count >= max(_MIN_UNNAMED_ENTITIES, len(values) / value_count):
        return 1
    if target is None or value_count < (_MIN_ENTITIES if is_entity_id else _MIN_UNNAMED_ENTITIES):
        return None
    return 1 if is_constant_within(column, target) else None


def find_group_columns(data: Dataset, settings: Settings, target: str | None) -> list[str]:
    """Return the repeating identifiers, whose rows must stay in one fold even if dropped.

    Identifiers of people come first. Columns that `settings.text` names are free text.
    """
    excluded = {target, *resolve_columns(data, settings.text)}
    labels = data.table[target] if target in data.table else None
    ranks = {}
    for name in _find_non_fractional_columns(data.table):
        rank = None if name in excluded else _rank_group_column(name, data.table[name], labels)
        if rank is not None:
            ranks[name] = rank
    return sorted(ranks, key=ranks.__getitem__)
