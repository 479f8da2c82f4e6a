"""Products of a query with stored rows: their floats and their codes."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vecsel.simd.building import (
    F32,
    I8,
    I32,
    I64,
    Array,
    add_products,
    add_shorts,
    call,
    constant,
    fetch,
    nibbles,
    read,
    read_alone,
    short_products,
    shuffle,
    sums_are_short,
    vector_bytes,
    write,
)
from vecsel.simd.lanes import FLOATS, LANES, WORDS, lanes_type

LINE = 64  # bytes in a cache line; one line of codes holds 128 dimensions
_TOGETHER = 4  # rows that share each read of the query


def operands(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        Array(context, builder, kind, value)
        if isinstance(kind, types.Array)
        else context.cast(builder, value, kind, types.int64)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def listed_row(builder: Any, rows: Array, at: Any, lane: int) -> Any:
    """Return `rows[at + lane]`, or the last row where that is past the end."""
    place, last = builder.add(at, I64(lane)), builder.sub(rows.shape[0], I64(1))
    address = rows.at(call(builder, "llvm.smin.i64", I64, place, last))
    return builder.zext(read_alone(builder, address, I32), I64)


def _half_width(builder: Any, codes: Array) -> Any:
    return codes.strides[0] if codes.item == types.uint8 else builder.lshr(codes.strides[0], I64(1))


def _halves(
    builder: Any, codes: Array, offset: Any, read_bytes: Callable[[Any], list[Any]]
) -> tuple[list[Any], list[Any]]:
    """Return the codes at `offset` in a row's first and its second half, a byte each.

    `read_bytes` gives vectors of what is stored at an offset.
    """
    first = read_bytes(offset)
    if codes.item == types.int8:
        return first, read_bytes(builder.add(offset, _half_width(builder, codes)))
    pairs = [nibbles(builder, own) for own in first]
    return [low for low, _ in pairs], [high for _, high in pairs]


def read_line(builder: Any, width: int, start: Any, offset: Any) -> list[Any]:
    offsets = (builder.add(offset, I64(at)) for at in range(0, LINE, width))
    return [read(builder, start, ir.VectorType(I8, width), at) for at in offsets]


def sixteen_sums(builder: Any, width: int, rows: Array, at: Any, size: Any, adder: Any) -> Any:
    """Return a sum for each of sixteen rows, over its lines in `size` bytes.

    `adder(offset)` gives a function that adds the line there of a row to 32-bit lanes.
    """
    zero = constant(I32, width // 4, 0)
    vectors: list[Any] = []
    for first in range(0, LANES, _TOGETHER):
        sums = [cgutils.alloca_once(builder, zero.type) for _ in range(_TOGETHER)]
        for lanes in sums:
            builder.store(zero, lanes)
        some = [listed_row(builder, rows, at, first + lane) for lane in range(_TOGETHER)]
        with cgutils.for_range_slice(builder, I64(0), size, I64(LINE)) as (offset, _):
            add = adder(offset)
            for lanes, row in zip(sums, some, strict=True):
                builder.store(add(builder.load(lanes), row), lanes)
        vectors += map(builder.load, sums)
    return builder.sitofp(_add_up(builder, vectors), FLOATS)


def _columns(builder: Any, starts: list[Any], offset: Any) -> list[Any]:
    """Return a line of each of sixteen rows, transposed in words of four bytes."""
    lines = [read(builder, start, WORDS, offset) for start in starts]
    for bit in (8, 4, 2, 1):  # swap ever smaller blocks across the diagonal
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        for first in (place for place in range(LANES) if not place & bit):
            pair = lines[first], lines[first + bit]
            lines[first] = shuffle(builder, *pair, low)
            lines[first + bit] = shuffle(builder, *pair, (pick + bit for pick in low))
    return [builder.bitcast(line, ir.VectorType(I8, LINE)) for line in lines]


def _add_up(builder: Any, vectors: list[Any]) -> Any:
    """Return the sum of each of sixteen vectors, adding neighbours within 16 bytes first."""
    count = vectors[0].type.count
    for _ in range(2):
        evens = [
            side + quad + lane
            for quad in range(0, count, 4)
            for side in (0, count)
            for lane in (0, 2)
        ]
        picks = evens, [pick + 1 for pick in evens]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.add(*(shuffle(builder, *pair, p) for p in picks)) for pair in pairs]
    while len(vectors) > 1:  # each now holds four rows' sums, in `count // 4` parts
        pairs, size = zip(vectors[::2], vectors[1::2], strict=True), 2 * vectors[0].type.count
        if count == 4:
            vectors = [shuffle(builder, *pair, range(size)) for pair in pairs]
            continue
        evens = [lane for lane in range(size) if not lane & 4]
        picks, count = (evens, [pick + 4 for pick in evens]), count // 2
        vectors = [builder.add(*(shuffle(builder, *pair, p) for p in picks)) for pair in pairs]
    return vectors[0]


@intrinsic
def dot_codes(typing: Any, codes: Any, rows: Any, at: Any, query: Any) -> Any:
    """Dot the codes of sixteen int32 `rows`, from `at` on, with `query`. The last row repeats.

    `query` is 2w int8 values, where w is a multiple of 64, and so is a row of int8 `codes`, with
    none negative. A row of uint8 is w bytes: byte i holds dimension i in its low half and dimension
    w + i in its high half.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        packed, listed, first, values = operands(context, builder, signature, arguments)
        width, size = vector_bytes(context), _half_width(builder, packed)

        def adder(offset: Any) -> Any:
            offsets = offset, builder.add(offset, size)
            others = [
                part for at in offsets for part in read_line(builder, width, values.start, at)
            ]

            def add(total: Any, row: Any) -> Any:
                halves = _halves(
                    builder, packed, offset, partial(read_line, builder, width, packed.at(row))
                )
                pairs = zip(chain(*halves), others, strict=True)
                if sums_are_short(packed.item, width):
                    shorts = (short_products(builder, *pair) for pair in pairs)
                    return add_shorts(builder, total, reduce(builder.add, shorts))
                for pair in pairs:
                    total = add_products(builder, total, *pair, width=width)
                return total

            return add

        return sixteen_sums(builder, width, listed, first, size, adder)

    return lanes_type(codes, rows, at, query) if rows.dtype == types.int32 else None, generate


