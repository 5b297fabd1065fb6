"""The container of a model file: a ZIP of one JSON document and the bytes of its arrays.

No member is compressed, so reading a file takes memory in proportion to its size on disk.
"""

import json
import math
import os
import re
import sys
import zipfile
from typing import IO, Any

import numpy as np

from widemargin import __version__
from widemargin.core.arrays import Array, split_rows
from widemargin.core.writing import AnyPath, write_atomically
from widemargin.storage.model_file.checks import UnsupportedFileError, require

FORMAT_VERSION = 2
MAX_DOCUMENT_BYTES = 2**27
MAX_ARRAY_BYTES = 2**33
_DOCUMENT_MEMBER = "widemargin.json"
_ARRAYS_MEMBER = "arrays.bin"
_FIRST_MEMBER_NAME_OFFSET = 30
_READ_CHUNK_BYTES = 2**20
_DTYPE_PATTERN = re.compile(r"\|[biu]1|<[iuf][248]|<U[1-9]\d*|\|S[1-9]\d*|<[Mm]8\[\w+\]")


def write_archive(path: AnyPath, model: Any, arrays: list[Array]) -> None:
    """Write the JSON value `model` and its `arrays`. Equal arguments give identical bytes."""
    arrays = [np.asarray(array, array.dtype.newbyteorder("<"), order="C") for array in arrays]
    for array in arrays:
        is_supported = _DTYPE_PATTERN.fullmatch(array.dtype.str)
        require(is_supported, f"arrays of {array.dtype} cannot be saved")
    document = {
        "version": FORMAT_VERSION,
        "written_by": f"widemargin {__version__}",
        "arrays": [{"dtype": array.dtype.str, "shape": array.shape} for array in arrays],
        "model": model,
    }
    text = json.dumps(document, allow_nan=False)
    arrays_member = zipfile.ZipInfo(_ARRAYS_MEMBER)
    arrays_member.file_size = sum(array.nbytes for array in arrays)
    _check_size("names and settings", len(text), MAX_DOCUMENT_BYTES)
    _check_size("arrays", arrays_member.file_size, MAX_ARRAY_BYTES)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_DOCUMENT_MEMBER), text)
        with archive.open(arrays_member, "w") as stream:
            for array in arrays:
                stream.write(array.reshape(-1).view(np.uint8).data)


def read_archive(path: AnyPath) -> tuple[Any, list[Array]]:
    """Return the model's JSON value and its arrays. Each size is checked before allocation."""
    with open(path, "rb") as file:
        header = file.read(_FIRST_MEMBER_NAME_OFFSET + len(_DOCUMENT_MEMBER))
        if not header.endswith(_DOCUMENT_MEMBER.encode()):
            raise UnsupportedFileError(
                "this is not a widemargin model file, or its header is corrupt; model files "
                "come from `widemargin train` or `widemargin.save`"
            )
        require(zipfile.is_zipfile(file), "it is truncated")
        file_size = file.seek(0, os.SEEK_END)
        with zipfile.ZipFile(file) as archive:
            member = _get_member(archive, _DOCUMENT_MEMBER, file_size)
            _check_size("names and settings", member.file_size, MAX_DOCUMENT_BYTES)
            document = json.loads(archive.read(member))
            _check_version(document["version"])

            member = _get_member(archive, _ARRAYS_MEMBER, file_size)
            _check_size("arrays", member.file_size, MAX_ARRAY_BYTES)
            headers = [_parse_array_header(entry) for entry in document["arrays"]]
            declared_size = sum(dtype.itemsize * math.prod(shape) for dtype, shape in headers)
            require(
                declared_size == member.file_size,
                f"it declares {declared_size:,} bytes of arrays but holds {member.file_size:,}",
            )
            with archive.open(member) as stream:
                return document["model"], [_read_array(stream, *header) for header in headers]


def _check_size(contents: str, byte_count: int, max_bytes: int) -> None:
    if byte_count > max_bytes:
        raise UnsupportedFileError(
            f"the model is too large: {byte_count / 2**20:,.0f} MiB of {contents}, and the limit "
            f"for a model file is {max_bytes / 2**20:,.0f} MiB"
        )


def _check_version(version: Any) -> None:
    require(type(version) is int and version >= 1, "it has no valid format version")
    if version > FORMAT_VERSION:
        raise UnsupportedFileError(
            f"this model file has format version {version}, which is newer than widemargin "
            f"{__version__} reads (up to {FORMAT_VERSION}); upgrade widemargin"
        )


def _get_member(archive: zipfile.ZipFile, name: str, file_size: int) -> zipfile.ZipInfo:
    member = archive.getinfo(name)
    require(
        member.compress_type == zipfile.ZIP_STORED,
        f"{name} is compressed, and could expand to any size; widemargin never compresses it",
    )
    require(
        member.file_size == member.compress_size
        and 0 <= member.header_offset <= file_size - member.file_size,
        f"{name} claims to be larger than the file",
    )
    return member


def _parse_array_header(header: dict[str, Any]) -> tuple[np.dtype, list[int]]:
    require(set(header) == {"dtype", "shape"}, "an array has an invalid header")
    dtype, shape = header["dtype"], header["shape"]
    require(_DTYPE_PATTERN.fullmatch(dtype), f"an array has the unknown type {dtype!r}")
    is_valid = len(shape) <= 2 and all(type(size) is int and size >= 0 for size in shape)
    require(is_valid, "an array has an invalid shape")
    return np.dtype(dtype), shape


def _read_array(stream: IO[bytes], dtype: np.dtype, shape: list[int]) -> Array:
    array = np.empty(shape, dtype)
    buffer = array.reshape(-1).view(np.uint8)
    # zipfile copies the result of each read, so one large read would double the memory.
    for chunk in split_rows(len(buffer), 1, _READ_CHUNK_BYTES):
        buffer.data[chunk] = stream.read(chunk.stop - chunk.start)
    if dtype.kind == "U":
        require(buffer.view("<u4").max(initial=0) <= sys.maxunicode, "an array holds invalid text")
    return array.astype(dtype.newbyteorder("="), copy=False)
