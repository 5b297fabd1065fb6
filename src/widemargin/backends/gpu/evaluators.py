"""Evaluators of kernel values on the GPU. Call their methods inside `Device.activate`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from widemargin.backends.common.formulas import DIFFERENCES, EXP2
from widemargin.backends.gpu import tiles
from widemargin.backends.gpu.device import ALIGNMENT, Device
from widemargin.backends.gpu.lists import DeviceLists
from widemargin.backends.protocols import ValueBounds
from widemargin.core.arrays import Array, Ragged, round_up, split_rows

_MIN_PROGRAM_COUNT = 2048  # A few for each multiprocessor of a large GPU.
_MIN_TILES_PER_SPLIT = 4


class TileShape(NamedTuple):
    HEIGHT: int
    WIDTH: int
    num_warps: int
    num_stages: int


# The largest tiles that do not spill registers. An elementwise tile has few rows, because each
# thread loads the entry of every row.
_SPLIT_FLOAT16_TILE = TileShape(64, 64, 4, 2)
_FLOAT64_TILE = TileShape(32, 64, 4, 2)
_ELEMENTWISE_TILE = TileShape(16, 128, 4, 1)


class BlockLayout(NamedTuple):
    """The start and the row width of each problem's block in one buffer."""

    starts: Array
    widths: Array
    device_starts: Tensor
    device_widths: Tensor

    def slice_blocks(self, blocks: slice) -> BlockLayout:
        return BlockLayout(*(column[blocks] for column in self))


class ErrorModel(NamedTuple):
    """Rounding error factors per row: see `Kernel.magnitudes` and `Kernel.bounds`."""

    magnitudes: Array
    get_bounds: Callable[[], ValueBounds]


class Evaluator(ABC):
    """Kernel values between two sets of rows, the sources and the targets."""

    gpu: Device
    dtype: torch.dtype
    cost_ns: float  # The estimated time per kernel value.
    errors: ErrorModel  # Of the targets.
    is_thread_safe = True

    @abstractmethod
    def fill(
        self, sources: DeviceLists, targets: DeviceLists | None, out: Tensor, layout: BlockLayout
    ) -> None:
        """Write K[sources, targets] to `out` for each pair of lists. None means `sources`."""

    @abstractmethod
    def multiply(self, targets: DeviceLists, sources: DeviceLists, weights: Tensor) -> Tensor:
        """Return K[targets, sources] @ weights per pair of lists. `targets` must be unpadded."""

    def multiply_from_host(self, targets: Ragged, sources: Ragged, weights: Array) -> Array:
        target_lists = DeviceLists.upload(self.gpu, targets)
        source_lists = DeviceLists.upload(self.gpu, sources)
        (device_weights,) = self.gpu.upload(np.asarray(weights, np.float64))
        return self.gpu.download(self.multiply(target_lists, source_lists, device_weights))

    def compute_block(self, sources: Array | Tensor, targets: Array | None = None) -> Tensor:
        """Return K[sources, targets], with uninitialized padding after each row."""
        width = round_up(len(sources if targets is None else targets), ALIGNMENT)
        out = self.gpu.empty(len(sources), width, dtype=self.dtype)
        start, widths = np.zeros(1, np.int64), np.array([width])
        layout = BlockLayout(start, widths, *self.gpu.upload(start, widths))
        target_list = None if targets is None else self._create_list(targets)
        self.fill(self._create_list(sources), target_list, out.view(-1), layout)
        return out

    def _create_list(self, rows: Array | Tensor) -> DeviceLists:
        if isinstance(rows, np.ndarray):
            return DeviceLists.upload(self.gpu, Ragged.from_single(rows))
        offsets = np.array([0, len(rows)])
        starts, counts = self.gpu.upload(offsets[:1], offsets[1:])
        return DeviceLists(rows, starts, counts, offsets)


class TileOperands(NamedTuple):
    """The arguments that both kernels in `tiles` pass to a tile."""

    source_data: Tensor
    target_data: Tensor
    source_norms: Tensor
    target_norms: Tensor
    parameters: Tensor
    depth: int
    stride: int


