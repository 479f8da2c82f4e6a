"""Rounds a group of tokens for a product. Arrays are (features, lanes), and a token is a lane.

A token's features are centred, scaled and turned by Hadamard's transform, which spreads the few
large ones over their neighbours. Then the token gets its own step.

AVX2 multiplies bytes quickly only if a run of their products adds up in int16. By Cauchy and
Schwarz it does, once the run's weights and its features are both limited in length. So there each
half of a run gets the least multiple of the token's step that keeps it within its limit.
"""

import numpy as np

from vecsel.jit import inlined
from vecsel.records import Floats, Int
from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.lanes import (
    ROUNDER,
    Lanes,
    as_bytes,
    as_pairs,
    load,
    magnitude,
    root,
    splat,
    store,
)
from vecsel.simd.tiles import SHORT_RUN

TURNED = 64  # features that are turned together
# In sixteen bits, a token and a row of weights get these lengths, so no sum overflows.
TOKEN_LENGTH, WEIGHTS_LENGTH = 32_700, 65_000
BYTE_ZERO = 128  # of weights in eight bits
RUN_WEIGHTS_LENGTH = 200  # the most for those in half a run
_RUN_LENGTH = 32_767 / RUN_WEIGHTS_LENGTH - 2.01  # rounding sixteen features adds up to 2
_RUN = 4 * SHORT_RUN  # features


@inlined
def load_four(rows: Floats, at: Int, step: Int) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    first, second = load(rows, at), load(rows, at + step)
    return first, second, load(rows, at + 2 * step), load(rows, at + 3 * step)


@inlined
def _turn_eight(rows: Floats, at: Int, step: Int) -> None:
    (a, b, c, d), (e, f, g, h) = load_four(rows, at, step), load_four(rows, at + 4 * step, step)
    a, b, c, d, e, f, g, h = a + b, a - b, c + d, c - d, e + f, e - f, g + h, g - h
    a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
    for place, value in enumerate((a + e, b + f, c + g, d + h, a - e, b - f, c - g, d - h)):
        store(rows, at + place * step, value)


@inlined
def turn(source: Floats, before: Floats, turned: Floats) -> None:
    for start in range(0, len(before), TURNED):
        for j in range(start, start + TURNED):
            line = before[np.uint64(j)]
            store(turned, j, load(source, j) * line[0] + line[1])
        for step, stride in ((1, 8), (8, 1)):
            for part in range(8):
                _turn_eight(turned, start + part * stride, step)


@inlined
def _round_words(
    turned: Floats, start: Int, stop: Int, first_step: Lanes, last_step: Lanes, rounded: Floats
) -> tuple[Lanes, Lanes]:
    """Round the first two of each four features, and the last two. Return the sums of both."""
    first_gain, last_gain, firsts, lasts = 1 / first_step, 1 / last_step, splat(0), splat(0)
    for j in range(start, stop, 4):
        a, b, c, d = load_four(turned, j, np.int64(1))
        a, b = a * first_gain + ROUNDER, b * first_gain + ROUNDER
        c, d = c * last_gain + ROUNDER, d * last_gain + ROUNDER
        store(rounded, j >> 2, as_bytes(a, b, c, d))
        firsts = firsts + ((a - ROUNDER) + (b - ROUNDER))
        lasts = lasts + ((c - ROUNDER) + (d - ROUNDER))
    return firsts, lasts


@inlined
def _round_evenly(turned: Floats, rounded: Floats, steps: Floats) -> None:
    top, count = splat(1e-20), len(turned)
    for j in range(0, count, 4):
        a, b, c, d = load_four(turned, j, np.int64(1))
        top = max(top, max(max(magnitude(a), magnitude(b)), max(magnitude(c), magnitude(d))))
    firsts, lasts = _round_words(turned, np.int64(0), count, top / 127, top / 127, rounded)
    store(steps, 0, top / 127)
    store(steps, 1, (firsts + lasts) * BYTE_ZERO)


@inlined
def _least_step(turned: Floats, start: Int) -> Lanes:
    """Return it for half a run. A pair of up to 128, times weights of up to 255, fits an int16."""
    pair = squares = splat(1e-30)
    for j in range(start, start + _RUN, 4):
        a, b = load(turned, j), load(turned, j + 1)
        pair, squares = max(pair, magnitude(a) + magnitude(b)), squares + (a * a + b * b)
    return max(pair * (1 / 127), root(squares) * (1 / _RUN_LENGTH))


@inlined
def _round_in_runs(turned: Floats, rounded: Floats, steps: Floats) -> None:
    """After the words, leave two rows for each run, as `multiply_bytes` takes them."""
    rows, runs, top = rounded[len(turned) >> 2 :], len(turned) // _RUN, splat(0)
    for half in range(2 * runs):
        least = _least_step(turned, (half >> 1) * _RUN + 2 * (half & 1))
        store(rows, half, least)
        top = max(top, least)
    step = top / (2**15 // runs - 1)  # so that all runs add up in int32
    gain = 1 / step
    for run in range(runs):
        first = max(load(rows, 2 * run) * gain + 0.5, 1) + ROUNDER
        last = max(load(rows, 2 * run + 1) * gain + 0.5, 1) + ROUNDER
        own = (first - ROUNDER) * step, (last - ROUNDER) * step
        firsts, lasts = _round_words(turned, run * _RUN, (run + 1) * _RUN, *own, rounded)
        store(rows, 2 * run, as_pairs(ROUNDER - firsts * BYTE_ZERO, ROUNDER - lasts * BYTE_ZERO))
        store(rows, 2 * run + 1, as_pairs(first, last))
    store(steps, 0, step)
    store(steps, 1, splat(0))


round_to_bytes = _round_in_runs if AVX2_ONLY else _round_evenly


@inlined
def gain_for_pairs(rows: Floats) -> Lanes:
    squares = splat(1e-30)
    for j in range(0, len(rows), 4):
        a, b, c, d = load_four(rows, j, np.int64(1))
        squares = squares + ((a * a + b * b) + (c * c + d * d))
    return TOKEN_LENGTH / root(squares)


@inlined
def store_pairs(rows: Floats, gain: Lanes, pairs: Floats) -> None:
    """Round to int16, two rows to a row of words. `pairs` may be `rows` itself."""
    for j in range(0, len(rows), 2):
        pair = as_pairs(load(rows, j) * gain + ROUNDER, load(rows, j + 1) * gain + ROUNDER)
        store(pairs, j >> 1, pair)


@inlined
def round_to_pairs(turned: Floats, rounded: Floats, steps: Floats) -> None:
    gain = gain_for_pairs(turned)
    store_pairs(turned, gain, rounded)
    store(steps, 0, 1 / gain)
    store(steps, 1, splat(0))
