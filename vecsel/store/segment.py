"""A segment: an immutable run of whole documents, with their text, metadata and vectors."""

import bisect
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from vecsel.records import Floats, Integers, Mask
from vecsel.store.arrays import ArrayFile
from vecsel.store.batch import BATCH_ROWS, Batch

# name: (dtype, columns), where None stands for the dimension. docs/storage.md describes them.
LAYOUT: dict[str, tuple[str, tuple[int | None, ...]]] = {
    "vectors": ("<f4", (None,)),
    "spreads": ("<f4", (None,)),
    "passages": ("<i8", (6,)),
    "documents": ("<i8", (3,)),
    "record_offsets": ("<i8", ()),
    "ids": ("u1", ()),
    "text": ("u1", ()),
    "records": ("u1", ()),
    "id_hashes": ("<u8", ()),
    "id_documents": ("<i4", ()),
}

_unpack_document = struct.Struct("<5q").unpack_from  # its own row and the start of the next


def hash_ids(ids: list[bytes]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, ids), np.uint64, len(ids))


def expand_runs(starts: Integers, counts: Integers) -> Integers:
    """Return the rows of consecutive runs, joined."""
    shifts: Integers = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    return shifts + np.arange(len(shifts))


class Segment:
    """Rows and documents are numbered from 0; a document's passages are consecutive rows."""

    def __init__(self, name: int, file: ArrayFile, *, inline: bool) -> None:
        self.name, self.file, self.inline = name, file, inline
        arrays = file.arrays
        if arrays.keys() != LAYOUT.keys() or len(arrays["passages"]) != len(arrays["vectors"]):
            raise file.damaged("its arrays do not fit together")
        if (
            any(
                (arrays[name].dtype, arrays[name].ndim) != (np.dtype(dtype), len(row) + 1)
                for name, (dtype, row) in LAYOUT.items()
            )
            or arrays["passages"].shape[1] != 6
        ):
            raise file.damaged("its arrays have the wrong types")
        self.vectors: Floats = arrays["vectors"]
        self.spreads: Floats = arrays["spreads"]
        self.first_rows: Integers = arrays["documents"][:, 0]  # one more than there are documents
        self.record_of: Integers = arrays["passages"][:, 4]
        self.rows, self.documents = len(self.vectors), len(self.first_rows) - 1

    @cached_property
    def counts(self) -> Integers:
        """The number of passages in each document."""
        counts = np.diff(self.first_rows)
        # Kernels index with what is derived from these, unchecked.
        fits = self.first_rows[0] == 0 and self.first_rows[-1] == self.rows and counts.min() > 0
        if not fits or self.spreads.shape != (np.count_nonzero(counts > 1), self.vectors.shape[1]):
            raise self.file.damaged("its documents do not cover its rows")
        return counts

    @cached_property
    def document_of(self) -> Integers:
        """Each row's document."""
        return np.repeat(np.arange(self.documents, dtype=np.int32), self.counts)

    @cached_property
    def spread_of(self) -> Integers:
        """Each document's row in `spreads`; -1 for a document of one passage."""
        several = self.counts > 1
        return np.where(several, np.cumsum(several) - 1, -1).astype(np.int32)

    def _blob(self, name: str, start: int, stop: int) -> bytes:
        offset = self.file.offsets[name]
        return bytes(self.file.buffer[offset + start : offset + stop])

    def _blobs(self, name: str, offsets: Integers, picks: Integers) -> list[bytes]:
        buffer, base = self.file.buffer, self.file.offsets[name]
        bounds = (offsets[picks] + base).tolist(), (offsets[picks + 1] + base).tolist()
        return [buffer[start:stop] for start, stop in zip(*bounds, strict=True)]

    def ids(self, documents: Integers) -> list[bytes]:
        return self._blobs("ids", self.file.arrays["documents"][:, 1], documents)

    def records(self, records: Integers | None = None) -> list[bytes]:
        """Return the metadata records that `record_of` points at, as JSON; by default all."""
        offsets = self.file.arrays["record_offsets"]
        picks = np.arange(len(offsets) - 1) if records is None else records
        return self._blobs("records", offsets, picks)

    def passage_texts(self, rows: Integers) -> list[bytes]:
        buffer, bounds = self.file.buffer, self.file.arrays["passages"][rows, :2]
        starts, stops = (bounds + self.file.offsets["text"]).T.tolist()
        return [buffer[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def surroundings(self, row: int, reach: int) -> tuple[str, str]:
        """Return its document's text before and after a passage, up to `reach` bytes of each."""
        start, stop, *_, document = self.file.arrays["passages"][row].tolist()
        low, high = self.file.arrays["documents"][document : document + 2, 2].tolist()
        before = self._blob("text", max(low, start - reach), start)
        after = self._blob("text", stop, min(high, stop + reach))
        return before.decode(errors="ignore"), after.decode(errors="ignore")

    @cached_property
    def _id_table(self) -> tuple[memoryview, memoryview]:
        """Views whose items are plain integers, which are far quicker to get than NumPy's."""
        hashes, documents = (self.file.arrays[name].data for name in ("id_hashes", "id_documents"))
        return hashes.cast("B").cast("Q"), documents.cast("B").cast("i")

    def find(self, id: bytes) -> tuple[int, int, int] | None:
        """Return the document with this id, its first row and the row after its last."""
        (hashes, documents), wanted = self._id_table, xxh3_64_intdigest(id)
        place = bisect.bisect_left(hashes, wanted)
        while place < self.documents and hashes[place] == wanted:
            document = documents[place]
            at = self.file.offsets["documents"] + 24 * document
            first, id_start, _, stop, id_end = _unpack_document(self.file.buffer, at)
            if self._blob("ids", id_start, id_end) == id:
                return document, first, stop
            place += 1
        return None

    def shared_with(self, other: "Segment") -> Integers:
        """Return this segment's documents whose ids `other` has too."""
        mine, theirs = self.file.arrays["id_hashes"], other.file.arrays["id_hashes"]
        likely = mine[mine.searchsorted(theirs).clip(max=len(mine) - 1)] == theirs
        ids = other.ids(other.file.arrays["id_documents"][likely])
        return np.array([found[0] for found in map(self.find, ids) if found], np.int64)

    def batch(self, documents: Integers) -> Batch:
        """Return copies of these documents."""
        table, counts = self.file.arrays["documents"], self.counts[documents]
        rows = expand_runs(self.first_rows[documents], counts)
        passages: NDArray[Any] = self.file.arrays["passages"][rows]
        passages[:, :2] -= np.repeat(table[documents, 2], counts)[:, None]
        distinct, picks = np.unique(passages[:, 4], return_inverse=True)
        records = self.records(distinct)
        return Batch(
            ids=self.ids(documents),
            texts=self._blobs("text", table[:, 2], documents),
            counts=counts,
            spans=passages[:, :4],
            records=[records[pick] for pick in picks.tolist()],
            vectors=self.vectors[rows],
        )

    def live_documents(self, alive: Mask | None) -> Integers:
        return np.arange(self.documents) if alive is None else np.flatnonzero(alive)

    def batches(self, alive: Mask | None) -> Iterator[Batch]:
        """Yield the documents that are alive, in order, a bounded number of rows at a time."""
        documents = self.live_documents(alive)
        cuts = np.flatnonzero(np.diff(self.first_rows[documents] // BATCH_ROWS)) + 1
        for piece in np.split(documents, cuts):
            if len(piece):
                yield self.batch(piece)
