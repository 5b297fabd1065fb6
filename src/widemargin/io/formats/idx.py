"""The reader of MNIST's IDX format: two zero bytes, type, rank, big-endian sizes, then values."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from widemargin.core.arrays import Array
from widemargin.io import limits
from widemargin.io.chunks import Chunk, to_arrow_column
from widemargin.io.dataset import LABEL_COLUMN, FileError, Layout
from widemargin.io.source import Source

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_idx(head: bytes) -> bool:
    return len(head) > 3 and head[:2] == b"\0\0" and head[2] in _DTYPES and head[3] > 0


def _parse_shape(source: Source) -> tuple[int, ...]:
    head = source.head
    if not is_idx(head):
        raise FileError(source.path, "it is not an IDX file")
    shape = tuple(int.from_bytes(head[k : k + 4]) for k in range(4, 4 + 4 * head[3], 4))
    if not all(shape):
        raise FileError(source.path, "its header promises no values; it is cut off or corrupt")
    return shape


def _iter_row_batches(source: Source) -> Iterator[Array]:
    """Yield batches of flattened items. Allocation follows the bytes read, not the header."""
    path = source.path
    n_rows, *item_shape = _parse_shape(source)
    dtype = np.dtype(_DTYPES[source.head[2]])
    width = math.prod(item_shape)
    row_bytes = width * dtype.itemsize
    header_bytes = 8 + 4 * len(item_shape)
    limits.check_count(path, row_bytes, limits.MAX_ROW_BYTES, "bytes in one image, by its header")
    if not source.is_streamed:
        limits.check_count(path, n_rows * row_bytes, limits.MAX_FILE_BYTES, "bytes, by its header")
    buffer = b""
    size = 0
    for data in source.iter_bytes():
        buffer += data[header_bytes:]
        size += len(data) - header_bytes
        header_bytes = 0
        if size > n_rows * row_bytes:
            break
        if count := len(buffer) // row_bytes:
            values = np.frombuffer(buffer, dtype, count * width).reshape(count, width)
            yield values.astype(dtype.newbyteorder("="))
            buffer = buffer[count * row_bytes :]
    if size != n_rows * row_bytes:
        actual = f"{max(size, 0):,}" if size < n_rows * row_bytes else "more"
        problem = f"its header promises {n_rows * row_bytes:,} bytes of values but it has {actual}"
        raise FileError(path, f"{problem}; it is cut off or corrupt")


def _find_labels_file(path: Path) -> Path | None:
    def normalize_name(name: str) -> str:
        return re.sub(r"[-._]|idx\d|(gz|bz2|xz|zst)$", "", name.lower())

    expected_name = normalize_name(path.name).replace("images", "labels")
    siblings = sorted(path.parent.iterdir()) if expected_name != normalize_name(path.name) else []
    return next((file for file in siblings if normalize_name(file.name) == expected_name), None)


def read_idx(source: Source, labels_path: Path | None) -> Iterator[Chunk]:
    path = source.path
    n_images, *item_shape = _parse_shape(source)
    if not item_shape:
        raise FileError(path, "it holds labels alone; give the images file")
    if not labels_path and (labels_path := _find_labels_file(path)):
        source.notes.append(f"The labels for {path.name} are from {labels_path.name}.")
    labels = np.concatenate(list(_iter_row_batches(Source(labels_path)))) if labels_path else None
    if labels_path and labels is not None and labels.shape != (n_images, 1):
        raise FileError(labels_path, f"it holds {labels.size:,} labels for {n_images:,} images")
    layout = Layout("images", base=1, width=math.prod(item_shape), image_shape=tuple(item_shape))
    offset = 0
    for images in _iter_row_batches(source):
        columns = (
            [] if labels is None else [to_arrow_column(labels[offset : offset + len(images), 0])]
        )
        yield Chunk([LABEL_COLUMN] if columns else [], columns, len(images), layout, matrix=images)
        offset += len(images)
