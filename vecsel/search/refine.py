"""One query's exact search, which memory limits: four-bit codes first, and fine ones for a few."""

import numpy as np

from vecsel.jit import fixed_kernel
from vecsel.records import Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import CERTAIN, Int8, query_room, start_estimates
from vecsel.search.exact import WHOLE, Job, Table
from vecsel.search.scan import estimate_block, guess_kth, is_scattered
from vecsel.search.sieve import Sieve, new_sieve, pass_on

BLOCK = 1 << 15  # rows that are bounded before the fine codes of the best are read


@fixed_kernel
def _refine(
    table: Table,
    coarse: Codes,
    fine: Codes,
    job: Job,
    base: int,
    rows: Integers,
    whole: Mask,
    room: Int8,
    sieve: Sieve,
) -> None:
    query, size = np.int64(0), len(sieve.passed.rows)
    start_estimates(coarse, job, query, CERTAIN, room)
    start_estimates(fine, job, query, CERTAIN, sieve.room)
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        estimate_block(coarse, block, sieve.rough, room, is_scattered(block))
        guess = guess_kth(sieve.rough[: len(block)], job.scores.shape[1])
        pass_on(table, fine, job, query, base, block, whole, guess, 0.0, sieve)


def refine(table: Table, coarse: Codes, fine: Codes, job: Job, base: int, rows: Integers) -> None:
    """Offer the job's only query those of these rows that can be among its best."""
    room, sieve = query_room(coarse, 1)[0], new_sieve(fine, min(len(rows), BLOCK))
    _refine(table, coarse, fine, job, base, rows, WHOLE, room, sieve)
