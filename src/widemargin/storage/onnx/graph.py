"""Build ONNX graphs with NumPy-like expressions. Floats are float64 unless cast."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from widemargin import __version__
from widemargin.core.arrays import Array
from widemargin.storage.model_file.records import downcast_losslessly

type Operand = Tensor | ArrayLike  # Anything other than a Tensor becomes a constant.

_MAX_CONSTANT_BYTES = 2**31 - 2**24  # Protocol Buffers' limit of 2 GiB, less space for the nodes.
_MIN_COMPRESSED_SIZE = 256  # Constants with fewer elements are stored as they are.
_MAX_DICTIONARY_SIZE = 2**16
_MAX_CHUNK_ELEMENTS = 2**21  # Of the largest intermediate tensor, for one chunk of rows.


def _to_onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _define_operator(op_type: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(tensor: Tensor, other: Operand) -> Tensor:
        operands = (other, tensor) if reflected else (tensor, other)
        return tensor.graph.apply(op_type, *operands)

    return apply


@dataclass(frozen=True, eq=False)
class Tensor:
    """A symbolic tensor. ONNX does not promote types, so all operands must have the same type."""

    graph: Graph
    name: str

    __array_ufunc__ = None  # An ndarray on the left then defers to the reflected operators.
    __add__ = __radd__ = _define_operator("Add")
    __mul__ = __rmul__ = _define_operator("Mul")
    __sub__ = _define_operator("Sub")
    __rsub__ = _define_operator("Sub", reflected=True)
    __truediv__ = _define_operator("Div")
    __rtruediv__ = _define_operator("Div", reflected=True)
    __matmul__ = _define_operator("MatMul")
    __rmatmul__ = _define_operator("MatMul", reflected=True)
    __gt__ = _define_operator("Greater")
    __ge__ = _define_operator("GreaterOrEqual")

    def __neg__(self) -> Tensor:
        return self.apply("Neg")

    def apply(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        return self.graph.apply(op_type, self, *others, **attributes)

    def astype(self, dtype: DTypeLike) -> Tensor:
        return self.apply("Cast", to=_to_onnx_type(dtype))

    def reshape(self, *shape: int) -> Tensor:
        """Reshape the tensor. A size of 0 keeps that axis's size."""
        return self.apply("Reshape", shape)

    def take(self, indices: Operand, axis: int = 1) -> Tensor:
        return self.apply("Gather", indices, axis=axis)

    def select(self, if_true: Operand, if_false: Operand) -> Tensor:
        """Return `np.where(self, if_true, if_false)`."""
        return self.apply("Where", if_true, if_false)

    def look_up(self, table: Mapping[str, int] | Mapping[int, int], default: int) -> Tensor:
        """Return `table.get(element, default)` for each element."""
        keys = list(table)
        keys_attribute = "keys_int64s" if keys and isinstance(keys[0], int) else "keys_strings"
        attributes = {keys_attribute: keys, "values_int64s": list(map(int, table.values()))}
        return self.apply("LabelEncoder", domain="ai.onnx.ml", default_int64=default, **attributes)

    def sum(self, axis: int, *, keepdims: bool = False) -> Tensor:
        return self.apply("ReduceSum", [axis], keepdims=keepdims)

    def slice(self, start: int, stop: Tensor | int, axis: int) -> Tensor:
        return self.apply("Slice", [start], stop if isinstance(stop, Tensor) else [stop], [axis])

    def split(self, sizes: Sequence[int] | Array, axis: int) -> list[Tensor]:
        return self.graph.add_node("Split", len(sizes), self, sizes, axis=axis)


