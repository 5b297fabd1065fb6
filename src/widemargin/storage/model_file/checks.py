"""Validation of the values in a model file, and the errors that it raises."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from widemargin.core.arrays import Array
from widemargin.core.writing import AnyPath
from widemargin.io.dataset import FileError

# What zipfile, json, NumPy and the records' constructors raise for invalid contents.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
_CLASSES_BY_HINT: dict[Any, Any] = {
    bool: (bool, np.bool_),
    int: Integral,
    float: Real,
    Array: np.ndarray,
}


class UnsupportedFileError(ValueError):
    """A file that is not corrupt, but is too large, too new or no model file."""


@contextmanager
def convert_to_file_error(path: AnyPath) -> Iterator[None]:
    """Re-raise the errors of parsing a model file as a FileError that names `path`."""
    try:
        yield
    except UnsupportedFileError as error:
        raise FileError(os.fspath(path), str(error)) from None
    except _CORRUPTION_ERRORS as error:
        message = f"this model file is corrupt ({error!s:.200}); copy it again or retrain"
        raise FileError(os.fspath(path), message) from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_array(name: str, array: Any, dtype_kinds: str, *shape: int) -> None:
    """Check the shape, that `dtype.kind` is among `dtype_kinds`, and that floats are finite."""
    has_valid_type = isinstance(array, np.ndarray) and array.dtype.kind in dtype_kinds
    require(has_valid_type, f"{name} has the wrong type")
    require(array.shape == shape, f"{name} has shape {array.shape}, expected {shape}")
    require(array.dtype.kind != "f" or np.isfinite(array).all(), f"{name} is not finite")


def check_indices(name: str, indices: Array, stop: int) -> None:
    """Check that `indices` is a vector of integers in `range(stop)`."""
    check_array(name, indices, "iu", np.size(indices))
    is_in_range = not len(indices) or 0 <= indices.min() <= indices.max() < stop
    require(is_in_range, f"{name} has an index out of range")


def check_known(category: str, names: Iterable[str], known_names: Iterable[str]) -> None:
    if unknown := set(names).difference(known_names):
        raise UnsupportedFileError(
            f"this model holds the unknown {category} {min(unknown)!r:.60}; if a newer widemargin "
            "wrote it, upgrade"
        )


def check_fields(name: str, values: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    """Check that `values` has exactly the keys of `hints`, each with a value of that type."""
    check_known("field", values, hints)
    for key, hint in hints.items():
        require(key in values, f"{name} lacks its {key}")
        require(_has_type(values[key], hint), f"{name}'s {key} has the wrong type")


def _has_type(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Union:
        return any(_has_type(value, argument) for argument in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin not in (tuple, list):
        return hint is Any or isinstance(value, _CLASSES_BY_HINT.get(hint, origin or hint))
    if not isinstance(value, origin):
        return False
    if origin is tuple and arguments[-1] is not ...:
        return len(value) == len(arguments) and all(map(_has_type, value, arguments, strict=True))
    # Sequences of strings can have millions of items, so they avoid a call for each item.
    if all(type(item) is str for item in value):
        value = value[:1] if arguments[0] is str else set(value)
    return all(_has_type(item, arguments[0]) for item in value)
