"""Counts of unlike bits, against NumPy. test_routes.py runs this for other processors too."""

import numba
import numpy as np

from vecsel.limits import MOST_DIMENSIONS
from vecsel.simd.lanes import store
from vecsel.simd.mismatches import count_mismatches, tabulate


@numba.njit
def count(lines, rows, planes, tables, out):
    tabulate(planes, tables)
    for at in range(0, len(rows), 16):
        store(out, at, count_mismatches(lines, rows, at, planes, tables))


def test_counts_are_exact_up_to_the_longest_row():
    random = np.random.default_rng(0)
    for size in (64, 128, MOST_DIMENSIONS // 8):
        lines, planes = (random.integers(256, size=(n, size), dtype=np.uint8) for n in (37, 4))
        planes[3] = np.arange(size) < size - 4
        if size > 128:
            planes[:3], lines[:2] = 0, 255
        rows, out = random.permutation(37).astype(np.int32), np.empty(48, np.float32)
        count(lines, rows, planes, np.empty((size, 32), np.uint8), out)
        unlike = np.bitwise_count(lines[rows, None] ^ planes[:3]).astype(int)
        np.testing.assert_array_equal(out[:37], unlike @ planes[3] @ [1, 2, 4])
