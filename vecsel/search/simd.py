"""Vector instructions for the kernels. This is the only module that handles raw pointers.

Nothing here checks bounds: callers pass C-contiguous arrays and rows that exist.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64  # bytes in a cache line; one line of codes holds 128 dimensions

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32 = ir.FloatType()


def _call(builder: Any, name: str, returns: Any, *arguments: Any, flags: Any = ()) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, arguments, fastmath=flags)


def _row(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """Return the address and the length in bytes of `arguments[0][arguments[1]]`."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    row = context.cast(builder, arguments[1], signature.args[1], types.int64)
    stride = builder.extract_value(array.strides, 0)
    if signature.args[0].ndim == 2:  # the stride of a one-row array is arbitrary
        stride = builder.mul(builder.extract_value(array.shape, 1), array.itemsize)
    start = builder.bitcast(array.data, _I8.as_pointer())
    return builder.gep(start, [builder.mul(row, stride)]), stride


def _load(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(builder.gep(address, [offset]), kind.as_pointer()), align=1)


def _splat(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(ir.VectorType(element, lanes), [value] * lanes)


def _add_products(builder: Any, features: list[str], total: Any, codes: Any, query: Any) -> Any:
    """Add the products of unsigned and signed bytes to 32-bit lanes, four to a lane."""
    if "+avx512vnni" in features:
        words = [builder.bitcast(side, total.type) for side in (codes, query)]
        return _call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, *words)
    if "+avx2" in features:
        ones = _splat(_I16, 16, 1)
        pairs = _call(builder, "llvm.x86.avx2.pmadd.ub.sw", ones.type, codes, query)
        return builder.add(total, _call(builder, "llvm.x86.avx2.pmadd.wd", total.type, pairs, ones))
    # Widening products in plain IR, which LLVM lowers for NEON and for anything else.
    wide = ir.VectorType(_I32, codes.type.count)
    products = builder.mul(builder.zext(codes, wide), builder.sext(query, wide))
    for lane in range(4):
        picks = ir.Constant(total.type, list(range(lane, wide.count, 4)))
        total = builder.add(total, builder.shuffle_vector(products, products, picks))
    return total


@intrinsic
def dot_codes(typing: Any, codes: Any, row: Any, query: Any) -> Any:
    """Dot `codes[row]` (uint8, w bytes, a multiple of 64) with `query` (int8, 2w values).

    Byte i holds dimension i in its low half and dimension w + i in its high half.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        width = 64 if "+avx512vnni" in features else 32 if "+avx2" in features else 16
        chunk, zero = ir.VectorType(_I8, width), _splat(_I32, width // 4, 0)
        address, size = _row(context, builder, signature, arguments)
        values = context.make_array(query)(context, builder, arguments[2]).data
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(2)]
        with cgutils.for_range_slice(builder, _I64(0), size, _I64(width)) as (offset, _):
            packed = _load(builder, address, offset, chunk)
            low = builder.and_(packed, _splat(_I8, width, 15))
            high = builder.lshr(packed, _splat(_I8, width, 4))
            places = (offset, builder.add(offset, size))
            for total, half, place in zip(sums, (low, high), places, strict=True):
                other = _load(builder, values, place, chunk)
                added = _add_products(builder, features, builder.load(total), half, other)
                builder.store(added, total)
        lanes = builder.add(*map(builder.load, sums))
        return _call(builder, f"llvm.vector.reduce.add.v{width // 4}i32", _I32, lanes)

    return types.int32(codes, row, query), generate


@intrinsic
def dot_floats(typing: Any, vectors: Any, row: Any, query: Any) -> Any:
    """Dot `vectors[row]` with `query`, in float32.

    The order of the sum is fixed, so a row has the same score, to the bit, on every route.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, size = _row(context, builder, signature, arguments)
        data = context.make_array(query)(context, builder, arguments[2]).data
        values = builder.bitcast(data, _I8.as_pointer())
        done, result = _I64(0), _F32(0)
        for lanes in (64, 8, 1):
            zero, step = _splat(_F32, lanes, 0), _I64(4 * lanes)
            total = cgutils.alloca_once_value(builder, zero)
            stop = builder.sub(size, builder.urem(size, step))
            with cgutils.for_range_slice(builder, done, stop, step) as (offset, _):
                sides = [_load(builder, side, offset, zero.type) for side in (address, values)]
                name = f"llvm.fmuladd.v{lanes}f32"
                builder.store(_call(builder, name, zero.type, *sides, builder.load(total)), total)
            folded = builder.load(total)
            while (half := folded.type.count // 2) > 0:
                picks = [
                    ir.Constant(ir.VectorType(_I32, half), list(range(first, first + half)))
                    for first in (0, half)
                ]
                folded = builder.fadd(*(builder.shuffle_vector(folded, folded, p) for p in picks))
            done, result = stop, builder.fadd(result, builder.extract_element(folded, _I32(0)))
        return result

    return types.float32(vectors, row, query), generate


@intrinsic
def prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, size = _row(context, builder, signature, arguments)
        size = size if array.ndim == 2 else _I64(1)
        with cgutils.for_range_slice(builder, _I64(0), size, _I64(LINE)) as (offset, _):
            line = builder.gep(address, [offset])
            _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, _I32(0), _I32(3), _I32(1))

    return types.void(array, row), generate


@intrinsic
def count_mismatches(typing: Any, words: Any, planes: Any, out: Any) -> Any:
    """For each column of `words` (w, n), write how many of its bits differ from `planes` (w, 3).

    The three planes count once, twice and four times. n is a multiple of 16, and `out` is int32.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bits, wanted, sums = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        count, columns = cgutils.unpack_tuple(builder, bits.shape)
        zero, narrow = _splat(_I64, 16, 0), ir.VectorType(_I32, 16)
        totals = [cgutils.alloca_once(builder, zero.type) for _ in range(3)]
        with cgutils.for_range_slice(builder, _I64(0), columns, _I64(16)) as (column, _):
            for total in totals:
                builder.store(zero, total)
            with cgutils.for_range(builder, count) as word:
                at = builder.gep(bits.data, [builder.add(builder.mul(word.index, columns), column)])
                own = builder.load(builder.bitcast(at, zero.type.as_pointer()), align=8)
                for plane, total in enumerate(totals):
                    place = builder.add(builder.mul(word.index, _I64(3)), _I64(plane))
                    one = builder.load(builder.gep(wanted.data, [place]))
                    first = builder.insert_element(zero, one, _I32(0))
                    each = builder.shuffle_vector(first, first, _splat(_I32, 16, 0))
                    ones = _call(builder, "llvm.ctpop.v16i64", zero.type, builder.xor(own, each))
                    builder.store(builder.add(builder.load(total), ones), total)
            result = zero
            for total in reversed(totals):
                result = builder.add(builder.add(result, result), builder.load(total))
            target = builder.bitcast(builder.gep(sums.data, [column]), narrow.as_pointer())
            builder.store(builder.trunc(result, narrow), target, align=4)

    return types.void(words, planes, out), generate
