"""Writes a stream of batches as one segment, holding one batch in memory at a time."""

import io
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from vecsel.records import Floats, Integers
from vecsel.store.arrays import ArrayWriter
from vecsel.store.batch import Batch
from vecsel.store.segment import LAYOUT, hash_ids
from vecsel.weights import run_moments

_SPOOL_BYTES = 1 << 22
_SPOOLED = ("spreads", "passages", "documents", "record_offsets", "ids", "text", "records")


class _Columns:
    """Everything but the vectors, set aside until the vectors have been written."""

    def __init__(self, new_file: Callable[[], IO[bytes]]) -> None:
        # Not SpooledTemporaryFile: its finaliser swallows a Ctrl-C.
        self.spools: dict[str, IO[bytes]] = {name: io.BytesIO() for name in _SPOOLED}
        self._new_file = new_file
        self.hashes: list[Any] = []
        self.rows = self.documents = self.records = 0
        self._put("documents", np.zeros(3))
        self._put("record_offsets", np.zeros(1))

    def _put(self, name: str, array: Any) -> None:
        self.spools[name].write(np.ascontiguousarray(array, LAYOUT[name][0]).tobytes())

    def _put_blobs(self, name: str, blobs: list[bytes]) -> Integers:
        """Append blobs, and return the offsets before, between and after them."""
        sizes = itertools.chain([self.spools[name].tell()], map(len, blobs))
        offsets = np.cumsum(np.fromiter(sizes, np.int64, len(blobs) + 1))
        self.spools[name].write(b"".join(blobs))
        return offsets

    def add(self, batch: Batch) -> Floats:
        counts, stops = batch.counts, np.cumsum(batch.counts)
        several = counts > 1
        if several.any():
            _, spreads = run_moments(batch.vectors, (stops - counts)[several], stops[several])
            self._put("spreads", spreads)

        distinct = dict(zip(dict.fromkeys(batch.records), itertools.count(self.records)))
        self._put("record_offsets", self._put_blobs("records", list(distinct))[1:])
        ids, text = self._put_blobs("ids", batch.ids), self._put_blobs("text", batch.texts)
        self._put("documents", np.column_stack([self.rows + stops, ids[1:], text[1:]]))

        passages = np.empty((len(batch.vectors), 6), np.int64)
        passages[:, :4] = batch.spans
        passages[:, :2] += np.repeat(text[:-1], counts)[:, None]
        passages[:, 4] = [distinct[record] for record in batch.records]
        passages[:, 5] = np.repeat(self.documents + np.arange(len(counts)), counts)
        self._put("passages", passages)

        for name, spool in self.spools.items():
            if isinstance(spool, io.BytesIO) and spool.tell() > _SPOOL_BYTES:
                self.spools[name] = self._new_file()
                self.spools[name].write(spool.getvalue())
        self.hashes.append(hash_ids(batch.ids))
        self.rows += len(passages)
        self.documents += len(counts)
        self.records += len(distinct)
        return batch.vectors

    def read_back(self, name: str) -> Iterator[bytes]:
        self.spools[name].seek(0)
        return iter(partial(self.spools[name].read, _SPOOL_BYTES), b"")


def write_segment(
    writer: ArrayWriter, batches: Iterable[Batch], dimension: int, spool_folder: Path | None
) -> None:
    """Write at least one batch. No id may occur twice."""
    with ExitStack() as stack:
        columns = _Columns(
            lambda: stack.enter_context(tempfile.TemporaryFile(dir=spool_folder, suffix=".tmp"))
        )
        writer.stream("vectors", "<f4", (dimension,), map(columns.add, batches))
        for name in _SPOOLED:
            dtype, shape = LAYOUT[name]
            row_shape = tuple(size or dimension for size in shape)
            writer.stream(name, dtype, row_shape, columns.read_back(name))
    hashes = np.concatenate(columns.hashes)
    order = np.argsort(hashes, kind="stable")
    writer.add("id_hashes", "<u8", hashes[order])
    writer.add("id_documents", "<i4", order)
    writer.finish()
