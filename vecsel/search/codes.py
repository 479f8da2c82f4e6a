"""Four-bit codes, the estimates that they give, and the scan over them.

A value is about `center[j] + steps[j] * scales[row] * (code - zeros[j])`. Each row has its own
scale, so nothing is clipped. Each dimension has its own random zero, so rounding errors are
independent. The error of an estimate is therefore known for any data, sparse or unnormalised.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import inlined, kernel
from vecsel.records import Doubles, Floats, Integers
from vecsel.search.exact import Job, Table, rescore, start_query
from vecsel.search.heaps import Float, Int, pack, push
from vecsel.search.simd import LINE, dot_codes, prefetch
from vecsel.store.arrays import aligned_bytes
from vecsel.weights import Moments, weigh_locally

SCAN_BLOCK = 2048  # rows whose codes stay in the cache while each query of a batch visits them
_SAMPLE = 8192  # rows that the center and the steps are taken from


class Codes(NamedTuple):
    packed: NDArray[np.uint8]  # (n, w), w a multiple of 64
    scales: Floats  # (n,)
    center: Floats  # (d,)
    steps: Floats  # (d,)
    zeros: Floats  # (d,), between 7 and 8


class Estimator(NamedTuple):
    """A query, ready for codes: a score is about `offset + scale * (unit * dot + shift)`."""

    offset: Float  # the score of the center
    unit: Float
    shift: Float
    error: Float  # times a row's scale, the standard deviation of its estimate
    deviation: Float  # about the standard deviation of the scores of all rows


@kernel
def _weigh_rows(
    table: Table, weights: Floats, variance: Doubles, rows: Integers, out: Floats
) -> None:
    """Copy rows out; given a variance, each times its document's local weights."""
    for place in range(len(rows)):
        row = rows[place]
        spread = table.spread_of[table.document_of[row]] if len(variance) else -1
        if spread >= 0:
            weigh_locally(table.vectors[row], table.spreads[spread], variance, out[place])
        else:
            for j in range(len(weights)):
                out[place, j] = table.vectors[row, j] * weights[j]


@kernel
def _quantize(values: Floats, codes: Codes, start: int) -> None:
    """Write the codes of `values`, which this overwrites, from row `start` on."""
    width, dimension = codes.packed.shape[1], values.shape[1]
    for place in range(len(values)):
        value, packed = values[place], codes.packed[start + place]
        for j in range(dimension):
            value[j] = (value[j] - codes.center[j]) / codes.steps[j]
        top = np.int32(0)
        for j in range(dimension):  # sizes sort as their bits do, and integers vectorise
            top = max(top, np.int32(np.float32(value[j]).view(np.int32) & 0x7FFFFFFF))
        scale = max(np.int32(top).view(np.float32) / np.float32(7.49), np.float32(1e-20))
        codes.scales[start + place] = scale
        for j in range(dimension):
            value[j] = value[j] / scale + codes.zeros[j] + np.float32(0.5)
        for j in range(width):
            packed[j] = 0
        for j in range(min(width, dimension)):
            packed[j] = np.int32(value[j])
        for j in range(dimension - width):
            packed[j] |= np.int32(value[np.uint64(width + j)]) << 4


