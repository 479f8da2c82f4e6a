"""The vectors that an unfinished write has encoded, so that its next attempt need not."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from vecsel.records import Floats, Integers
from vecsel.store import disk

JOURNAL = "unfinished.vectors"


class Journal:
    """Needs the writer lock. Nothing is synced, since each record has a checksum."""

    def __init__(self, folder: Path, model: bytes, dimension: int) -> None:
        self._path, self._seed = folder / JOURNAL, xxh3_64_intdigest(model)
        self._record = np.dtype([("key", "S16"), ("vector", "<f4", (dimension,)), ("sum", "<u8")])
        count = self._path.stat().st_size // self._record.itemsize if self._path.exists() else 0
        self._old = (
            np.memmap(self._path, self._record, "r", shape=count)
            if count
            else np.empty(0, self._record)
        )
        # A record that was found damaged has been written again, so the last one counts.
        self._keys, from_end = np.unique(self._old["key"][::-1], return_index=True)
        self._places = count - 1 - from_end
        self._used = np.zeros(len(self._keys), bool)
        self.reused = 0

    @staticmethod
    def _sums(records: np.ndarray) -> Integers:
        rows = records.view(np.uint8).reshape(len(records), records.itemsize)[:, :-8]
        return np.fromiter(map(xxh3_64_intdigest, rows), np.uint64, len(rows))

    def encode(self, texts: list[str], encode: Callable[[list[str]], Floats]) -> Floats:
        """Return the texts' vectors: from the file, or else from `encode`, which then go there."""
        records, missing = np.zeros(len(texts), self._record), np.ones(len(texts), bool)
        keys = np.array([xxh3_128_digest(text.encode(), self._seed) for text in texts], "S16")
        if len(self._keys):
            places = self._keys.searchsorted(keys).clip(max=len(self._keys) - 1)
            records = np.array(self._old[self._places[places]])
            missing = (records["key"] != keys) | (records["sum"] != self._sums(records))
            self._used[places[~missing]] = True
            self.reused += int(np.count_nonzero(~missing))
        if missing.any():
            new = records[missing]
            new["key"] = keys[missing]
            new["vector"] = encode([texts[place] for place in np.flatnonzero(missing)])
            new["sum"] = self._sums(new)
            records[missing] = new
            with self._path.open("ab") as file:
                file.truncate(file.tell() - file.tell() % new.itemsize)  # a kill may tear a record
                disk.write(file, new.tobytes())
        return np.ascontiguousarray(records["vector"])

    def finish(self) -> None:
        """Remove the file, unless most of what it held belongs to another unfinished write."""
        size = self._old.nbytes
        del self._old
        with contextlib.suppress(OSError):  # the write has been committed
            if 2 * self._used.sum() >= len(self._used):
                disk.remove(self._path)
            else:
                os.truncate(self._path, size)
