"""The one seam for writing. Stored data reaches the disk only through the first six functions.

Tests replace them, to fail any step and to drop what was not synced. Call them as `disk.sync`.
"""

import contextlib
import os
import re
import secrets
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

TEMPORARY = re.compile(r"\.\w{16}\.tmp(-\w+)?")  # what an interrupted `replacing` leaves
_LARGE_WRITE = 1 << 21


def create(path: Path) -> IO[bytes]:
    return path.open("xb")


def write(file: IO[bytes], data: Any) -> None:
    """Start large writes on their way, so that the sync has little left to wait for."""
    if (size := file.write(data)) >= _LARGE_WRITE and sys.platform == "linux":
        # This begins to write changed pages back, and drops only those that are done at once.
        os.posix_fadvise(file.fileno(), file.tell() - size, size, os.POSIX_FADV_DONTNEED)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's list of names, durable."""
    if os.name != "posix" and path.is_dir():
        return  # Windows has no such call, and needs none
    descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
    try:
        if sys.platform == "darwin":  # where fsync stops at the drive's cache
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def rename(path: Path, target: Path) -> None:
    path.replace(target)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def commit(connection: sqlite3.Connection) -> None:
    connection.commit()


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.parent.exists():
        make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    sync(folder.parent)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which becomes `path`, durably, if the block succeeds."""
    if path.is_dir() or not path.parent.is_dir():
        raise OSError("it is a folder" if path.is_dir() else "its folder does not exist")
    temporary = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        yield temporary
        sync(temporary)
        rename(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            remove(temporary)
        raise
    sync(path.parent)
