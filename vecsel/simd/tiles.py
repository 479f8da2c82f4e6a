"""The inner step of a matrix product: eight rows times up to three columns of lanes."""

import functools
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_features
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from vecsel.simd.building import (
    I8,
    I32,
    I64,
    Array,
    add_pair_products,
    add_products,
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
    for count in range(1, TILE_GROUPS + 1):
        with builder.if_then(builder.icmp_signed("==", right.shape[0], I64(count))):
            totals = {
                (group, row): cgutils.alloca_once_value(builder, constant(I32, LANES, 0))
                for row in range(TILE_ROWS)
                for group in range(count)
            }
            with cgutils.for_range(builder, left.shape[0]) as loop:
                step = loop.index
                if signature.args[0].layout == "C":  # weights, which follow each other in memory
                    fetch(builder, builder.gep(left.at(step), [I64(_AHEAD)]))
                sides = [read(builder, right.at(I64(group), step), WORDS) for group in range(count)]
                for row in range(TILE_ROWS):
                    word = spread(builder, read(builder, left.at(step, I64(row)), I32), LANES)
                    for group, side in enumerate(sides):
                        total = builder.load(totals[group, row])
                        total = add_words(builder, total, word, side, width=width)
                        builder.store(total, totals[group, row])
            for place, total in totals.items():
                address = sums.at(*map(I64, place))
                write(builder, address, builder.sitofp(builder.load(total), FLOATS))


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
