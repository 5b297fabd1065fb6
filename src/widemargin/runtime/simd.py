"""Explicit SIMD vectors for Numba.

Numba has no vector exponential, and LLVM vectorizes neither an argmax nor a sum that stays in
registers across a sparse row. This module gives compiled code a vector type with arithmetic
operators. LLVM maps it to the registers of the target processor.

A wide vector spans eight AVX2 registers, enough independent sums to hide the latency of a fused
multiply-add. Loops with more live values use medium or narrow vectors to avoid register spills.
Loads and stores have no bounds checks.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.polynomial import Chebyshev, Polynomial

CACHE_LINE_BYTES = 64
NARROW_BYTES = 64
MEDIUM_BYTES = 128
WIDE_BYTES = 256
# Buffers are padded to a multiple of this many values, so that any vector fits at their end.
PADDING = WIDE_BYTES // 4

intrinsic: Callable[..., Any] = extending.intrinsic
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, dtype: types.Number, lanes: int) -> None:
        self.dtype = dtype
        self.lanes = lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


# LLVM IR generation


def _get_bit_width(value: ir.Value) -> int:
    return 32 if isinstance(value.type.element, ir.FloatType) else 64


def _create_constant(like: ir.Value, number: float) -> ir.Constant:
    return ir.Constant(like.type, [number] * like.type.count)


def _emit_call(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    signature = ir.FunctionType(result_type, [arg.type for arg in args])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", fnty=signature), args)


def _emit_math(builder: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    overload = f"{name}.v{args[0].type.count}f{_get_bit_width(args[0])}"
    return _emit_call(builder, overload, args[0].type, *args)


def _emit_shuffle(builder: ir.IRBuilder, lanes: Iterable[int], *values: ir.Value) -> ir.Value:
    """Select `lanes` from one vector, or from the concatenation of two."""
    indices = list(lanes)
    mask = ir.Constant(ir.VectorType(_INT32, len(indices)), indices)
    return builder.shuffle_vector(values[0], values[-1], mask)


def _emit_broadcast(
    context: Any, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, vector: Vector
) -> ir.Value:
    if isinstance(value_type, Vector):
        return value
    scalar = context.cast(builder, value, value_type, vector.dtype)
    first = builder.insert_element(context.get_constant_undef(vector), scalar, _INT32(0))
    return _emit_shuffle(builder, [0] * vector.lanes, first)


def _emit_operands(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[Any]:
    """Return `args` as vectors, with each scalar broadcast to all lanes."""
    pairs = zip(args, signature.args, strict=True)
    return [_emit_broadcast(context, builder, *pair, signature.return_type) for pair in pairs]


def _define_lanewise(emit: Callable[..., ir.Value], *arg_types: types.Type) -> Any:
    """Return the signature and code generator of an operation on vectors and scalars."""
    vector = next(arg_type for arg_type in arg_types if isinstance(arg_type, Vector))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *_emit_operands(context, builder, signature, args))

    return vector(*arg_types), generate


def _emit_pointer(context: Any, builder: Any, signature: Any, args: Any, pointee: Any) -> ir.Value:
    """Return the address of the flat index `args[1]` in the array `args[0]`."""
    assert signature.args[0].layout == "C", "flat indices need a C-contiguous array"
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    index = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [index]), context.get_value_type(pointee).as_pointer())


def _emit_reduction(
    builder: ir.IRBuilder, value: ir.Value, combine: Callable[..., ir.Value], lane_count: int
) -> ir.Value:
    """Combine the two halves of `value` until `lane_count` lanes remain."""
    while (count := value.type.count) > lane_count:
        halves = range(count // 2), range(count // 2, count)
        value = combine(*(_emit_shuffle(builder, half, value) for half in halves))
    return value


def _emit_select(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, *choices: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), *choices)


def _emit_maximum(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return _emit_select(builder, a, b, a, b)


def _compute_exp2_coefficients(degree: int) -> list[float]:
    """Approximate 2 ** x on [-0.5, 0.5] by Chebyshev economization of its Taylor series."""
    series = Polynomial([math.log(2) ** k / math.factorial(k) for k in range(degree + 3)])
    for k in (degree + 2, degree + 1):
        chebyshev = Chebyshev.basis(k, [-0.5, 0.5]).convert(kind=Polynomial)
        series = (series - chebyshev * (series.coef[k] / chebyshev.coef[k])).truncate(k)
    return series.coef.astype(np.float64).tolist()


def _emit_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Evaluate a polynomial of the fractional part, and add the integer part to its exponent."""
    bit_width = _get_bit_width(x)
    # The degree gives full precision. The minimum keeps later products from becoming subnormal.
    degree, mantissa_bits, minimum = (6, 23, -60.0) if bit_width == 32 else (11, 52, -500.0)
    x = _emit_maximum(builder, x, _create_constant(x, minimum))
    # Adding this constant rounds x and leaves the integer in the low bits of the sum.
    shifter = _create_constant(x, 1.5 * 2.0**mantissa_bits)
    rounded = builder.fadd(x, shifter)
    fraction = builder.fsub(x, builder.fsub(rounded, shifter))
    terms = [_create_constant(x, term) for term in _compute_exp2_coefficients(degree)]
    result = terms.pop()
    while terms:
        result = _emit_math(builder, "fmuladd", result, fraction, terms.pop())
    integer_type = ir.VectorType(ir.IntType(bit_width), x.type.count)
    exponent = builder.bitcast(rounded, integer_type)
    exponent = builder.shl(exponent, _create_constant(exponent, mantissa_bits))
    return builder.bitcast(builder.add(builder.bitcast(result, integer_type), exponent), x.type)


