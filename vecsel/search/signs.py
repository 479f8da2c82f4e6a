"""One bit a dimension, which rules most rows out before a scan reads their codes.

Rows and queries are centred and scaled as for the codes, then turned by a fixed random rotation.
After it, the error of an estimate from signs is known whatever the data, as in RaBitQ.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import inlined, kernel
from vecsel.records import Doubles, Floats, Integers, Mask
from vecsel.search.codes import (
    Codes,
    Estimator,
    estimate,
    rounded_queries,
    start_estimates,
    weighted_rows,
)
from vecsel.search.exact import Job, Table, rescore, start_query
from vecsel.search.heaps import Float, Int, pack, push
from vecsel.search.simd import count_mismatches, prefetch
from vecsel.store.arrays import aligned_bytes

Words = NDArray[np.uint64]

BLOCK = 512  # rows whose signs lie together, word by word
_LANES = 16  # rows that are rotated at once
_STEP = 0.586  # between a query's eight levels, in standard deviations
_QUERY_ERROR = 0.05  # the share of a query's square that those levels usually lose, and a little
_MORE_ERRORS = 0.25  # a row now has two chances to be missed


class Signs(NamedTuple):
    words: Words  # (blocks, D / 64, BLOCK), where D is a power of two
    gains: Floats  # (blocks, BLOCK): times its signs, a row's best stand-in for itself
    errors: Floats  # (blocks, BLOCK): of an estimate, for a query of length 1
    flips: Floats  # (2, D): the rotation's random signs


@inlined
def _rotate(values: Floats, flips: Floats, lanes: Int) -> None:
    """Rotate (D, lanes) values, which are flat, by two rounds of flips and Hadamard's transform."""
    for turn in range(2):
        for j in range(flips.shape[1]):
            for lane in range(lanes):
                values[np.uint64(j * lanes + lane)] *= flips[turn, j]
        half = lanes
        while half < len(values):
            for start in range(0, len(values), 2 * half):
                low, high = values[start : start + half], values[start + half : start + 2 * half]
                for j in range(half):
                    low[j], high[j] = low[j] + high[j], low[j] - high[j]
            half *= 2


@kernel
def _take_signs(rows: Floats, codes: Codes, signs: Signs, block: int, work: Floats) -> None:
    """`work` has room for (D + 2, lanes) values."""
    size = signs.flips.shape[1]
    values, sizes, squares = work[: -2 * _LANES], work[-2 * _LANES : -_LANES], work[-_LANES:]
    for first in range(0, len(rows), _LANES):
        for j in range(len(work)):
            work[j] = 0
        for lane in range(min(_LANES, len(rows) - first)):
            for j in range(rows.shape[1]):
                centred = rows[first + lane, j] - codes.center[j]
                values[np.uint64(j * _LANES + lane)] = centred / codes.steps[j]
        _rotate(values, signs.flips, np.int64(_LANES))
        for j in range(size):
            words, own = signs.words[block, j >> 6, first:], values[j * _LANES :]
            for lane in range(_LANES):
                words[lane] |= np.uint64(own[lane] > 0) << np.uint64(j & 63)
                sizes[lane] += abs(own[lane])
                squares[lane] += own[lane] * own[lane]
        for lane in range(_LANES):
            gain = squares[lane] / max(sizes[lane], 1e-30)
            variance = gain * gain * (1 + _QUERY_ERROR) - squares[lane] / size
            # A row too long for float32 gets an infinite error, and so is never ruled out.
            known = variance < np.inf
            signs.gains[block, first + lane] = gain if known else 0
            signs.errors[block, first + lane] = np.sqrt(max(variance, 0)) if known else np.inf


@functools.cache
def _flips(size: int) -> Floats:
    return np.array(np.random.default_rng(0).choice([-1, 1], (2, size)) / np.sqrt(size), np.float32)


