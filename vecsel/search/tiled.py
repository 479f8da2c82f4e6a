"""The scan as a matrix product, which gives a batch the same estimates in half the time."""

from typing import NamedTuple

import numpy as np

from vecsel.jit import fixed_kernels, inlined
from vecsel.records import Floats, Int, Integers
from vecsel.search.codes import Codes, code_width
from vecsel.search.estimates import (
    Int8,
    prefetch_codes,
    query_room,
    rounded_query,
    saved_estimator,
    start_estimates,
    upper_bounds,
)
from vecsel.search.exact import Bounded, Job, Table
from vecsel.search.scan import SCAN_BLOCK, offer_best, scan
from vecsel.simd.lanes import LANES, load, store
from vecsel.simd.rows import gather, unpack_codes
from vecsel.simd.tiles import TILE_GROUPS, TILE_ROWS, multiply_codes, tiles_are_fast
from vecsel.store.arrays import aligned_floats

TILED_QUERIES = 6 if tiles_are_fast() else 1 << 62  # from here, tiles save more than they cost
_SPAN = TILE_GROUPS * LANES


class Blends(NamedTuple):
    """A job's last queries, each one earlier query plus a share of another, as its bounds are."""

    pairs: Integers  # (n, 2), int64
    share: float


_NO_BLENDS = Blends(np.empty((0, 2), np.int64), 0.0)


class _Work(NamedTuple):
    room: Int8
    queries: Integers  # (queries / 8, words, 8)
    rows: Floats  # (3, words + 1, lanes): their codes, and then their scales
    tile: Floats  # (3, 8, lanes)
    bounds: Floats  # (queries + 1, a block's rows + lanes)
    heap: Integers
    blends: Blends


@inlined
def _estimate_span(codes: Codes, rows: Integers, at: Int, work: _Work) -> None:
    groups, words = min(TILE_GROUPS, (len(rows) - at + LANES - 1) // LANES), work.queries.shape[1]
    for group in range(groups):
        unpack_codes(codes.packed, rows, at + group * LANES, work.rows[group])
        store(work.rows, (group, words), gather(codes.scales, rows, at + group * LANES))
    step = _SPAN // len(work.queries) + 1
    for tile in range(len(work.queries)):
        prefetch_codes(codes, rows[at + _SPAN + tile * step :][:step])
        multiply_codes(work.queries[tile], work.rows[:groups], work.tile)
        for query in range(tile * TILE_ROWS, min((tile + 1) * TILE_ROWS, len(work.room))):
            estimator = saved_estimator(work.room[query])
            for group in range(groups):
                dots = load(work.tile, (group, query & (TILE_ROWS - 1)))
                bounds = upper_bounds(estimator, load(work.rows, (group, words)), dots)
                store(work.bounds, (query, at + group * LANES), bounds)


@inlined
def _blend_bounds(work: _Work, blend: Int, count: Int) -> None:
    first, second = work.blends.pairs[blend]
    for at in range(0, count, LANES):
        blended = (
            load(work.bounds, (first, at)) + load(work.bounds, (second, at)) * work.blends.share
        )
        store(work.bounds, (len(work.room), at), blended)


def _scan_tiles(
    table: Table, codes: Codes, job: Job, base: int, rows: Integers, errors: float, work: _Work
) -> None:
    for query in range(len(work.room)):
        start_estimates(codes, job, query, errors, work.room[query])
        for place, word in enumerate(rounded_query(work.room[query]).view(np.int32)):
            work.queries[query // TILE_ROWS, place, query % TILE_ROWS] = word
    for start in range(0, len(rows), SCAN_BLOCK):
        block = rows[start : start + SCAN_BLOCK]
        for at in range(0, len(block), _SPAN):
            _estimate_span(codes, block, at, work)
        for query in range(len(job.queries)):
            if query >= len(work.room):
                _blend_bounds(work, query - len(work.room), len(block))
            bounds = work.bounds[min(query, len(work.room))]
            offer_best(table, job, query, base, Bounded(block, bounds, work.heap))


_SCANS = fixed_kernels(_scan_tiles)  # by whether the codes are fine


def is_tiled(job: Job) -> bool:
    return len(job.queries) >= TILED_QUERIES


def scan_batch(
    table: Table,
    codes: Codes,
    job: Job,
    base: int,
    rows: Integers,
    errors: float,
    blends: Blends = _NO_BLENDS,
) -> None:
    """Do as `scan`, with the same results, in whichever way is quicker for so many queries."""
    if not is_tiled(job):
        scan(table, codes, job, base, rows, errors)
        return
    count = len(job.queries) - len(blends.pairs)
    words, groups = code_width(len(codes.steps)) // 2, min(len(rows), SCAN_BLOCK) // LANES + 1
    work = _Work(
        query_room(codes, count),
        np.empty((-(-count // TILE_ROWS), words, TILE_ROWS), np.int32),
        aligned_floats(TILE_GROUPS, words + 1, LANES),
        aligned_floats(TILE_GROUPS, TILE_ROWS, LANES),
        aligned_floats(count + 1, groups * LANES),
        np.empty(SCAN_BLOCK, np.int64),
        blends,
    )
    _SCANS[codes.fine](table, codes, job, base, rows, errors, work)
