"""A segment's inverted index. It is derived from the segment's text, so the two never disagree."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from vecsel.progress import Progress
from vecsel.records import Integers
from vecsel.store.arrays import ArrayFile, ArrayWriter, expand_runs
from vecsel.store.files import Files
from vecsel.store.segment import Segment, hash_ids
from vecsel.store.snapshot import Part
from vecsel.text.terms import RULES, Analyzer, analyzer_for, chunks

STORED_BYTES = 1 << 17  # the postings of less text are rebuilt sooner than a file is synced
_KEPT_CHUNKS = 1 << 20
_DTYPES = ("<u8", "<i8", "<i4", "<u2", "<i4")


class Postings(NamedTuple):
    hashes: NDArray[np.uint64]  # (t,): each term's, sorted
    offsets: Integers  # (t + 1,): where its rows start
    rows: Integers  # (p,), ascending within a term
    counts: Integers  # (p,): how often the term is in that row
    lengths: Integers  # (n,): terms in each row


def hash_terms(terms: list[str]) -> NDArray[np.uint64]:
    return hash_ids([term.encode() for term in terms])


class _Numbering(dict[bytes, bytes]):
    """Maps a chunk of text to the numbers of its terms, as packed int32."""

    def __init__(self, analyzer: Analyzer) -> None:
        self._terms = analyzer.terms
        self.vocabulary: dict[str, bytes] = {}

    def __missing__(self, chunk: bytes) -> bytes:
        known = self.vocabulary
        pieces = [
            known.setdefault(term, len(known).to_bytes(4, "little")) for term in self._terms(chunk)
        ]
        numbers = self[chunk] = b"".join(pieces)
        return numbers

    def number(self, texts: list[bytes]) -> tuple[Integers, Integers]:
        """Return the terms of all these texts, and how many each has."""
        if len(self) > _KEPT_CHUNKS:
            self.clear()
        lookup, join = self.__getitem__, b"".join
        packed = [join(map(lookup, chunks(text))) for text in texts]
        lengths = np.fromiter(map(len, packed), np.int64, len(packed)) // 4
        return np.frombuffer(join(packed), "<i4"), lengths


def build_postings(segment: Segment, analyzer: Analyzer) -> Postings:
    numbering, lengths, pieces = _Numbering(analyzer), np.empty(segment.rows, np.int32), []
    segment.check("text")
    with Progress("indexing words", segment.rows, "passages") as bar:
        for documents in segment.groups(None):
            rows = np.arange(*segment.first_rows[[documents[0], documents[-1] + 1]])
            terms, lengths[rows] = numbering.number(segment.passage_texts(rows))
            keys = terms.astype(np.int64) << 32 | np.repeat(rows, lengths[rows])
            keys, counts = np.unique(keys, return_counts=True)
            terms, runs = np.unique(keys >> 32, return_counts=True)
            pieces.append((terms, runs, keys.astype(np.int32), counts.clip(max=65535).astype("u2")))
            bar.update(len(rows))

    hashes = hash_terms(list(numbering.vocabulary))
    order, sizes = np.argsort(hashes), np.zeros(len(hashes), np.int64)
    for terms, runs, _, _ in pieces:
        sizes[terms] += runs
    offsets, free = np.append(0, np.cumsum(sizes[order])), np.empty_like(sizes)
    free[order] = offsets[:-1]
    postings = Postings(
        hashes[order],
        offsets,
        np.empty(offsets[-1], np.int32),
        np.empty(offsets[-1], "u2"),
        lengths,
    )
    for terms, runs, holders, counts in pieces:
        places = expand_runs(free[terms], runs)
        postings.rows[places], postings.counts[places] = holders, counts
        free[terms] += runs
    for array in postings:
        array.flags.writeable = False  # as when read from a file, so one compilation serves both
    return postings


def _parse(file: ArrayFile, owner: list[int], count: int) -> Postings | None:
    """Return None unless the file belongs to this owner and is safe for the kernels to follow."""
    kinds = {name: (array.dtype, array.ndim) for name, array in file.arrays.items()}
    layout = zip(("owner", *Postings._fields), ("<u8", *_DTYPES), strict=True)
    if kinds != {name: (np.dtype(dtype), 1) for name, dtype in layout}:
        return None
    postings = Postings(*(file.arrays[name] for name in Postings._fields))
    hashes, offsets, rows, counts, lengths = postings
    fits = (
        file.arrays["owner"].tolist() == owner
        and (len(offsets), len(counts), len(lengths)) == (len(hashes) + 1, len(rows), count)
        and (np.diff(offsets.clip(-1, len(rows) + 1), prepend=0, append=len(rows)) >= 0).all()
        and rows.view(np.uint32).max(initial=0) < count
    )
    return postings if fits else None


class Lexicon:
    """Holds one segment's postings: from their file if it is sound, and otherwise built afresh."""

    def __init__(self, segment: Segment, files: Files, language: str) -> None:
        self._segment, self._files, self._language = segment, files, language
        self._postings: Postings | None = None
        self._stored = False
        self._length: tuple[Part, int] | None = None

    @property
    def _owner(self) -> list[int]:
        rules = xxh3_64_intdigest(repr((RULES, self._language)).encode())
        return [rules, self._segment.file.checksum]

    def _read(self) -> Postings | None:
        file = self._files.read_cache(self._segment, "terms")
        postings = _parse(file, self._owner, self._segment.rows) if file else None
        self._stored = postings is not None
        return postings

    def postings(self) -> Postings:
        if self._postings is None:
            self._postings = self._read() or build_postings(
                self._segment, analyzer_for(self._language)
            )
        return self._postings

    def live_length(self, part: Part) -> int:
        """Count the terms in the live rows."""
        known = self._length
        if known is None or known[0] is not part:
            live = True if part.live_rows is None else part.live_rows
            known = self._length = part, int(self.postings().lengths.sum(where=live))
        return known[1]

    @property
    def needs_file(self) -> bool:
        """Whether the segment is large, and the file of its postings is missing or damaged."""
        if self._stored or len(self._segment.file.arrays["text"]) < STORED_BYTES:
            return False
        self._postings = self._read() or self._postings
        return not self._stored

    def store(self) -> None:
        """Needs the writer lock."""
        postings = self.postings()

        def fill(writer: ArrayWriter) -> None:
            writer.add("owner", "<u8", np.array(self._owner, np.uint64))
            for name, dtype, array in zip(Postings._fields, _DTYPES, postings, strict=True):
                writer.add(name, dtype, array)
            writer.finish()

        self._files.write_cache(self._segment, "terms", fill)
        self._stored = True
