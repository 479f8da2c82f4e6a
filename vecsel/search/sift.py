"""The scan by signs, which rule most rows out before their codes are read."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import fixed_kernel, inlined, viewing
from vecsel.records import Floats, Int, Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import (
    Int8,
    error_allowance,
    query_for_codes,
    query_room,
    save_estimator,
    saved_estimator,
    start_estimates,
)
from vecsel.search.exact import WHOLE, Bounded, Job, Table
from vecsel.search.scan import AHEAD, guess_kth, is_scattered
from vecsel.search.sieve import Sieve, new_passed, pass_on
from vecsel.search.signs import (
    Probe,
    Signs,
    estimate_roughly,
    new_probe,
    rough_scores,
    sign_allowance,
    start_signs,
)
from vecsel.simd.building import AVX2_ONLY
from vecsel.simd.lanes import LANES, load, store
from vecsel.simd.mismatches import TOGETHER, count_in_stripe, write_stripe
from vecsel.simd.rows import LINE, gather, prefetch
from vecsel.store.arrays import aligned_floats
from vecsel.threads import Spares

BLOCK = 1 << 17  # rows that are bounded before the codes of the best are read


class _Stripes(NamedTuple):
    """Rows with a transposed copy of their signs, or else with empty arrays."""

    rows: Integers  # (n,), int32
    lines: Floats  # (n / 16, D / 32, lanes)
    gains: Floats  # (n / 16, lanes)


class _Work(NamedTuple):
    """One thread's memory. The last four have a place for each query that is sifted at once."""

    probe: Probe
    passed: Bounded
    rooms: Int8
    tables: NDArray[np.uint8]
    estimators: Int8  # for the signs
    rough: Floats


@fixed_kernel
def _fill(signs: Signs, stripes: _Stripes) -> None:
    for group in range(len(stripes.gains)):
        write_stripe(signs.lines, stripes.rows, group * LANES, stripes.lines[group])
        store(stripes.gains, group, gather(signs.lines[:, -1], stripes.rows, group * LANES))


@viewing
def _probe(work: _Work, place: Int) -> Probe:
    return Probe(work.probe.turned, work.probe.planes, work.tables[place])


@inlined
def _bound_stripes(
    stripes: _Stripes, start: Int, tables: NDArray[np.uint8], first: Int, work: _Work
) -> None:
    """Write a block's bounds for the queries, from place `first` on, whose tables these are."""
    for at in range(0, min(len(work.passed.rows), len(stripes.rows) - start), LANES):
        group = np.uint64((start + at) >> 4)
        gains = load(stripes.gains, group)
        for place, counts in enumerate(count_in_stripe(stripes.lines[group], tables)):
            estimator = saved_estimator(work.estimators[np.uint64(first + place)])
            store(work.rough, (first + place, at), rough_scores(estimator, gains, counts)[1])


@inlined
def _bound_lines(signs: Signs, rows: Integers, place: Int, work: _Work) -> None:
    probe, estimator = _probe(work, place), saved_estimator(work.estimators[place])
    ahead = rows[AHEAD:] if is_scattered(rows) else rows[:0]
    for at in range(0, len(rows), LANES):
        for row in ahead[at : at + LANES]:
            prefetch(signs.lines, row)
        store(work.rough, (place, at), estimate_roughly(signs, rows, at, probe, estimator)[1])


@inlined
def _bound(signs: Signs, stripes: _Stripes, start: Int, queries: Int, work: _Work) -> None:
    if AVX2_ONLY and len(stripes.gains):
        if queries == TOGETHER:
            _bound_stripes(stripes, start, work.tables, np.int64(0), work)
        else:
            for place in range(queries):
                _bound_stripes(stripes, start, work.tables[place], place, work)
        return
    rows = stripes.rows[start : start + len(work.passed.rows)]
    for place in range(queries):
        _bound_lines(signs, rows, place, work)


@fixed_kernel
def _sift(
    table: Table,
    codes: Codes,
    signs: Signs,
    stripes: _Stripes,
    job: Job,
    base: int,
    errors: tuple[float, float],
    whole: Mask,
    work: _Work,
) -> None:
    block = len(work.passed.rows)
    for first in range(0, len(job.queries), TOGETHER):
        queries = min(TOGETHER, len(job.queries) - first)
        for place in range(queries):
            probe, query = _probe(work, place), first + place
            start_estimates(codes, job, query, errors[0], work.rooms[place])
            estimator = start_signs(signs, query_for_codes(job, query), errors[1], probe)
            save_estimator(estimator, work.estimators[place])
        for start in range(0, len(stripes.rows), block):
            _bound(signs, stripes, start, queries, work)
            rows = stripes.rows[start : start + block]
            for place in range(queries):
                sieve = Sieve(work.rooms[place], work.rough[place], work.passed)
                guess = guess_kth(sieve.rough[: len(rows)], job.scores.shape[1])
                pass_on(table, codes, job, first + place, base, rows, whole, guess, 0.0, sieve)


class Sifter:
    """Scans by one set of signs. It keeps stripes for one set of rows, which change no result."""

    def __init__(self, table: Table, codes: Codes, signs: Signs) -> None:
        self.codes, self._table, self._signs = codes, table, signs
        self._unstriped = self._striped = self._room(np.empty(0, np.int32))
        self._works: Spares[_Work] = Spares()

    def _room(self, rows: Integers) -> _Stripes:
        groups, size = -(-len(rows) // LANES), self._signs.lines.shape[1]
        return _Stripes(rows, aligned_floats(groups, size, LANES), aligned_floats(groups, LANES))

    def _stripes(self, rows: Integers, queries: int) -> _Stripes:
        """Making stripes takes as long as a scan, so rows get them only for a second query."""
        if (stripes := self._striped).rows is rows:
            return stripes
        if AVX2_ONLY and (queries > 1 or self._unstriped.rows is rows):
            _fill(self._signs, stripes := self._room(rows))
            self._striped = stripes
        else:
            stripes = self._unstriped = _Stripes(rows, *self._unstriped[1:])
        return stripes

    def _new_work(self) -> _Work:
        rows = min(BLOCK, len(self._table.vectors))
        probe = new_probe(self._signs)
        return _Work(
            probe,
            new_passed(rows),
            query_room(self.codes, TOGETHER),
            aligned_floats(TOGETHER, len(probe.tables), 8).view(np.uint8),
            np.empty((TOGETHER, LINE), np.int8),
            aligned_floats(TOGETHER, (rows // LANES + 2) * LANES),
        )

    def sift(self, job: Job, base: int, rows: Integers, recall: float) -> None:
        """Do as `scan`, but read the signs of these rows first."""
        work = self._works.take() or self._new_work()
        stripes = self._stripes(rows, len(job.queries))
        errors = error_allowance(recall), sign_allowance(recall)
        _sift(self._table, self.codes, self._signs, stripes, job, base, errors, WHOLE, work)
        self._works.append(work)
