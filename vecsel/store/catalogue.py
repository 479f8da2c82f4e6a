"""The catalogue: the SQLite file that lists the segments, and the only commit point."""

import contextlib
import dataclasses
import sqlite3
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from vecsel.errors import FormatError, NotFoundError
from vecsel.store.beacon import Beacon, Mark
from vecsel.store.database import CATALOGUE, LOCK, Database, writer_lock
from vecsel.store.files import Files, replacing, sync_folder
from vecsel.store.segment import Segment
from vecsel.store.snapshot import ModelRecord, Part, Settings, Snapshot
from vecsel.weights import Moments

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"vcsl")
_SCHEMA = f"""
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
PRAGMA auto_vacuum = FULL;
CREATE TABLE settings (json BLOB NOT NULL);
CREATE TABLE state (version INTEGER NOT NULL, segments BLOB NOT NULL, moments BLOB NOT NULL);
CREATE TABLE inline_segments (name INTEGER PRIMARY KEY, data BLOB NOT NULL);
CREATE TABLE tombstones (
    version INTEGER, segment INTEGER, documents BLOB NOT NULL, PRIMARY KEY (version, segment)
);
"""
_MOMENTS_HEAD = struct.Struct("<qd")


def parse_settings(values: dict[str, Any]) -> Settings:
    record = values["model_record"] and ModelRecord(**values["model_record"])
    return Settings(values["language"], values["model"], values["dimension"], record)


def _state_row(snapshot: Snapshot) -> tuple[int, bytes, bytes]:
    segments = [(part.segment.name, part.segment.file.checksum) for part in snapshot.parts]
    moments = snapshot.moments
    values = np.concatenate([moments.mean, moments.spread]).astype("<f8").tobytes()
    head = _MOMENTS_HEAD.pack(moments.count, moments.peak)
    return snapshot.version, orjson.dumps(segments), head + values


def _parse_moments(data: bytes) -> Moments:
    count, peak = _MOMENTS_HEAD.unpack_from(data)
    mean, spread = np.frombuffer(data, "<f8", offset=_MOMENTS_HEAD.size).reshape(2, -1)
    return Moments(count, mean, spread, peak)


