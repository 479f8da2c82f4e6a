"""Snapshots for readers and commits for one writer at a time, on disk or in memory."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from vecsel.errors import InputError, ReadOnlyError
from vecsel.store import disk
from vecsel.store.catalogue import Catalogue, ensure_index
from vecsel.store.database import storage_errors
from vecsel.store.draft import Draft
from vecsel.store.files import Files
from vecsel.store.journal import JOURNAL
from vecsel.store.lock import letting_go, writer_lock
from vecsel.store.segment import damage_error
from vecsel.store.snapshot import Settings, Snapshot


class Store:
    def __init__(self, folder: Path | None, settings: Settings, *, readonly: bool) -> None:
        """Open `folder`. `settings` apply only if the index has to be created."""
        self.folder, self.readonly, self.files = folder, readonly, Files(folder)
        self._snapshot: Snapshot | None = Snapshot(settings)
        self._catalogue: Catalogue | None = None
        self._turns: dict[int, threading.RLock] = {}  # by process: a fork may copy a held lock
        self._writer: tuple[int, int] | None = None  # process and thread
        if folder is not None:
            with storage_errors(folder):
                ensure_index(folder, None if readonly else settings)
                self._catalogue = Catalogue(folder, self.files)
                self._disconnect = weakref.finalize(self, self._catalogue.database.disconnect)
                with self._catalogue.database.mutex:
                    self._snapshot = self._catalogue.refresh(Snapshot(settings, version=-1))

    def snapshot(self) -> Snapshot:
        """Return the last commit, whoever made it."""
        snapshot, catalogue = self._snapshot, self._catalogue
        if snapshot and catalogue and not catalogue.beacon.shows(snapshot.version):
            self._refresh(catalogue)
            snapshot = self._snapshot
        if snapshot is None:
            raise InputError("this index is closed; open it again with vecsel.Index(path)")
        for file in snapshot.mapped_files:
            file.check_length()
        return snapshot

    def _refresh(self, catalogue: Catalogue) -> None:
        if (writer := self._writer) is not None and writer[0] == os.getpid():
            return  # while this process holds the writer lock, no other can commit
        mutex = catalogue.database.mutex
        with letting_go(mutex), mutex, storage_errors(self.folder):
            if self._snapshot is not None:
                self._snapshot = catalogue.refresh(self._snapshot)

    def _turn(self) -> threading.RLock:
        if self._writer == (os.getpid(), threading.get_ident()):
            raise InputError("cannot write to or close an index from inside one of its own writes")
        return self._turns.setdefault(os.getpid(), threading.RLock())

    @property
    def _mutexes(self) -> list[threading.RLock]:
        return [self._catalogue.database.mutex] if self._catalogue else []

    def _lock(self) -> contextlib.AbstractContextManager[object]:
        if self._catalogue is None:
            return contextlib.nullcontext()
        with storage_errors(self.folder):
            self._catalogue.check_identity()
            return writer_lock(self._catalogue.database.folder)

    def write[T](self, work: Callable[[], T]) -> T:
        """Wait for other writers, and keep them out while `work` runs.

        This is no generator for a `with`, since Ctrl-C can leave one suspended, holding its locks.
        """
        if self.readonly:
            raise ReadOnlyError("this index was opened with readonly=True")
        self.snapshot()  # a closed index takes no lock
        turn = self._turn()
        with letting_go(turn, *self._mutexes), turn, self._lock():
            if self._catalogue is not None:
                self._refresh(self._catalogue)  # from SQLite itself: a stale list would lose data
            try:
                self._writer = (os.getpid(), threading.get_ident())
                return work()
            finally:
                self._writer = None
                with contextlib.suppress(OSError):  # Windows keeps a file while it is mapped
                    self._sweep()

    def _leftovers(self) -> list[Path]:
        return list(self.files.leftovers({part.segment.name for part in self.snapshot().parts}))

    def _sweep(self) -> None:
        if self._catalogue is None or not self._leftovers() or self._catalogue.in_doubt():
            return
        # Ask the catalogue what to keep: an interrupted commit may still have landed.
        self._refresh(self._catalogue)
        if leftovers := self._leftovers():
            self._catalogue.checkpoint()
        for path in leftovers:
            disk.remove(path)

    @contextlib.contextmanager
    def committing(self) -> Iterator[Draft]:
        """Inside `write`, yield a draft, and commit it durably if the block succeeds."""
        with storage_errors(self.folder):
            draft = Draft(self.snapshot(), self.files)
            yield draft
            if due := draft.inline_merge():  # here, it needs no sync of its own
                draft.merge(*due)
            snapshot = draft.finish()
            if self._catalogue is None:
                self._snapshot = snapshot
                return
            with self._catalogue.database.mutex:
                self._catalogue.commit(draft.base, snapshot)
                self._snapshot = snapshot
                self._catalogue.catch_up()

    def merge_due(
        self, choose: Callable[[Draft], tuple[int, int] | None] = Draft.due_merge
    ) -> None:
        """Inside `write`, merge whatever has grown enough, or has too many dead rows."""
        while due := choose(Draft(self.snapshot(), self.files)):
            with self.committing() as draft:
                draft.merge(*due)

    def purge(self) -> None:
        """Inside `write`, merge everything and leave no trace of what was deleted."""
        self.merge_due(Draft.any_merge)
        if self._catalogue is not None:
            if self._catalogue.in_doubt():
                with self.committing():
                    pass  # any commit settles the doubt, after which leftovers can go
            with storage_errors(self.folder), self._catalogue.database.mutex:
                disk.remove(self._catalogue.database.folder / JOURNAL)
                self._catalogue.purge()

    def verify(self) -> Snapshot:
        """Read the last commit afresh from the disk, and raise if a byte of it has changed."""
        snapshot = self.snapshot()
        if self._catalogue is not None:
            self._catalogue.check_identity()
            with (
                contextlib.closing(Store(self.folder, snapshot.settings, readonly=True)) as fresh,
                storage_errors(self.folder),
            ):
                assert fresh._catalogue is not None
                snapshot = fresh.snapshot()
                with fresh._catalogue.database.mutex:
                    fresh._catalogue.check_pages()
        if parts := [part for part in snapshot.parts if not part.segment.file.intact()]:
            ids = [
                id
                for part in parts
                for documents in part.segment.groups(part.alive)
                for id in part.segment.ids(part.segment.damaged_among(documents))
            ]
            raise damage_error([part.segment.file.label for part in parts], ids)
        return snapshot

    def close(self) -> None:
        turn = self._turn()
        with letting_go(turn, *self._mutexes), turn:
            if self._catalogue is None:
                self._snapshot = None
                return
            with self._catalogue.database.mutex:
                self._snapshot = None
                self._disconnect()
