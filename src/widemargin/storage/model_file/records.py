"""Convert Python values to and from JSON plus a list of arrays. Only listed classes are built."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from widemargin.core.arrays import Array
from widemargin.storage.model_file.checks import check_fields, check_known

type FieldValues = Mapping[str, Any]

_DOWNCAST_SAMPLE_ROWS = 16


class Field[T](NamedTuple):
    """A field of a record: its type, and the function that reads its value from an object.

    A field that a later format version adds has a `default`: the value that older files imply.
    """

    hint: Any
    get: Callable[[T], Any]
    default: Any = ...


class RecordType[T](NamedTuple):
    """How instances of `cls` are stored.

    `name` and the keys of `fields` are the file format, and none is ever removed. They are
    independent of the names of `cls` and its attributes.

    `build` creates an instance from the values by key. By default, the values are passed to `cls`
    positionally, in the order of `fields`. `check` then validates the instance.
    """

    name: str
    cls: type[T]
    fields: Mapping[str, Field[T]]
    check: Callable[[T], None] | None = None
    build: Callable[[FieldValues], T] | None = None

    def create_instance(self, values: FieldValues) -> T:
        defaults = {key: f.default for key, f in self.fields.items() if f.default is not ...}
        values = {**defaults, **values}
        check_fields(self.name, values, {key: field.hint for key, field in self.fields.items()})
        instance = self.build(values) if self.build else self.cls(*map(values.get, self.fields))
        if self.check:
            self.check(instance)
        return instance


def downcast_losslessly(array: Array) -> Array:
    """Return `array` as float32 if that changes no value, as with images, and otherwise itself."""
    for rows in array[:_DOWNCAST_SAMPLE_ROWS], array:  # The sample rejects most arrays cheaply.
        with np.errstate(over="ignore"):
            downcast = rows.astype(np.float32)
        if not np.array_equal(downcast, rows):
            return array
    return downcast


def serialize(model: object, record_types: Iterable[RecordType[Any]]) -> tuple[Any, list[Array]]:
    """Return `model` as a JSON value, and the arrays to which that value refers by index."""
    types_by_class = {record_type.cls: record_type for record_type in record_types}
    arrays: list[Array] = []

    def encode(value: Any, name: str) -> Any:
        if isinstance(value, np.generic) and not isinstance(value, str):
            return {"scalar": encode(np.asarray(value), name)}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, str | int | float):
            return value
        if type(value) is tuple:
            return [item if type(item) is str else encode(item, name) for item in value]
        if isinstance(value, list | range):
            return {"list": encode(tuple(value), name)}
        if isinstance(value, dict):
            return {"dict": encode(tuple(value.items()), name)}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "OT":
                return {"objects": encode(tuple(value), name)}
            arrays.append(value)
            return {"array": len(arrays) - 1}
        if record_type := types_by_class.get(type(value)):
            fields = {key: encode(f.get(value), key) for key, f in record_type.fields.items()}
            return {"kind": record_type.name, "fields": fields}
        # An Optax optimizer is a named tuple of functions.
        if callable(value) or (isinstance(value, tuple) and any(map(callable, value))):
            raise ValueError(
                f"its {name} is a Python callable, and a model file holds no code; "
                f"choose a built-in {name} by name"
            )
        raise ValueError(f"its {name} holds a {type(value).__name__}, which cannot be stored")

    return encode(model, "model"), arrays


def deserialize(document: Any, arrays: list[Array], record_types: Iterable[RecordType[Any]]) -> Any:
    """Invert `serialize`, validating every record."""
    types_by_name = {record_type.name: record_type for record_type in record_types}
    # Each array may be referenced once, so that a small file cannot expand into a large model.
    unused_arrays = dict(enumerate(arrays))

    def decode(value: Any) -> Any:
        match value:
            case list():
                return tuple([item if type(item) is str else decode(item) for item in value])
            case None | str() | int() | float():
                return value
            case {"float": "inf" | "-inf" | "nan" as text}:
                return float(text)
            case {"list": list(items)}:
                return list(decode(items))
            case {"dict": list(pairs)}:
                return dict(decode(pairs))
            case {"objects": list(items)}:
                return np.fromiter(decode(items), object, len(items))
            case {"array": int(index)} if index in unused_arrays:
                return unused_arrays.pop(index)
            case {"scalar": {"array": _} as array}:
                return decode(array)[()]
            case {"kind": str(name), "fields": dict(fields)}:
                check_known("kind", [name], types_by_name)
                values = {key: decode(item) for key, item in fields.items()}
                return types_by_name[name].create_instance(values)
        raise ValueError(f"{value!r:.60} is not a valid value")

    return decode(document)
