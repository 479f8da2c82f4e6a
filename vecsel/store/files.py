"""The files beside the catalogue: segments, which are data, and their caches."""

import contextlib
import functools
import mmap
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Literal

from vecsel.errors import FormatError
from vecsel.store import disk
from vecsel.store.arrays import ArrayFile, ArrayWriter, aligned_bytes
from vecsel.store.segment import Segment

Cache = Literal["graph", "terms"]

INLINE_BYTES = 1 << 18  # a smaller segment lives in the catalogue, so that its commit is one sync
_OWN_FILE = re.compile(r"([0-9a-f]{16})\.(segment|graph|terms)")


def refuse_links(folder: Path) -> None:
    """A link would lead a reader or a writer out of the folder, and a pipe would hang it."""
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            if entry.name.startswith("encoder-"):
                refuse_links(Path(entry))
        elif not entry.is_file(follow_symlinks=False):
            raise FormatError(
                f"{entry.path} is a link or a device, and an index holds only plain files; "
                "if you trust it, open a copy made with cp -RL"
            )


def _map(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            return b""
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _read(path: Path) -> Any:
    """Return a file's bytes on huge pages, where jumping about is much faster than in a map."""
    with path.open("rb", buffering=0) as file:
        buffer = aligned_bytes(os.fstat(file.fileno()).st_size)
        view = buffer.data
        while view and (size := file.readinto(view)):
            view = view[size:]
    return buffer


class _Sink:
    """Collects bytes in memory, and moves to a file once they are too many to inline.

    A piece is written on another core while the next is made, so it must not change afterwards.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.pieces: list[bytes] = []
        self.size = 0
        self.file: IO[bytes] | None = None
        self._writing: Future[None] | None = None

    def write(self, data: Any) -> None:
        self.size += len(data)
        if self.file is None and self.path is not None and self.size > INLINE_BYTES:
            self._pool = ThreadPoolExecutor(1)
            self.file = disk.create(self.path)
            disk.write(self.file, b"".join(self.pieces))
        if self.file is None:
            self.pieces.append(bytes(data))
        else:
            self.wait()
            self._writing = self._pool.submit(disk.write, self.file, data)

    def wait(self) -> None:
        """Raise if the last piece could not be written."""
        if self._writing is not None:
            self._writing.result()

    def close(self) -> None:
        if self.file is not None:
            with self.file:
                self._pool.shutdown()


class Files:
    """With no folder, segments stay in memory and no cache is stored."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def path(self, name: int, kind: str) -> Path | None:
        return self.folder and self.folder / f"{name:016x}.{kind}"

    def create_segment(self, fill: Callable[[ArrayWriter], None]) -> Segment:
        name = secrets.randbits(63)
        sink = _Sink(self.path(name, "segment"))
        with contextlib.closing(sink):
            fill(ArrayWriter(sink.write))
            sink.wait()
        if sink.file is None or sink.path is None:
            return self.open_segment(name, b"".join(sink.pieces), new=True)
        # Sync first: a commit must never point at unwritten bytes.
        disk.sync(sink.path)
        disk.sync(sink.path.parent)
        return self.open_segment(name, None, new=True)

    def open_segment(self, name: int, inline: bytes | None, *, new: bool = False) -> Segment:
        if inline is not None:
            file = ArrayFile(inline, f"segment {name:016x} in catalogue.sqlite")
        else:
            path = self.path(name, "segment")
            assert path is not None
            file = ArrayFile(_map(path), str(path))
        return Segment(name, file, inline=inline is not None, new=new)

    def cache_stamp(self, segment: Segment, kind: Cache) -> tuple[int, int] | None:
        """Return what tells one version of a cache's file from the next, or None if it has none."""
        with contextlib.suppress(OSError):
            if path := self.path(segment.name, kind):
                status = path.stat()
                return status.st_ino, status.st_mtime_ns
        return None

    def write_cache(
        self, segment: Segment, kind: Cache, fill: Callable[[ArrayWriter], None]
    ) -> None:
        if path := self.path(segment.name, kind):
            with disk.replacing(path) as temporary, disk.create(temporary) as file:
                fill(ArrayWriter(functools.partial(disk.write, file)))

    def read_cache(self, segment: Segment, kind: Cache) -> ArrayFile | None:
        """Return a file derived from a segment, or None if it is missing or damaged.

        It is a copy: kernels follow its numbers unchecked, so they must not change once checked.
        """
        with contextlib.suppress(OSError, MemoryError):
            if path := self.path(segment.name, kind):
                cache = ArrayFile(_read(path), str(path))
                return cache if cache.intact() else None
        return None

    def leftovers(self, keep: Collection[int]) -> Iterator[Path]:
        """Yield what no commit lists, which only the holder of the writer lock may remove."""
        for name in os.listdir(self.folder) if self.folder else ():
            match = _OWN_FILE.fullmatch(name)
            if (match and int(match[1], 16) not in keep) or disk.TEMPORARY.fullmatch(name):
                yield Path(self.folder or "", name)

    def size(self) -> int:
        total = 0
        for path in self.folder.rglob("*") if self.folder else ():
            with contextlib.suppress(FileNotFoundError):  # a writer has just removed it
                total += path.lstat().st_size
        return total
