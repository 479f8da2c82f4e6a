"""The walk over a graph: best first, by estimated scores, for as long as the query needs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import inlined, kernel
from vecsel.records import Floats, Integers, Mask
from vecsel.search.codes import Codes, Estimator, estimate, rounded_queries, start_estimates
from vecsel.search.exact import Job, Table, offer_row, rescore
from vecsel.search.heaps import Float, Int, drop_top, pack, push, row_of, score_of
from vecsel.search.simd import prefetch

_ZERO: Int = np.int64(0)  # a literal 0 would make Numba compile each helper twice
_AT_ONCE = 2  # nodes expanded together
WALK_K = 10  # a walk always looks for this many rows; the very best alone says too little
WHOLE = np.empty(0, bool)  # the scope that holds every row


class Graph(NamedTuple):
    edges: Integers  # (n, degree); a node points at itself where it has no more neighbours
    entries: Integers  # random nodes to start from


class Limits(NamedTuple):
    margin: float  # how far below the k-th score to look; see `_floor`
    errors: float  # as for the scan
    budget: int  # estimates after which a scan is the better way


class Scratch(NamedTuple):
    """One thread's working memory."""

    rounded: NDArray[np.int8]  # (2w,)
    seen: NDArray[np.uint64]  # a bit a node
    batches: Integers  # (2, room): nodes being estimated, and nodes being fetched
    frontier: Integers  # heap of nodes to expand
    found: Integers  # heap of expanded nodes that are in scope


