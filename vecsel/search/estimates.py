"""What a row's codes say of its score for a query, and how wrong that may be."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import in_any_order, inlined, viewing
from vecsel.records import Float, Floats, Int, Integers
from vecsel.search.codes import Codes, code_width
from vecsel.search.exact import Job, start_query
from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.lanes import Lanes
from vecsel.simd.rows import LINE, dot_codes, gather, prefetch
from vecsel.simd.tiles import SHORT_RUN

Int8 = NDArray[np.int8]

CERTAIN = -1.0  # for `errors`: allow for the worst rounding that there can be
_MOST_IN_RUN = 2**15 // 127 - SHORT_RUN - 1  # less what rounding may add


class Estimator(NamedTuple):
    """A query, ready for codes: a score is about `offset + scale * (unit * dot + shift)`."""

    offset: Float  # the score of the center
    unit: Float
    shift: Float
    allowance: Float  # times a row's scale, how far its estimate may be too low
    deviation: Float  # about the standard deviation of the scores of all rows


def tail_deviations(recall: float) -> float:
    """Return a number of standard deviations that fewer than 1 - recall of all errors exceed."""
    return math.sqrt(-2 * math.log(1 - recall))


def error_allowance(recall: float) -> float:
    """Return how many standard deviations below the k-th score an estimate is still rescored."""
    return CERTAIN if recall == 1 else max(2.75, tail_deviations(recall) - 0.3)


def query_room(codes: Codes, count: int) -> Int8:
    """Return room for queries in int8, each with its estimator."""
    return np.empty((count, 2 * code_width(len(codes.steps)) + 2 * LINE), np.int8)


@viewing
def rounded_query(room: Int8) -> Int8:
    skip = -np.int64(room.ctypes.data) % LINE
    return room[LINE + skip :][: len(room) - 2 * LINE]


@inlined
def save_estimator(estimator: Estimator, room: Int8) -> None:
    for place, value in enumerate(estimator):
        room[:LINE].view(np.float64)[place] = value


@inlined
def saved_estimator(room: Int8) -> Estimator:
    saved = room[:LINE].view(np.float64)
    return Estimator(saved[0], saved[1], saved[2], saved[3], saved[4])


@viewing
def query_for_codes(job: Job, query: Int) -> Floats:
    start_query(job, query)
    # Codes for local weights have the weights in them already.
    values: Floats = job.queries[query] if len(job.variance) else job.work[0]
    return values


@in_any_order
def _largest_run(values: Floats, steps: Floats) -> Float:
    """Return the greatest sum of terms of one sign, among those that a tile adds up in int16."""
    most = 0.0
    for start in range(0, len(values), 4 * SHORT_RUN):
        for half in (0, 2):
            sizes = signed = 0.0
            for j in range(start, min(start + 4 * SHORT_RUN, len(values))):
                term = np.float64(values[np.uint64(j)]) * steps[np.uint64(j)] * (j & 2 == half)
                sizes, signed = sizes + abs(term), signed + term
            most = max(most, (sizes + abs(signed)) / 2)
    return most


@in_any_order
def _round_query(codes: Codes, values: Floats, errors: Float, rounded: Int8) -> Estimator:
    offset = size = squares = sizes = lost_squares = zero = 0.0
    top = np.int64(0)  # as bits, like a row's
    for j in range(len(values)):
        folded = np.float64(values[j]) * codes.steps[j]
        term = np.float64(values[j]) * codes.center[j]
        offset, size = offset + term, size + abs(term)
        top = max(top, np.float64(abs(folded)).view(np.int64))
        squares, sizes = squares + folded * folded, sizes + abs(folded)
    unit = max(np.int64(top).view(np.float64) / 127, 1e-30)
    if AVX2_ONLY and codes.zeros[0] > 8:  # with four bits, any query's sums fit
        unit = max(unit, _largest_run(values, codes.steps) / _MOST_IN_RUN)
    for j in range(len(values)):
        folded = np.float64(values[j]) * codes.steps[j]
        whole = np.rint(folded * (1 / unit))
        rounded[j], lost = np.int32(whole), folded - whole * unit
        zero += whole * codes.zeros[j]
        lost_squares += lost * lost
    for j in range(len(values), len(rounded)):
        rounded[np.uint64(j)] = 0
    # A code is off by up to half a step, evenly. The query's rounding meets four-bit codes with
    # a variance under 21. At worst, each side's errors line up with the other side.
    allowance = errors * np.sqrt(squares / 12 + 21 * lost_squares)
    if errors == CERTAIN:
        own = min(0.5 * sizes, np.sqrt(codes.worst[0] * squares)) + 0.001 * sizes
        allowance = own + 1.001 * np.sqrt(codes.worst[1] * lost_squares)
    # The exact scores are rounded too, which shows where the vectors lie far from the origin.
    rounding = (len(values) / 64 + 24) * 6e-8 if errors == CERTAIN else 3e-7
    offset += rounding * size + 1e-30
    return Estimator(offset, unit, -zero * unit, allowance, np.sqrt(squares))


@inlined
def start_estimates(codes: Codes, job: Job, query: Int, errors: Float, room: Int8) -> Estimator:
    """Fold the steps into a query, round it to int8, and keep it in `room` with its estimator."""
    estimator = _round_query(codes, query_for_codes(job, query), errors, rounded_query(room))
    save_estimator(estimator, room)
    return estimator


@inlined
def upper_bounds(estimator: Estimator, scales: Lanes, dots: Lanes) -> Lanes:
    lift = estimator.shift + estimator.allowance
    return estimator.offset + scales * (estimator.unit * dots + lift)


@inlined
def estimate(codes: Codes, rows: Integers, at: Int, rounded: Int8, estimator: Estimator) -> Lanes:
    """Return the most that sixteen rows, from `at` on, may score."""
    dots = dot_codes(codes.packed, rows, at, rounded)
    return upper_bounds(estimator, gather(codes.scales, rows, at), dots)


@inlined
def prefetch_codes(codes: Codes, rows: Integers) -> None:
    for row in rows:
        prefetch(codes.packed, row)
        prefetch(codes.scales, row)
