"""Brings together the rows that share an id, wherever they lie, without holding them in memory."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import orjson
from xxhash import xxh3_128_digest

from vecsel.errors import InputError
from vecsel.ingest.columns import Reader, Rows
from vecsel.limits import check_document_size
from vecsel.records import Integers
from vecsel.store.batch import batch_rows

_BUCKET_BATCHES = 4


def _document_numbers(readers: list[Reader]) -> Integers:
    """Return, for each row, a number that it shares with its document; documents count from 0."""
    pieces = (
        b"".join([xxh3_128_digest(id.encode()) for id in ids])
        for reader in readers
        for ids in reader.ids()
    )
    digests = np.frombuffer(b"".join(pieces), "S16")
    _, first_rows, groups = np.unique(digests, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_rows))[groups]


def take_rows(rows: Rows, picks: Integers) -> Rows:
    places = picks.tolist()
    return Rows(
        [rows.ids[place] for place in places],
        [rows.texts[place] for place in places],
        [rows.records[place] for place in places],
        None if rows.vectors is None else rows.vectors[picks],
        rows.margins and [rows.margins[place] for place in places],
    )


def _spill(rows: Rows, file: IO[bytes]) -> None:
    records = [record.decode() for record in rows.records]
    file.write(
        orjson.dumps([rows.ids, rows.texts, records, rows.margins, rows.vectors is not None])
        + b"\n"
    )
    if rows.vectors is not None:
        np.save(file, rows.vectors, allow_pickle=False)


def _unspill(file: IO[bytes], offset: int) -> Rows:
    file.seek(offset)
    ids, texts, records, margins, has_vectors = orjson.loads(file.readline())
    vectors = np.load(file, allow_pickle=False) if has_vectors else None
    return Rows(ids, texts, [record.encode() for record in records], vectors, margins)


def join_rows(pieces: list[Rows]) -> Rows:
    if len(pieces) == 1:
        return pieces[0]
    vectors = [piece.vectors for piece in pieces if piece.vectors is not None]
    margins = [margin for piece in pieces for margin in piece.margins or ()]
    return Rows(
        [id for piece in pieces for id in piece.ids],
        [text for piece in pieces for text in piece.texts],
        [record for piece in pieces for record in piece.records],
        np.concatenate(vectors) if vectors else None,
        margins or None,
    )


def _sorted_on_disk(
    stream: Iterable[Rows], numbers: Integers, bucket_rows: int, folder: Path | None
) -> Iterator[Rows]:
    """Deal the rows into buckets of whole documents in a temporary file, then sort each bucket."""
    bucket_of = (np.cumsum(np.bincount(numbers)) // bucket_rows)[numbers]
    buckets: dict[int, list[tuple[int, Integers]]] = defaultdict(list)
    with tempfile.TemporaryFile(dir=folder, suffix=".tmp") as file:
        first = 0
        for rows in stream:
            here = slice(first, first := first + len(rows.ids))
            for bucket in np.unique(bucket_of[here]).tolist():
                picks = np.flatnonzero(bucket_of[here] == bucket)
                buckets[bucket].append((file.tell(), numbers[here][picks]))
                _spill(take_rows(rows, picks), file)
        for _, pieces in sorted(buckets.items()):
            rows = join_rows([_unspill(file, offset) for offset, _ in pieces])
            order = np.argsort(np.concatenate([picked for _, picked in pieces]), kind="stable")
            yield take_rows(rows, order)


def _whole_documents(stream: Iterable[Rows], numbers: Integers) -> Iterator[Rows]:
    """Move the cuts of a stream of grouped rows to the ends of documents."""
    carried: list[Rows] = []
    end = 0
    for rows in stream:
        end += len(rows.ids)
        cut = len(rows.ids)
        if end < len(numbers):
            cut -= end - int(numbers.searchsorted(numbers[end]))
        if cut > 0:
            yield join_rows([*carried, _slice(rows, slice(cut))])
            carried = []
        if cut < len(rows.ids):
            carried.append(_slice(rows, slice(max(cut, 0), None)))


def _slice(rows: Rows, part: slice) -> Rows:
    vectors = None if rows.vectors is None else rows.vectors[part]
    return Rows(
        rows.ids[part],
        rows.texts[part],
        rows.records[part],
        vectors,
        rows.margins and rows.margins[part],
    )


def _number_repeats(stream: Iterable[Rows]) -> Iterator[Rows]:
    """Give rows that are equal throughout, and so have one digest, an id each."""
    seen: dict[bytes, int] = {}
    for rows in stream:
        for place, id in enumerate(rows.ids):
            key = xxh3_128_digest(id.encode())
            count = seen[key] = seen.get(key, 0) + 1
            if count > 1:
                rows.ids[place] = f"{id}-{count}"
        yield rows


def _within_limits(stream: Iterable[Rows], numbers: Integers) -> Iterator[Rows]:
    """Refuse a document that is too large before its rows pile up, and a source that changes."""
    passages, first = np.bincount(numbers), 0
    characters = np.zeros_like(passages)
    for rows in stream:
        own = numbers[first : (first := first + len(rows.ids))]
        if len(own) < len(rows.ids):
            break
        sizes = (len(text or "") for text in rows.texts)
        np.add.at(characters, own, np.fromiter(sizes, np.int64, len(own)))
        for place in (characters[own].argmax(), passages[own].argmax()):
            if rows.ids[place]:
                check_document_size(rows.ids[place], characters[own[place]], passages[own[place]])
        yield rows
    if first != len(numbers):
        raise InputError("a source changed while it was read; ingest it again")


def grouped_rows(
    readers: list[Reader], stream: Iterable[Rows], folder: Path | None
) -> Iterator[Rows]:
    """Yield the readers' rows as whole documents, in order of first appearance."""
    if any(reader.id is None for reader in readers):
        numbers: Integers = np.arange(sum(reader.source.rows for reader in readers))
        return _number_repeats(_within_limits(stream, numbers))
    numbers = _document_numbers(readers)
    stream = _within_limits(stream, numbers)
    if (np.diff(numbers) >= 0).all():
        return _whole_documents(stream, numbers)
    # Sorting holds each row twice.
    row_bytes = sum(reader.source.size for reader in readers) / len(numbers)
    return _sorted_on_disk(stream, numbers, _BUCKET_BATCHES * batch_rows(2 * row_bytes), folder)


def document_slices(rows: Rows) -> Iterator[slice]:
    start = 0
    for _, group in itertools.groupby(rows.ids):
        yield slice(start, start := start + len(list(group)))
