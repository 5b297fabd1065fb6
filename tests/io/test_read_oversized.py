"""Oversized files and decompression bombs are rejected in bounded memory and time."""

import bz2
import gzip
import lzma
import struct
import zipfile
import zlib

import numpy as np
import pyarrow as pa
import xlsxwriter
from isolation import linux_only, run_script
from pyarrow import parquet

pytestmark = linux_only


def add_zip_bomb(path, name, stated_size):
    """Add a member that expands to 3 GB of spaces, by repeating one compressed megabyte."""
    compressor = zlib.compressobj(wbits=-15)
    block = compressor.compress(b" " * 2**20) + compressor.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, block * 3000 + compressor.flush())
        member = archive.getinfo(name)
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, stated_size


def write_oversized_files(directory):
    """Write the files, and return the expected error message for each name."""
    rows = b"1,2\n" * 2**20
    contents = {
        "rows.gz": gzip.compress(rows) * 2000,
        "rows.bz2": bz2.compress(b"0" * 2**22) * 2000,
        "rows.xz": lzma.compress(rows, preset=0) * 2000,
        "index.svm": b"1 1:1\n0 4000000000:1\n",
        "index.arff": b"@relation r\n@attribute x real\n@data\n{4000000000 1}\n",
        "many.idx": struct.pack(">4I", 0x803, 2**32 - 1, 28, 28) + bytes(784),
        "short.idx": struct.pack(">4I", 0x803, 5_000_000, 28, 28) + bytes(784),
    }
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    with open(directory / "large.csv", "wb") as file:  # A sparse file, which uses little disk.
        file.write(rows * 2)
        file.truncate(2**36)
    for name, size in {"true.xlsx": 3000 * 2**20, "false.xlsx": 1000}.items():
        with xlsxwriter.Workbook(directory / name) as book:
            book.add_worksheet().write("A1", 1)
        add_zip_bomb(directory / name, "xl/worksheets/sheet2.xml", size)
    long_strings = pa.DictionaryArray.from_arrays(np.zeros(100_000, "i4"), ["x" * 10**6])
    parquet.write_table(
        pa.table({"x": long_strings}), directory / "text.parquet", store_schema=False
    )
    add_zip_bomb(directory / "model.wm", "widemargin.json", 1000)
    return {
        **dict.fromkeys(["rows.gz", "rows.bz2", "rows.xz", "true.xlsx", "text.parquet"], "expands"),
        "index.svm": "line 2: an index is past the limit",
        "index.arff": "line 4: the indices of a sparse row",
        "many.idx": "by its header, and the limit",
        "short.idx": "promises 3,920,000,000 bytes",
        "large.csv": "68,719,476,736 bytes, and the limit",
        "false.xlsx": "corrupt",
        "model.wm": "could expand to any size",
    }


SCRIPT = """
import json, resource, sys, psutil
from widemargin import FileError, load, read
from pyarrow import parquet
import python_calamine
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_DATA, (process.memory_info().data + 2**31,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 20,) * 2)
results = {}
for name in sys.argv[1:]:
    try:
        (load if name.endswith(".wm") else read)(name)
    except FileError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


def test_oversized_files_are_rejected_under_resource_limits(tmp_path):
    expected = write_oversized_files(tmp_path)
    results = run_script(SCRIPT, *expected, directory=tmp_path)
    for name, message in expected.items():
        assert message in results[name]
