"""The files beside the catalogue: segments, which are data, and their caches."""

import contextlib
import mmap
import os
import re
import secrets
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from vecsel.errors import FormatError
from vecsel.store.arrays import ArrayFile, ArrayWriter, aligned_bytes
from vecsel.store.segment import Segment

Cache = Literal["graph", "terms"]

INLINE_BYTES = 1 << 18  # a smaller segment lives in the catalogue, so that its commit is one sync
TEMPORARY = re.compile(r"\.\w{16}\.tmp")  # what an interrupted `replacing` leaves
_OWN_FILE = re.compile(r"([0-9a-f]{16})\.(segment|graph|terms)")


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable. Windows has no such call, and needs none."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path`, durably, if the block succeeds."""
    if path.is_dir() or not path.parent.is_dir():
        raise OSError("it is a folder" if path.is_dir() else "its folder does not exist")
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == 0:
            raise FormatError(f"{path} is damaged: it is empty; restore the index from a copy")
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
    """Collects bytes in memory, and moves to a file once they are too many to inline."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.pieces: list[bytes] = []
        self.size = 0
        self.file: IO[bytes] | None = None

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.file is None and self.path is not None and self.size > INLINE_BYTES:
            self.file = self.path.open("xb")
            self.file.writelines(self.pieces)
        if self.file is None:
            self.pieces.append(bytes(data))
        else:
            self.file.write(data)


class Files:
    """With no folder, segments stay in memory and no cache is stored."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def _path(self, name: int, kind: str) -> Path | None:
        return self.folder and self.folder / f"{name:016x}.{kind}"

    def create_segment(self, fill: Callable[[ArrayWriter], None]) -> Segment:
        name = secrets.randbits(63)
        sink = _Sink(self._path(name, "segment"))
        try:
            fill(ArrayWriter(sink.write))
            if sink.file is None or self.folder is None:
                return self.open_segment(name, b"".join(sink.pieces))
            # Sync first: a commit must never point at unwritten bytes.
            sink.file.flush()
            os.fsync(sink.file.fileno())
            sync_folder(self.folder)
        finally:
            if sink.file is not None:
                sink.file.close()
        return self.open_segment(name, None)

    def open_segment(self, name: int, inline: bytes | None) -> Segment:
        if inline is not None:
            return Segment(name, ArrayFile(inline, f"segment {name:016x}"), inline=True)
        path = self._path(name, "segment")
        assert path is not None
        return Segment(name, ArrayFile(_map(path), str(path)), inline=False)

    def has_cache(self, segment: Segment, kind: Cache) -> bool:
        path = self._path(segment.name, kind)
        return path is not None and path.exists()

    def write_cache(
        self, segment: Segment, kind: Cache, fill: Callable[[ArrayWriter], None]
    ) -> None:
        if path := self._path(segment.name, kind):
            with replacing(path) as temporary, temporary.open("wb") as file:
                fill(ArrayWriter(file.write))

    def read_cache(self, segment: Segment, kind: Cache, *, mapped: bool) -> ArrayFile | None:
        """Return a file derived from a segment, or None if it is missing or damaged."""
        if not (path := self._path(segment.name, kind)):
            return None
        try:
            cache = ArrayFile(_map(path) if mapped else _read(path), str(path))
            cache.verify()
        except OSError:
            return None
        return cache

    def sweep(self, keep: Collection[int]) -> None:
        """Remove what no commit lists. Only the holder of the writer lock may call this."""
        for path in self.folder.iterdir() if self.folder else ():
            match = _OWN_FILE.fullmatch(path.name)
            if (match and int(match[1], 16) not in keep) or TEMPORARY.fullmatch(path.name):
                with contextlib.suppress(OSError):  # Windows keeps a file while it is mapped
                    path.unlink()

    def size(self) -> int:
        total = 0
        for path in self.folder.rglob("*") if self.folder else ():
            with contextlib.suppress(FileNotFoundError):  # a writer has just removed it
                total += path.stat().st_size
        return total