class Graph:
    """An ONNX graph under construction. Its generated names avoid `reserved_names`."""

    def __init__(self, reserved_names: Sequence[str] = ()) -> None:
        self.opsets = {"": 18, "ai.onnx.ml": 3}
        self._names = set(reserved_names)
        self._name_counter = itertools.count()
        self._inputs: list[ValueInfoProto] = []
        self._outputs: list[ValueInfoProto] = []
        self._initializers: list[TensorProto] = []
        self._decompression_nodes: list[NodeProto] = []  # Constant-folded when the model loads.
        self._nodes: list[NodeProto] = []

    def create_name(self, prefix: str) -> str:
        name = prefix
        while name in self._names:
            name = f"{prefix}_{next(self._name_counter)}"
        self._names.add(name)
        return name

    def add_input(self, name: str, dtype: DTypeLike, width: int) -> Tensor:
        self._names.add(name)
        shape = "rows", width
        self._inputs.append(helper.make_tensor_value_info(name, _to_onnx_type(dtype), shape))
        return Tensor(self, name)

    def add_output(self, name: str, tensor: Tensor, dtype: DTypeLike, *row_shape: int) -> None:
        name = self.create_name(name)
        onnx_type = _to_onnx_type(dtype)
        self._nodes.append(helper.make_node("Cast", [tensor.name], [name], name, to=onnx_type))
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type, ["rows", *row_shape]))

    def add_node(
        self, op_type: str, output_count: int, *operands: Operand, **attributes: Any
    ) -> list[Tensor]:
        inputs = [(x if isinstance(x, Tensor) else self.add_constant(x)).name for x in operands]
        outputs = [self.create_name(op_type) for _ in range(output_count)]
        # ONNX Runtime derives a fused node's name from its source's, and rejects duplicates.
        attributes.setdefault("name", outputs[0])
        self._nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return [Tensor(self, name) for name in outputs]

    def apply(self, op_type: str, *operands: Operand, **attributes: Any) -> Tensor:
        """Add a node that has one output, and return that output."""
        return self.add_node(op_type, 1, *operands, **attributes)[0]

    def concatenate(self, operands: Sequence[Operand], axis: int = 1) -> Tensor:
        return self.apply("Concat", *operands, axis=axis)

    def add_constant(self, values: ArrayLike) -> Tensor:
        """Add a constant, widening numbers to 64 bits. A large one is compressed losslessly."""
        array = np.asarray(values)
        if array.dtype.kind not in "if":
            return self._add_initializer(array)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float64, copy=False)
        if array.size < _MIN_COMPRESSED_SIZE:
            return self._add_initializer(array)
        with self._redirect_nodes(self._decompression_nodes):
            return self._add_compressed(array)

    def _add_compressed(self, array: Array) -> Tensor:
        if array.dtype.kind == "i":
            dtype = np.min_scalar_type(array.max()) if array.min() >= 0 else array.dtype
            return self._add_initializer(array.astype(dtype)).astype(np.int64)
        # Dictionary encoding suits pixels, counts and one-hot columns.
        max_size = min(_MAX_DICTIONARY_SIZE, array.size // 8)
        if len(pd.unique(array.flat[: 2 * max_size])) <= max_size:
            codes, dictionary = pd.factorize(array.ravel(), use_na_sentinel=False)
            if len(dictionary) <= max_size:
                indices = self._add_compressed(codes.reshape(array.shape))
                return self._add_initializer(dictionary).take(indices, axis=0)
        downcast = downcast_losslessly(array)
        initializer = self._add_initializer(downcast)
        return initializer if downcast is array else initializer.astype(np.float64)

    def _add_initializer(self, array: Array) -> Tensor:
        name = self.create_name("constant")
        self._initializers.append(numpy_helper.from_array(array, name))
        return Tensor(self, name)

    @contextmanager
    def _redirect_nodes(self, nodes: list[NodeProto]) -> Iterator[None]:
        previous, self._nodes = self._nodes, nodes
        yield
        self._nodes = previous

    def prepend_empty_row(self, graph_input: Tensor) -> Tensor:
        """Return `graph_input` below a row of zeros or of empty strings."""
        info = next(info for info in self._inputs if info.name == graph_input.name).type.tensor_type
        dtype = helper.tensor_dtype_to_np_dtype(info.elem_type)
        row = np.full((1, info.shape.dim[1].dim_value), "" if dtype.kind == "O" else 0, dtype)
        return self.concatenate([self._add_initializer(row), graph_input], axis=0)

    def assert_finite(self, x: Tensor, message: str) -> Tensor:
        """Return `x`, and make the run fail with `message` if it holds NaN or infinity.

        ONNX has no assertions, but a runtime names the node whose index is out of range.
        """
        total = x.apply("ReduceSum", keepdims=False)
        index = (total - total).apply("IsNaN").astype(np.int64)
        shape = self.apply("Gather", [[0, 0]], index, name=self.create_name(message))
        return x.apply("Reshape", shape)

    def map_chunks(
        self, x: Tensor, elements_per_row: int, compute: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `compute` to chunks of the rows of `x`, to bound its intermediate tensors."""
        max_rows = max(_MAX_CHUNK_ELEMENTS // max(elements_per_row, 1), 1)
        row_count = x.apply("Shape", end=1)
        chunk_count = ((row_count + (max_rows - 1)) / max_rows).apply("Max", 1)
        chunk_size = ((row_count + chunk_count - 1) / chunk_count).apply("Max", 1)
        pads = self.concatenate([[0, 0], chunk_count * chunk_size - row_count, [0]], axis=0)
        shape = self.concatenate([chunk_count, chunk_size, [-1]], axis=0)
        chunks = x.apply("Pad", pads).apply("Reshape", shape)

        chunk = Tensor(self, self.create_name("chunk"))
        nodes: list[NodeProto] = []
        with self._redirect_nodes(nodes):
            result = compute(chunk)
        inputs = [helper.make_tensor_value_info(chunk.name, TensorProto.DOUBLE, [None, None])]
        outputs = [helper.make_tensor_value_info(result.name, TensorProto.DOUBLE, [None, None])]
        body = helper.make_graph(nodes, self.create_name("body"), inputs, outputs)
        results = chunks.apply("Scan", body=body, num_scan_inputs=1)
        return results.apply("Flatten", axis=2).slice(0, row_count, axis=0)

    def to_model(self, name: str, metadata: dict[str, str]) -> ModelProto:
        """Return the finished model, and move the graph's constants into it."""
        size = sum(len(initializer.raw_data) for initializer in self._initializers)
        if size > _MAX_CONSTANT_BYTES:
            raise ValueError(f"This model needs {size / 2**30:.1f} GiB, and ONNX's limit is 2 GiB.")
        nodes = self._decompression_nodes + self._nodes
        opsets = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        model = helper.make_model(
            helper.make_graph(nodes, name, self._inputs, self._outputs),
            opset_imports=opsets,
            ir_version=helper.find_min_ir_version_for(opsets, ignore_unknown=True),
            producer_name="widemargin",
            producer_version=__version__,
        )
        while self._initializers:  # `make_graph` and `make_model` would each copy them.
            model.graph.initializer.append(self._initializers.pop())
        helper.set_model_props(model, metadata)
        return model
