"""Builds a segment's postings from its text."""

import secrets
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecsel.jit import kernel
from vecsel.progress import Progress
from vecsel.records import Integers
from vecsel.store.segment import Segment, hash_ids
from vecsel.text.terms import COARSE, Analyzer

_FIRST_SLOTS = 1 << 19
_SPACE = 32
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Postings(NamedTuple):
    hashes: NDArray[np.uint64]  # (t,): each term's, sorted
    offsets: Integers  # (t + 1,): where its rows start
    rows: Integers  # (p,), ascending within a term
    counts: Integers  # (p,): how often the term is in that row
    lengths: Integers  # (n,): terms in each row


def hash_terms(terms: list[str]) -> NDArray[np.uint64]:
    return hash_ids([term.encode() for term in terms])


@kernel
def _number_chunks(
    text: Integers,
    bounds: Integers,
    table: Integers,
    seed: int,
    slots: Integers,
    pool: Integers,
    numbers: Integers,
    ends: Integers,
) -> int:
    """Cut rows where `table` gives a space, and number the distinct chunks as they come.

    Those go to `pool`, each with a space after it. Return its length, or -1 if `slots` fill up:
    an empty hash table of places in the pool and numbers, whose length is a power of two.
    """
    count = distinct = 0
    used = 1  # so that a place of 0 marks an empty slot
    pool[0] = _SPACE
    for row in range(len(bounds)):
        at, stop = bounds[row, 0], bounds[row, 1]
        while at < stop:
            size, mixed = 0, np.uint64(seed)
            while at + size < stop:
                byte = table[text[np.uint64(at + size)]]
                if byte == _SPACE:
                    break
                pool[np.uint64(used + size)] = byte
                mixed = (mixed ^ (mixed >> np.uint64(32)) ^ np.uint64(byte)) * _MIXER
                size += 1
            at += size + 1
            if not size:
                continue
            pool[used + size] = _SPACE
            slot = np.int64(mixed >> np.uint64(32)) & (len(slots) - 1)
            while slots[slot, 0]:
                old, same = slots[slot, 0], 0
                while same <= size and pool[np.uint64(old + same)] == pool[np.uint64(used + same)]:
                    same += 1
                if same > size:
                    break
                slot = (slot + 1) & (len(slots) - 1)
            if not slots[slot, 0]:
                if 2 * distinct > len(slots):
                    return -1
                slots[slot, 0], slots[slot, 1] = used, distinct
                used, distinct = used + size + 1, distinct + 1
            numbers[count] = slots[slot, 1]
            count += 1
        ends[row] = count
    return used


class _Step(NamedTuple):
    """The terms of consecutive rows."""

    first: int
    ends: Integers  # where each row's chunks end
    numbers: Integers  # each chunk's place among the distinct ones
    offsets: Integers  # before, between and after the terms of those


def _read(
    text: Integers, bounds: Integers, first: int, analyzer: Analyzer
) -> tuple[_Step, NDArray[np.uint64]]:
    """Analyse each distinct chunk of these rows once. Also return the hashes of their terms."""
    room = int(np.diff(bounds).sum()) + len(bounds) + 1
    pool, numbers = np.empty(room, np.uint8), np.empty(room // 2, np.int32)
    ends, table = np.empty(len(bounds), np.int64), np.frombuffer(COARSE, np.uint8)
    seed = secrets.randbits(63)  # so that no text can be made to collide
    used, size = -1, min(2 << room.bit_length(), _FIRST_SLOTS)
    while used < 0:
        slots, size = np.zeros((size, 2), np.int32), 4 * size
        used = _number_chunks(text, bounds, table, seed, slots, pool, numbers, ends)
    terms: list[str] = []
    offsets = [0]
    for chunk in pool[:used].tobytes().split():
        terms += analyzer.terms(chunk)
        offsets.append(len(terms))
    step = _Step(first, ends, numbers[: ends[-1]].copy(), np.array(offsets, np.int32))
    return step, hash_terms(terms)


@kernel
def _deal(step: _Step, terms: Integers, cursors: Integers, out: Postings) -> None:
    """Post the rows under their terms. If `out` has no room for that, only count.

    `cursors` has, for each term, its next free place and one more than its last row.
    """
    at = 0
    for row, end in enumerate(step.ends, step.first):
        length = 0
        while at < end:
            chunk, at = np.uint64(step.numbers[at]), at + 1
            for pick in range(step.offsets[chunk], step.offsets[chunk + np.uint64(1)]):
                term = np.uint64(terms[np.uint64(pick)])
                cursors[term, 0] += cursors[term, 1] != row + 1
                cursors[term, 1] = row + 1
                length += 1
                if len(out.rows):
                    place = np.uint64(cursors[term, 0] - 1)
                    out.rows[place], out.counts[place] = row, min(out.counts[place] + 1, 65535)
        out.lengths[row] = length


def build_postings(segment: Segment, analyzer: Analyzer) -> Postings:
    segment.check("text")
    steps = []
    with Progress("indexing words", segment.rows, "passages") as bar:
        for first, bounds in segment.text_runs():
            steps.append(_read(segment.file.arrays["text"], bounds, first, analyzer))
            bar.update(len(bounds))

    hashes, terms = np.unique(np.concatenate([own for _, own in steps]), return_inverse=True)
    pieces = np.split(terms.astype(np.int32), np.cumsum([len(own) for _, own in steps])[:-1])
    cursors, lengths = np.zeros((len(hashes), 2), np.int64), np.empty(segment.rows, np.int32)

    def deal(offsets: Integers) -> Postings:
        rows, counts = np.empty(offsets[-1], np.int32), np.zeros(offsets[-1], np.uint16)
        postings = Postings(hashes, offsets, rows, counts, lengths)
        cursors[:, 0], cursors[:, 1] = offsets[:-1], 0
        for (step, _), piece in zip(steps, pieces, strict=True):
            _deal(step, piece, cursors, postings)
        return postings

    deal(np.zeros(len(hashes) + 1, np.int64))
    postings = deal(np.append(0, np.cumsum(cursors[:, 0])))
    for array in postings:
        array.flags.writeable = False  # as when read from a file, so one compilation serves both
    return postings
