"""The kernels' two small structures: a heap of candidates, and a sorted list of the best rows."""

import numpy as np

from vecsel.jit import inlined
from vecsel.records import Float, Floats, Int, Integers

_STRIDE = 8  # places of a long list that move at once


@inlined
def pack(score: Float, row: Int) -> Int:
    """Return one integer that sorts as the score does."""
    bits = np.int64(np.float32(score).view(np.int32))
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)) << 32 | row


@inlined
def score_of(key: Int) -> Float:
    bits = key >> 32
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF)).view(np.float32)


@inlined
def row_of(key: Int) -> Int:
    return key & 0xFFFFFFFF


@inlined
def push(heap: Integers, size: Int, key: Int) -> Int:
    """Add a key to a max-heap, and return the new size."""
    place = np.uint64(size)
    while place > 0 and heap[(place - np.uint64(1)) >> np.uint64(1)] < key:
        parent = (place - np.uint64(1)) >> np.uint64(1)
        heap[place] = heap[parent]
        place = parent
    heap[place] = key
    return size + 1


@inlined
def drop_top(heap: Integers, size: Int) -> Int:
    """Remove `heap[0]`, and return the new size."""
    size -= 1
    place, child = np.int64(0), np.int64(1)
    # Sink the hole to a leaf, then lift the last key into it: no branch here is hard to predict.
    while child < size:
        child += heap[np.uint64(child + 1)] > heap[np.uint64(child)]
        heap[np.uint64(place)] = heap[np.uint64(child)]
        place, child = child, 2 * child + 1
    push(heap, place, heap[size])
    return size


@inlined
def _move_down(values: Floats | Integers, first: Int) -> None:
    for step in range(_STRIDE, 0, -1):
        values[np.uint64(first + step)] = values[np.uint64(first + step - 1)]


@inlined
def offer(
    scores: Floats, rows: Integers, score: Float, row: Int, rival_start: Int, rival_stop: Int
) -> None:
    """Insert a row in a best-first list, if it belongs. Of equal scores the lower row wins.

    At most one row of `rival_start:rival_stop` stays listed. An unused place scores -inf.
    """
    place = len(scores) - 1
    if rival_stop - rival_start > 1:
        for other in range(len(scores)):
            if rival_start <= rows[other] < rival_stop:
                place = other
    if score < scores[place] or (score == scores[place] and row > rows[place]):
        return
    while place >= _STRIDE and score > scores[np.uint64(place - _STRIDE)]:
        place -= _STRIDE
        _move_down(scores, place)
        _move_down(rows, place)
    while place > 0 and (
        score > scores[place - 1] or (score == scores[place - 1] and row < rows[place - 1])
    ):
        scores[place], rows[place] = scores[place - 1], rows[place - 1]
        place -= 1
    scores[place], rows[place] = score, row
