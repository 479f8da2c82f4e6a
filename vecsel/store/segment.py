"""A segment: an immutable run of whole documents, with their text, metadata and vectors."""

import bisect
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from vecsel.errors import FormatError
from vecsel.limits import MOST_CHARACTERS
from vecsel.records import Floats, Integers, Mask
from vecsel.store.arrays import ArrayFile, expand_runs
from vecsel.store.batch import BATCH_BYTES, BATCH_ROWS, Batch, batch_rows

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
# These are checked when a segment is opened, and the rest when it is read.
_STRUCTURE = ("passages", "documents", "record_offsets", "ids", "id_hashes", "id_documents")

_unpack_document = struct.Struct("<5q").unpack_from  # its own row and the start of the next


def hash_ids(ids: list[bytes]) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, ids), np.uint64, len(ids))


def damage_error(labels: list[str], ids: list[bytes]) -> FormatError:
    """`labels` name the damaged files, and `ids` the live documents in their damaged blocks."""
    documents = tuple(id.decode(errors="replace") for id in ids)
    named = ", ".join(map(repr, documents[:20])) + ", ..." * (len(ids) > 20)
    way_out = (
        f"it affects {len(ids):,} of the documents ({named}); restore the index from a copy, "
        "or replace or delete all the documents that verify names, in one call"
        if ids
        else "it affects no live document, so optimize mends it"
    )
    error = FormatError(f"a checksum shows that {' and '.join(labels)} is damaged: {way_out}")
    error.documents = documents
    return error


def _fit_together(arrays: dict[str, NDArray[Any]]) -> bool:
    """Checksums find accidents. This also keeps the kernels within a file that was made to lie."""
    vectors, passages, documents = arrays["vectors"], arrays["passages"], arrays["documents"]
    (rows, dimension), count = vectors.shape, len(documents) - 1
    if count < 1 or not dimension or passages.shape != (rows, 6) or documents.shape[1] != 3:
        return False
    counts = np.diff(documents[:, 0].clip(-1, rows + 1))
    bounds = (
        (passages[:, 4].view(np.uint64), len(arrays["record_offsets"]) - 1),
        (passages[:, 5].view(np.uint64), count),
        (arrays["id_documents"].view(np.uint32), count),
    )
    return bool(
        (documents[0, 0], documents[-1, 0]) == (0, rows)
        and counts.min() > 0
        and arrays["spreads"].shape == (np.count_nonzero(counts > 1), dimension)
        and len(arrays["id_hashes"]) == len(arrays["id_documents"]) == count
        and all(int(values.max()) < bound for values, bound in bounds)
    )


