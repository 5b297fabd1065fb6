"""The size limits above which a file is rejected. docs/files.md lists them."""

from pathlib import Path

from widemargin.io.dataset import FileError

MAX_FILE_BYTES = 2**32  # After decompression, for a file that is read whole.
MAX_ROW_BYTES = 2**26
MAX_CELLS = 2**29  # The row count times the dense column count.
MAX_SHEET_CELLS = 2**26  # Each cell becomes a Python object.
MAX_DENSE_COLUMNS = 200_000
MAX_ATTRIBUTES = 5_000_000  # Declared in an ARFF header.
MAX_SPARSE_COLUMNS = 2**26  # The widest of the LIBSVM data sets has 55 million.
# Deflate can reach 1,030 to 1. A table that is 99% zeros reaches about 100 to 1.
MAX_EXPANSION = 400
EXPANSION_ALLOWANCE_BYTES = 2**26  # Any file may expand to this size, whatever the ratio.


def check_count(path: Path, count: int, limit: int, unit: str, line: int | None = None) -> None:
    if count > limit:
        raise FileError(path, f"it has {count:,} {unit}, and the limit is {limit:,}", line)


def check_expansion(path: Path, compressed_size: int, expanded_size: int) -> None:
    if expanded_size > max(EXPANSION_ALLOWANCE_BYTES, MAX_EXPANSION * compressed_size):
        problem = f"it expands more than {MAX_EXPANSION} times, which is the limit"
        raise FileError(path, f"{problem}; if it is genuine, save it without compression")
