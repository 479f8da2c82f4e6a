"""The walk over a graph: best first, by the rows' signs, for as long as the query needs.

Each turn picks a node, lists the new neighbours of one that was picked earlier, and estimates
nodes that were listed earlier still. So whatever a turn reads has had time to arrive from memory.
At the end, the nodes that may be among the best are scanned.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import fixed_kernel, inlined
from vecsel.records import Float, Floats, Int, Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import Estimator, start_estimates
from vecsel.search.exact import Job, Table, offer_row
from vecsel.search.sieve import Sieve, new_sieve, pass_on
from vecsel.search.signs import Probe, Signs, estimate_roughly, new_probe, start_signs
from vecsel.simd.lanes import LANES, lowest_bit, not_under, store
from vecsel.simd.rows import prefetch, unmarked

_ZERO: Int = np.int64(0)  # a literal 0 would make Numba compile each helper twice
_PICKED_AHEAD, _LISTED_AHEAD = 3, 40
_LEVELS = 512  # of the frontier: sixteen to a spread of the scores, from four below their mean
_CLIMB = 320  # times the root of k, the estimates after which the k-th score is near its last
_LOCAL_SLACK = 0.25  # of the last depth: how far under the k-th score rows are still scanned
_MORE_ERRORS = 0.25  # for signs: a row may be missed by them, its codes and the walk
WALK_K = 10  # a walk always looks for this many rows; the very best alone says too little


class Graph(NamedTuple):
    edges: Integers  # (n, 16 to 64); a node points at itself where it has no more neighbours
    entries: Integers  # random nodes to start from
    signs: Signs  # of the rows as they are, with no weights


class Limits(NamedTuple):
    margin: float  # how far below the k-th score to look; see `_floor`
    errors: float  # as for the scan
    budget: int  # estimates after which a scan is the better way
    hasty: bool  # whether to give up once that can be foreseen


class Scratch(NamedTuple):
    """One thread's working memory. A listed node has a place, in the order of their listing."""

    sieve: Sieve
    probe: Probe
    marks: NDArray[np.uint32]  # a bit for each listed node
    places: Integers  # (3, room): each place's node, the next place of its level; the picked nodes
    scores: Floats  # the likely score of each place
    levels: Integers  # the frontier: the first place of each level, or -1


