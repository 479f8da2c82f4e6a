"""The inner step of a matrix product: eight rows times up to three columns of lanes."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vecsel.simd.building import (
    AVX2_ONLY,
    F32,
    I8,
    I16,
    I32,
    I64,
    Array,
    add_pair_products,
    add_products,
    constant,
    fetch,
    read,
    short_products,
    spread,
    vector_bytes,
    write,
)
from vecsel.simd.lanes import LANES

TILE_ROWS = 8
TILE_GROUPS = 3  # their 24 sums, and what they are made of, fill the registers of AVX-512

_AHEAD = 4096  # bytes between the fetching of weights and their use
_FEW_ROWS = 4  # times one group, all that the sixteen registers of AVX2 hold
SHORT_RUN = 8  # words whose products of bytes add up in int16, with AVX2


def tiles_are_fast() -> bool:
    """Tell whether this processor has AVX2. On any other, tiles are right but slow."""
    return bool(get_host_cpu_features().get("avx2"))


def _add_codes(builder: Any, total: Any, signed: Any, unsigned: Any, *, width: int) -> Any:
    kind = ir.VectorType(I8, 4 * total.type.count)
    sides = (builder.bitcast(side, kind) for side in (unsigned, signed))
    return add_products(builder, total, *sides, width=width)


def _add_bytes(builder: Any, total: Any, unsigned: Any, signed: Any, *, width: int) -> Any:
    return _add_codes(builder, total, signed, unsigned, width=width)


def _add_short_codes(builder: Any, shorts: Any, signed: Any, unsigned: Any, *, width: int) -> Any:
    return builder.add(shorts, short_products(builder, unsigned, signed))


def _add_short_bytes(builder: Any, shorts: Any, unsigned: Any, signed: Any, *, width: int) -> Any:
    return _add_short_codes(builder, shorts, signed, unsigned, width=width)


def _plain_ends(builder: Any, arrays: list[Array], start: Any, column: Any) -> Any:
    return constant(I16, 16, 0), constant(I16, 16, 1)


def _stored_ends(builder: Any, arrays: list[Array], start: Any, column: Any) -> Any:
    (left, right, _), (group, at) = arrays, column
    first = builder.add(left.shape[0], builder.udiv(start, I64(SHORT_RUN // 2)))
    rows = first, builder.add(first, I64(1))
    return [read(builder, right.at(group, row, at), ir.VectorType(I16, 16)) for row in rows]


class _Product(NamedTuple):
    add: Callable[..., Any]  # one word's products to the sums
    ends: Callable[..., Any] | None = None  # of short sums: their start, and what multiplies them
    streams: bool = True  # whether contiguous weights come from memory, and are fetched ahead


_PAIRS = _Product(add_pair_products)
_BYTES = _Product(_add_short_bytes, _stored_ends) if AVX2_ONLY else _Product(_add_bytes)
_CODES = (
    _Product(_add_short_codes, _plain_ends, streams=False) if AVX2_ONLY else _Product(_add_codes)
)


def _multiply_part(
    product: _Product,
    builder: Any,
    width: int,
    arrays: list[Array],
    groups: list[Any],
    rows: range,
    lanes: int = LANES,
) -> None:
    (left, right, sums), count = arrays, max(width // 4, LANES // 2)
    zero, run = constant(I32, count, 0), SHORT_RUN if product.ends else 1
    streams = product.streams and left.contiguous
    columns = [(group, I64(lane)) for group in groups for lane in range(0, lanes, count)]
    places = list(itertools.product(rows, range(len(columns))))
    totals = [cgutils.alloca_once(builder, zero.type) for _ in places]
    for total in totals:
        builder.store(zero, total)
    with cgutils.for_range_slice(builder, I64(0), left.shape[0], I64(run)) as (start, _):
        if product.ends:
            ends = [product.ends(builder, arrays, start, column) for column in columns]
            added = [ends[column][0] for _, column in places]
        else:
            added = list(map(builder.load, totals))
        for later in range(run):
            step = builder.add(start, I64(later))
            if streams and not rows[0] and not later % 2:  # two words fill a line
                fetch(builder, builder.gep(left.at(step), [I64(_AHEAD)]))
            sides = [read(builder, right.at(group, step, at), zero.type) for group, at in columns]
            for place, (row, column) in enumerate(places):
                if not column:
                    word = spread(builder, read(builder, left.at(step, I64(row)), I32), count)
                added[place] = product.add(builder, added[place], word, sides[column], width=width)
        if product.ends:
            added = [
                add_pair_products(builder, builder.load(total), own, ends[column][1], width=width)
                for total, own, (_, column) in zip(totals, added, places, strict=True)
            ]
        for total, own in zip(totals, added, strict=True):
            builder.store(own, total)
    for total, (row, column) in zip(totals, places, strict=True):
        group, at = columns[column]
        floats = builder.sitofp(builder.load(total), ir.VectorType(F32, count))
        write(builder, sums.at(group, I64(row), at), floats)


def _multiply_words(
    product: _Product, context: Any, builder: Any, signature: Any, arguments: Any
) -> None:
    """A fourth argument, if there is one, is the number of lanes that must be written."""
    pairs = zip(signature.args[:3], arguments, strict=False)
    arrays = [Array(context, builder, *pair) for pair in pairs]
    width, groups = vector_bytes(context), arrays[1].shape[0]
    multiply = functools.partial(_multiply_part, product, builder, width, arrays)
    if width == 64:
        for count in range(1, TILE_GROUPS + 1):
            with builder.if_then(builder.icmp_signed("==", groups, I64(count))):
                multiply(list(map(I64, range(count))), range(TILE_ROWS))
        return
    if len(arguments) > 3:
        whole = builder.sdiv(builder.add(arguments[3], I64(LANES // 2 - 1)), I64(LANES))
        with builder.if_then(fewer := builder.icmp_signed("<", whole, groups)):
            multiply([whole], range(TILE_ROWS), LANES // 2)
        groups = builder.select(fewer, whole, groups)
    with cgutils.for_range(builder, groups) as group:
        for first in range(0, TILE_ROWS, _FEW_ROWS):
            multiply([group.index], range(first, first + _FEW_ROWS))


@intrinsic
def multiply_bytes(typing: Any, weights: Any, values: Any, out: Any, lanes: Any) -> Any:
    """Write `out[g, r] = sum(weights[j, r] * values[g, j] for j)`, four bytes to an item.

    `weights` (depth, 8) holds unsigned bytes and `values` (groups, depth, lanes) signed ones.
    `out` (groups, 8, lanes) is float32. There are one to three groups. Only so many `lanes`,
    counted through the groups, are sure to be written.

    With `AVX2_ONLY`, an item's first two products add up in one int16 over a run, and its last two
    in another. Each pair of products must fit, and so must the run's result, which may wrap on the
    way. Two rows of int16 for each run follow the `depth` rows of `values`: what the sums start
    from, and what they are then multiplied by.
    """
    return types.void(weights, values, out, types.int64), functools.partial(_multiply_words, _BYTES)


@intrinsic
def multiply_codes(typing: Any, weights: Any, values: Any, out: Any) -> Any:
    """Write such sums for `weights` from -127 to 127, and `values` from 0 to 127.

    With `AVX2_ONLY` they add up over the same runs, from zero, and each run's result must fit.
    """
    return types.void(weights, values, out), functools.partial(_multiply_words, _CODES)


@intrinsic
def multiply_pairs(typing: Any, weights: Any, values: Any, out: Any) -> Any:
    """The same with two int16 to an item on both sides. Each sum must fit into an int32."""
    return types.void(weights, values, out), functools.partial(_multiply_words, _PAIRS)


@intrinsic
def multiply_first_pairs(typing: Any, weights: Any, values: Any, out: Any, lanes: Any) -> Any:
    """The same for so many `lanes`, as in `multiply_bytes`."""
    return types.void(weights, values, out, types.int64), functools.partial(_multiply_words, _PAIRS)