class Segment:
    """Rows and documents are numbered from 0; a document's passages are consecutive rows."""

    def __init__(self, name: int, file: ArrayFile, *, inline: bool, new: bool) -> None:
        """`new` says that this process has just written the file."""
        self.name, self.file, self.inline, arrays = name, file, inline, file.arrays
        if not new:
            kinds = {name: (array.dtype, array.ndim) for name, array in arrays.items()}
            layout = {name: (np.dtype(kind), len(row) + 1) for name, (kind, row) in LAYOUT.items()}
            if kinds != layout or not file.intact(*_STRUCTURE) or not _fit_together(arrays):
                raise file.damaged("its tables of documents and passages have changed")
        # The arrays that have been found whole. Only those in memory are sure to stay so.
        self._checked = set(LAYOUT if new or (inline and file.intact()) else _STRUCTURE)
        self.vectors: Floats = arrays["vectors"]
        self.spreads: Floats = arrays["spreads"]
        self.first_rows: Integers = arrays["documents"][:, 0]  # one more than there are documents
        self.counts: Integers = np.diff(self.first_rows)  # the passages of each document
        self.record_of: Integers = arrays["passages"][:, 4]
        self.rows, self.documents = len(self.vectors), len(self.counts)

    def check(self, *names: str) -> None:
        """Raise if one of these arrays, by default any, has changed. Each is read only once."""
        if waiting := set(names or LAYOUT) - self._checked:
            if not self.file.intact(*waiting):
                raise FormatError(
                    f"{self.file.label} is damaged: a checksum does not match; restore the index "
                    "from a copy, or run verify to learn which documents are lost"
                )
            self._checked |= waiting

    def damaged_among(self, documents: Integers) -> Integers:
        """Return those of these documents whose text, vectors or metadata may have changed."""
        if self.inline and len(self._checked) == len(LAYOUT):
            return documents[:0]
        arrays, width, counts = self.file.arrays, 4 * self.vectors.shape[1], self.counts[documents]
        records = self.record_of[expand_runs(self.first_rows[documents], counts)]
        offsets, several = arrays["record_offsets"], documents[counts > 1]
        spreads = width * self.spread_of[several].astype(np.int64)
        low, high = arrays["documents"][documents], arrays["documents"][documents + 1]
        extents = {
            "vectors": (documents, width * low[:, 0], width * high[:, 0]),
            "text": (documents, low[:, 2], high[:, 2]),
            "spreads": (several, spreads, spreads + width),
            "records": (np.repeat(documents, counts), offsets[records], offsets[records + 1]),
        }
        found = [
            owners[self.file.changed(name, starts, stops)]
            for name, (owners, starts, stops) in extents.items()
        ]
        return np.unique(np.concatenate(found))

    def check_documents(self, documents: Integers) -> None:
        if len(damaged := self.damaged_among(documents)):
            raise damage_error([self.file.label], self.ids(damaged))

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
        if records is None:
            self.check("records")
        picks = np.arange(len(offsets) - 1) if records is None else records
        return self._blobs("records", offsets, picks)

    def passage_texts(self, rows: Integers) -> list[bytes]:
        buffer, bounds = self.file.buffer, self.file.arrays["passages"][rows, :2]
        starts, stops = (bounds + self.file.offsets["text"]).T.tolist()
        return [buffer[start:stop] for start, stop in zip(starts, stops, strict=True)]

    def text_runs(self) -> Iterator[tuple[int, Integers]]:
        """Cut the rows into runs of bounded text. Return each run's first row and (n, 2) places.

        The places lie within the text, whatever the file says.
        """
        bounds = self.file.arrays["passages"][:, :2].clip(0, len(self.file.arrays["text"]))
        bounds[:, 1] = bounds[:, 1].clip(bounds[:, 0], bounds[:, 0] + 4 * MOST_CHARACTERS)
        cuts = np.flatnonzero(np.diff(np.cumsum(np.diff(bounds)) // (2 * BATCH_BYTES))) + 1
        return zip([0, *cuts.tolist()], np.split(bounds, cuts), strict=True)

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
            at = self.file.offsets["documents"] + 24 * (document % self.documents)
            first, id_start, _, stop, id_end = _unpack_document(self.file.buffer, at)
            if not (0 <= first < stop <= self.rows and 0 <= document < self.documents):
                raise self.file.damaged("it was changed while it was open")
            if self._blob("ids", id_start, id_end) == id:
                return document, first, stop
            place += 1
        return None

    def shared_with(self, other: "Segment") -> Integers:
        """Return this segment's documents whose ids `other` has too."""
        mine, theirs = self.file.arrays["id_hashes"], other.file.arrays["id_hashes"]
        likely = mine.take(mine.searchsorted(theirs), mode="clip") == theirs
        ids = other.ids(other.file.arrays["id_documents"][likely]) if likely.any() else []
        return np.array([found[0] for found in map(self.find, ids) if found], np.int64)

    def batch(self, documents: Integers, *, unchecked: bool = False) -> Batch:
        """Return copies of these documents, checked: no new checksum may vouch for old damage."""
        if not unchecked:
            self.check_documents(documents)
        table, counts = self.file.arrays["documents"], self.counts[documents]
        rows = expand_runs(self.first_rows[documents], counts)
        passages: NDArray[Any] = self.file.arrays["passages"][rows]
        passages[:, :2] -= np.repeat(table[documents, 2], counts)[:, None]
        distinct = set(picks := passages[:, 4].tolist())
        records = dict(zip(distinct, self.records(np.array([*distinct], np.int64)), strict=True))
        return Batch(
            ids=self.ids(documents),
            texts=self._blobs("text", table[:, 2], documents),
            counts=counts,
            spans=passages[:, :4],
            records=[records[pick] for pick in picks],
            vectors=self.vectors[rows],
        )

    def live_documents(self, alive: Mask | None) -> Integers:
        return np.arange(self.documents) if alive is None else np.flatnonzero(alive)

    def groups(self, alive: Mask | None) -> list[Integers]:
        """Return the documents that are alive, in order, in groups of a batch's size."""
        documents = self.live_documents(alive)
        if self.rows <= BATCH_ROWS and len(self.file.buffer) <= BATCH_BYTES:
            return [documents] if len(documents) else []
        rows, _, text = self.file.arrays["documents"][documents].T
        places = rows // batch_rows(self.vectors[0].nbytes) + text // BATCH_BYTES
        return np.split(documents, np.flatnonzero(np.diff(places)) + 1) if len(documents) else []

    def batches(self, alive: Mask | None) -> Iterator[Batch]:
        return map(self.batch, self.groups(alive))