def make_scratch(codes: Codes, graph: Graph, budget: int) -> Scratch:
    """Return working memory for walks of at most this budget."""
    room = max(len(graph.entries), _AT_ONCE * graph.edges.shape[1]) + 1
    return Scratch(
        rounded_queries(codes, 1)[0],
        np.empty(len(graph.edges) // 64 + 1, np.uint64),
        np.empty((2, room), np.int32),
        np.empty(budget + room, np.int64),
        np.empty(budget + room, np.int64),
    )


@inlined
def _alignment(
    codes: Codes, graph: Graph, rounded: NDArray[np.int8], estimator: Estimator
) -> Float:
    """Return how widely the scores of random rows spread, against uncorrelated dimensions.

    It is high for a query that follows the main directions of the rows, as a passage does.
    """
    squares = 0.0
    for node in graph.entries:
        squares += (estimate(codes, node, rounded, estimator, 0.0) - estimator.offset) ** 2
    return np.sqrt(squares / len(graph.entries)) / estimator.deviation


@inlined
def _floor(kth: Float, estimator: Estimator, margin: Float, spent: Int) -> Float:
    """Return the score under which a node is not worth expanding.

    The less the k-th score stands out from all scores, the less the graph's neighbourhoods say
    about where the best rows are, and the further down the walk looks. The powers here gave the
    least work for one recall on held-out passages and on several sets of questions.
    """
    standing = (kth - estimator.offset) / (10 * estimator.deviation)
    if not standing > 0:
        return np.float32(-np.inf)
    depth = margin / (standing**3 * np.sqrt(spent / 4000))
    # While the k-th score is still climbing, that depth would only fill the heap.
    return np.float32(kth - estimator.deviation * min(depth, max(2.0, np.sqrt(spent / 200))))


@inlined
def _add_unseen(nodes: Integers, seen: NDArray[np.uint64], batch: Integers, size: Int) -> Int:
    for node in nodes:
        word, bit = np.uint64(node) >> np.uint64(6), np.uint64(1) << np.uint64(node & 63)
        batch[np.uint64(size)] = node
        size += (seen[word] & bit) == 0  # no branch: it could not be predicted
        seen[word] |= bit
    return size


@inlined
def _explore(
    table: Table,
    codes: Codes,
    graph: Graph,
    scope: Mask,
    limits: Limits,
    job: Job,
    query: Int,
    scores: Floats,
    rows: Integers,
    scratch: Scratch,
) -> tuple[Int, Int]:
    """Fill `scratch.found`. Return its size, or -1 on giving up, and the estimates made."""
    estimator = start_estimates(codes, job, query, scratch.rounded)
    alignment = _alignment(codes, graph, scratch.rounded, estimator)
    floor = np.float32(estimator.offset + alignment * estimator.deviation)  # the better entries
    seen, frontier = scratch.seen, scratch.frontier
    for word in range(len(seen)):
        seen[word] = 0
    for place in range(len(scores)):
        scores[place], rows[place] = -np.inf, -1
    ready, coming = scratch.batches[0], scratch.batches[1]
    ready_size = _add_unseen(graph.entries, seen, ready, _ZERO)
    waiting = found = expanded = spent = _ZERO
    while True:
        # Choose the next nodes first, so that their codes load while the last ones are estimated.
        coming_size, before = _ZERO, expanded
        while expanded - before < _AT_ONCE and waiting > 0 and score_of(frontier[0]) >= floor:
            key, node = frontier[0], row_of(frontier[0])
            waiting, expanded = drop_top(frontier, waiting), expanded + 1
            if len(scope) == 0 or scope[node]:
                found = push(scratch.found, found, key)
            coming_size = _add_unseen(graph.edges[node], seen, coming, coming_size)
        if ready_size == 0 and expanded == before:
            return (found if scores[-1] > -np.inf else -1), spent
        spent += ready_size
        if spent > limits.budget:
            return -1, spent
        for place in range(min(3, waiting)):
            prefetch(graph.edges, row_of(frontier[place]))
        kept = _ZERO
        for place in range(max(ready_size, coming_size)):
            if place < coming_size:
                prefetch(codes.packed, coming[np.uint64(place)])
                prefetch(codes.scales, coming[np.uint64(place)])
            if place < ready_size:
                node = ready[np.uint64(place)]
                bound = estimate(codes, node, scratch.rounded, estimator, limits.errors)
                frontier[np.uint64(waiting + kept)] = pack(bound, node)
                kept += bound >= floor  # parked behind the heap, again without a branch
        for _ in range(kept):
            key = frontier[waiting]
            waiting, node, bound = push(frontier, waiting, key), row_of(key), score_of(key)
            if bound >= scores[-1]:
                prefetch(graph.edges, node)
                if len(scope) == 0 or scope[node]:
                    error = limits.errors * estimator.error * codes.scales[node]
                    offer_row(table, job.distinct, scores, rows, np.float32(bound - error), 0, node)
        ready, coming, ready_size = coming, ready, coming_size
        # Not the k-th score of earlier segments: a walk starts far below it, and has to climb.
        floor = _floor(scores[-1], estimator, limits.margin / alignment, spent)


@kernel
def _walk(
    table: Table,
    codes: Codes,
    graph: Graph,
    job: Job,
    base: int,
    scope: Mask,
    limits: Limits,
    scores: Floats,
    rows: Integers,
    scratch: Scratch,
    spent: Integers,
) -> int:
    gave_up = 0
    for query in range(len(job.queries)):
        found, spent[query] = _explore(
            table, codes, graph, scope, limits, job, query, scores, rows, scratch
        )
        if found < 0:
            gave_up, spent[query] = gave_up + 1, -spent[query]
        else:
            rescore(table, job, query, base, scratch.found, found)
    return gave_up


def walk(
    table: Table,
    codes: Codes,
    graph: Graph,
    job: Job,
    base: int,
    scope: Mask,
    limits: Limits,
    scratch: Scratch,
) -> tuple[int, Integers]:
    """Offer each query the rows in `scope` (empty: all) that a walk finds.

    Returns how many queries gave up, offering nothing, and each query's number of estimates,
    negated if it gave up.
    """
    k = max(job.scores.shape[1], WALK_K)
    scores, rows, spent = (
        np.empty(k, np.float32),
        np.empty(k, np.int64),
        np.empty(len(job.queries), np.int64),
    )
    return _walk(table, codes, graph, job, base, scope, limits, scores, rows, scratch, spent), spent
