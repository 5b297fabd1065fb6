"""Kernel values for data with at most 256 evenly spaced levels, such as pixels and genotypes.

Such values quantize to uint8 without loss, and one AVX-512 VNNI instruction multiplies 64 pairs
exactly, four times as many as in float32. A line of a tile holds four columns. A batch of left rows
is multiplied with it at once, skipping the lines on which all of those rows are zero.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from widemargin.backends.common.formulas import DOT, Formula
from widemargin.backends.cpu.tiles import TileEvaluator, output_rows
from widemargin.core.arrays import Array, Matrix, split_rows, to_dense
from widemargin.runtime import simd
from widemargin.runtime.jit import jit, jit_inline
from widemargin.runtime.memory import Scratch
from widemargin.runtime.numba_compat import has_cpu_feature
from widemargin.runtime.thread_pool import run_tasks

_MAX_FEATURES = 2**15  # With more, a squared distance could overflow int32.
_TOLERANCE_STEPS = 255 * 2.0**-22  # The float32 rounding error of a value on a level.
_BATCH_ROWS = 6  # Their sums fill three quarters of the vector registers.
_LANES = simd.PADDING
_STRIP_BYTES = 2**18  # A strip of tiles stays in the L2 cache while the rows stream past it.
_SIGN_BITS = -0x7F7F7F80  # XOR with this subtracts 128 from each byte, as one operand is signed.


class Quantization(NamedTuple):
    """The mapping value = origin + step * level, for a uint8 level."""

    origin: float
    step: float

    def compute_max_error(self, feature_count: int) -> float:
        """Bound the Euclidean distance between an accepted row and its uint8 representation."""
        return _TOLERANCE_STEPS * self.step * feature_count**0.5


class QuantizedRows(NamedTuple):
    """Levels packed four to an int32 word, with each row's sum and sum of squares."""

    words: Array
    sums: Array
    squares: Array


def estimate_quantized_cost(feature_count: int) -> float:
    """Estimate the nanoseconds per value; infinite if the processor or shape is unsupported."""
    if feature_count > _MAX_FEATURES or not has_cpu_feature("avx512vnni"):
        return np.inf
    return 0.5 + 0.0035 * feature_count


