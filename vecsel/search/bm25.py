"""BM25 over one segment's postings: for given rows, or for all that can reach a score."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import inlined, kernel
from vecsel.records import Float, Floats, Int, Integers, Mask
from vecsel.search.exact import Job, Table, offer_row
from vecsel.search.inverting import Postings
from vecsel.simd.rows import prefetch

K1, B = 1.2, 0.5
_WINDOW = 4096  # rows whose sums stay in the nearest cache
_AHEAD = 32  # postings; a term's rows lie too far apart for the processor to foresee their lengths
_ZERO: Int = np.int64(0)


class Terms(NamedTuple):
    """A query's terms in one segment, the weightiest first. Every route adds them in this order."""

    spans: Integers  # (t, 2): each term's postings; a sweep moves their starts on
    weights: Floats  # (t,): the most that each can add to a score
    slope: float  # K1 * B / the mean length


class Window(NamedTuple):
    """A sweep's working memory, and the matches of its last step."""

    sums: Floats  # zero between steps
    rows: Integers
    scores: Floats


def new_window() -> Window:
    return Window(
        np.zeros(_WINDOW, np.float32),
        np.empty(_WINDOW + 1, np.int32),
        np.empty(_WINDOW, np.float32),
    )


@inlined
def _seek(values: Integers, low: Int, high: Int, wanted: Int) -> Int:
    """Return the first place in `low:high` whose value is at least `wanted`, or else `high`."""
    size = high - low
    while size > 1:
        half = size >> 1
        low += half * (values[np.uint64(low + half - 1)] < wanted)
        size -= half
    return low + (size > 0 and values[np.uint64(low)] < wanted)


@inlined
def _gallop(values: Integers, low: Int, high: Int, wanted: Int) -> Int:
    """The same, for a place that is probably near `low`."""
    step = np.int64(16)
    while low + step < high and values[np.uint64(low + step)] < wanted:
        low, step = low + step, 2 * step
    return _seek(values, low, min(low + step, high), wanted)


@inlined
def _gain(postings: Postings, terms: Terms, term: Int, place: Int) -> Float:
    count = np.float32(postings.counts[np.uint64(place)])
    length = np.float32(postings.lengths[np.uint64(postings.rows[np.uint64(place)])])
    damping = np.float32(K1 * (1 - B)) + np.float32(terms.slope) * length
    return terms.weights[term] * count / (count + damping)


@kernel
def find_terms(
    postings: Postings,
    hashes: NDArray[np.uint64],
    start: int,
    stop: int,
    live: Mask,
    spans: Integers,
    frequencies: Integers,
) -> None:
    """Write each term's postings within rows `start:stop`, and add up those that are live."""
    for term in range(len(hashes)):
        place = _seek(postings.hashes, _ZERO, len(postings.hashes), hashes[term])
        low = high = _ZERO
        if place < len(postings.hashes) and postings.hashes[place] == hashes[term]:
            low, high = postings.offsets[place], postings.offsets[place + 1]
            if stop - start < len(postings.lengths):
                low = _seek(postings.rows, low, high, start)
                high = _seek(postings.rows, low, high, stop)
        spans[term, 0], spans[term, 1], dead = low, high, _ZERO
        if len(live):
            for other in range(low, high):
                dead += not live[np.uint64(postings.rows[np.uint64(other)])]
        frequencies[term] += high - low - dead


@inlined
def _add_term(
    postings: Postings, terms: Terms, term: Int, row: Int, low: Int, high: Int, score: Float
) -> Float:
    place = _seek(postings.rows, low, high, row)
    if place < high and postings.rows[np.uint64(place)] == row:
        return score + _gain(postings, terms, term, place)
    return score


@kernel
def score_terms(postings: Postings, terms: Terms, rows: Integers, out: Floats) -> None:
    """Write the score of each of these rows, which ascend."""
    for place in range(len(rows)):
        out[place] = 0
    for term in range(len(terms.weights)):
        low, high = terms.spans[term, 0], terms.spans[term, 1]
        if high - low > len(rows):
            for place in range(len(rows)):
                out[place] = _add_term(postings, terms, term, rows[place], low, high, out[place])
        else:
            for posting in range(low, high):
                place = _seek(rows, _ZERO, len(rows), postings.rows[posting])
                if place < len(rows) and rows[place] == postings.rows[posting]:
                    out[place] += _gain(postings, terms, term, posting)


