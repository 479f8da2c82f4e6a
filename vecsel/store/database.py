"""SQLite connections, kept safe across threads, processes and forks."""

import contextlib
import os
import re
import sqlite3
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path

from vecsel.errors import CALLERS_OWN, FormatError, StorageError, VecselError
from vecsel.store.lock import writer_lock

CATALOGUE = "catalogue.sqlite"
# Even a reader creates the log and its index, which fails in a read-only folder or on a full disk.
_NO_SHARED_MEMORY = re.compile("SQLITE_(CANTOPEN|READONLY|FULL|IOERR_SHM)")

_open_databases: "weakref.WeakSet[Database]" = weakref.WeakSet()
_forking: list["Database"] = []
_registry_lock = threading.RLock()


@contextlib.contextmanager
def storage_errors(path: Path | None) -> Iterator[None]:
    """Raise what the system or SQLite reports as an error of ours."""
    try:
        yield
    except (OSError, sqlite3.DatabaseError) as error:
        if isinstance(error, VecselError) or CALLERS_OWN in getattr(error, "__notes__", ()):
            raise
        # SQLite calls a plain SQL error operational, but our statements are right.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
        failed = isinstance(error, sqlite3.OperationalError) and code != sqlite3.SQLITE_ERROR
        if failed or isinstance(error, OSError):
            raise StorageError(f"cannot read or write {path}: {error}") from error
        raise FormatError(
            f"{CATALOGUE} in {path} is damaged ({error}); restore the index from a copy"
        ) from error


class Database:
    """A connection that only reads, and one that writes. Use them with `mutex` held."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.mutex = threading.RLock()
        self._reader: sqlite3.Connection | None = None
        self._writer: sqlite3.Connection | None = None
        self._data_version: int | None = None
        self.frozen = False  # whether the reader takes no locks, and so cannot see new commits
        with _registry_lock:
            _open_databases.add(self)

    def _connect(self, options: str) -> sqlite3.Connection:
        uri = f"{(self.folder / CATALOGUE).as_uri()}?{options}"
        return sqlite3.connect(
            uri, timeout=60, uri=True, isolation_level=None, check_same_thread=False
        )

    def _connect_frozen(self) -> sqlite3.Connection:
        if not (self.folder / f"{CATALOGUE}-wal").exists():
            return self._connect("immutable=1")
        connection = self._connect("mode=ro&vfs=unix-none")
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the log's index in memory
        return connection

    @property
    def reader(self) -> sqlite3.Connection:
        if self._reader is None:
            self._reader, self.frozen = self._connect("mode=ro"), False
            try:
                self._reader.execute("PRAGMA data_version")
            except sqlite3.OperationalError as error:
                if not _NO_SHARED_MEMORY.match(error.sqlite_errorname):
                    raise
                self._reader.close()
                self._reader, self.frozen = self._connect_frozen(), True
        return self._reader

    @property
    def writer(self) -> sqlite3.Connection:
        if self._writer is None:
            self._writer = self._connect("mode=rw")
            self._writer.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        return self._writer

    def data_version(self) -> int:
        """Return a number that differs after any commit, for as long as the reader is open."""
        version: int = self.reader.execute("PRAGMA data_version").fetchone()[0]
        return version

    def changed(self) -> bool:
        return self.data_version() != self._data_version

    def mark_seen(self, data_version: int) -> None:
        self._data_version = data_version

    def disconnect(self) -> None:
        """Close both connections. The next use opens them again."""
        with self.mutex, contextlib.ExitStack() as stack:
            connections, locked = [self._reader, self._writer], True
            if self._writer is not None:
                # The last connection to close checkpoints, which must not race with a writer.
                try:
                    stack.enter_context(writer_lock(self.folder, wait=False))
                except OSError:
                    locked = False
                    connections.reverse()  # the reader closes last, and it cannot checkpoint
            for connection in filter(None, connections):
                connection.close()
            if self._writer is not None and locked:
                # A copy that is restored over a crashed index then overwrites that one's log.
                with contextlib.suppress(OSError):
                    if (self.folder / CATALOGUE).exists():
                        (self.folder / f"{CATALOGUE}-wal").touch()
            self._reader = self._writer = self._data_version = None


def _before_fork() -> None:
    # A child that inherits a connection believes that it holds the parent's file locks.
    _registry_lock.acquire()
    _forking.extend(_open_databases)
    for database in _forking:
        database.mutex.acquire()
        database.disconnect()


def _after_fork() -> None:
    while _forking:
        _forking.pop().mutex.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