class TiledEvaluator(Evaluator):
    """Evaluates all lists of a batch in one launch."""

    def __init__(
        self, gpu: Device, operands: TileOperands, measure: int, outer: int, errors: ErrorModel
    ) -> None:
        self.gpu, self._operands, self.errors = gpu, operands, errors
        self.dtype = operands.source_norms.dtype
        operations_per_column = 2 if measure >= DIFFERENCES else 1
        self.cost_ns = (2 + 0.08 * operands.depth * operations_per_column) / 1000
        if measure == tiles.STORED or measure >= DIFFERENCES:
            self._shape = _ELEMENTWISE_TILE
        else:
            self._shape = _FLOAT64_TILE if self.dtype == torch.float64 else _SPLIT_FLOAT16_TILE
        self._constants = {"MEASURE": measure, "OUTER": outer, **self._shape._asdict()}

    @classmethod
    def from_matrix(cls, gpu: Device, values: Tensor, errors: ErrorModel) -> Evaluator:
        """Create an evaluator that reads its values from the matrix `values`."""
        operands = TileOperands(values, values, values, values, values, 0, values.shape[1])
        return cls(gpu, operands, tiles.STORED, EXP2, errors)

    def _count_tiles(self, sources: DeviceLists, targets: DeviceLists) -> tuple[int, int]:
        """Return the maximum numbers of tile rows and tile columns over the problems."""
        return (
            math.ceil(sources.capacities.max() / self._shape.HEIGHT),
            math.ceil(targets.capacities.max() / self._shape.WIDTH),
        )

    def fill(
        self, sources: DeviceLists, targets: DeviceLists | None, out: Tensor, layout: BlockLayout
    ) -> None:
        is_symmetric = targets is None
        targets = targets or sources
        tile_row_count, tile_column_count = self._count_tiles(sources, targets)
        self.gpu.launch(
            tiles.fill_blocks, len(layout.starts) * tile_row_count * tile_column_count,
            *sources.tensors, *targets.tensors, out, layout.device_starts, layout.device_widths,
            tile_row_count, tile_column_count, int(is_symmetric),
            *self._operands, **self._constants,
        )  # fmt: skip

    def multiply(self, targets: DeviceLists, sources: DeviceLists, weights: Tensor) -> Tensor:
        tile_row_count, tile_column_count = self._count_tiles(sources, targets)
        target_count = int(targets.offsets[-1])
        updated_count = int(targets.capacities[sources.capacities > 0].sum())
        if updated_count == 0:
            return self.gpu.zeros(target_count)
        # With few targets, the sources are split among programs too, to keep the GPU occupied.
        target_tile_count = max(updated_count, target_count // 8) / self._shape.WIDTH
        split_count = math.ceil(
            min(_MIN_PROGRAM_COUNT / target_tile_count, tile_row_count / _MIN_TILES_PER_SPLIT)
        )
        out = self.gpu.empty(split_count, target_count)
        self.gpu.launch(
            tiles.accumulate_products, len(targets.capacities) * split_count * tile_column_count,
            *sources.tensors, *targets.tensors, weights, out,
            split_count, tile_column_count, target_count, *self._operands, **self._constants,
        )  # fmt: skip
        return out.sum(0) if split_count > 1 else out[0]


class BlockEvaluator(Evaluator):
    """Calls `compute(sources, targets)` for float64 blocks of at most `max_shape`.

    The arguments are index tensors or, if `runs_on_host`, NumPy arrays.
    """

    dtype = torch.float64

    def __init__(
        self,
        gpu: Device,
        compute: Callable[[Any, Any], Tensor],
        max_shape: tuple[int, int],
        errors: ErrorModel,
        cost_ns: float,
        *,
        runs_on_host: bool,
    ) -> None:
        self.gpu, self.errors, self.cost_ns = gpu, errors, cost_ns
        self._compute, self._max_shape, self._runs_on_host = compute, max_shape, runs_on_host

    def _split_lists(self, lists: DeviceLists) -> list[Any]:
        return lists.split_on_host(self.gpu) if self._runs_on_host else lists.split_padded()

    def _list_chunks(self, source_count: int, target_count: int) -> list[tuple[slice, slice]]:
        height, width = self._max_shape
        return list(
            product(split_rows(source_count, 1, height), split_rows(target_count, 1, width))
        )

    def fill(
        self, sources: DeviceLists, targets: DeviceLists | None, out: Tensor, layout: BlockLayout
    ) -> None:
        source_lists = self._split_lists(sources)
        target_lists = source_lists if targets is None else self._split_lists(targets)
        for rows, columns, start, width in zip(
            source_lists, target_lists, layout.starts.tolist(), layout.widths.tolist(), strict=True
        ):
            block = out[start : start + len(rows) * width].view(len(rows), width)
            for row_span, column_span in self._list_chunks(len(rows), len(columns)):
                if targets is None:  # Compute the lower triangle and mirror it.
                    column_span = slice(column_span.start, min(column_span.stop, row_span.stop))
                if column_span.start < column_span.stop:
                    values = self._compute(rows[row_span], columns[column_span])
                    if targets is None:
                        block[column_span, row_span] = values.T
                    block[row_span, column_span] = values

    def multiply(self, targets: DeviceLists, sources: DeviceLists, weights: Tensor) -> Tensor:
        out = self.gpu.zeros(int(targets.offsets[-1]))
        pairs = zip(self._split_lists(sources), self._split_lists(targets), strict=True)
        for problem, (rows, columns) in enumerate(pairs):
            list_weights = weights[int(sources.offsets[problem]) :]
            sums = out[int(targets.offsets[problem]) :]
            for row_span, column_span in self._list_chunks(len(rows), len(columns)):
                sums[column_span].add_(
                    list_weights[row_span] @ self._compute(rows[row_span], columns[column_span])
                )
        return out
