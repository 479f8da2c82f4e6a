"""One bit a dimension, which rules most rows out before a scan reads their codes.

Rows and queries are centred and scaled as for the codes, then turned by a fixed random rotation.
After it, the error of an estimate from signs is known whatever the data, as in RaBitQ.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import fixed_kernel, inlined, kernel
from vecsel.records import Doubles, Float, Floats, Int, Integers, Mask
from vecsel.search.codes import Codes, weighted_rows
from vecsel.search.estimates import Int8, query_for_codes, query_room, start_estimates
from vecsel.search.exact import Bounded, Job, Table
from vecsel.search.scan import block_room, scan_block
from vecsel.simd.lanes import LANES, load, lowest_bit, not_under
from vecsel.simd.rows import count_mismatches
from vecsel.store.arrays import aligned_bytes

Words = NDArray[np.uint64]

_BLOCK = 1024  # rows that are sifted before the k-th score is raised
_STEP = 0.586  # between a query's eight levels, in standard deviations
_QUERY_ERROR = 0.05  # the share of a query's square that those levels usually lose, and a little
_MORE_ERRORS = 0.25  # a row now has two chances to be missed


class Signs(NamedTuple):
    words: Words  # (groups, D / 64, lanes), where D is a power of two
    gains: Floats  # (groups, lanes): times its signs, a row's best stand-in for itself
    errors: Floats  # (groups, lanes): of an estimate, for a query of length 1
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
def _take_signs(rows: Floats, codes: Codes, signs: Signs, start: int, work: Floats) -> None:
    """`work` has room for (D + 2, lanes) values."""
    size = signs.flips.shape[1]
    values, sizes, squares = work[: -2 * LANES], work[-2 * LANES : -LANES], work[-LANES:]
    for first in range(0, len(rows), LANES):
        group = (start + first) // LANES
        for j in range(len(work)):
            work[j] = 0
        for lane in range(min(LANES, len(rows) - first)):
            for j in range(rows.shape[1]):
                centred = rows[first + lane, j] - codes.center[j]
                values[np.uint64(j * LANES + lane)] = centred / codes.steps[j]
        _rotate(values, signs.flips, np.int64(LANES))
        for j in range(size):
            words, own = signs.words[group, j >> 6], values[j * LANES :]
            for lane in range(LANES):
                words[lane] |= np.uint64(own[lane] > 0) << np.uint64(j & 63)
                sizes[lane] += abs(own[lane])
                squares[lane] += own[lane] * own[lane]
        for lane in range(LANES):
            gain = squares[lane] / max(sizes[lane], 1e-30)
            variance = gain * gain * (1 + _QUERY_ERROR) - squares[lane] / size
            # A row too long for float32 gets an infinite error, and so is never ruled out.
            known = variance < np.inf
            signs.gains[group, lane] = gain if known else 0
            signs.errors[group, lane] = np.sqrt(max(variance, 0)) if known else np.inf


@functools.cache
def _flips(size: int) -> Floats:
    return np.array(np.random.default_rng(0).choice([-1, 1], (2, size)) / np.sqrt(size), np.float32)


def sign_words(count: int, dimension: int) -> tuple[int, int, int]:
    """Return the shape of the words for so many rows."""
    return -(-count // LANES), max(1 << (dimension - 1).bit_length(), 64) // 64, LANES


def make_signs(table: Table, codes: Codes, weights: Floats, variance: Doubles) -> Signs:
    """The weights and the variance must be those of the codes."""
    count, shape = len(table.vectors), sign_words(*table.vectors.shape)
    groups, size = shape[0], 64 * shape[1]
    words = aligned_bytes(groups * LANES * size // 8).view(np.uint64).reshape(shape)
    words.fill(0)
    gains, errors = np.zeros((2, groups, LANES), np.float32)
    signs, work = Signs(words, gains, errors, _flips(size)), np.empty((size + 2) * LANES, "f4")
    for start in range(0, count, 256):
        rows = weighted_rows(table, weights, variance, np.arange(start, min(start + 256, count)))
        _take_signs(rows, codes, signs, start, work)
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
def _sift_block(
    signs: Signs,
    start: Int,
    stop: Int,
    scope: Mask,
    planes: Words,
    line: Doubles,
    least: Float,
    out: Integers,
) -> Int:
    """List the rows in scope that may score `least` above the centre, and return their number."""
    count, most, gain, lift = np.int64(0), 7 * 64 * len(planes), line[0], line[1]
    for first in range(start, stop, LANES):
        group = first >> 4
        dots = most - 2 * count_mismatches(signs.words, group, planes)
        bounds = load(signs.gains, group) * gain * dots + load(signs.errors, group) * lift
        bits = not_under(bounds, least)
        while bits:
            row, bits = first + lowest_bit(bits), bits & (bits - 1)
            if row < stop and (len(scope) == 0 or scope[np.uint64(row)]):
                out[np.uint64(count)], count = row, count + 1
    return count


class _Work(NamedTuple):
    room: Int8
    planes: Words  # (queries, D / 64, 3)
    lines: Doubles  # (queries, 3): the gain and the lift of the levels, and the centre's score
    turned: Floats  # (D,)
    passed: Integers
    bounds: Floats
    heap: Integers


@fixed_kernel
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
    room, planes, lines, turned, passed, bounds, heap = work
    for query in range(len(job.queries)):
        estimator, line = start_estimates(codes, job, query, errors, room[query]), lines[query]
        values, length = query_for_codes(job, query), estimator.deviation
        line[0], error = _take_levels(codes, signs, values, length, turned, planes[query])
        line[1], line[2] = (errors + _MORE_ERRORS) * error * length, estimator.offset
    for start in range(0, len(codes.scales), _BLOCK):
        stop = min(start + _BLOCK, len(codes.scales))
        for query in range(len(job.queries)):
            least = job.scores[query, -1] - lines[query, 2]
            count = _sift_block(
                signs, start, stop, scope, planes[query], lines[query], least, passed
            )
            block = Bounded(passed[:count], bounds, heap)
            scan_block(table, codes, job, query, base, block, room[query], count > 0)


def sift(
    table: Table, codes: Codes, signs: Signs, job: Job, base: int, scope: Mask, errors: float
) -> None:
    """Do as `scan` for the rows in `scope` (empty: all), but read the signs of all rows first."""
    count, words = len(job.queries), signs.words.shape[1]
    work = _Work(
        query_room(codes, count),
        np.empty((count, words, 3), np.uint64),
        np.empty((count, 3)),
        np.empty(64 * words, np.float32),
        np.empty(_BLOCK, np.int32),
        *block_room(),
    )
    _sift(table, codes, signs, job, base, scope, errors, work)
