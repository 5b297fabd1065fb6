"""Lists of row indices on the device, whose lengths need no synchronization with the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from widemargin.backends.gpu.device import Device
from widemargin.core.arrays import Array, Ragged, get_segment_sizes


class DeviceLists(NamedTuple):
    """List p is values[starts[p] : starts[p] + counts[p]]. All tensors are int64.

    The host knows each list's capacity, from `offsets`, and sizes its launches by that. Entries
    between the count and the capacity are valid row indices, and their weights are zero.
    """

    values: Tensor
    starts: Tensor
    counts: Tensor
    offsets: Array
    host_copy: Ragged | None = None

    @classmethod
    def upload(cls, gpu: Device, lists: Ragged) -> DeviceLists:
        arrays = lists.values, lists.offsets[:-1], get_segment_sizes(lists.offsets)
        values, starts, counts = gpu.upload(*(np.asarray(array, np.int64) for array in arrays))
        return cls(values, starts, counts, lists.offsets, lists)

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.values, self.starts, self.counts

    @property
    def capacities(self) -> Array:
        return get_segment_sizes(self.offsets)

    def slice_lists(self, lists: slice) -> DeviceLists:
        offsets = self.offsets[lists.start : lists.stop + 1]
        return DeviceLists(self.values, self.starts[lists], self.counts[lists], offsets)

    def split_padded(self) -> list[Tensor]:
        """Return each list up to its capacity, without a transfer."""
        return list(self.values[self.offsets[0] : self.offsets[-1]].split(self.capacities.tolist()))

    def split_on_host(self, gpu: Device) -> list[Array]:
        """Return each list up to its count, in host memory."""
        if self.host_copy is None:
            values, counts = gpu.download_all(self.values, self.counts)
        else:
            values, counts = self.host_copy.values, self.capacities
        return [values[start:][:count] for start, count in zip(self.offsets, counts, strict=False)]
