"""Exact float32 scores, with which every route ends."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from vecsel.jit import fixed_kernel, inlined, kernel
from vecsel.records import Doubles, Float, Floats, Int, Integers, Mask
from vecsel.search.heaps import drop_top, offer, pack, push, row_of, score_of
from vecsel.simd.lanes import LANES, load, lowest_bit, not_under
from vecsel.simd.rows import dot_floats, prefetch
from vecsel.weights import weigh_locally

_BLOCK = 128  # rows that stay in the cache while each query of a batch visits them
NOT_LOCAL = np.empty(0)  # the variance of a job that uses no local weights
WHOLE = np.empty(0, bool)  # the scope that holds every row


class Table(NamedTuple):
    """A segment as the kernels see it."""

    vectors: Floats  # (n, d)
    document_of: Integers  # (n,)
    first_rows: Integers  # (m + 1,)
    spread_of: Integers  # (m,)
    spreads: Floats  # (documents of several passages, d)


class Job(NamedTuple):
    """Queries, and the best rows so far. Each segment in turn improves on them."""

    queries: Floats  # (q, d), not weighted
    weights: Floats  # (d,)
    variance: Doubles  # (d,) for local weights across documents; otherwise empty
    distinct: bool
    scores: Floats  # (q, k), best first
    rows: Integers  # (q, k), counted through all segments
    work: Floats  # (2, d): the query under `weights`, and under one document's weights

    def pick(self, queries: slice | Integers) -> "Job":
        """Return the job for some of the queries. A slice shares this job's results."""
        return self._replace(
            queries=self.queries[queries],
            scores=self.scores[queries],
            rows=self.rows[queries],
            work=np.empty_like(self.work),
        )

    def redo(self, queries: Integers, search: "Callable[[Job], None]") -> None:
        """Search for some of the queries, and keep their results."""
        search(rest := self.pick(queries))
        self.scores[queries], self.rows[queries] = rest.scores, rest.rows


class Bounded(NamedTuple):
    """Rows with the most that each may score."""

    rows: Integers  # (n,), int32
    bounds: Floats  # (n + lanes,)
    heap: Integers  # room for n keys


@functools.lru_cache(16)
def _no_hits(k: int) -> tuple[Floats, Integers]:
    return np.full((1, k), -np.inf, np.float32), np.full((1, k), -1, np.int64)


def new_job(queries: Floats, weights: Floats, variance: Doubles, k: int, *, distinct: bool) -> Job:
    if len(queries) == 1 and k <= _BLOCK:  # a copy takes half the time
        scores, rows = _no_hits(k)
        scores, rows = scores.copy(), rows.copy()
    else:
        shape = len(queries), k
        scores, rows = np.full(shape, -np.inf, np.float32), np.full(shape, -1, np.int64)
    work = np.empty((2, len(weights)), weights.dtype)
    return tuple.__new__(Job, (queries, weights, variance, distinct, scores, rows, work))


@inlined
def start_query(job: Job, query: Int) -> None:
    for j in range(len(job.weights)):
        job.work[0, j] = job.queries[query, j] * job.weights[j]


@inlined
def score_row(table: Table, job: Job, query: Int, row: Int, held: Int) -> tuple[Float, Int]:
    """Return a row's score, and the spread that `job.work[1]` now holds; `held` is the last."""
    spread = np.int64(table.spread_of[table.document_of[row]]) if len(job.variance) else -1
    if spread < 0:  # for a document of one passage, the local weights are the global ones
        return dot_floats(table.vectors, row, job.work[0]), held
    if spread != held:
        weigh_locally(job.queries[query], table.spreads[spread], job.variance, job.work[1])
    return dot_floats(table.vectors, row, job.work[1]), spread


@inlined
def offer_row(
    table: Table, distinct: bool, scores: Floats, rows: Integers, score: Float, base: Int, row: Int
) -> None:
    """Offer a row of the segment that starts at `base`; with `distinct`, one row a document."""
    if score >= scores[-1]:
        start = stop = base
        if distinct:
            document = table.document_of[row]
            start, stop = base + table.first_rows[document], base + table.first_rows[document + 1]
        offer(scores, rows, score, base + row, start, stop)


