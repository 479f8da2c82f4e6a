"""Sixteen float32 values that a kernel treats as one number.

`+`, `-`, `*`, `/`, `min` and `max` work on them, also with a plain number on one side.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from vecsel.simd.building import F32, I16, I32, I64, Array, call, constant, read, spread, write

LANES = 16
ROUNDER = 12582912.0  # adding this to a float32 leaves the nearest integer in its lowest bits
FLOATS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)

Lanes = Any


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


lanes_type = _LanesType()


def _operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        value
        if kind == lanes_type
        else spread(builder, context.cast(builder, value, kind, types.float32), LANES)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _define(function: Any, generate: Any) -> None:
    def typer(first: Any, second: Any) -> Any:
        return lanes_type if lanes_type in (first, second) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return generate(builder, *_operands(context, builder, signature, arguments))

    type_callable(function)(lambda context: typer)
    for kinds in ((_LanesType, _LanesType), (_LanesType, types.Number), (types.Number, _LanesType)):
        lower_builtin(function, *kinds)(lower)


_FUSED = ("contract",)  # a product and a sum may be one instruction
_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=_FUSED))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=_FUSED))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=_FUSED))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))
_define(min, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
_define(max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _function(returns: Any, generate: Any, *kinds: Any) -> Any:
    return returns(*kinds), lambda context, builder, signature, arguments: generate(
        builder, *_operands(context, builder, signature, arguments)
    )


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return _function(lanes_type, lambda builder, lanes: lanes, value)


@intrinsic
def magnitude(typing: Any, lanes: Any) -> Any:
    return _function(lanes_type, lambda b, a: call(b, "llvm.fabs.v16f32", FLOATS, a), lanes)


@intrinsic
def root(typing: Any, lanes: Any) -> Any:
    return _function(lanes_type, lambda b, a: call(b, "llvm.sqrt.v16f32", FLOATS, a), lanes)


@intrinsic
def total(typing: Any, lanes: Any) -> Any:
    def generate(builder: Any, values: Any) -> Any:
        return call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(0), values)

    return _function(types.float32, generate, lanes)


@intrinsic
def not_under(typing: Any, lanes: Any, bound: Any) -> Any:
    """Return a bit for each lane, set unless it is less than the bound."""

    def generate(builder: Any, values: Any, bounds: Any) -> Any:
        return builder.zext(builder.bitcast(builder.fcmp_unordered(">=", values, bounds), I16), I64)

    return _function(types.int64, generate, lanes, bound)


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    """Return the place of the lowest bit that is set."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.cttz(
        arguments[0], ir.IntType(1)(1)
    )


@intrinsic
def power_of_two(typing: Any, rounded: Any) -> Any:
    """Return 2 ** n, given `n + ROUNDER`. n is from -127, which gives 0, to 127."""

    def generate(builder: Any, values: Any) -> Any:
        exponents = builder.add(builder.bitcast(values, WORDS), constant(I32, LANES, 127))
        return builder.bitcast(builder.shl(exponents, constant(I32, LANES, 23)), FLOATS)

    return _function(lanes_type, generate, rounded)


def _pack(builder: Any, *parts: Any) -> Any:
    words, bits = constant(I32, LANES, 0), 32 // len(parts)
    for place, part in enumerate(parts):
        low = builder.and_(builder.bitcast(part, WORDS), constant(I32, LANES, (1 << bits) - 1))
        words = builder.or_(words, builder.shl(low, constant(I32, LANES, bits * place)))
    return builder.bitcast(words, FLOATS)


@intrinsic
def as_bytes(typing: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Given four `n + ROUNDER`, return each lane's four int8 values in the place of its float."""
    return _function(lanes_type, _pack, first, second, third, fourth)


@intrinsic
def as_pairs(typing: Any, first: Any, second: Any) -> Any:
    """The same for two, as int16."""
    return _function(lanes_type, _pack, first, second)


@intrinsic
def load(typing: Any, array: Any, place: Any) -> Any:
    """Return the float32 values from `array[place]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address = Array(context, builder, array, arguments[0]).at_argument(place, arguments[1])
        return read(builder, address, FLOATS)

    return lanes_type(array, place), generate


@intrinsic
def store(typing: Any, array: Any, place: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = Array(context, builder, array, arguments[0]).at_argument(place, arguments[1])
        write(builder, address, arguments[2])

    return types.void(array, place, lanes_type), generate


@intrinsic
def store_shorts(typing: Any, array: Any, place: Any, rounded: Any) -> Any:
    """Given `n + ROUNDER`, write each lane's n as an int16, into the room of eight floats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = Array(context, builder, array, arguments[0]).at_argument(place, arguments[1])
        words = builder.bitcast(arguments[2], WORDS)
        write(builder, address, builder.trunc(words, ir.VectorType(I16, LANES)))

    return types.void(array, place, lanes_type), generate