def code_width(dimension: int) -> int:
    return -(-dimension // (2 * LINE)) * LINE


def weighted_rows(table: Table, weights: Floats, variance: Doubles, rows: Integers) -> Floats:
    values = np.empty((len(rows), len(weights)), np.float32)
    _weigh_rows(table, weights, variance, rows.astype(np.int64, copy=False), values)
    return values


def make_codes(table: Table, weights: Floats, variance: Doubles) -> Codes:
    """Quantize a segment's vectors times `weights` or, given a variance, times local weights."""
    count, dimension = table.vectors.shape
    weighed = functools.partial(weighted_rows, table, weights, variance)
    sample = Moments.of(weighed(np.arange(0, count, -(-count // _SAMPLE))))
    steps = np.array(np.sqrt(sample.variance), np.float32)
    steps = steps.clip(min=max(1e-3 * steps.max(), 1e-18))
    packed = aligned_bytes(count * code_width(dimension)).reshape(count, -1)
    zeros = np.random.default_rng(0).uniform(7, 8, len(steps)).astype(np.float32)
    center = sample.mean.astype(np.float32)
    codes = Codes(packed, np.empty(count, np.float32), center, steps, zeros)
    for start in range(0, count, 256):
        _quantize(weighed(np.arange(start, min(start + 256, count))), codes, start)
    for array in codes:
        array.flags.writeable = False  # as when read from a file, so one compilation serves both
    return codes


@inlined
def start_estimates(codes: Codes, job: Job, query: Int, rounded: NDArray[np.int8]) -> Estimator:
    """Fold the steps into a query and round it to int8."""
    start_query(job, query)
    # Codes for local weights have the weights in them already.
    values = job.queries[query] if len(job.variance) else job.work[0]
    offset = size = top = squares = residuals = total = 0.0
    for j in range(len(values)):
        folded = np.float64(values[j]) * codes.steps[j]
        term = np.float64(values[j]) * codes.center[j]
        offset, size = offset + term, size + abs(term)
        top, squares = max(top, abs(folded)), squares + folded * folded
    unit = max(top / 127, 1e-300)
    for j in range(len(values)):
        folded = np.float64(values[j]) * codes.steps[j]
        whole = np.rint(folded * (1 / unit))
        rounded[j] = np.int32(whole)
        total += whole * codes.zeros[j]
        residuals += (folded - whole * unit) ** 2
    # A code is off by a uniform step; the query's rounding meets codes of variance under 21.
    error = np.sqrt(squares / 12 + 21 * residuals)
    # The exact scores are rounded too, which shows where the vectors lie far from the origin.
    return Estimator(offset + 2e-7 * size, unit, -total * unit, error, np.sqrt(squares))


@inlined
def estimate(
    codes: Codes, row: Int, rounded: NDArray[np.int8], estimator: Estimator, errors: Float
) -> Float:
    """Return a row's estimated score, plus so many standard deviations of its error."""
    lift = estimator.shift + errors * estimator.error
    dot = dot_codes(codes.packed, row, rounded)
    return np.float32(
        estimator.offset + codes.scales[np.uint64(row)] * (estimator.unit * dot + lift)
    )


@kernel
def _scan(
    table: Table,
    codes: Codes,
    job: Job,
    base: int,
    rows: Integers,
    errors: float,
    rounded: NDArray[np.int8],
    estimators: Doubles,
    heap: Integers,
) -> None:
    for query in range(len(job.queries)):
        for place, value in enumerate(start_estimates(codes, job, query, rounded[query])):
            estimators[query, place] = value
    for start in range(0, len(rows), SCAN_BLOCK):
        for query in range(len(job.queries)):
            saved, floor, size = estimators[query], job.scores[query, -1], np.int64(0)
            estimator = Estimator(saved[0], saved[1], saved[2], saved[3], saved[4])
            for place in range(start, min(start + SCAN_BLOCK, len(rows))):
                if query == 0:
                    prefetch(codes.packed, rows[np.uint64(min(place + 24, len(rows) - 1))])
                row = rows[np.uint64(place)]
                bound = estimate(codes, row, rounded[query], estimator, errors)
                if bound >= floor:
                    size = push(heap, size, pack(bound, row))
            if size > 0:
                start_query(job, query)
                rescore(table, job, query, base, heap, size)


def rounded_queries(codes: Codes, count: int) -> NDArray[np.int8]:
    """Return room for int8 queries. The padding past the dimension stays zero."""
    rounded = aligned_bytes(count * 2 * codes.packed.shape[1]).view(np.int8).reshape(count, -1)
    rounded.fill(0)
    return rounded


def error_allowance(recall: float) -> float:
    """Return how many standard deviations below the k-th score an estimate is still rescored."""
    return max(2.75, math.sqrt(-2 * math.log(1 - recall)) - 0.3)


def scan(table: Table, codes: Codes, job: Job, base: int, rows: Integers, errors: float) -> None:
    """Estimate these rows, and offer those that come within `errors` of the k-th score."""
    count = len(job.queries)
    estimators, heap = np.empty((count, len(Estimator._fields))), np.empty(SCAN_BLOCK, np.int64)
    _scan(table, codes, job, base, rows, errors, rounded_queries(codes, count), estimators, heap)
