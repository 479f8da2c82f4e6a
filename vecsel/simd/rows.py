"""Products of a query with stored rows: their floats, their codes and their signs."""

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
    call,
    constant,
    fetch,
    read,
    read_alone,
    shuffle,
    spread,
    vector_bytes,
    write,
)
from vecsel.simd.lanes import FLOATS, LANES, WORDS, lanes_type

LINE = 64  # bytes in a cache line; one line of codes holds 128 dimensions
_TOGETHER = 4  # rows that share each read of the query


def _arrays(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        Array(context, builder, kind, value)
        if isinstance(kind, types.Array)
        else context.cast(builder, value, kind, types.int64)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _listed(builder: Any, rows: Array, at: Any, lane: int) -> Any:
    """Return `rows[at + lane]`, or the last row where that is past the end."""
    place, last = builder.add(at, I64(lane)), builder.sub(rows.shape[0], I64(1))
    address = rows.at(call(builder, "llvm.smin.i64", I64, place, last))
    return builder.zext(read_alone(builder, address, I32), I64)


def _half_width(builder: Any, codes: Array) -> Any:
    return codes.strides[0] if codes.item == types.uint8 else builder.lshr(codes.strides[0], I64(1))


def _halves(builder: Any, codes: Array, start: Any, offset: Any, width: int) -> list[Any]:
    """Return a row's codes, a byte each, from `offset` on in its first and its second half."""
    chunk = ir.VectorType(I8, width)
    first = read(builder, start, chunk, offset)
    if codes.item == types.int8:
        return [
            first,
            read(builder, start, chunk, builder.add(offset, _half_width(builder, codes))),
        ]
    low = builder.and_(first, constant(I8, width, 15))
    return [low, builder.lshr(first, constant(I8, width, 4))]


def _code_products(builder: Any, width: int, codes: Array, rows: list[Any], query: Array) -> Any:
    """Return a vector for each row, whose lanes add up to its product."""
    chunk, zero = ir.VectorType(I8, width), constant(I32, width // 4, 0)
    sums = [cgutils.alloca_once(builder, zero.type) for _ in rows]
    size = _half_width(builder, codes)
    for lanes in sums:
        builder.store(zero, lanes)
    with cgutils.for_range_slice(builder, I64(0), size, I64(width)) as (offset, _):
        others = [read(builder, query.at(at), chunk) for at in (offset, builder.add(offset, size))]
        for lanes, row in zip(sums, rows, strict=True):
            added = builder.load(lanes)
            halves = _halves(builder, codes, codes.at(row), offset, width)
            for half, other in zip(halves, others, strict=True):
                added = add_products(builder, added, half, other, width=width)
            builder.store(added, lanes)
    return list(map(builder.load, sums))


def _transposed(builder: Any, lines: list[Any]) -> list[Any]:
    half, zipped = LANES // 2, [lane + side for lane in range(LANES) for side in (0, LANES)]
    for _ in range(4):
        lines = [
            shuffle(builder, *pair, picks)
            for pair in zip(lines[:half], lines[half:], strict=True)
            for picks in (zipped[:LANES], zipped[LANES:])
        ]
    return lines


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
        packed, listed, first, values = _arrays(context, builder, signature, arguments)
        sums = []
        for start in range(0, LANES, _TOGETHER):
            some = [_listed(builder, listed, first, start + lane) for lane in range(_TOGETHER)]
            sums += _code_products(builder, vector_bytes(context), packed, some, values)
        return builder.sitofp(_add_up(builder, sums), FLOATS)

    return lanes_type(codes, rows, at, query) if rows.dtype == types.int32 else None, generate


@intrinsic
def unpack_codes(typing: Any, codes: Any, rows: Any, at: Any, out: Any) -> Any:
    """Write the same sixteen rows' codes as the lanes of `out` (w / 2, lanes), four to a word."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        packed, listed, first, words = _arrays(context, builder, signature, arguments)
        starts = [packed.at(_listed(builder, listed, first, lane)) for lane in range(LANES)]
        size = _half_width(builder, packed)
        with cgutils.for_range_slice(builder, I64(0), size, I64(LINE)) as (offset, _):
            halves = zip(
                *(_halves(builder, packed, row, offset, LINE) for row in starts), strict=True
            )
            for byte, lines in zip((offset, builder.add(offset, size)), halves, strict=True):
                columns = _transposed(builder, [builder.bitcast(line, WORDS) for line in lines])
                for place, column in enumerate(columns):
                    word = builder.add(builder.lshr(byte, I64(2)), I64(place))
                    write(builder, words.at(word), column)

    return types.void(codes, rows, at, out) if rows.dtype == types.int32 else None, generate


@intrinsic
def gather(typing: Any, values: Any, rows: Any, at: Any) -> Any:
    """Return the float32 `values` of sixteen int32 `rows`, from `at` on. The last row repeats."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, listed, first = _arrays(context, builder, signature, arguments)
        lanes = constant(I32, LANES, 0)
        for lane in range(LANES):
            value = read_alone(builder, array.at(_listed(builder, listed, first, lane)), I32)
            lanes = builder.insert_element(lanes, value, I32(lane))
        return builder.bitcast(lanes, FLOATS)

    return lanes_type(values, rows, at) if rows.dtype == types.int32 else None, generate


@intrinsic
def unmarked(typing: Any, marks: Any, rows: Any, at: Any) -> Any:
    """Return a bit for each of sixteen int32 `rows` from `at` on, set if its uint32 mark is not."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, listed, first = _arrays(context, builder, signature, arguments)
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
        table, number, values = _arrays(context, builder, signature, arguments)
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
        values, number = _arrays(context, builder, signature, arguments)
        size = values.strides[0] if array.ndim == 2 else I64(1)
        with cgutils.for_range_slice(builder, I64(0), size, I64(LINE)) as (offset, _):
            fetch(builder, builder.gep(values.at(number), [offset]))

    return types.void(array, row), generate


@intrinsic
def count_mismatches(typing: Any, words: Any, group: Any, planes: Any) -> Any:
    """Count, for each column of `words[group]` (w, 16), the bits that differ from `planes` (w, 3).

    The three planes count once, twice and four times.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, number, wanted = _arrays(context, builder, signature, arguments)
        zero = constant(I64, LANES, 0)
        totals = [cgutils.alloca_once_value(builder, zero) for _ in range(3)]
        with cgutils.for_range(builder, bits.shape[1]) as word:
            own = read(builder, bits.at(number, word.index), zero.type)
            for plane, total in enumerate(totals):
                each = spread(builder, read(builder, wanted.at(word.index, I64(plane)), I64), LANES)
                ones = call(builder, "llvm.ctpop.v16i64", zero.type, builder.xor(own, each))
                builder.store(builder.add(builder.load(total), ones), total)
        result = zero
        for total in reversed(totals):
            result = builder.add(builder.add(result, result), builder.load(total))
        return builder.sitofp(builder.trunc(result, WORDS), FLOATS)

    return lanes_type(words, group, planes), generate