# Operators


def _define_operator(python_operator: Any, instruction: str) -> None:
    @type_callable(python_operator)
    def create_typer(_: Any) -> Any:
        return lambda a, b: next((arg for arg in (a, b) if isinstance(arg, Vector)), None)

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        is_integer = isinstance(signature.return_type.dtype, types.Integer)
        emit = getattr(builder, instruction if is_integer else f"f{instruction}")
        return emit(*_emit_operands(context, builder, signature, args))

    for arg_types in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(python_operator, *arg_types)(lower)


_define_operator(operator.add, "add")
_define_operator(operator.sub, "sub")
_define_operator(operator.mul, "mul")
_define_operator(operator.truediv, "div")


# Intrinsics. Numba calls each with a typing context and the argument types, and it returns a
# signature and a code generator. Compiled callers omit the context.


def _define_broadcast(array: Any, number: Any, byte_count: int) -> Any:
    vector = Vector(array.dtype, byte_count * 8 // array.dtype.bitwidth)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _emit_broadcast(context, builder, args[1], signature.args[1], vector)

    return vector(array, number), generate


@intrinsic
def broadcast_narrow(_: Any, array: Any, number: Any) -> Any:
    """Return a narrow vector with the dtype of `array` and `number` in every lane."""
    return _define_broadcast(array, number, NARROW_BYTES)


@intrinsic
def broadcast_medium(_: Any, array: Any, number: Any) -> Any:
    """Return a medium vector with the dtype of `array` and `number` in every lane."""
    return _define_broadcast(array, number, MEDIUM_BYTES)


@intrinsic
def broadcast_wide(_: Any, array: Any, number: Any) -> Any:
    """Return a wide vector with the dtype of `array` and `number` in every lane."""
    return _define_broadcast(array, number, WIDE_BYTES)


@intrinsic
def count_lanes(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.get_constant(types.intp, vector.lanes)

    return types.intp(vector), generate


@intrinsic
def load(_: Any, array: Any, index: Any, like: Any) -> Any:
    """Load a vector with the type of `like`, starting at the flat `index`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, args, like), align=1)

    return (like(array, index, like), generate) if array.dtype == like.dtype else None


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _emit_pointer(context, builder, signature, args, vector), align=1)

    return (types.none(array, index, vector), generate) if array.dtype == vector.dtype else None


@intrinsic
def load_scalar(_: Any, array: Any, index: Any) -> Any:
    """Load the scalar at the flat `index`, without Numba's check for a negative index."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_emit_pointer(context, builder, signature, args, array.dtype))

    return array.dtype(array, index), generate


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Prefetch the wide vector at the flat `index`, which may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        start = _emit_pointer(context, builder, signature, args, types.uint8)
        flags = [_INT32(flag) for flag in (0, 2, 1)]  # For reading, into the L2 cache, as data.
        for offset in range(0, WIDE_BYTES, CACHE_LINE_BYTES):
            address = builder.gep(start, [_INT32(offset)])
            _emit_call(builder, "prefetch.p0", ir.VoidType(), address, *flags)

    return types.none(array, index), generate


@intrinsic
def disable_unrolling(_: Any) -> Any:
    """Prevent LLVM from unrolling the enclosing loop, which would spill vectors to memory."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.none(), generate


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a * b + c."""
    return _define_lanewise(lambda builder, *args: _emit_math(builder, "fmuladd", *args), a, b, c)


@intrinsic
def absolute(_: Any, a: Any) -> Any:
    return _define_lanewise(lambda builder, x: _emit_math(builder, "fabs", x), a)


@intrinsic
def maximum(_: Any, a: Any, b: Any) -> Any:
    return _define_lanewise(_emit_maximum, a, b)


@intrinsic
def select_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where a > b, and `if_false` in the others."""
    return _define_lanewise(_emit_select, a, b, if_true, if_false)


@intrinsic
def exp2(_: Any, a: Any) -> Any:
    """Return 2 ** a, for `a` below 100."""
    return _define_lanewise(_emit_exp2, a)


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Sum the lanes. The last eight partial sums, which are the largest, are added in float64."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _emit_reduction(builder, args[0], builder.fadd, 8)
        if _get_bit_width(value) == 32:
            value = builder.fpext(value, ir.VectorType(ir.DoubleType(), 8))
        return builder.extract_element(_emit_reduction(builder, value, builder.fadd, 1), _INT32(0))

    return types.float64(vector), generate


@intrinsic
def reduce_max(_: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _emit_reduction(builder, args[0], lambda a, b: _emit_maximum(builder, a, b), 1)
        return builder.extract_element(value, _INT32(0))

    return vector.dtype(vector), generate


@intrinsic
def get_nonzero_mask(_: Any, vector: Any) -> Any:
    """Return a bit mask of the lanes that are nonzero or NaN."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], _create_constant(args[0], 0.0))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector), generate


@intrinsic
def count_trailing_zeros(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit of `bits`, which must be nonzero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(1))

    return bits(bits), generate


@intrinsic
def add_byte_products(_: Any, accumulator: Any, unsigned: Any, signed: Any) -> Any:
    """Add four uint8-by-int8 products to each int32 lane. This requires AVX-512 VNNI."""

    def emit(builder: Any, *args: Any) -> Any:
        registers = []
        for k in range(0, args[0].type.count, 16):
            operands = [_emit_shuffle(builder, range(k, k + 16), arg) for arg in args]
            instruction = "x86.avx512.vpdpbusd.512"
            registers.append(_emit_call(builder, instruction, operands[0].type, *operands))
        while len(registers) > 1:
            pairs = zip(registers[::2], registers[1::2], strict=True)
            registers = [_emit_shuffle(builder, range(2 * a.type.count), a, b) for a, b in pairs]
        return registers[0]

    return _define_lanewise(emit, accumulator, unsigned, signed)


@intrinsic
def to_float32(_: Any, integers: Any) -> Any:
    vector = Vector(types.float32, integers.lanes)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(args[0], context.get_value_type(vector))

    return vector(integers), generate
