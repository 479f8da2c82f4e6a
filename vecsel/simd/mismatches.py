"""Counts the bits in which stored rows differ from a query's three planes of bits.

AVX2 cannot count bits in a vector, but can look up sixteen half bytes at once in a table. So there,
sixteen rows are transposed, and each half byte of theirs gets its count for all planes in one step.
Rows that are kept transposed, as stripes, are counted in under half the time.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vecsel.simd.building import (
    AVX2_ONLY,
    I8,
    I16,
    I32,
    I64,
    Array,
    add_products,
    call,
    constant,
    nibbles,
    read,
    shuffle,
    spread,
    vector_bytes,
    write,
)
from vecsel.simd.lanes import FLOATS, LANES, lanes_type
from vecsel.simd.rows import listed_row, operands, read_line, sixteen_sums

_WIDTH = 32  # of AVX2: two halves of sixteen bytes, which its shuffles keep apart
_BYTES, _SHORTS = ir.VectorType(I8, _WIDTH), ir.VectorType(I16, _WIDTH // 2)
_PER_BYTE = 4  # columns whose counts, of up to 56, are added up in a byte
TOGETHER = 4 if AVX2_ONLY else 1  # queries that share each read of a stripe


def _differences(builder: Any, own: Any, planes: Sequence[Any]) -> Any:
    """Return each byte's count, in which the planes weigh 1, 2 and 4."""
    sums = constant(I8, own.type.count, 0)
    for plane in reversed(planes):
        ones = call(builder, f"llvm.ctpop.v{own.type.count}i8", own.type, builder.xor(own, plane))
        sums = builder.add(builder.add(sums, sums), ones)
    return sums


def _count(builder: Any, width: int, lines: Array, rows: Array, at: Any, planes: Array) -> Any:
    def adder(offset: Any) -> Any:
        parts = [read_line(builder, width, planes.at(I64(plane)), offset) for plane in range(4)]

        def add(total: Any, row: Any) -> Any:
            line = read_line(builder, width, lines.at(row), offset)
            for own, *others, counted in zip(line, *parts, strict=True):
                sums = _differences(builder, own, others)
                total = add_products(builder, total, sums, counted, width=width)
            return total

        return add

    return sixteen_sums(builder, width, rows, at, lines.strides[0], adder)


def _pick(builder: Any, table: Any, places: Any) -> Any:
    return call(builder, "llvm.x86.avx2.pshuf.b", _BYTES, table, places)


def _columns(builder: Any, vectors: list[Any], size: int = 1) -> Any:
    """Yield the transpose of sixteen vectors in each half, depth first so that few are held."""
    if len(vectors) == 1:
        yield vectors[0]
        return
    for start in (0, 8):
        picks = [
            side + half + item + byte
            for half in (0, 16)
            for item in range(start, start + 8, size)
            for side in (0, _WIDTH)
            for byte in range(size)
        ]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        yield from _columns(builder, [shuffle(builder, *pair, picks) for pair in pairs], 2 * size)


def _table_at(builder: Any, start: Any, offset: Any, column: Any, nibble: int) -> Any:
    """Return where the table for a half byte is, among those of the query at `start`."""
    place = builder.add(offset, builder.add(builder.mul(column, I64(2)), I64(nibble)))
    return builder.gep(start, [builder.mul(place, I64(_WIDTH))])


def _transposed(builder: Any, lines: Array, rows: Array, at: Any) -> Callable[[Any], Any]:
    """Return what gives the sixteen columns of sixteen rows at an offset."""
    starts = [lines.at(listed_row(builder, rows, at, lane)) for lane in range(LANES)]
    return lambda offset: _columns(builder, [read(builder, own, _BYTES, offset) for own in starts])


def _look_up(builder: Any, columns: Callable[[Any], Any], tables: Array, starts: list[Any]) -> Any:
    """Return the counts of sixteen rows for each query. `starts` are those of their tables."""
    # Pairs of counts add up as int16, with the odd rows' also by themselves.
    totals = [[cgutils.alloca_once(builder, _SHORTS) for _ in range(2)] for _ in starts]
    for total in itertools.chain(*totals):
        builder.store(_all(0), total)
    with cgutils.for_range_slice(builder, I64(0), tables.shape[-2], I64(_WIDTH)) as (offset, _):
        counts = [constant(I8, _WIDTH, 0)] * len(starts)
        for column, values in enumerate(columns(offset)):
            for nibble, places in enumerate(nibbles(builder, values)):
                wanted = (_table_at(builder, at, offset, I64(column), nibble) for at in starts)
                found = [_pick(builder, read(builder, at, _BYTES), places) for at in wanted]
                counts = list(map(builder.add, counts, found))
            if (column + 1) % _PER_BYTE:
                continue
            for own, count in zip(totals, counts, strict=True):
                sums = builder.bitcast(count, _SHORTS)
                for total, part in zip(own, (sums, builder.lshr(sums, _all(8))), strict=True):
                    builder.store(builder.add(builder.load(total), part), total)
            counts = [constant(I8, _WIDTH, 0)] * len(starts)
    return [_in_order(builder, *map(builder.load, own)) for own in totals]


