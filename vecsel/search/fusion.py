"""The hybrid score, and the kernels that rank by it."""

from typing import NamedTuple

import numpy as np

from vecsel.jit import inlined, kernel
from vecsel.records import Float, Floats, Int, Integers, Mask
from vecsel.search.bm25 import Terms, Window, sweep
from vecsel.search.codes import Codes
from vecsel.search.estimates import Int8, estimate, prefetch_codes, rounded_query, start_estimates
from vecsel.search.exact import Job, Table, offer_row, score_row
from vecsel.search.inverting import Postings
from vecsel.simd.lanes import LANES, store

KEYWORD_WEIGHT = 0.27
SHORT_COST = 0.4  # what a passage with no words loses; one of `Blend.full_length` loses nothing
FULL_LENGTH = 16


class Blend(NamedTuple):
    """How one query's two scores come to a common scale. docs/search.md has the formula."""

    dense_offset: float
    dense_gain: float
    keyword_gain: float
    full_length: float


@inlined
def _fuse(blend: Blend, dense: Float, keyword: Float, length: Float) -> Float:
    lacking = max(blend.full_length - length, 0.0) / blend.full_length
    return np.float32(
        (np.float64(dense) - blend.dense_offset) * blend.dense_gain
        + blend.keyword_gain * keyword
        - SHORT_COST * lacking * lacking
    )


@inlined
def _listed(rows: Integers, row: Int) -> bool:
    listed = False
    for other in rows:
        listed |= other == row
    return listed


@kernel
def fuse_rows(blend: Blend, lengths: Integers, rows: Integers, scores: Floats) -> None:
    """`scores` is (3, rows): write the hybrid ones, from the dense and the keyword ones after."""
    for place in range(len(rows)):
        length = np.float64(lengths[rows[place]])
        scores[0, place] = _fuse(blend, scores[1, place], scores[2, place], length)


@kernel
def offer_fused(
    table: Table,
    postings: Postings,
    terms: Terms,
    job: Job,
    base: int,
    scope: Mask,
    window: Window,
    blend: Blend,
    ceiling: float,
    codes: Codes,
    room: Int8,
    bounds: Floats,
    errors: float,
) -> bool:
    """Offer the rows whose terms can lift them into the list from a dense score of `ceiling`.

    Returns whether the list is then out of reach for such a row that has none of the terms.
    """
    scores, rows, held = job.scores[0], job.rows[0], np.int64(-1)
    estimator = start_estimates(codes, job, np.int64(0), errors, room)
    unaided = _fuse(blend, np.float32(ceiling), np.float32(0), blend.full_length)
    while True:
        least = np.float32((scores[-1] - unaided) / blend.keyword_gain * 0.9999)
        found = sweep(postings, terms, scope, least, window)
        if found < 0:
            return bool(scores[-1] >= unaided)
        matches = window.rows[:found]
        prefetch_codes(codes, matches[:LANES])
        for place in range(found):
            if place % LANES == 0:
                prefetch_codes(codes, matches[place + LANES : place + 2 * LANES])
                store(bounds, 0, estimate(codes, matches, place, rounded_query(room), estimator))
            row, keyword = np.int64(window.rows[place]), window.scores[place]
            length = np.float64(postings.lengths[row])
            bound = bounds[place % LANES]
            if _fuse(blend, bound, keyword, length) >= scores[-1] and not _listed(rows, base + row):
                dense, held = score_row(table, job, np.int64(0), row, held)
                score = _fuse(blend, dense, keyword, length)
                offer_row(table, job.distinct, scores, rows, score, base, row)
