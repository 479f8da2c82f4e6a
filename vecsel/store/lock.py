"""The lock that writers take in turn.

Closing a file lets go of it, in one step. A lock library's release is Python code, which Ctrl-C
can stop half way, leaving every other writer waiting.
"""

import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

LOCK = "writer.lock"

_held: "list[weakref.ref[IO[bytes]]]" = []  # not a WeakSet, whose callback would swallow a Ctrl-C
_opening = threading.RLock()

if sys.platform == "win32":
    import msvcrt

    def _lock(file: IO[bytes], wait: bool) -> None:
        while True:
            try:
                return msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            except PermissionError:
                if not wait:
                    raise
                time.sleep(0.002)
else:
    import fcntl

    def _lock(file: IO[bytes], wait: bool) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def _in_child() -> None:
        # A child's copy would keep the parent's lock held.
        for file in filter(None, [reference() for reference in _held]):
            file.close()
        _opening.release()

    os.register_at_fork(
        before=_opening.acquire, after_in_parent=_opening.release, after_in_child=_in_child
    )


@contextlib.contextmanager
def letting_go(*locks: "threading.RLock") -> Iterator[None]:
    """After an error, release these if this thread still holds them. It must not hold them now.

    In Python 3.14, Ctrl-C can land after a `with` has taken a lock and before it guards it.
    """
    try:
        yield
    except GeneratorExit:  # left suspended by Ctrl-C, and closed at any later time
        raise
    except BaseException:
        for lock in locks:
            with contextlib.suppress(RuntimeError):
                while True:
                    lock.release()
        raise


def writer_lock(folder: Path, *, wait: bool = True) -> IO[bytes]:
    """Return the locked file, for a `with`. Without `wait`, raise OSError if the lock is held."""
    with letting_go(_opening), _opening:
        file = (folder / LOCK).open("wb", buffering=0)
        _held[:] = [*(other for other in _held if other() is not None), weakref.ref(file)]
    try:
        _lock(file, wait)
    except BaseException:
        file.close()
        raise
    return file
