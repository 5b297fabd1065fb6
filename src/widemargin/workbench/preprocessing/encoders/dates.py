"""Encoding of a date column as a trend and periodic features."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from widemargin.core.arrays import Array, Matrix
from widemargin.io.dataset import Dataset
from widemargin.workbench.preprocessing.encoders.cells import Cells
from widemargin.workbench.preprocessing.encoders.numbers import compute_moments
from widemargin.workbench.preprocessing.encoders.outliers import (
    OutlierRule,
    get_tail_width,
    split_outliers,
)

_DAYS_PER_YEAR = 365.2425
_WEEKDAYS = "Thursday Friday Saturday Sunday Monday Tuesday Wednesday".split()  # From 1970-01-01.


@dataclass(frozen=True)
class Dates:
    """For t in days since 1970: (t - center) / scale; the sine and cosine of 2 pi t / period for
    each of `periods`; and, if `has_weekdays`, floor(t) mod 7 as seven 0/1 features.

    `outliers` clips the trend's t, and its tail features come last. A missing date gives zeros.
    """

    columns: tuple[str, ...]
    center: float
    scale: float
    periods: tuple[float, ...]
    has_weekdays: bool
    outliers: OutlierRule | None = None

    @staticmethod
    def parse(data: Dataset, columns: tuple[str, ...]) -> Cells:
        times = pd.to_datetime(data.table[columns[0]], utc=True).dt.tz_localize(None)
        return Cells((times.to_numpy("M8[ms]") - np.datetime64(0, "ms")) / np.timedelta64(1, "D"))

    @classmethod
    def fit(cls, columns: tuple[str, ...], cells: Cells, weights: Array, is_scaled: bool) -> Self:
        outliers = OutlierRule.fit(cells.values[:, None])
        if not get_tail_width(outliers):  # Without training outliers, the trend is never clipped.
            outliers = None
        clipped, _ = split_outliers(cells.values[:, None], outliers)
        days = np.unique(clipped[~np.isnan(clipped)])
        span = days[-1] - days[0] if len(days) else 0
        # A period is used only if the dates span it and vary within it.
        cycles = {1.0: np.any(days % 1), _DAYS_PER_YEAR: len(days) > span / 300}
        periods = tuple(period for period in cycles if cycles[period] and span >= 0.9 * period)
        has_weekdays = bool(span >= 14 and len(days) >= 14 and np.median(np.diff(days)) < 7)
        center, scale = compute_moments(clipped, weights)
        return cls(columns, float(center[0]), float(scale[0]), periods, has_weekdays, outliers)

    @property
    def width(self) -> int:
        return 1 + len(self.periodic_names) + get_tail_width(self.outliers)

    def encode(self, cells: Cells) -> Matrix:
        days = cells.values[:, None]
        clipped, tails = split_outliers(days, self.outliers)
        blocks = [(clipped - self.center) / self.scale]
        for period in self.periods:
            blocks += [wave(2 * np.pi * days / period) for wave in (np.sin, np.cos)]
        if self.has_weekdays:
            blocks.append(np.floor(days) % 7 == np.arange(7))
        return np.nan_to_num(np.hstack([*blocks, tails]))

    @property
    def periodic_names(self) -> list[str]:
        """The names of the periodic features, which follow the trend."""
        cycles = [f"time of {'day' if period == 1 else 'year'}" for period in self.periods]
        waves = [f"{cycle}, {wave}" for cycle in cycles for wave in ("sine", "cosine")]
        return waves + _WEEKDAYS if self.has_weekdays else waves
