"""A small file that tells of the last commit, four times sooner than SQLite can.

Writers mark it before and after each commit, and never sync it. So it may lag behind the
catalogue, but it is never ahead of one that is whole.
"""

import contextlib
import functools
import io
import os
import struct
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_digest

BEACON = "last.commit"
_FIELDS = struct.Struct("<qq")
_TRUSTED_SECONDS = 0.2
_SIZE = _FIELDS.size + 8


class Mark(NamedTuple):
    version: int
    settled: bool  # if not, the commit after this version has begun, and may or may not land


@functools.lru_cache(16)
def _packed(version: int, settled: bool) -> bytes:
    fields = _FIELDS.pack(version, settled)
    return fields + xxh3_64_digest(fields)


class Beacon:
    def __init__(self, folder: Path) -> None:
        self._path, self._trusted_until = folder / BEACON, 0.0
        self._descriptor = -1

    def shows(self, version: int) -> bool:
        """Tell whether no commit after this version has begun. False means that it is unknown."""
        if self._descriptor < 0 or time.monotonic() > self._trusted_until:
            return False
        return os.pread(self._descriptor, _SIZE, 0) == _packed(version, True)

    def watch(self) -> None:
        """Open the file for `shows`. Someone may remove it, so that holds only for a moment."""
        with contextlib.suppress(OSError):
            known = os.fstat(self._descriptor) if self._descriptor >= 0 else None
            if hasattr(os, "pread") and not (known and os.path.samestat(known, self._path.stat())):
                # One that is replaced stays open, since another thread may be reading it.
                self._descriptor = os.open(self._path, os.O_RDONLY)
                weakref.finalize(self, os.close, self._descriptor)
            self._trusted_until = time.monotonic() + _TRUSTED_SECONDS

    def read(self) -> Mark | None:
        """Return None if the file is missing or damaged."""
        with contextlib.suppress(FileNotFoundError, struct.error), io.FileIO(self._path) as file:
            data = file.read(_SIZE)
            version, settled = _FIELDS.unpack_from(data)
            if data == _packed(version, bool(settled)):
                return Mark(version, bool(settled))
        return None

    def write(self, mark: Mark) -> None:
        """Needs the writer lock."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            file.write(_packed(*mark))
