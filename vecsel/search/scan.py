"""The scan: estimates for all rows in scope, and exact scores for the few that may be best."""

import numpy as np

from vecsel.jit import fixed_kernels, inlined
from vecsel.records import Float, Floats, Int, Integers
from vecsel.search.codes import Codes
from vecsel.search.estimates import (
    Int8,
    estimate,
    prefetch_codes,
    query_room,
    rounded_query,
    saved_estimator,
    start_estimates,
)
from vecsel.search.exact import WHOLE, Bounded, Job, Table, rescore
from vecsel.simd.lanes import LANES, load, splat, store, total

SCAN_BLOCK = 2048  # rows whose codes stay in the cache while each query of a batch visits them
AHEAD = 48  # rows between the fetching of codes and their use


@inlined
def guess_kth(bounds: Floats, k: Int) -> Float:
    """Return a value that somewhat more than k bounds exceed: the mean of 2.7 k maxima."""
    step, maxima = LANES * (k // 6 + 1), splat(0)
    if len(bounds) < 2 * step:
        return np.float32(-np.inf)
    for first in range(0, step, LANES):
        most = load(bounds, first)
        for at in range(first + step, len(bounds) - LANES + 1, step):
            most = max(most, load(bounds, at))
        maxima = maxima + most / step
    guess = total(maxima)
    return guess if guess < np.inf else np.float32(-np.inf)


@inlined
def is_scattered(rows: Integers) -> bool:
    """Tell whether ascending rows have too many gaps for the processor to fetch ahead by itself."""
    return bool(rows[-1] - rows[0] > 1.1 * len(rows))


@inlined
def offer_best(table: Table, job: Job, query: Int, base: Int, block: Bounded) -> None:
    guess = guess_kth(block.bounds[: len(block.rows)], job.scores.shape[1])
    rescore(table, job, query, base, block, WHOLE, guess)


@inlined
def estimate_block(codes: Codes, rows: Integers, bounds: Floats, room: Int8, cold: bool) -> None:
    """Write the rows' bounds for the query in `room`. `cold` rows are not yet in the cache."""
    rounded, estimator = rounded_query(room), saved_estimator(room)
    for at in range(0, len(rows), LANES):
        if cold:
            prefetch_codes(codes, rows[at + AHEAD if at else 0 : at + AHEAD + LANES])
        store(bounds, at, estimate(codes, rows, at, rounded, estimator))


@inlined
def scan_block(
    table: Table,
    codes: Codes,
    job: Job,
    query: Int,
    base: Int,
    block: Bounded,
    room: Int8,
    cold: bool,
) -> None:
    estimate_block(codes, block.rows, block.bounds, room, cold)
    offer_best(table, job, query, base, block)


def _scan(
    table: Table,
    codes: Codes,
    job: Job,
    base: int,
    rows: Integers,
    errors: float,
    room: Int8,
    bounds: Floats,
    heap: Integers,
) -> None:
    for query in range(len(job.queries)):
        start_estimates(codes, job, query, errors, room[query])
    for start in range(0, len(rows), SCAN_BLOCK):
        block = Bounded(rows[start : start + SCAN_BLOCK], bounds, heap)
        scattered = is_scattered(block.rows)
        for query in range(len(job.queries)):
            scan_block(table, codes, job, query, base, block, room[query], scattered and query == 0)


_SCANS = fixed_kernels(_scan)  # by whether the codes are fine


def scan(table: Table, codes: Codes, job: Job, base: int, rows: Integers, errors: float) -> None:
    """Estimate these rows, and offer those that come within `errors` of the k-th score."""
    room = query_room(codes, len(job.queries))
    bounds, heap = np.empty(SCAN_BLOCK + LANES, np.float32), np.empty(SCAN_BLOCK, np.int64)
    _SCANS[codes.fine](table, codes, job, base, rows, errors, room, bounds, heap)