@inlined
def _rescore_heap(table: Table, job: Job, query: Int, base: Int, heap: Integers, size: Int) -> None:
    """Score a heap of (upper bound, row) exactly, until no bound reaches the k-th score."""
    scores, rows, held = job.scores[query], job.rows[query], np.int64(-1)
    start_query(job, query)
    while size > 0 and score_of(heap[0]) >= scores[-1]:
        row = row_of(heap[0])
        size = drop_top(heap, size)
        prefetch(table.vectors, row_of(heap[0]))
        score, held = score_row(table, job, query, row, held)
        offer_row(table, job.distinct, scores, rows, score, base, row)


@inlined
def rescore(
    table: Table, job: Job, query: Int, base: Int, found: Bounded, scope: Mask, guess: Float
) -> None:
    """Offer the rows in `scope` (empty: all) whose bounds reach the k-th score.

    Those above `guess` go first, and usually lift the k-th score over all the others.
    """
    rows, bounds, heap = found
    low, high = max(np.float32(guess), job.scores[query, -1]), np.float32(np.nan)
    for _ in range(2):
        size = np.int64(0)
        for at in range(0, len(rows), LANES):
            bits = not_under(load(bounds, at), low)
            while bits:
                place, bits = np.uint64(at + lowest_bit(bits)), bits & (bits - 1)
                if np.int64(place) < len(rows) and not bounds[place] >= high:
                    row = np.int64(rows[place])
                    if len(scope) == 0 or scope[row]:
                        prefetch(table.vectors[row], 0)
                        size = push(heap, size, pack(bounds[place], row))
        if size > 0:
            _rescore_heap(table, job, query, base, heap, size)
        if not job.scores[query, -1] < low:
            return
        low, high = job.scores[query, -1], low


@fixed_kernel
def search_exactly(table: Table, job: Job, base: int, rows: Integers) -> None:
    """Offer these rows to every query."""
    for start in range(0, len(rows), _BLOCK):
        for row in rows[start : start + _BLOCK]:
            prefetch(table.vectors[row], 0)  # so that their pages are looked up all at once
        for row in rows[start : start + 4]:
            prefetch(table.vectors, row)
        for query in range(len(job.queries)):
            start_query(job, query)
            scores, best, held = job.scores[query], job.rows[query], np.int64(-1)
            for place in range(start, min(start + _BLOCK, len(rows))):
                if query == 0:
                    prefetch(table.vectors, rows[min(place + 4, len(rows) - 1)])
                score, held = score_row(table, job, query, rows[place], held)
                offer_row(table, job.distinct, scores, best, score, base, rows[place])


@kernel
def score_rows(table: Table, job: Job, query: int, rows: Integers, out: Floats) -> None:
    """Write one query's score for each of these rows."""
    start_query(job, query)
    held = np.int64(-1)
    for place in range(len(rows)):
        out[place], held = score_row(table, job, query, rows[place], held)


@kernel
def offer_scores(table: Table, job: Job, base: int, rows: Integers, scores: Floats) -> None:
    """Offer the job's one query rows that are scored already. -inf stands for no hit."""
    best, best_rows = job.scores[0], job.rows[0]
    for place in range(len(rows)):
        if scores[place] > -np.inf:
            offer_row(table, job.distinct, best, best_rows, scores[place], base, rows[place])


@kernel
def search_lists(table: Table, job: Job, base: int, queries: Integers, lists: Integers) -> None:
    """Offer each of these queries its own list of rows, up to the first -1."""
    for place in range(len(queries)):
        query, held = queries[place], np.int64(-1)
        start_query(job, query)
        for row in lists[place]:
            if row < 0:
                break
            score, held = score_row(table, job, query, row, held)
            offer_row(table, job.distinct, job.scores[query], job.rows[query], score, base, row)