def make_signs(table: Table, codes: Codes, weights: Floats, variance: Doubles) -> Signs:
    """The weights and the variance must be those of the codes."""
    (count, dimension), blocks = table.vectors.shape, -(-len(table.vectors) // BLOCK)
    size = max(1 << (dimension - 1).bit_length(), 64)
    words = aligned_bytes(blocks * BLOCK * size // 8).view(np.uint64).reshape(blocks, -1, BLOCK)
    words.fill(0)
    gains, errors = np.zeros((2, blocks, BLOCK), np.float32)
    signs, work = Signs(words, gains, errors, _flips(size)), np.empty((size + 2) * _LANES, "f4")
    for block, start in enumerate(range(0, count, BLOCK)):
        rows = weighted_rows(table, weights, variance, np.arange(start, min(start + BLOCK, count)))
        _take_signs(rows, codes, signs, block, work)
    return signs


@inlined
def _take_levels(
    codes: Codes, signs: Signs, values: Floats, length: Float, turned: Floats, planes: Words
) -> tuple[Float, Float]:
    """Write a query's three bits a dimension. Return its gain, and its error against the usual."""
    size = len(turned)
    for j in range(size):
        turned[j] = 0
    for j in range(len(values)):
        turned[j] = np.float64(values[j]) * codes.steps[j] / max(length, 1e-300)
    _rotate(turned, signs.flips, np.int64(1))
    per_step, product, squares = np.float32(np.sqrt(size) / _STEP), 0.0, 0.0
    for word in range(size // 64):
        low = middle = high = np.uint64(0)
        for bit in range(64):
            value = turned[np.uint64(64 * word + bit)]
            level = np.uint64(np.int32(min(max(value * per_step + 4, 0.0), 7.0)) & 7)
            low |= (level & np.uint64(1)) << np.uint64(bit)
            middle |= (level >> np.uint64(1) & np.uint64(1)) << np.uint64(bit)
            high |= (level >> np.uint64(2)) << np.uint64(bit)
            odd = 2 * np.int64(level) - 7
            product, squares = product + odd * value, squares + odd * odd
        planes[word, 0], planes[word, 1], planes[word, 2] = low, middle, high
    if not product > 0:
        return 0.0, 1.0
    lost = squares / (product * product) - 1
    return length / product, np.sqrt(max(lost / _QUERY_ERROR, 1.0))


@inlined
def _bounds(
    signs: Signs, block: Int, planes: Words, gain: Float, lift: Float, sums: Integers, out: Floats
) -> None:
    """Write the most that each row of a block may score above the centre."""
    count_mismatches(signs.words[block], planes, sums)
    gains, errors, most = signs.gains[block], signs.errors[block], np.int32(7 * 64 * len(planes))
    for place in range(BLOCK):
        dot = np.float32(np.int32(most - 2 * sums[place]))
        out[place] = gains[place] * gain * dot + errors[place] * lift


class _Work(NamedTuple):
    rounded: NDArray[np.int8]  # (queries, 2w)
    planes: Words  # (queries, D / 64, 3)
    saved: Doubles  # (queries, 7): the estimator, and the gain and the lift of the levels
    values: Floats  # (D + BLOCK,)
    sums: Integers  # (BLOCK,)
    heap: Integers  # (BLOCK,)


@kernel
def _sift(
    table: Table,
    codes: Codes,
    signs: Signs,
    job: Job,
    base: int,
    scope: Mask,
    errors: float,
    work: _Work,
) -> None:
    bounds, passed = work.values[-BLOCK:], work.sums
    for query in range(len(job.queries)):
        saved, estimator = (
            work.saved[query],
            start_estimates(codes, job, query, work.rounded[query]),
        )
        values = job.queries[query] if len(job.variance) else job.work[0]
        gain, error = _take_levels(
            codes, signs, values, estimator.deviation, work.values[:-BLOCK], work.planes[query]
        )
        for place, value in enumerate(estimator):
            saved[place] = value
        saved[5], saved[6] = gain, (errors + _MORE_ERRORS) * error * estimator.deviation
    for block in range(len(signs.words)):
        for query in range(len(job.queries)):
            saved, floor = work.saved[query], job.scores[query, -1]
            gain, lift = np.float32(saved[5]), np.float32(saved[6])
            _bounds(signs, block, work.planes[query], gain, lift, work.sums, bounds)
            least, count, size = np.float32(floor - saved[0]), 0, np.int64(0)
            for start in range(0, BLOCK, 16):
                some, any_passes = bounds[start:], False
                for place in range(16):
                    any_passes |= not some[place] < least
                if not any_passes:
                    continue
                for place in range(16):
                    passed[count] = number = block * BLOCK + start + place
                    count += (not some[place] < least) & (number < len(codes.scales))
            for place in range(count):
                prefetch(codes.packed, np.int64(passed[place]))
            estimator = Estimator(saved[0], saved[1], saved[2], saved[3], saved[4])
            for place in range(count):
                row = np.int64(passed[place])
                if len(scope) == 0 or scope[row]:
                    bound = estimate(codes, row, work.rounded[query], estimator, errors)
                    if bound >= floor:
                        size = push(work.heap, size, pack(bound, row))
            if size > 0:
                start_query(job, query)
                rescore(table, job, query, base, work.heap, size)


def sift(
    table: Table, codes: Codes, signs: Signs, job: Job, base: int, scope: Mask, errors: float
) -> None:
    """Do as `scan` for the rows in `scope` (empty: all), but read the signs of all rows first."""
    count, words = len(job.queries), signs.words.shape[1]
    work = _Work(
        rounded_queries(codes, count),
        np.empty((count, words, 3), np.uint64),
        np.empty((count, 7)),
        np.empty(64 * words + BLOCK, np.float32),
        np.empty(BLOCK, np.int32),
        np.empty(BLOCK, np.int64),
    )
    _sift(table, codes, signs, job, base, scope, errors, work)