@inlined
def _keep(window: Window, found: Int, least: Float) -> Int:
    """Keep the slots whose sum is at least `least`, and clear the others."""
    kept = _ZERO
    for place in range(found):
        slot = window.rows[place]
        enough = window.sums[np.uint64(slot)] >= least
        window.sums[np.uint64(slot)] *= np.float32(enough)
        window.rows[np.uint64(kept)] = slot
        kept += enough
    return kept


@inlined
def _add_to_kept(
    postings: Postings, terms: Terms, term: Int, window: Window, kept: Int, start: Int
) -> None:
    low = _gallop(postings.rows, terms.spans[term, 0], terms.spans[term, 1], start)
    high = terms.spans[term, 0] = _gallop(postings.rows, low, terms.spans[term, 1], start + _WINDOW)
    if high - low < 16 * kept:
        for place in range(low, high):
            slot = np.uint64(postings.rows[np.uint64(place)] - start) % np.uint64(_WINDOW)
            if window.sums[slot] > 0:
                window.sums[slot] += _gain(postings, terms, term, place)
    else:
        for place in range(kept):
            slot = np.uint64(window.rows[place])
            window.sums[slot] = _add_term(
                postings, terms, term, start + np.int64(slot), low, high, window.sums[slot]
            )


@inlined
def sweep(postings: Postings, terms: Terms, scope: Mask, least: Float, window: Window) -> Int:
    """Fill `window` with the next rows in scope that score at least `least`, which may only rise.

    Returns how many there are, or -1 at the end. Terms that together cannot reach `least` are
    only looked up for rows that the others find (MaxScore).
    """
    spans, leading, rest = terms.spans, len(terms.weights), np.float32(0)
    while leading > 0 and rest + terms.weights[leading - 1] < least:
        leading, rest = leading - 1, rest + terms.weights[leading - 1]
    start = np.int64(len(postings.lengths))
    for term in range(leading):
        if spans[term, 0] < spans[term, 1]:
            start = min(start, postings.rows[spans[term, 0]])
    if start == len(postings.lengths):
        return -1

    found = _ZERO
    for term in range(leading):
        place, high = spans[term, 0], spans[term, 1]
        while place < high:
            slot = np.uint64(postings.rows[np.uint64(place)] - start)
            if slot >= _WINDOW:
                break
            prefetch(postings.lengths, postings.rows[np.uint64(min(place + _AHEAD, high - 1))])
            window.rows[np.uint64(min(found, _WINDOW))] = slot
            found += window.sums[slot] == 0
            window.sums[slot] += _gain(postings, terms, term, place)
            place += 1
        spans[term, 0] = place
    kept = min(found, _WINDOW)
    for term in range(leading, len(terms.weights)):
        kept = _keep(window, kept, least - rest)
        if kept == 0:
            break
        _add_to_kept(postings, terms, term, window, kept, start)
        rest = np.float32(0)
        for later in range(term + 1, len(terms.weights)):
            rest += terms.weights[later]
    found, kept = kept, _ZERO
    for place in range(found):
        slot = np.uint64(window.rows[place])
        row, score = start + np.int64(slot), window.sums[slot]
        window.sums[slot] = 0
        window.rows[np.uint64(kept)], window.scores[np.uint64(kept)] = row, score
        kept += score >= least and (len(scope) == 0 or scope[np.uint64(row)])
    return kept


@kernel
def offer_matches(
    table: Table,
    postings: Postings,
    terms: Terms,
    job: Job,
    base: int,
    scope: Mask,
    window: Window,
    sizes: Integers,
) -> None:
    """Offer each query the rows in `scope` (empty: all) that have any of its terms.

    `terms` are those of the queries in turn, and `sizes` says how many each has.
    """
    stop = _ZERO
    for query in range(len(sizes)):
        start, stop, found = stop, stop + sizes[query], _ZERO
        own = Terms(terms.spans[start:stop], terms.weights[start:stop], terms.slope)
        scores, rows = job.scores[query], job.rows[query]
        while found >= 0:
            found = sweep(postings, own, scope, scores[-1], window)
            for place in range(found):
                score, row = window.scores[place], np.int64(window.rows[place])
                offer_row(table, job.distinct, scores, rows, score, base, row)
