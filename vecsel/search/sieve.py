"""From rows' rough bounds to their codes, with which walks and some scans end."""

from typing import NamedTuple

import numpy as np

from vecsel.jit import inlined
from vecsel.records import Float, Floats, Int, Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import Int8, query_room
from vecsel.search.exact import Bounded, Job, Table
from vecsel.search.scan import scan_block
from vecsel.simd.lanes import LANES, load, lowest_bit, not_under


class Sieve(NamedTuple):
    """Working memory for one query, and for so many rows at a time."""

    room: Int8
    rough: Floats  # the most that each may score, by a coarser estimate
    passed: Bounded


def new_passed(rows: int) -> Bounded:
    bounds = np.empty(rows + LANES, np.float32)
    return Bounded(np.empty(rows, np.int32), bounds, np.empty(rows, np.int64))


def new_sieve(codes: Codes, rows: int) -> Sieve:
    rough = np.empty(rows + LANES, np.float32)
    return Sieve(query_room(codes, 1)[0], rough, new_passed(rows))


@inlined
def _list_band(rows: Integers, scope: Mask, low: Float, high: Float, sieve: Sieve) -> Int:
    """List the rows in scope whose rough bounds lie in a band, and count them. NaN is no limit."""
    passed, count = sieve.passed.rows, 0
    for at in range(0, len(rows), LANES):
        bits = not_under(load(sieve.rough, at), low)
        while bits:
            place, bits = np.uint64(at + lowest_bit(bits)), bits & (bits - 1)
            if np.int64(place) < len(rows) and not sieve.rough[place] >= high:
                passed[np.uint64(count)] = rows[place]
                count += len(scope) == 0 or scope[np.uint64(rows[place])]
    return count


@inlined
def pass_on(
    table: Table,
    codes: Codes,
    job: Job,
    query: Int,
    base: Int,
    rows: Integers,
    scope: Mask,
    guess: Float,
    slack: Float,
    sieve: Sieve,
) -> None:
    """Scan the rows in `scope` (empty: all) whose rough bounds reach the k-th score less `slack`.

    Those above `guess` go first, and set a true k-th score for the others.
    """
    (passed, bounds, heap), low, high = sieve.passed, np.float32(guess), np.float32(np.nan)
    for _ in range(2):
        low = max(low, job.scores[query, -1] - np.float32(slack))
        if not low >= high:
            count = _list_band(rows, scope, low, high, sieve)
            block = Bounded(passed[:count], bounds, heap)
            scan_block(table, codes, job, query, base, block, sieve.room, count > 0)
        low, high = np.float32(-np.inf), low
