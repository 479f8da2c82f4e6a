"""Checked documents become batches here: text is split, placed and encoded."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from vecsel.errors import InputError
from vecsel.limits import check_document_size
from vecsel.progress import Progress
from vecsel.records import Floats, Span, Split
from vecsel.store.batch import BATCH_BYTES, BATCH_ROWS, NO_TEXT, Batch
from vecsel.store.draft import Draft
from vecsel.store.journal import Journal
from vecsel.text.encoder import Encoder
from vecsel.text.split import split_text

SEPARATOR = "\n\n"  # between ready passages, in their document's text
# Encoded together: many lengths to group by, yet steady progress, and little to lose.
_ENCODE_ROWS = 2048
_ENCODE_CHARACTERS = 1 << 19


@dataclass(slots=True)
class Entry:
    """One checked document. A span of None is a passage without text."""

    id: str
    text: str
    spans: list[Span | None]
    records: list[bytes]
    vectors: Floats | None  # None until its passages are encoded


def join_passages(passages: Iterable[str | None]) -> tuple[str, list[Span | None]]:
    """Return the text that ready passages make up, and their places in it."""
    pieces: list[str] = []
    spans: list[Span | None] = []
    start = 0
    for passage in passages:
        if passage is None:
            spans.append(None)
        else:
            pieces.append(passage)
            spans.append((start, start + len(passage)))
            start += len(passage) + len(SEPARATOR)
    return SEPARATOR.join(pieces), spans


def _byte_spans(text: str, spans: list[Span | None]) -> Iterator[tuple[int, int, int, int]]:
    """Yield each span in bytes and in characters. The spans must be in order."""
    character = byte = 0
    for span in spans:
        if span is None:
            yield NO_TEXT
        else:
            low = byte + len(text[character : span[0]].encode())
            character, byte = span[1], low + len(text[span[0] : span[1]].encode())
            yield low, byte, *span


def ready_batch(
    ids: list[str], passages: list[str | None], records: list[bytes], vectors: Floats
) -> Batch:
    """Return whole documents from a row a passage, as `join_passages` would, but in bulk."""
    firsts = [0, *itertools.compress(range(1, len(ids)), map(operator.ne, ids, ids[1:]))]
    counts = np.diff([*firsts, len(ids)])
    present = np.array([passage is not None for passage in passages])
    characters = [passage or "" for passage in passages]
    texts = list(map(str.encode, characters))
    spans = np.empty((len(ids), 4), np.int64)
    for column, pieces in ((0, texts), (2, characters)):
        sizes = np.fromiter(map(len, pieces), np.int64, len(ids))
        steps = (sizes + len(SEPARATOR)) * present
        starts = np.cumsum(steps) - steps
        spans[:, column] = starts - np.repeat(starts[firsts], counts)
        spans[:, column + 1] = spans[:, column] + sizes
    spans[~present] = NO_TEXT
    if len(firsts) < len(ids):
        join, kept = SEPARATOR.encode().join, present.tolist()
        parts = itertools.starmap(slice, itertools.pairwise([*firsts, len(ids)]))
        texts = [join(itertools.compress(texts[part], kept[part])) for part in parts]
    return Batch([ids[first].encode() for first in firsts], texts, counts, spans, records, vectors)


def _steps(passages: int, characters: int) -> int:
    """Count the full steps of encoding that so much text makes."""
    return int(max(passages / _ENCODE_ROWS, characters / _ENCODE_CHARACTERS))


class Assembler:
    """`encoder` is called only when there is text to split or encode."""

    def __init__(self, encoder: Callable[[], Encoder], draft: Draft, split: Split) -> None:
        self._encoder, self._draft, self._split = encoder, draft, split
        self.documents = self.passages = 0

    def from_texts(self, id: str, texts: list[str], records: list[bytes]) -> Entry:
        """Return the document that these texts make up, each split on its own."""
        text, places = join_passages(texts)
        entry = Entry(id, text, [], [], None)
        for piece, place, record in zip(texts, filter(None, places), records, strict=True):
            spans = split_text(piece, self._split, self._draft.settings.language)
            check_document_size(id, 0, len(entry.spans) + len(spans))
            if self._split != "none":
                spans = self._encoder().fit(piece, spans)
            entry.spans += [(place[0] + start, place[0] + end) for start, end in spans]
            entry.records += [record] * len(spans)
        return entry

    def batches(
        self, entries: Iterable[Entry | Batch], advance: Callable[[int], Any] = int
    ) -> Iterator[Batch]:
        """Yield the entries, encoded where need be. `advance` hears of the documents done."""
        waiting: list[Entry] = []
        rows = size = 0
        for entry in entries:
            if isinstance(entry, Batch):  # a source gives only these, or only entries
                yield self._counted(entry)
                continue
            waiting.append(entry)
            rows, size = rows + len(entry.spans), size + len(entry.text)
            if entry.vectors is None:
                full = _steps(rows, size) > 0
            else:
                size += entry.vectors.nbytes
                full = rows >= BATCH_ROWS or size >= BATCH_BYTES
            if full:
                yield self._batch(waiting)
                advance(len(waiting))
                waiting, rows, size = [], 0, 0
        if waiting:
            yield self._batch(waiting)

    def _encode(self, texts: list[str]) -> Floats:
        """A long job goes through the journal, a step at a time."""
        encoder, size = self._encoder(), sum(map(len, texts))
        draft, steps = self._draft, _steps(len(texts), size)
        if _steps(2 * len(texts), 2 * size) and draft.folder is not None and draft.journal is None:
            model = orjson.dumps([encoder.name, encoder.record])
            draft.journal = Journal(draft.folder, model, encoder.dimension)
        encode = encoder.encode_passages
        if draft.journal is not None:
            encode = functools.partial(draft.journal.encode, encode=encode)
        if steps < 2:
            return encode(texts)
        vectors = np.empty((len(texts), encoder.dimension), np.float32)
        size = -(-len(texts) // steps)
        with Progress("encoding a long document", len(texts), "passages") as bar:
            for start in range(0, len(texts), size):
                vectors[start : start + size] = encode(piece := texts[start : start + size])
                bar.update(len(piece))
        return vectors

    def _vectors(self, entries: list[Entry]) -> Floats:
        bare = [entry for entry in entries if entry.vectors is None]
        if bare:
            texts = [
                entry.text[slice(*span)] for entry in bare for span in filter(None, entry.spans)
            ]
            encoded, start = self._encode(texts), 0
            for entry in bare:
                entry.vectors = encoded[start : (start := start + len(entry.spans))]
        pieces = [entry.vectors for entry in entries if entry.vectors is not None]
        for entry, piece in zip(entries, pieces, strict=True):
            if piece.shape[1] != pieces[0].shape[1]:
                raise InputError(
                    f"document {entry.id!r} has {piece.shape[1]} values a vector, "
                    f"but document {entries[0].id!r} has {pieces[0].shape[1]}"
                )
        return np.concatenate(pieces)

    def _batch(self, entries: list[Entry]) -> Batch:
        spans = [
            n for entry in entries for span in _byte_spans(entry.text, entry.spans) for n in span
        ]
        batch = Batch(
            ids=[entry.id.encode() for entry in entries],
            texts=[entry.text.encode() for entry in entries],
            counts=np.array([len(entry.spans) for entry in entries]),
            spans=np.array(spans, np.int64).reshape(-1, 4),
            records=[record for entry in entries for record in entry.records],
            vectors=self._vectors(entries),
        )
        return self._counted(batch)

    def _counted(self, batch: Batch) -> Batch:
        self.documents += len(batch.ids)
        self.passages += len(batch.vectors)
        return batch