@intrinsic
def unpack_codes(typing: Any, codes: Any, rows: Any, at: Any, out: Any) -> Any:
    """Write the same sixteen rows' codes as the lanes of `out` (w / 2, lanes), four to a word."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        packed, listed, first, words = operands(context, builder, signature, arguments)
        starts = [packed.at(listed_row(builder, listed, first, lane)) for lane in range(LANES)]
        size = _half_width(builder, packed)
        with cgutils.for_range_slice(builder, I64(0), size, I64(LINE)) as (offset, _):
            halves = _halves(builder, packed, offset, partial(_columns, builder, starts))
            for byte, columns in zip((offset, builder.add(offset, size)), halves, strict=True):
                for place, column in enumerate(columns):
                    word = builder.add(builder.lshr(byte, I64(2)), I64(place))
                    write(builder, words.at(word), column)

    return types.void(codes, rows, at, out) if rows.dtype == types.int32 else None, generate


@intrinsic
def gather(typing: Any, values: Any, rows: Any, at: Any) -> Any:
    """Return the float32 `values` of sixteen int32 `rows`, from `at` on. The last row repeats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, listed, first = operands(context, builder, signature, arguments)
        lanes = constant(I32, LANES, 0)
        for lane in range(LANES):
            value = read_alone(builder, array.at(listed_row(builder, listed, first, lane)), I32)
            lanes = builder.insert_element(lanes, value, I32(lane))
        return builder.bitcast(lanes, FLOATS)

    return lanes_type(values, rows, at) if rows.dtype == types.int32 else None, generate


@intrinsic
def unmarked(typing: Any, marks: Any, rows: Any, at: Any) -> Any:
    """Return a bit for each of sixteen int32 `rows` from `at` on, set if its uint32 mark is not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, listed, first = operands(context, builder, signature, arguments)
        bits = I32(0)
        for lane in range(LANES):
            row = read_alone(builder, listed.at(builder.add(first, I64(lane))), I32)
            word = read_alone(builder, words.at(builder.zext(builder.lshr(row, I32(5)), I64)), I32)
            mark = builder.lshr(word, builder.and_(row, I32(31)))
            bits = builder.or_(bits, builder.shl(builder.and_(mark, I32(1)), I32(lane)))
        return builder.zext(builder.xor(bits, I32(0xFFFF)), I64)

    return types.int64(marks, rows, at), generate


@intrinsic
def dot_floats(typing: Any, vectors: Any, row: Any, query: Any) -> Any:
    """Dot `vectors[row]` with `query`, in float32.

    The order of the sum is fixed, so a row has the same score, to the bit, on every route.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, number, values = operands(context, builder, signature, arguments)
        addresses, size = (table.at(number), values.start), table.strides[0]
        done, result = I64(0), F32(0)
        for lanes in (64, 8, 1):
            zero, step = constant(F32, lanes, 0), I64(4 * lanes)
            total = cgutils.alloca_once_value(builder, zero)
            stop = builder.sub(size, builder.urem(size, step))
            with cgutils.for_range_slice(builder, done, stop, step) as (offset, _):
                sides = [read(builder, address, zero.type, offset) for address in addresses]
                name = f"llvm.fmuladd.v{lanes}f32"
                builder.store(call(builder, name, zero.type, *sides, builder.load(total)), total)
            folded = builder.load(total)
            while (half := folded.type.count // 2) > 0:
                picks = range(half), range(half, 2 * half)
                folded = builder.fadd(*(shuffle(builder, folded, folded, p) for p in picks))
            done, result = stop, builder.fadd(result, builder.extract_element(folded, I32(0)))
        return result

    return types.float32(vectors, row, query), generate


@intrinsic
def prefetch(typing: Any, array: Any, row: Any) -> Any:
    """Start loading `array[row]` into the processor's cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, number = operands(context, builder, signature, arguments)
        size = values.strides[0] if array.ndim == 2 else I64(1)
        with cgutils.for_range_slice(builder, I64(0), size, I64(LINE)) as (offset, _):
            fetch(builder, builder.gep(values.at(number), [offset]))

    return types.void(array, row), generate
