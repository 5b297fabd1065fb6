"""Reject an output path whose suffix names a format other than the one that is written."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from widemargin.core.writing import AnyPath

OutputFormat = Literal["csv", "model", "onnx"]

# For each format: its description, and its suffixes with the usual one first.
_OUTPUT_FORMATS: dict[OutputFormat, tuple[str, tuple[str, ...]]] = {
    "csv": ("CSV", ("csv", "tsv", "tab", "txt")),
    "model": ("a widemargin model file", ("wm", "model", "zip")),
    "onnx": ("ONNX", ("onnx", "pb")),
}
_OTHER_SUFFIXES = (
    "arff arrow avro db feather h5 hdf5 idx libsvm mat npy npz ods orc parq parquet pq rdata rds "
    "sav sqlite svm svmlight ubyte xls xlsb xlsm xlsx "  # Data.
    "cbm ckpt dill gguf joblib keras mlmodel mlpackage ort pfa pickle pkl pmml pt pth safetensors "
    "skops tflite ubj "  # Models.
    "c cpp doc docx htm html ipynb java js json jsonl md ndjson pdf py sql toml xml yaml yml "
    "gif jpeg jpg png svg "  # Documents, source code and images.
    "7z bz2 gz lz4 rar tar tgz xz zst"  # Archives.
)
_KNOWN_SUFFIXES = frozenset(_OTHER_SUFFIXES.split()).union(
    *(suffixes for _, suffixes in _OUTPUT_FORMATS.values())
)


def check_output_suffix(path: AnyPath, output_format: OutputFormat) -> None:
    """Raise ValueError for another format's suffix. An unknown suffix, or none, is accepted."""
    description, accepted = _OUTPUT_FORMATS[output_format]
    name = Path(path).name.lower()
    suffix = "-ubyte" if name.endswith("-ubyte") else Path(name).suffix  # MNIST's IDX files.
    if suffix[1:] in _KNOWN_SUFFIXES and suffix[1:] not in accepted:
        raise ValueError(
            f"{path}: it ends in {suffix}, but the output is {description}; "
            f"use a name that ends in .{accepted[0]}"
        )