def infer_quantization(sample: Array, formula: Formula) -> Quantization | None:
    """Return the quantization that `sample` suggests, if any. A dot product needs a zero origin."""
    if len(np.unique(sample.ravel()[:: sample.size // 1024 + 1])) > 256:
        return None
    levels = np.unique(sample[:: sample.size // 2**16 + 1]).astype(np.float64)
    origin = 0.0 if formula.measure == DOT else min(levels[0], float(sample.min()))
    levels = np.union1d(levels, [origin, sample.max()]) - origin
    if levels[0] < 0 or len(levels) < 2 or not levels[-1] < 256 * np.diff(levels).min():
        return None
    return Quantization(origin, levels[-1] / round(levels[-1] / np.diff(levels).min()))


@jit
def _quantize(X: Array, quantization: Quantization, out: Array, sums: Array, squares: Array) -> int:
    """Write the levels of `X` to `out`. Return the number of values that are not on a level."""
    mismatch_count = 0
    scale = 1 / quantization.step
    for r in range(len(X)):
        values, levels = X[r], out[r]
        total = square = np.int32(0)
        for k in range(len(values)):
            exact = (values[k] - quantization.origin) * scale
            level = np.int32(exact + 0.5 if 0 < exact < 255.4 else 0.0)
            mismatch_count += not abs(exact - level) <= _TOLERANCE_STEPS
            levels[k] = level
            total, square = np.int32(total + level), np.int32(square + level * level)
        sums[r], squares[r] = total, square
    return mismatch_count


def quantize_rows(
    X: Matrix, order: Array, quantization: Quantization, n_threads: int
) -> QuantizedRows | None:
    """Quantize X[order], or return None if any value is not on a level."""
    words = np.zeros((len(order), -(-X.shape[1] // 4)), np.int32)
    sums, squares = np.empty((2, len(order)), np.int32)
    mismatch_counts: list[int] = []

    def quantize_chunk(chunk: slice) -> None:
        if not any(mismatch_counts):
            block = np.ascontiguousarray(to_dense(X[order[chunk]]))
            outputs = words[chunk].view(np.uint8), sums[chunk], squares[chunk]
            mismatch_counts.append(_quantize(block, quantization, *outputs))

    run_tasks(quantize_chunk, split_rows(len(order), X.shape[1]), n_threads)
    return None if any(mismatch_counts) else QuantizedRows(words, sums, squares)


@jit_inline
def _pack_strip(right: QuantizedRows, columns: Array, first: int, last: int, tiles: Array) -> None:
    """Transpose columns[first:last] into `tiles`: one line per word, then one of the squares."""
    line_count = right.words.shape[1]
    for left in range(first, last, _LANES):
        origin = (left - first) * (line_count + 1)
        lane_count = min(last - left, _LANES)
        for top in range(0, line_count, 16):  # One cache line of each row at a time.
            for lane in range(lane_count):
                base = simd.load_scalar(columns, left + lane) * line_count
                for line in range(top, min(top + 16, line_count)):
                    simd.disable_unrolling()
                    word = simd.load_scalar(right.words, base + line) ^ _SIGN_BITS
                    tiles[np.uint64(origin + line * _LANES + lane)] = word
        for lane in range(_LANES):  # Unused lanes repeat the first row, to keep values finite.
            if lane >= lane_count:
                for line in range(line_count):
                    tiles[origin + line * _LANES + lane] = tiles[origin + line * _LANES]
            column = columns[left + lane if lane < lane_count else left]
            tiles[origin + line_count * _LANES + lane] = right.squares[column]


@jit_inline
def _pack_batch(left: QuantizedRows, rows: Array, top: int, last: int, lines: Array) -> int:
    """List a batch's nonzero lines, each as its tile offset and its words. Return the length."""
    line_count = left.words.shape[1]
    length = 0
    a, b, c = rows[top], rows[min(top + 1, last - 1)], rows[min(top + 2, last - 1)]
    d, e = rows[min(top + 3, last - 1)], rows[min(top + 4, last - 1)]
    f = rows[min(top + 5, last - 1)]
    for line in range(line_count):
        any_bits, index = 0, length + 1
        for row in (a, b, c, d, e, f):
            word = lines[np.uint64(index)] = simd.load_scalar(left.words, row * line_count + line)
            any_bits, index = any_bits | word, index + 1
        lines[np.uint64(length)] = line * _LANES
        length = index if any_bits else length
    return length


@jit_inline
def _multiply_tile(lines: Array, length: int, tiles: Array, origin: int, dots: Array) -> None:
    a = b = c = d = e = f = simd.broadcast_wide(tiles, 0)
    for k in range(0, length, _BATCH_ROWS + 1):
        simd.disable_unrolling()
        line = simd.load(tiles, origin + simd.load_scalar(lines, k), a)
        a = simd.add_byte_products(a, simd.load_scalar(lines, k + 1), line)
        b = simd.add_byte_products(b, simd.load_scalar(lines, k + 2), line)
        c = simd.add_byte_products(c, simd.load_scalar(lines, k + 3), line)
        d = simd.add_byte_products(d, simd.load_scalar(lines, k + 4), line)
        e = simd.add_byte_products(e, simd.load_scalar(lines, k + 5), line)
        f = simd.add_byte_products(f, simd.load_scalar(lines, k + 6), line)
    for r, total in enumerate((a, b, c, d, e, f)):
        simd.store(dots, r * _LANES, total)


@jit
def _evaluate(
    formula: Formula,
    left: QuantizedRows,
    right: QuantizedRows,
    jobs: Array,
    rows: Array,
    columns: Array,
    weights: Array,
    sums: Array,
    starts: Array,
    block: Array,
    tiles: Array,
    lines: Array,
    dots: Array,
    work: Array,
) -> None:
    """Like `fused._evaluate`. `work` holds a batch's measures, followed by the strip's weights."""
    zero = simd.broadcast_wide(dots, 0)
    tile_size = (right.words.shape[1] + 1) * _LANES
    weights_start = _BATCH_ROWS * _LANES
    strip_width = len(work) - weights_start
    for job in range(len(jobs)):
        for first in range(jobs[job, 2], jobs[job, 3], strip_width):
            last, bottom = min(first + strip_width, jobs[job, 3]), jobs[job, 1]
            _pack_strip(right, columns, first, last, tiles)
            if len(sums):
                for c in range(strip_width):
                    work[weights_start + c] = weights[first + c] if first + c < last else 0.0
            for top in range(jobs[job, 0], bottom, _BATCH_ROWS):
                length = _pack_batch(left, rows, top, bottom, lines)
                height = min(bottom - top, _BATCH_ROWS)
                for c in range(0, last - first, _LANES):
                    origin = c // _LANES * tile_size
                    _multiply_tile(lines, length, tiles, origin, dots)
                    for r in range(height):
                        row = simd.load_scalar(rows, top + r)
                        measure = simd.load(dots, r * _LANES, zero) + 128 * left.sums[row]
                        if formula.measure != DOT:
                            squares = simd.load(tiles, origin + tile_size - _LANES, zero)
                            measure = squares + left.squares[row] - measure - measure
                        simd.store(work, r * _LANES, simd.to_float32(measure))
                    batch, column = range(top, top + height), first + c + jobs[job, 4]
                    output_rows(
                        formula, work, batch, work, weights_start + c, sums, starts, block, column
                    )


class QuantizedEvaluator(TileEvaluator):
    """Evaluates a `formula` whose measures are in units of the quantization step."""

    dtype = np.dtype(np.float32)
    job_row_range = (768, 4096)

    def __init__(
        self, formula: Formula, left: QuantizedRows, right: QuantizedRows, scratch: Scratch
    ) -> None:
        self._operands = (formula, left, right)
        self._scratch = scratch
        self._tile_lines = right.words.shape[1] + 1

    def _run(self, *arrays: Array) -> None:
        strip_width = max(_STRIP_BYTES // (4 * self._tile_lines * _LANES), 4) * _LANES
        _evaluate(
            *self._operands,
            *arrays,
            self._scratch.get("tiles", strip_width * self._tile_lines, np.int32),
            self._scratch.get("lines", (_BATCH_ROWS + 1) * self._tile_lines, np.int32),
            self._scratch.get("dots", _BATCH_ROWS * _LANES, np.int32),
            self._scratch.get("measures", _BATCH_ROWS * _LANES + strip_width, self.dtype),
        )