def _in_order(builder: Any, pairs: Any, odd: Any) -> Any:
    even = builder.sub(pairs, builder.shl(odd, _all(8)))
    picks = ([side + half + at for at in range(8) for side in (0, LANES)] for half in (0, 8))
    halves = (shuffle(builder, even, odd, own) for own in picks)
    wide = (builder.zext(half, ir.VectorType(I32, LANES)) for half in halves)
    return builder.sitofp(builder.add(*wide), FLOATS)


def _all(value: int) -> Any:
    return constant(I16, LANES, value)


@intrinsic
def tabulate(typing: Any, planes: Any, tables: Any) -> Any:
    """Fill uint8 `tables`, of 32 bytes for each byte of a plane, if this processor uses them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        wanted, out = operands(context, builder, signature, arguments)
        if vector_bytes(context) != _WIDTH:
            return
        every = ir.Constant(_BYTES, [*range(16)] * 2)
        with cgutils.for_range_slice(builder, I64(0), wanted.strides[0], I64(_WIDTH)) as (at, _):
            parts = [read(builder, wanted.at(I64(plane)), _BYTES, at) for plane in range(4)]
            with cgutils.for_range(builder, I64(16)) as loop:
                column = spread(builder, builder.trunc(loop.index, I8), _WIDTH)
                *bits, counted = (_pick(builder, part, column) for part in parts)
                split = zip(*(nibbles(builder, part) for part in bits), strict=True)
                for nibble, own in enumerate(split):
                    counts = builder.and_(_differences(builder, every, own), builder.neg(counted))
                    write(builder, _table_at(builder, out.start, at, loop.index, nibble), counts)

    return types.void(planes, tables), generate


@intrinsic
def count_mismatches(typing: Any, lines: Any, rows: Any, at: Any, planes: Any, tables: Any) -> Any:
    """Count, for sixteen int32 `rows` of `lines` from `at` on, the bits unlike three `planes`.

    These count once, twice and four times. A fourth plane has 1 in each byte that counts at all,
    and 0 in the others. `tables` are from `tabulate`. A plane has at most 2,048 bytes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, listed, first, wanted, filled = operands(context, builder, signature, arguments)
        if (width := vector_bytes(context)) == _WIDTH:
            columns = _transposed(builder, bits, listed, first)
            return _look_up(builder, columns, filled, [filled.start])[0]
        return _count(builder, width, bits, listed, first, wanted)

    fits = rows.dtype == types.int32
    return lanes_type(lines, rows, at, planes, tables) if fits else None, generate


@intrinsic
def write_stripe(typing: Any, lines: Any, rows: Any, at: Any, stripe: Any) -> Any:
    """Write the same sixteen rows to `stripe`, transposed. Only where `AVX2_ONLY`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        bits, listed, first, out = operands(context, builder, signature, arguments)
        columns = _transposed(builder, bits, listed, first)
        with cgutils.for_range_slice(builder, I64(0), bits.strides[0], I64(_WIDTH)) as (offset, _):
            for column, values in enumerate(columns(offset)):
                address = builder.gep(out.start, [_in_stripe(builder, offset, column)])
                write(builder, address, values)

    return types.void(lines, rows, at, stripe) if rows.dtype == types.int32 else None, generate


def _in_stripe(builder: Any, offset: Any, column: int) -> Any:
    return builder.add(builder.mul(offset, I64(LANES)), I64(column * _WIDTH))


@intrinsic
def count_in_stripe(typing: Any, stripe: Any, tables: Any) -> Any:
    """Count as `count_mismatches` does, and return a tuple with the counts for each query.

    `tables` are one query's, or those of `TOGETHER` queries along a first axis.
    """
    count = TOGETHER if tables.ndim == 3 else 1

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits, filled = operands(context, builder, signature, arguments)

        def columns(offset: Any) -> Any:
            for column in range(LANES):
                yield read(builder, bits.start, _BYTES, _in_stripe(builder, offset, column))

        counts = _look_up(builder, columns, filled, [filled.at(I64(at)) for at in range(count)])
        return context.make_tuple(builder, signature.return_type, counts)

    return types.UniTuple(lanes_type, count)(stripe, tables), generate
