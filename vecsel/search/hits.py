"""Reads hits out of a segment.

Python would wait for memory at each field of each hit. So a kernel fetches them all at once and
writes them as one JSON list, which one call then turns into objects.
"""

from collections.abc import Iterable
from itertools import repeat
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from vecsel.jit import fixed_kernel, inlined
from vecsel.records import Hit, Int, Integers
from vecsel.simd.rows import LINE, prefetch
from vecsel.store.segment import Segment

Bytes = NDArray[np.uint8]

_SECTIONS = ("passages", "documents", "record_offsets", "ids", "text", "records")
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _BRACE, _ZERO = b'"\\,[]{0'
_ESCAPE, _NO_TEXT, _HEX = tuple(b"\\u00"), tuple(b"null,null,null,"), tuple(b"0123456789abcdef")
_FIXED = 80  # bytes that a hit's numbers and punctuation may take
_DAMAGED = 0  # bytes, which are no JSON
_BYTE = np.dtype(np.uint8)


@inlined
def _put(out: Bytes, at: Int, source: Bytes) -> Int:
    target = out[at:]
    for place in range(len(source)):
        target[place] = source[place]
    return at + len(source)


@inlined
def _put_number(out: Bytes, at: Int, number: Int) -> Int:
    end, rest = at + 1, number // 10
    while rest > 0:
        end, rest = end + 1, rest // 10
    for place in range(end - 1, at - 1, -1):
        out[place], number = _ZERO + number % 10, number // 10
    out[end] = _COMMA
    return end + 1


@inlined
def _is_special(byte: Int) -> bool:
    return bool((byte < 32) | (byte == _QUOTE) | (byte == _BACKSLASH))


@inlined
def _count_special(text: Bytes) -> int:
    count = 0
    for place in range(len(text)):
        count += _is_special(text[place])
    return count


@inlined
def _put_string(out: Bytes, at: Int, text: Bytes, special: Int) -> Int:
    out[at], at, start = _QUOTE, at + 1, 0
    for _ in range(special):
        stop = start
        while not _is_special(text[stop]):
            stop += 1
        at = _put(out, at, text[start:stop])
        out[at], out[at + 1], out[at + 2], out[at + 3] = _ESCAPE
        out[at + 4], out[at + 5] = _HEX[text[stop] >> 4], _HEX[text[stop] & 15]
        at, start = at + 6, stop + 1
    at = _put(out, at, text[start:])
    out[at], out[at + 1] = _QUOTE, _COMMA
    return at + 2


@inlined
def _is_flat(record: Bytes) -> bool:
    """Tell whether a record surely holds no list or dictionary, so that any copy of it is deep."""
    count = 0
    for place in range(len(record)):
        count += (record[place] == _OPEN) | (record[place] == _BRACE)
    return bool(count == 1 and record[0] == _BRACE)


@fixed_kernel
def _write_hits(file: Bytes, bounds: Integers, rows: Integers, base: int, out: Bytes) -> Int:
    """Write six values for each row up to the first -1, and return the bytes that they need.

    The list starts with 1 if they are alike: of one document, and with one flat record. Then only
    the first has the id and the record.

    `bounds` has the start and the end of each section. Slices stay within their arrays, so a
    damaged offset reads nothing outside the file.
    """
    passages = file[bounds[0] : bounds[1]].view(np.int64)
    documents = file[bounds[2] : bounds[3]].view(np.int64)
    offsets = file[bounds[4] : bounds[5]].view(np.int64)
    ids, texts = file[bounds[6] : bounds[7]], file[bounds[8] : bounds[9]]
    records, count = file[bounds[10] : bounds[11]], 0
    while count < len(rows) and rows[count] >= 0:
        prefetch(passages, 6 * (rows[count] - base))
        count += 1
    alike, first = count > 1, passages[6 * (rows[0] - base) if count else 0 :]
    for row in rows[:count]:
        passage = passages[6 * (row - base) :]
        record, document = passage[4], passage[5]
        alike = alike and record == first[4] and document == first[5]
        if not (0 <= record < len(offsets) - 1 and 0 <= document < len(documents) // 3 - 1):
            return _DAMAGED
        prefetch(documents, 3 * document)
        prefetch(records, offsets[record])
        for line in range(3):
            prefetch(texts, passage[0] + line * LINE)
    alike = alike and _is_flat(records[offsets[first[4]] : offsets[first[4] + 1]])
    at = needed = _put_number(out, 1, np.int64(alike))
    for place, row in enumerate(rows[:count]):
        passage = passages[6 * (row - base) :]
        document = documents[3 * passage[5] :]
        id, text = ids[document[1] : document[4]], texts[passage[0] : passage[1]]
        record = records[offsets[passage[4]] : offsets[passage[4] + 1]]
        in_id, in_text = _count_special(id), _count_special(text)
        needed += len(id) + len(text) + len(record) + 5 * (in_id + in_text) + _FIXED
        if needed > len(out):
            continue
        if place == 0 or not alike:
            at = _put(out, _put_string(out, at, id, in_id), record)
            out[at], at = _COMMA, at + 1
        at = _put_number(out, at, row - base - document[0])
        if passage[2] < 0:
            for byte in _NO_TEXT:
                out[at], at = byte, at + 1
        else:
            at = _put_string(out, at, text, in_text)
            at = _put_number(out, _put_number(out, at, passage[2]), passage[3])
    out[0], out[at - 1] = _OPEN, _CLOSE
    return needed if needed > len(out) else at


class HitReader:
    def __init__(self, segment: Segment) -> None:
        self._file = file = segment.file
        self._bytes = np.frombuffer(file.buffer, np.uint8)
        spans = [(file.offsets[name], file.arrays[name].nbytes) for name in _SECTIONS]
        self._bounds = np.cumsum(spans, axis=1).ravel()

    def read(self, rows: Integers, scores: list[float], base: int) -> list[Hit]:
        """Return a hit for each row, where `base` is the number of the segment's first."""
        out = np.empty(1024 * len(rows) + _FIXED, _BYTE)
        while (size := _write_hits(self._bytes, self._bounds, rows, base, out)) > len(out):
            out = np.empty(size, _BYTE)
        try:
            values = orjson.loads(out[:size].tobytes())
        except ValueError as error:
            raise self._file.damaged("a passage cannot be read") from error
        ids: Iterable[str]
        records: Iterable[dict[str, Any]]
        if next(value := iter(values)):
            ids, records = repeat(next(value)), map(dict.copy, repeat(next(value)))
        else:
            ids, records = value, values[2::6]
            del values[2::6]
        return list(map(Hit, ids, value, value, value, value, scores, records))
