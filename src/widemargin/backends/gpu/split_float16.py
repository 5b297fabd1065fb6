"""Dot products of about float32's accuracy on tensor cores, with a worst-case error bound.

Rows are scaled by a power of two, and each value x is split into two float16 values,
high = round(x) and low = round(x - high). Then x.y = high.high + high.low + low.high, up to the
errors below. They are in units of u |x| |y|, where u = 2^-24:

- Splitting leaves a relative error of 2^-22 in each operand, and the omitted low.low is as large
  again: 12 units. Where `low` is subnormal its error is 2^-25 instead; `inflate_norms` covers that.
- A tensor core multiplies exactly, but aligns a block of products and the accumulator to the
  largest exponent and truncates (Fasi et al., "Numerical behavior of NVIDIA tensor cores", 2021).
  The bound assumes no guard bit: each addend and each block's result lose 2 units. With blocks of
  at least 8 products, a chunk of 32 columns loses 2 * (32 + 2 * 4) units. The small terms are added
  first, and lose less than 1.
- Each chunk starts from zero and is then added with IEEE rounding, which loses 1 unit. So the
  truncation's bias does not grow with the column count.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from widemargin.core.arrays import Array

CHUNK_WIDTH = 32  # Rows are padded with zeros to a multiple of this.
_CHUNK_WIDTH = tl.constexpr(CHUNK_WIDTH)
_SCALED_EXPONENT = 15  # Scaled values are below 2^15, and float16 overflows at 2^16.
_MAX_SCALE_EXPONENT = 60  # The product of two scales must be a normal float32.


class SplitRows(NamedTuple):
    """`values` contains each row's high halves and then its low halves, both times `scale`."""

    values: Tensor
    scale: float


def split_rows(rows: Tensor, max_norm: float) -> SplitRows:
    """Split float32 `rows`, whose absolute values are at most `max_norm`."""
    scale = 2.0 ** min(_SCALED_EXPONENT - math.frexp(max_norm)[1], _MAX_SCALE_EXPONENT)
    scaled = rows * scale
    high = scaled.half()
    return SplitRows(torch.cat([high, scaled.sub_(high).half()], 1), scale)


def count_error_terms(column_count: int) -> int:
    """Return the n for which a dot product's error is at most n u |x| |y|, with inflated norms."""
    return 13 + 2 * (min(column_count, CHUNK_WIDTH) + 8) + math.ceil(column_count / CHUNK_WIDTH)


def inflate_norms(squared_norms: Array, column_count: int, scale: float) -> Array:
    """Enlarge the norms so that a relative error of 2^-22 covers each column's underflow too."""
    return (np.sqrt(squared_norms) + math.sqrt(column_count) / (8 * scale)) ** 2


@triton.jit
def multiply_rows(
    left: tl.tensor, rows: tl.tensor, right: tl.tensor, columns: tl.tensor, depth: tl.tensor
) -> tl.tensor:
    """Return left[rows] @ right[columns].T in float32, for two `SplitRows.values`."""
    chunk = tl.arange(0, _CHUNK_WIDTH)
    left += rows[:, None] * (2 * depth) + chunk[None, :]
    right += columns[None, :] * (2 * depth) + chunk[:, None]
    total = tl.full((rows.shape[0], columns.shape[0]), 0.0, tl.float32)
    for start in range(0, depth, _CHUNK_WIDTH):
        left_high, left_low = tl.load(left + start), tl.load(left + start + depth)
        right_high, right_low = tl.load(right + start), tl.load(right + start + depth)
        small_terms = tl.dot(left_low, right_high, tl.dot(left_high, right_low))
        total += tl.dot(left_high, right_high, small_terms)
    return total