def ensure_index(folder: Path, settings: Settings | None) -> None:
    """Check that `folder` is an index. Given settings, create one where there is nothing."""
    if folder.exists() and not folder.is_dir():
        raise FormatError(f"{folder} is a file; a vecsel index is a folder")
    names = {path.name for path in folder.iterdir()} if folder.exists() else set()
    if CATALOGUE in names:
        return
    if any(name != LOCK and ".tmp" not in name for name in names):
        raise FormatError(
            f"{folder} is not a vecsel index: it holds other files and no {CATALOGUE}; "
            "to create an index, name a new or empty folder"
        )
    if settings is None:
        raise NotFoundError(f"there is no vecsel index at {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    sync_folder(folder.parent)
    with writer_lock(folder):
        if (folder / CATALOGUE).exists():
            return
        with (
            replacing(folder / CATALOGUE) as temporary,
            contextlib.closing(sqlite3.connect(temporary, isolation_level=None)) as connection,
        ):
            connection.executescript("PRAGMA synchronous = OFF;" + _SCHEMA)
            connection.execute("INSERT INTO settings VALUES (?)", [orjson.dumps(settings)])
            connection.execute("INSERT INTO state VALUES (?, ?, ?)", _state_row(Snapshot(settings)))
            connection.execute("PRAGMA journal_mode = WAL")


@contextlib.contextmanager
def _transaction(connection: sqlite3.Connection, begin: str) -> Iterator[sqlite3.Connection]:
    connection.execute(begin)
    with connection:
        yield connection


class Catalogue:
    """Turns the last commit into a snapshot, and a snapshot into a commit."""

    def __init__(self, folder: Path, files: Files) -> None:
        self.database, self.beacon, self._files = Database(folder), Beacon(folder), files
        with self.database.mutex:
            pragmas = "SELECT * FROM pragma_application_id, pragma_user_version"
            application, version = self.database.reader.execute(pragmas).fetchone()
        if application != _APPLICATION_ID:
            raise FormatError(
                f"{folder} is damaged or is not a vecsel index: {CATALOGUE} is not ours"
            )
        if version != FORMAT_VERSION:
            raise FormatError(
                f"{folder} has format version {version}, but this release reads {FORMAT_VERSION}; "
                "upgrade vecsel"
            )

    def load(self, known: Snapshot) -> Snapshot:
        """Return the last commit, reading only what `known` lacks."""
        while True:
            data_version = self.database.data_version()
            try:
                with _transaction(self.database.reader, "BEGIN") as connection:
                    snapshot = self._read(connection, known)
            except FileNotFoundError as error:
                if self.database.data_version() != data_version:
                    continue  # a writer merged the file away after we read the list
                raise FormatError(f"the index is damaged: {error.filename} is missing") from error
            except FormatError:
                raise
            except (ValueError, TypeError, LookupError, struct.error) as error:
                raise FormatError(f"{self.database.folder / CATALOGUE} is damaged") from error
            self.database.mark_seen(data_version)
            return snapshot

    def _read(self, connection: sqlite3.Connection, known: Snapshot) -> Snapshot:
        version, segments, moments = connection.execute("SELECT * FROM state").fetchone()
        if version == known.version:
            return known
        loaded = {part.segment.name: part for part in known.parts}
        parts = {
            name: loaded.get(name) or Part(self._open(connection, name, checksum))
            for name, checksum in orjson.loads(segments)
        }
        dead: dict[int, list[bytes]] = {}
        recent = "SELECT segment, documents FROM tombstones WHERE version > ?"
        for name, documents in connection.execute(recent, [known.version]):
            dead.setdefault(name, []).append(documents)
        for name, pieces in dead.items():
            parts[name] = parts[name].without(np.frombuffer(b"".join(pieces), "<i4"))
        (settings,) = connection.execute("SELECT json FROM settings").fetchone()
        settings = parse_settings(orjson.loads(settings))
        snapshot = Snapshot(settings, tuple(parts.values()), _parse_moments(moments), version)
        sizes = {part.segment.vectors.shape[1:] for part in snapshot.parts}
        if sizes and sizes | {snapshot.moments.mean.shape} != {(settings.dimension,)}:
            raise ValueError("the dimensions disagree")
        return snapshot

    def _open(self, connection: sqlite3.Connection, name: int, checksum: int) -> Segment:
        row = connection.execute(
            "SELECT data FROM inline_segments WHERE name = ?", [name]
        ).fetchone()
        segment = self._files.open_segment(name, row and row[0])
        if segment.file.checksum != checksum:
            raise segment.file.damaged("it is not the file that was committed")
        return segment

    def commit(self, old: Snapshot, new: Snapshot) -> None:
        """Store the difference in one synced transaction. Needs the writer lock."""
        self.beacon.write(Mark(old.version, settled=False))
        self._transact(old, new)
        with contextlib.suppress(OSError):  # readers then ask SQLite
            self.beacon.write(Mark(new.version, settled=True))

    def _transact(self, old: Snapshot, new: Snapshot) -> None:
        before = {part.segment.name: part for part in old.parts}
        with _transaction(self.database.writer, "BEGIN IMMEDIATE") as connection:
            run = connection.execute
            for part in new.parts:
                segment, was = part.segment, before.pop(part.segment.name, None)
                if was is None and segment.inline:
                    run(
                        "INSERT INTO inline_segments VALUES (?, ?)",
                        [segment.name, segment.file.buffer],
                    )
                if part.alive is not None and part is not was:
                    alive_before = True if was is None or was.alive is None else was.alive
                    died = np.flatnonzero(alive_before & ~part.alive).astype("<i4").tobytes()
                    run(
                        "INSERT INTO tombstones VALUES (?, ?, ?)", [new.version, segment.name, died]
                    )
            for name, part in before.items():
                run("DELETE FROM inline_segments WHERE name = ?", [name])
                if part.alive is not None:
                    run("DELETE FROM tombstones WHERE segment = ?", [name])
            if new.settings != old.settings:
                run(
                    "UPDATE settings SET json = ?", [orjson.dumps(dataclasses.asdict(new.settings))]
                )
            run("UPDATE state SET version = ?, segments = ?, moments = ?", _state_row(new))

    def purge(self) -> None:
        """Rewrite the file and empty its log, so that no deleted byte stays in either."""
        self.database.writer.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")
