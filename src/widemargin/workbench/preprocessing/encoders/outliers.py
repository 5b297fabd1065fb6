"""Detect extreme values in numeric columns, and encode them apart from the other values."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from widemargin.core.arrays import Array, CsrMatrix

MIN_ROWS = 20
OUTLIER_GAP = 3  # An empty interval of this many inlier ranges separates outliers from inliers.
_MAX_DISTANCE = 10  # From the central 80% of the values, in its ranges.
# More values than `_MAX_FRACTION` on one side are a second mode. They are outliers only if they
# are a placeholder, or lie `_MODE_GAP` ranges from a majority with `_MIN_MODE_VALUES` values.
_MAX_FRACTION = 0.2
_MODE_GAP = 100
_MIN_MODE_VALUES = 10
_EXTREME_TAIL_FACTOR = 100  # In multiples of `_MAX_DISTANCE`.
_MIN_INFLATION = 2  # Outliers are left alone unless they multiply the standard deviation by this.
_MAX_EXTRAPOLATION = 100  # In training ranges, on a side where training had no outlier.
_MAX_EXCESS = 10  # In multiples of the largest excess in training.
_MIN_ROWS_FOR_TWO_FEATURES = 5
_SCREENING_ROWS = 2_000
_NO_FENCE = 1e300
_PLACEHOLDER = re.compile(r"99+(\.9+)?|999+[0-8]|8888+|7777+|2147483647|4294967295")


def is_placeholder(value: float) -> bool:
    """Return whether `value` looks like a code for "unknown", such as 999999 or -999."""
    return bool(_PLACEHOLDER.fullmatch(f"{abs(value):.15g}"))


def _get_central_range(ordered: Array, tail_fraction: float) -> tuple[float, float]:
    """Return quantiles of the values other than placeholders and a dominant value, such as zero.

    The range is then widened to include the dominant value.
    """
    low, high = ordered[0], ordered[-1]
    start = ordered.searchsorted(low, "right") if low < 0 and is_placeholder(low) else 0
    stop = ordered.searchsorted(high) if high > 0 and is_placeholder(high) else len(ordered)
    if start >= stop:
        return low, high
    ordered = ordered[start:stop]
    # A value that fills over a quarter of the rows covers one of the quartiles.
    quartiles = ordered[np.arange(1, 4) * len(ordered) // 4]
    counts = ordered.searchsorted(quartiles, "right") - ordered.searchsorted(quartiles)
    mode = quartiles[counts.argmax()]
    is_dominant = 4 * counts.max() > len(ordered)
    if not len(rest := ordered[ordered != mode] if is_dominant else ordered):
        return mode, mode
    skipped = min(int(np.ceil(tail_fraction * (len(rest) - 1))), len(rest) - 1)
    low, high = rest[skipped], rest[-1 - skipped]
    return (min(low, mode), max(high, mode)) if is_dominant else (low, high)


def _drop_distant_mode(ordered: Array) -> Array:
    """Return `ordered` without a minority of large values that would distort its quartiles."""
    upper = ordered[len(ordered) // 2 :]
    is_cut = np.diff(upper) > _MODE_GAP * (upper[:-1] - ordered[len(ordered) // 20])
    for stop in (np.flatnonzero(is_cut) + len(ordered) // 2 + 1).tolist():
        if np.count_nonzero(np.diff(ordered[:stop])) >= _MIN_MODE_VALUES:
            return ordered[:stop]
    return ordered


def _find_largest_inlier(ordered: Array, gap: float, max_distance: float) -> float:
    ordered = _drop_distant_mode(ordered)
    low, high = _get_central_range(ordered, 0.25)
    if low >= high:
        return ordered[-1]
    outer_low, outer_high = _get_central_range(ordered, 0.1)
    if low - outer_low <= gap * (high - low):
        low = min(low, outer_low)
    tail = ordered[ordered.searchsorted(high, "right") - 1 :]
    gaps = np.diff(tail) / (tail[:-1] - low)
    is_rare = np.arange(len(gaps), 0, -1) <= _MAX_FRACTION * len(ordered)
    is_code = (tail[1:] == tail[-1]) & is_placeholder(tail[-1])
    may_cut = (gaps > 0) & (is_rare | is_code)
    distances = (tail - outer_high) / (outer_high - low)
    is_far, is_cut = distances > max_distance, may_cut & (gaps > gap / 4)
    # A narrow gap marks where outliers begin, given a wide one or far values beyond it. Far values
    # without a gap are a heavy tail, which is left whole unless it is extreme.
    if distances[-1] > _EXTREME_TAIL_FACTOR * max_distance:
        is_cut |= may_cut & is_far[1:]
    elif not (may_cut & (gaps > gap)).any() and not (is_far[-1] and (is_cut & ~is_far[:-1]).any()):
        return ordered[-1]
    return tail[is_cut.argmax()] if is_cut.any() else ordered[-1]


def find_inlier_range(
    values: Array, gap: float = OUTLIER_GAP, max_distance: float = _MAX_DISTANCE
) -> tuple[float, float]:
    """Return the smallest and largest of `values`, which has no NaN, that are not outliers."""
    ordered = np.sort(values).astype(np.float64, copy=False)
    low = -_find_largest_inlier(-ordered[::-1], gap, max_distance)
    high = _find_largest_inlier(ordered, gap, max_distance)
    inliers = ordered[ordered.searchsorted(low) : ordered.searchsorted(high, "right")]
    if 0 < len(inliers) < len(ordered) and 0 < _MIN_INFLATION * inliers.std() < ordered.std():
        return low, high
    return ordered[0], ordered[-1]


def _may_have_upper_outliers(ordered: Array, counts: Array) -> Array:
    """Return a mask of the columns of `ordered`, each with `counts` sorted values, then NaN."""
    columns = np.arange(ordered.shape[1])
    low, median, high, top = (ordered[k * (counts - 1) // 20, columns] for k in (5, 10, 18, 20))
    ranges = ordered[:-1] - low
    is_upper = (ordered[:-1] >= median) & (ranges > 0)
    has_gap = (is_upper & (np.diff(ordered, axis=0) > OUTLIER_GAP * ranges)).any(axis=0)
    is_far = (top > high + _MAX_DISTANCE * (high - low)) & is_upper.any(axis=0)
    is_mostly_top = (high == top) & (top >= 99)  # As a placeholder may be.
    return has_gap | is_far | is_mostly_top


def _screen_columns(values: Array, minimum: Array, maximum: Array) -> Array:
    """Return the indices of the columns that may have outliers, which spares sorting the others."""
    sample = np.vstack([minimum, values[:: len(values) // _SCREENING_ROWS + 1], maximum])
    counts = np.count_nonzero(sample == sample, axis=0)
    upper, lower = (_may_have_upper_outliers(np.sort(s, axis=0), counts) for s in (sample, -sample))
    return np.flatnonzero((upper | lower) & (minimum < maximum))


class _TailFeature(NamedTuple):
    column: int
    saturation: float
    height: float
    is_indicator: bool


def _fit_tail_features(column: int, excess: Array, row_count: int) -> list[_TailFeature]:
    """Return a linear feature, an indicator or both for one tail, with unit mean square.

    The linear feature lets a model recover the original value. The indicator absorbs values that
    carry no information, such as placeholders.
    """
    nearest, farthest = excess[np.abs(excess).argmin()], excess[np.abs(excess).argmax()]
    saturations = [_MAX_EXCESS * farthest]
    if nearest == farthest and len(excess) > 1:
        saturations = [nearest]
    elif len(excess) >= _MIN_ROWS_FOR_TWO_FEATURES:
        saturations.append(nearest)
    mean_squares = [np.square(np.minimum(excess / s, 1)).sum() / row_count for s in saturations]
    pairs = zip(saturations, mean_squares, strict=True)
    return [_TailFeature(column, s, mean_square**-0.5, s == nearest) for s, mean_square in pairs]


@dataclass(frozen=True)
class OutlierRule:
    """Per column, x below `lower_fence` becomes `minimum`, and above `upper_fence`, `maximum`.

    What is cut off is the excess. Tail feature k is
    clip(excess[tail_columns[k]] / tail_saturations[k], 0, 1) * tail_heights[k].
    `tail_is_indicator` marks those that saturate at every training outlier.
    """

    lower_fence: Array
    minimum: Array
    maximum: Array
    upper_fence: Array
    tail_columns: Array
    tail_saturations: Array
    tail_heights: Array
    tail_is_indicator: Array

    @classmethod
    def fit(cls, values: Array) -> Self | None:
        """Return None if `values`, which may hold NaN, has too few rows to tell."""
        if len(values) < MIN_ROWS:
            return None
        minimum, maximum = (
            np.nan_to_num(extreme.reduce(values, axis=0).astype(np.float64))
            for extreme in (np.fmin, np.fmax)
        )
        gaps = np.full((2, values.shape[1]), np.inf)
        tails: list[_TailFeature] = []
        for k in _screen_columns(values, minimum, maximum).tolist():
            known = values[:, k].astype(np.float64)
            if len(known := known[known == known]) < MIN_ROWS:
                continue
            low, high = minimum[k], maximum[k] = find_inlier_range(known)
            for side, excess in enumerate((known[known < low] - low, known[known > high] - high)):
                if len(excess):
                    gaps[side, k] = np.abs(excess).min()
                    tails += _fit_tail_features(k, excess, len(values))
        ranges = maximum - minimum
        margins = np.where(gaps < np.inf, OUTLIER_GAP, _MAX_EXTRAPOLATION) * ranges
        below, above = np.minimum(np.where(ranges > 0, margins, _NO_FENCE), gaps / 2)
        columns, saturations, heights, flags = np.array(tails).reshape(-1, 4).T.copy()
        tail_fields = columns.astype(np.int64), saturations, heights, flags.astype(bool)
        return cls(minimum - below, minimum, maximum, maximum + above, *tail_fields)

    @classmethod
    def concatenate(cls, rules: dict[int, OutlierRule], width: int) -> Self:
        """Return a rule for `width` sparse columns, from one-column rules keyed by column index."""
        bounds = np.repeat([[-_NO_FENCE], [0.0], [0.0], [_NO_FENCE]], width, axis=1)
        for k, rule in rules.items():
            ends = np.r_[rule.lower_fence, rule.minimum, rule.maximum, rule.upper_fence]
            bounds[:, k] = np.r_[np.minimum(ends[:2], 0), np.maximum(ends[2:], 0)]  # Zero stays.
        columns = np.concatenate([rule.tail_columns + k for k, rule in rules.items()])
        saturations = np.concatenate([rule.tail_saturations for rule in rules.values()])
        heights = np.concatenate([rule.tail_heights for rule in rules.values()])
        flags = np.concatenate([rule.tail_is_indicator for rule in rules.values()])
        return cls(bounds[0], bounds[1], bounds[2], bounds[3], columns, saturations, heights, flags)

    @property
    def tail_width(self) -> int:
        return len(self.tail_columns)

    def find_outliers(self, values: Array) -> Array:
        """Return a mask of the values beyond the fences."""
        return (values < self.lower_fence) | (values > self.upper_fence)

    def clip(self, values: Array) -> Array:
        """Return a clipped copy of `values`, or `values` itself if it has no outlier."""
        if not (is_outlier := self.find_outliers(values)).any():
            return values
        return np.where(is_outlier, values.clip(self.minimum, self.maximum), values)

    def encode_tails(self, values: Array, clipped: Array) -> Array:
        """Return the tail features, which are zero for inliers and missing values."""
        excess = values[:, self.tail_columns] - clipped[:, self.tail_columns]
        return np.nan_to_num((excess / self.tail_saturations).clip(0, 1)) * self.tail_heights

    def split_sparse(self, matrix: CsrMatrix) -> tuple[CsrMatrix, CsrMatrix]:
        """Return the clipped copy of a CSR `matrix`, and its tail features."""
        values, columns, clipped = matrix.data, matrix.indices, matrix.copy()
        is_outlier = (values < self.lower_fence[columns]) | (values > self.upper_fence[columns])
        bounded = values.clip(self.minimum[columns], self.maximum[columns])
        clipped.data = np.where(is_outlier, bounded, values)
        tails = sparse.csr_array((matrix - clipped)[:, self.tail_columns])
        fractions = (tails.data / self.tail_saturations[tails.indices]).clip(0, 1)
        tails.data = fractions * self.tail_heights[tails.indices]
        return clipped, tails


def get_tail_width(rule: OutlierRule | None) -> int:
    return rule.tail_width if rule else 0


def split_outliers(values: Array, rule: OutlierRule | None) -> tuple[Array, Array]:
    """Return the clipped values and the tail features. Without a rule, nothing is clipped."""
    if rule is None:
        return values, np.empty((len(values), 0))
    clipped = rule.clip(values)
    return clipped, rule.encode_tails(values, clipped)