def make_scratch(codes: Codes, graph: Graph, budget: int) -> Scratch:
    """Return working memory for walks of at most this budget."""
    room = budget + len(graph.entries) + graph.edges.shape[1] + LANES
    return Scratch(
        new_sieve(codes, room),
        new_probe(graph.signs),
        np.empty(len(graph.edges) // 32 + 1, np.uint32),
        np.empty((3, room), np.int32),
        np.empty(room, np.float32),
        np.empty(_LEVELS, np.int32),
    )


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
    # While the k-th score is still climbing, that depth would only fill the heap. The limit grows
    # with the margin, or no margin would make a short walk look further.
    deepest = max(2.0, margin, np.sqrt(spent / 200))
    return np.float32(kth - estimator.deviation * min(depth, deepest))


@inlined
def _is_hopeless(scores: Floats, last_floor: Float) -> bool:
    """Tell, an eighth of the way, whether too many nodes are left for the rest of the budget."""
    above = 0
    for place in range(len(scores)):
        above += scores[place] >= last_floor
    return 5 * above > len(scores)


@inlined
def _list(signs: Signs, scratch: Scratch, node: Int, listed: Int) -> Int:
    """Give a node the next place, unless it has one."""
    word, bit = np.uint64(node) >> np.uint64(5), np.uint32(1 << (node & 31))
    if scratch.marks[word] & bit:
        return listed
    scratch.marks[word] |= bit
    scratch.places[0, np.uint64(listed)] = node
    prefetch(signs.lines, node)
    return listed + 1


@inlined
def _list_neighbours(signs: Signs, scratch: Scratch, nodes: Integers, listed: Int) -> Int:
    bits = _ZERO
    for at in range(0, len(nodes), LANES):
        bits |= unmarked(scratch.marks, nodes, at) << at
    while bits:
        node, bits = np.int64(nodes[np.uint64(lowest_bit(bits))]), bits & (bits - 1)
        listed = _list(signs, scratch, node, listed)
    return listed


@inlined
def _start(graph: Graph, scratch: Scratch, estimator: Estimator) -> tuple[Int, Float]:
    """List the entries. Return their number, and how widely their scores spread."""
    scratch.marks.fill(0)
    scratch.levels.fill(-1)
    listed, squares = _ZERO, 0.0
    for node in graph.entries:
        listed = _list(graph.signs, scratch, np.int64(node), listed)
    nodes, probe = scratch.places[0, :listed], scratch.probe
    plain = Estimator(0.0, estimator.unit, estimator.shift, 0.0, estimator.deviation)
    for at in range(0, listed, LANES):
        store(scratch.scores, at, estimate_roughly(graph.signs, nodes, at, probe, plain)[0])
    for score in scratch.scores[:listed]:
        squares += np.float64(score) * score
    return listed, np.sqrt(squares / listed)


@inlined
def _level(score: Float, lowest: Float, gain: Float) -> Int:
    level = min(max((score - lowest) * gain, np.float32(0)), np.float32(_LEVELS - 1))
    return np.int64(level) & (_LEVELS - 1)  # also for NaN


@inlined
def _pick(scratch: Scratch, top: Int, least: Int, floor: Float) -> tuple[Int, Int]:
    """Take a node off the frontier's highest level, or -1. Return it, and that level."""
    while top >= least:
        place = scratch.levels[np.uint64(top)]
        if place < 0:
            top -= 1
            continue
        scratch.levels[np.uint64(top)] = scratch.places[1, np.uint64(place)]
        if scratch.scores[np.uint64(place)] >= floor:
            return np.int64(scratch.places[0, np.uint64(place)]), top
    return np.int64(-1), top


@inlined
def _explore(
    table: Table,
    graph: Graph,
    scope: Mask,
    limits: Limits,
    estimator: Estimator,
    job: Job,
    scores: Floats,
    rows: Integers,
    scratch: Scratch,
) -> tuple[Int, Float]:
    """Fill the scratch's places. Return how many, negated on giving up, and the last floor."""
    scores.fill(-np.inf)
    rows.fill(-1)
    listed, spread = _start(graph, scratch, estimator)
    signs, probe = graph.signs, scratch.probe
    # The spread is wide for a query that follows the rows' main directions, as a passage does.
    margin = limits.margin * estimator.deviation / spread
    floor = np.float32(estimator.offset + spread)  # the better entries
    lowest, gain = np.float32(estimator.offset - 4 * spread), np.float32(16 / spread)
    nodes, links, picks = scratch.places[0], scratch.places[1], scratch.places[2]
    top = picked = expanded = spent = _ZERO
    review = max(limits.budget // 8, np.int64(_CLIMB * np.sqrt(len(scores))))
    while listed <= limits.budget:
        node, top = _pick(scratch, top, _level(floor, lowest, gain), floor)
        if node >= 0:
            prefetch(graph.edges, node)
            picks[np.uint64(picked)], picked = node, picked + 1
        # While the walk still climbs, each step depends on the last, and nothing may wait.
        flowing = node >= 0 and expanded > 4
        if picked - expanded > _PICKED_AHEAD * flowing:
            source = np.int64(picks[np.uint64(expanded)])
            neighbours = graph.edges[np.uint64(source)]
            listed, expanded = _list_neighbours(signs, scratch, neighbours, listed), expanded + 1
        elif node < 0 and spent == listed:
            return spent if scores[-1] > -np.inf else -spent, floor
        while listed - spent > (_LISTED_AHEAD + LANES) * flowing:
            likely, bounds = estimate_roughly(signs, nodes[:listed], spent, probe, estimator)
            store(scratch.scores, spent, likely)
            store(scratch.sieve.rough, spent, bounds)
            count = min(listed - spent, LANES)
            bits = not_under(likely, floor) & ((1 << count) - 1)
            while bits:
                place, bits = np.uint64(spent + lowest_bit(bits)), bits & (bits - 1)
                row, score = np.int64(nodes[place]), scratch.scores[place]
                level = _level(score, lowest, gain)
                links[place], top = scratch.levels[np.uint64(level)], max(top, level)
                scratch.levels[np.uint64(level)] = place
                if score >= scores[-1] and (len(scope) == 0 or scope[row]):
                    offer_row(table, job.distinct, scores, rows, score, _ZERO, row)
            spent += count
        # Not the k-th score of earlier segments: a walk starts far below it, and has to climb.
        floor = _floor(scores[-1], estimator, margin, spent)
        if spent >= review and limits.hasty:
            review, last = len(nodes), _floor(scores[-1], estimator, margin, limits.budget)
            if _is_hopeless(scratch.scores[:spent], last):
                break
    return -listed, floor


@fixed_kernel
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
    gave_up, sieve, probe = 0, scratch.sieve, scratch.probe
    for query in range(len(job.queries)):
        start_estimates(codes, job, query, limits.errors, sieve.room)
        estimator = start_signs(graph.signs, job.work[0], limits.errors + _MORE_ERRORS, probe)
        count, floor = _explore(table, graph, scope, limits, estimator, job, scores, rows, scratch)
        spent[query] = count if count > 0 else min(count, -1)
        if count <= 0:
            gave_up += 1
            continue
        # Signs know only the global weights, so with local ones the margin has to make up for that.
        slack = _LOCAL_SLACK * (scores[-1] - floor) if len(job.variance) else 0.0
        guess, nodes = scores[job.scores.shape[1] - 1], scratch.places[0, :count]
        pass_on(table, codes, job, query, base, nodes, scope, guess, slack, sieve)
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
    scores = np.empty(k, np.float32)
    rows = np.empty(k, np.int64)
    spent = np.empty(len(job.queries), np.int64)
    return _walk(table, codes, graph, job, base, scope, limits, scores, rows, scratch, spent), spent
