"""The inner step of a matrix product: eight rows times up to three columns of lanes."""

import functools
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vecsel.simd.building import (
    F32,
    I8,
    I32,
    I64,
    Array,
    add_pair_products,
    add_products,
    call,
    constant,
    fetch,
    read,
    spread,
    vector_bytes,
    write,
)
from vecsel.simd.lanes import FLOATS, LANES, WORDS

TILE_ROWS = 8
TILE_GROUPS = 3  # their 24 sums, and what they are made of, fill the registers of AVX-512

_AHEAD = 4096  # bytes between the fetching of weights and their use
_BYTES = ir.VectorType(I8, 4 * LANES)


def tiles_are_fast() -> bool:
    """Tell whether this processor has AVX-512 VNNI. On any other, tiles are right but slow."""
    return bool(get_host_cpu_features().get("avx512vnni"))


def _multiply(builder: Any, rows: Any, columns: Any, depth: Any, add: Any, zero: Any) -> list[Any]:
    """Return each column's sum for each row. The first two give their values at a step."""
    sums: list[Any] = []
    with cgutils.for_range(builder, depth) as step:
        sides = columns(step.index)
        for row in rows(step.index):
            for side in sides:
                sums.append(zero[len(sums)])
                builder.store(add(builder.load(sums[-1]), row, side), sums[-1])
    return [builder.load(total) for total in sums]


def _zeros(builder: Any, element: Any, count: int) -> list[Any]:
    return [cgutils.alloca_once_value(builder, constant(element, LANES, 0)) for _ in range(count)]


def _add_bytes(builder: Any, total: Any, *sides: Any, width: int) -> Any:
    return add_products(builder, total, *(builder.bitcast(s, _BYTES) for s in sides), width=width)


def _add_codes(builder: Any, total: Any, *sides: Any, width: int) -> Any:
    return _add_bytes(builder, total, *reversed(sides), width=width)


def _multiply_words(
    add_words: Any, context: Any, builder: Any, signature: Any, arguments: Any
) -> None:
    left, right, sums = (
        Array(context, builder, *pair) for pair in zip(signature.args, arguments, strict=True)
    )
    width = 64 if vector_bytes(context) == 64 else 16  # AVX2's own instruction would overflow
    add = functools.partial(add_words, builder, width=width)

    def rows(step: Any) -> Any:
        fetch(builder, builder.gep(left.at(step), [I64(_AHEAD)]))
        for row in range(TILE_ROWS):
            yield spread(builder, read(builder, left.at(step), I32, I64(4 * row)), LANES)

    for count in range(1, TILE_GROUPS + 1):
        groups = list(map(I64, range(count)))

        def columns(step: Any, groups: list[Any] = groups) -> list[Any]:
            return [read(builder, right.at(group, step), WORDS) for group in groups]

        with builder.if_then(builder.icmp_signed("==", right.shape[0], I64(count))):
            zeros = _zeros(builder, I32, TILE_ROWS * count)
            totals = _multiply(builder, rows, columns, left.shape[0], add, zeros)
            for place, total in enumerate(totals):
                address = sums.at(groups[place % count], I64(place // count))
                write(builder, address, builder.sitofp(total, FLOATS))


@intrinsic
def multiply_bytes(typing: Any, weights: Any, values: Any, out: Any) -> Any:
    """Write `out[g, r] = sum(weights[j, r] * values[g, j] for j)`, four bytes to an item.

    `weights` (depth, 8) holds unsigned bytes and `values` (groups, depth, lanes) signed ones.
    `out` (groups, 8, lanes) is float32. There are one to three groups.
    """
    return types.void(weights, values, out), functools.partial(_multiply_words, _add_bytes)


@intrinsic
def multiply_codes(typing: Any, weights: Any, values: Any, out: Any) -> Any:
    """The same with signed `weights` and unsigned `values`."""
    return types.void(weights, values, out), functools.partial(_multiply_words, _add_codes)


@intrinsic
def multiply_pairs(typing: Any, weights: Any, values: Any, out: Any) -> Any:
    """The same with two int16 to an item on both sides. Each sum must fit into an int32."""
    return types.void(weights, values, out), functools.partial(_multiply_words, add_pair_products)


@intrinsic
def multiply_floats(typing: Any, left: Any, right: Any, out: Any) -> Any:
    """Write `out[r] = sum(left[r, j] * right[j] for j)`, adding in the order of j.

    `left` is (8, depth) with any strides, `right` (depth, lanes) and `out` (8, lanes).
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first, second, sums = (
            Array(context, builder, *pair) for pair in zip(signature.args, arguments, strict=True)
        )

        def rows(step: Any) -> Any:
            for row in range(TILE_ROWS):
                yield spread(builder, read(builder, first.at(I64(row), step), F32), LANES)

        totals = _multiply(
            builder,
            rows,
            lambda step: [read(builder, second.at(step), FLOATS)],
            first.shape[1],
            lambda total, *sides: call(builder, "llvm.fmuladd.v16f32", FLOATS, *sides, total),
            _zeros(builder, F32, TILE_ROWS),
        )
        for row, total in enumerate(totals):
            write(builder, sums.at(I64(row)), total)

    return types.void(left, right, out), generate
