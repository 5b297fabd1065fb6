"""The mapping between a column's values and axis coordinates."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from matplotlib import dates
from matplotlib.axes import Axes
from pandas.api.extensions import ExtensionDtype
from pandas.api.types import is_datetime64_any_dtype

from widemargin.core.arrays import Array
from widemargin.plot import style
from widemargin.plot.table_view import is_free_text, is_numeric
from widemargin.workbench.preprocessing.encoders.outliers import MIN_ROWS, find_inlier_range

type Limits = tuple[float, float]

MAX_CATEGORY_COUNT = 60
MAX_JITTERED_STEP_COUNT = 20  # A discrete column with at most this many steps may be jittered.
_MAX_STEP_COUNT = 1000
_PADDING_FRACTION = 0.06
_JITTER_FRACTION = 0.3
# An outlier lies outside the central 99% of the values by this multiple of their range.
_OUTLIER_DISTANCE = 10
_MIN_OUTLIER_TEST_ROWS = 50
# A larger cluster, such as a placeholder in 5% of the rows, must lie this many inlier ranges away.
# Nearer clusters may be a rare class, which the plot has to show.
_OUTLIER_CLUSTER_DISTANCE = 50


@dataclass(frozen=True)
class Scale:
    """Maps numbers to themselves, dates to Matplotlib date numbers and categories to 0, 1, ..."""

    name: str
    dtype: np.dtype | ExtensionDtype
    coordinates: Array  # One per row; NaN for a missing number or date.
    categories: pd.Index | None = None

    @classmethod
    def from_values(cls, values: pd.Series, name: str = "") -> Scale:
        if is_numeric(values):
            numbers = values.to_numpy(float, na_value=np.nan)
            return cls(name, values.dtype, np.where(np.isfinite(numbers), numbers, np.nan))
        if is_datetime64_any_dtype(values):
            return cls(name, values.dtype, dates.date2num(values.dt.tz_localize(None).to_numpy()))
        # Missing is a category, since a column of basket data has only one other value.
        codes, categories = pd.factorize(values, sort=True, use_na_sentinel=False)
        return cls(name, values.dtype, codes.astype(float), pd.Index(categories))

    @classmethod
    def from_axis_values(cls, values: pd.Series, name: str) -> Scale:
        """Like `from_values`, but raise ValueError if the column cannot be an axis."""
        scale = cls.from_values(values, name)
        if np.isnan(scale.coordinates).all() or values.isna().all():
            raise ValueError(f"Column {name!r} cannot be an axis: all of its values are missing.")
        if scale.has_too_many_categories or is_free_text(values):
            raise ValueError(
                f"Column {name!r} cannot be an axis: it contains free text or more than "
                f"{MAX_CATEGORY_COUNT} categories."
            )
        return scale

    @property
    def is_categorical(self) -> bool:
        return self.categories is not None

    @property
    def has_too_many_categories(self) -> bool:
        return self.categories is not None and len(self.categories) > MAX_CATEGORY_COUNT

    @property
    def _known_coordinates(self) -> Array:
        return self.coordinates[~np.isnan(self.coordinates)]

    @property
    def is_constant(self) -> bool:
        known = self._known_coordinates
        return bool((known == known[:1]).all())

    @cached_property
    def step(self) -> float:
        """The spacing of discrete values, such as counts or categories; 0 if continuous."""
        if self.is_categorical:
            return 1.0
        values = np.unique(self._known_coordinates)
        if len(values) < 2:
            return 0.0
        span = values[-1] - values[0]
        step_count = np.round(span / max(np.diff(values).min(), span / _MAX_STEP_COUNT))
        steps = (values - values[0]) / span * step_count
        return span / step_count if np.allclose(steps, steps.round(), rtol=0, atol=0.01) else 0

    @property
    def limits(self) -> Limits:
        low, high = float(np.nanmin(self.coordinates)), float(np.nanmax(self.coordinates))
        padding = self.step / 2
        if not self.is_categorical:
            padding = max(padding, _PADDING_FRACTION * (high - low or abs(low) or 1))
        return low - padding, high + padding

    def compute_inlier_limits(self, row_indices: Array | None = None) -> Limits:
        """Return the limits without outliers, for the given rows unless those are constant."""
        if self.is_categorical:
            return self.limits
        if row_indices is not None:
            sample = replace(self, coordinates=self.coordinates[row_indices])
            if not sample.is_constant:
                return sample.compute_inlier_limits()
        known = np.sort(self._known_coordinates)
        if len(known) >= MIN_ROWS:
            inlier_range = find_inlier_range(known, _OUTLIER_CLUSTER_DISTANCE, np.inf)
            known = known[is_within(known, inlier_range)]
        tail_count = math.ceil(len(known) / 200) if len(known) >= _MIN_OUTLIER_TEST_ROWS else 0
        low, high = known[tail_count], known[-1 - tail_count]
        distance = _OUTLIER_DISTANCE * (high - low) or np.inf
        inliers = known[is_within(known, (low - distance, high + distance))]
        return replace(self, coordinates=inliers).limits

    def mask_outliers(self) -> Scale:
        is_inlier = is_within(self.coordinates, self.compute_inlier_limits())
        return replace(self, coordinates=np.where(is_inlier, self.coordinates, np.nan))

    def snap_to_categories(self, coordinates: Array) -> Array:
        if self.categories is None:
            return coordinates
        return coordinates.round().clip(0, len(self.categories) - 1)

    def to_values(self, coordinates: Array) -> Array | pd.Index:
        if self.categories is not None:
            return self.categories[self.snap_to_categories(coordinates).astype(int)]
        if not is_datetime64_any_dtype(self.dtype):
            return coordinates
        epoch = pd.Timestamp(dates.get_epoch())
        times = pd.to_datetime(coordinates, unit="D", origin=epoch).round("s")
        time_zone = getattr(self.dtype, "tz", None)
        return times.tz_localize(time_zone, np.zeros(len(times), bool), "shift_forward")

    def jitter_coordinates(self, seed: int, max_step_count: int = 0) -> Array:
        """Add noise if the column is categorical or spans at most `max_step_count` steps."""
        low, high = self.limits
        if not self.is_categorical and high - low > max_step_count * self.step:
            return self.coordinates
        rng = np.random.default_rng(seed)
        noise = rng.uniform(-_JITTER_FRACTION, _JITTER_FRACTION, len(self.coordinates))
        return self.coordinates + self.step * noise

    def label_axis(
        self, ax: Axes, dimension: int, font_size: float = 9, max_tick_length: int = 20
    ) -> None:
        """Set the label and ticks of the x axis (`dimension` 0) or the y axis (1)."""
        axis = (ax.xaxis, ax.yaxis)[dimension]
        axis.set_label_text(style.format_label(self.name, 50), **style.get_text_options(self.name))
        if self.categories is not None:
            values = ("missing" if pd.isna(value) else value for value in self.categories)
            labels = style.format_unique_labels(values, max_tick_length)
            length_points = style.get_size_in_points(ax)[dimension]
            style.set_category_ticks(axis, labels, length_points, font_size)
        elif is_datetime64_any_dtype(self.dtype):
            locator = dates.AutoDateLocator(minticks=2, maxticks=6)
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator))


def is_within(coordinates: Array, limits: Limits) -> Array:
    return (min(limits) <= coordinates) & (coordinates <= max(limits))
