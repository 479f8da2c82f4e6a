"""The scan for a few queries: signs rule most rows out before their codes are read."""

from typing import NamedTuple

import numpy as np

from vecsel.jit import fixed_kernel, inlined
from vecsel.records import Float, Floats, Int, Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import Int8, query_for_codes, query_room, start_estimates
from vecsel.search.exact import WHOLE, Bounded, Job, Table
from vecsel.search.scan import AHEAD, is_scattered, scan_block
from vecsel.search.signs import Probe, Signs, estimate_roughly, new_probe, start_signs
from vecsel.simd.lanes import LANES, load, lowest_bit, not_under, store
from vecsel.simd.rows import prefetch

_BLOCK = 1024  # rows that are sifted before the k-th score is raised


class Sieve(NamedTuple):
    """Working memory for one query, and for so many rows at a time."""

    room: Int8
    probe: Probe
    rough: Floats  # the most that each may score, by its signs
    passed: Bounded


def new_sieve(codes: Codes, signs: Signs, rows: int) -> Sieve:
    rough, bounds = np.empty((2, rows + LANES), np.float32)
    passed = Bounded(np.empty(rows, np.int32), bounds, np.empty(rows, np.int64))
    return Sieve(query_room(codes, 1)[0], new_probe(signs), rough, passed)


@inlined
def pass_on(
    table: Table,
    codes: Codes,
    job: Job,
    query: Int,
    base: Int,
    rows: Integers,
    scope: Mask,
    band: tuple[Float, Float],
    sieve: Sieve,
) -> None:
    """Scan the rows in `scope` (empty: all) whose rough bounds lie in a band. NaN is no limit."""
    (passed, bounds, heap), count = sieve.passed, 0
    for at in range(0, len(rows), LANES):
        bits = not_under(load(sieve.rough, at), band[0])
        while bits:
            place, bits = np.uint64(at + lowest_bit(bits)), bits & (bits - 1)
            if np.int64(place) < len(rows) and not sieve.rough[place] >= band[1]:
                passed[np.uint64(count)] = rows[place]
                count += len(scope) == 0 or scope[np.uint64(rows[place])]
    block = Bounded(passed[:count], bounds, heap)
    scan_block(table, codes, job, query, base, block, sieve.room, count > 0)


@fixed_kernel
def _sift(
    table: Table,
    codes: Codes,
    signs: Signs,
    job: Job,
    base: int,
    rows: Integers,
    errors: float,
    whole: Mask,
    sieve: Sieve,
) -> None:
    for query in range(len(job.queries)):
        start_estimates(codes, job, query, errors, sieve.room)
        estimator = start_signs(signs, query_for_codes(job, query), errors, sieve.probe)
        for start in range(0, len(rows), _BLOCK):
            block = rows[start : start + _BLOCK]
            ahead = rows[start + AHEAD :] if is_scattered(block) else rows[:0]
            for at in range(0, len(block), LANES):
                for row in ahead[at : at + LANES]:
                    prefetch(signs.lines, row)
                _, bounds = estimate_roughly(signs, block, at, sieve.probe, estimator)
                store(sieve.rough, at, bounds)
            band = job.scores[query, -1], np.float32(np.nan)
            pass_on(table, codes, job, query, base, block, whole, band, sieve)


def sift(
    table: Table, codes: Codes, signs: Signs, job: Job, base: int, rows: Integers, errors: float
) -> None:
    """Do as `scan`, but read the signs of these rows first."""
    _sift(table, codes, signs, job, base, rows, errors, WHOLE, new_sieve(codes, signs, _BLOCK))
