"""A segment's inverted index. It is derived from the segment's text, so the two never disagree."""

import numpy as np
from xxhash import xxh3_64_intdigest

from vecsel.search.inverting import Postings, build_postings
from vecsel.store.arrays import ArrayFile, ArrayWriter
from vecsel.store.files import Files
from vecsel.store.segment import Segment
from vecsel.store.snapshot import Part
from vecsel.text.terms import RULES, analyzer_for

STORED_BYTES = 1 << 17  # the postings of less text are rebuilt sooner than a file is synced
_DTYPES = ("<u8", "<i8", "<i4", "<u2", "<i4")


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
