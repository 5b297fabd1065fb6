"""Reinsert all-empty rows, so that predictions line up with the rows of the input file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from widemargin.io.chunks import Chunk


def _insert_empty_rows(chunk: Chunk, empty_lines: Sequence[int]) -> Chunk:
    if not empty_lines or chunk.lines is None:
        return chunk
    lines = np.append(chunk.lines, empty_lines)
    order = np.argsort(lines)
    indices = pa.array(order, mask=order >= chunk.n_rows)
    columns = [column.take(indices).fill_null("") for column in chunk.columns]
    return replace(chunk, columns=columns, n_rows=len(lines), lines=lines[order], empty_lines=())


def restore_empty_rows(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks with the rows of their `empty_lines` reinserted.

    Two or more empty rows after the last data row are a spreadsheet's padding and are omitted.
    """
    pending: list[int] = []
    chunk = None
    has_data = False
    for chunk in chunks:
        pending += chunk.empty_lines
        if chunk.n_rows and chunk.lines is not None:
            count = int(np.searchsorted(pending, chunk.lines[-1]))
            yield _insert_empty_rows(chunk, pending[:count])
            pending = pending[count:]
            has_data = True
        else:
            yield chunk
    if chunk is not None and (len(pending) == 1 or (pending and not has_data)):
        columns = [column[:0] for column in chunk.columns]
        no_rows = replace(chunk, columns=columns, n_rows=0, lines=np.empty(0, np.int64))
        yield _insert_empty_rows(no_rows, pending)
