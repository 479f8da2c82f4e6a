"""The catalogue: the SQLite file that lists the segments, and the only commit point."""

import contextlib
import os
import sqlite3
from pathlib import Path

from vecsel.errors import FormatError, NotFoundError, StorageError
from vecsel.store import disk, tables
from vecsel.store.beacon import BEACON, Beacon, Mark
from vecsel.store.database import CATALOGUE, Database
from vecsel.store.files import Files, refuse_links
from vecsel.store.lock import LOCK, writer_lock
from vecsel.store.snapshot import Settings, Snapshot


def ensure_index(folder: Path, settings: Settings | None) -> None:
    """Check that `folder` is an index. Given settings, create one where there is nothing."""
    if folder.exists() and not folder.is_dir():
        raise FormatError(f"{folder} is a file; a vecsel index is a folder")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if CATALOGUE not in names and any(name != LOCK and ".tmp" not in name for name in names):
        if BEACON in names:
            raise FormatError(f"{folder / CATALOGUE} is missing; restore the index from a copy")
        raise FormatError(
            f"{folder} is not a vecsel index: it holds other files and no {CATALOGUE}; "
            "to create an index, name a new or empty folder"
        )
    if names:
        refuse_links(folder)
    # SQLite would play such a journal back, and delete the files that it names.
    if f"{CATALOGUE}-journal" in names:
        raise FormatError(f"{folder} holds a {CATALOGUE}-journal, which vecsel never writes")
    if CATALOGUE in names:
        return
    if settings is None:
        raise NotFoundError(f"there is no vecsel index at {folder}")
    disk.make_folder(folder)
    with writer_lock(folder):
        if (folder / CATALOGUE).exists():
            return
        with (
            disk.replacing(folder / CATALOGUE) as temporary,
            contextlib.closing(sqlite3.connect(temporary, isolation_level=None)) as connection,
        ):
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")
            tables.create(connection, settings)
            connection.execute("PRAGMA journal_mode = WAL").fetchall()


class Catalogue:
    """Turns the last commit into a snapshot, and a snapshot into a commit."""

    def __init__(self, folder: Path, files: Files) -> None:
        self.database, self.beacon, self._files = Database(folder), Beacon(folder), files
        self._path = folder / CATALOGUE
        self._identity, self._mark = self._path.stat(), self.beacon.read()

    def _moved_on(self) -> bool:
        """Tell whether a writer has been here since the last call."""
        before, self._mark = self._mark, self.beacon.read()
        if self._mark != before and self.database.frozen:
            self.database.disconnect()
        return self._mark != before

    def refresh(self, known: Snapshot) -> Snapshot:
        """Return the last commit, reading only what `known` lacks."""
        self.beacon.watch()
        self._moved_on()
        while True:
            try:
                return self._load(known) if self.database.changed() else known
            except (FormatError, sqlite3.DatabaseError):
                # A writer may have merged a file away after we read the list.
                if not self._moved_on():
                    raise

    def _load(self, known: Snapshot) -> Snapshot:
        data_version = self.database.data_version()
        with self.database.reader as connection:
            connection.execute("BEGIN")
            least = 0 if self._mark is None else self._mark.version
            snapshot = tables.read(connection, known, self._files, self._path, least)
        self.database.mark_seen(data_version)
        return snapshot

    def check_identity(self) -> None:
        """A writer that went on in a folder that was swapped would harm the index now there."""
        if not self._path.exists() or not os.path.samestat(self._identity, self._path.stat()):
            raise StorageError(
                f"{self._path.parent} was moved or replaced while it was open; open the index again"
            )

    def checkpoint(self) -> None:
        """Move the log into the file: if the log is lost, the file must list no removed segment."""
        with self.database.mutex, contextlib.suppress(sqlite3.OperationalError):  # a full disk
            self.database.writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def in_doubt(self) -> bool:
        """Tell whether a commit that failed or was killed may yet come back from SQLite's log."""
        mark = self.beacon.read()
        return mark is not None and not mark.settled

    def commit(self, old: Snapshot, new: Snapshot) -> None:
        """Store the difference in one synced transaction. Needs the writer lock."""
        settled = not self.in_doubt()
        self.beacon.write(Mark(old.version, settled=False))
        try:
            with self.database.writer as connection:
                connection.execute("BEGIN IMMEDIATE")
                tables.write(connection, old, new)
                disk.commit(connection)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorname in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                self.beacon.write(Mark(old.version, settled))  # it never reached the log whole
            raise
        with contextlib.suppress(OSError):  # readers then ask SQLite
            self.beacon.write(Mark(new.version, settled=True))

    def catch_up(self) -> None:
        """Note that the caller holds the last commit, so that `refresh` need not read it back."""
        with contextlib.suppress(sqlite3.DatabaseError):  # the commit stands all the same
            self.database.mark_seen(self.database.data_version())

    def check_pages(self) -> None:
        (verdict,) = self.database.reader.execute("PRAGMA integrity_check(1)").fetchone()
        if verdict != "ok":
            raise FormatError(f"{self._path} is damaged: {verdict}; restore the index from a copy")

    def purge(self) -> None:
        """Rewrite the file and empty its log, so that no deleted byte stays in either."""
        self.database.writer.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
