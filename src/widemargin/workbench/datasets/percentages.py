"""Reject fractions in a column of percentages.

The readers give 90 for 90%, but `pandas.read_excel` and many exports give 0.9, with no unit.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from widemargin.io.dataset import Dataset, FileError, Layout


def check_percentages(data: Dataset, like: Layout | None, options: Mapping[str, Any]) -> Dataset:
    """Return `data`, unless a column that `like` has in % looks like unitless fractions.

    `options` are those that it was read with. The columns in their `small_percentages` are near
    zero in training too, so they are exempt, and so are those that are not read strictly.
    """
    strict_columns = options.get("strict_columns")
    exempt = {*options.get("small_percentages", ()), *options.get("lenient_columns", ())}
    units = like.units if like else None
    for name, unit in units or ():
        is_checked = name not in exempt and (strict_columns is None or name in strict_columns)
        if unit != "%" or not is_checked or name in data.columns_with_units:
            continue
        if name not in data.table or data.table[name].dtype.kind != "f":
            continue
        values = data.table[name].dropna().to_numpy()
        if (np.abs(values) <= 1).all() and len(fractions := values[values % 1 != 0]):
            value = fractions[0]
            problem = (
                f"it holds percentages, so {value:g} could be {value:g}% or {100 * value:g}%; "
                "multiply fractions by 100, or write the % sign"
            )
            raise FileError(data.path, problem, column=name)
    return data


def get_reader_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` without `small_percentages`, which only `check_percentages` takes."""
    return {key: value for key, value in options.items() if key != "small_percentages"}
