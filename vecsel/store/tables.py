"""The catalogue's tables: a snapshot as rows, each under a checksum."""

import re
import sqlite3
import struct
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from xxhash import xxh3_64_digest

from vecsel.errors import FormatError
from vecsel.store.beacon import BEACON
from vecsel.store.files import Files
from vecsel.store.snapshot import HUB_NAME, NETVLAD, ModelRecord, Part, Settings, Snapshot
from vecsel.weights import Moments

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"vcsl")
_SCHEMA = (
    "CREATE TABLE settings (json BLOB, checksum BLOB)",
    "CREATE TABLE state (version INTEGER, segments BLOB, moments BLOB, checksum BLOB)",
    "CREATE TABLE inline_segments (name INTEGER PRIMARY KEY, data BLOB)",
    "CREATE TABLE tombstones (segment INTEGER, version INTEGER, documents BLOB)",
    "CREATE INDEX tombstones_by_segment ON tombstones (segment, version)",
)
_MOMENTS_HEAD = struct.Struct("<qd")
# A trained encoder, whose name becomes a folder's; a model's name; or a folder, by its full path.
_MODEL = re.compile(rf"(?s){NETVLAD}[0-9a-f]{{16}}|{HUB_NAME}|(/|\\\\|[A-Z]:\\).*")


def parse_settings(values: dict[str, Any]) -> Settings:
    """Raises ValueError, TypeError or KeyError for what vecsel cannot have written."""
    record = values["model_record"] and ModelRecord(**values["model_record"])
    settings = Settings(values["language"], values["model"], values["dimension"], record)
    if not re.fullmatch("[a-z]{2,3}", settings.language):
        raise ValueError("its language is not a code")
    if settings.model is not None and not _MODEL.fullmatch(settings.model):
        raise ValueError("its model is not a name or a full path")
    return settings


def _checksum(values: tuple[Any, ...]) -> bytes:
    return xxh3_64_digest(
        b"\0".join(value if isinstance(value, bytes) else b"%d" % value for value in values)
    )


def _sealed(*values: Any) -> tuple[Any, ...]:
    return *values, _checksum(values)


def _only_row(connection: sqlite3.Connection, table: str) -> tuple[Any, ...]:
    (row,) = connection.execute(f"SELECT * FROM {table} LIMIT 2").fetchall()
    if _checksum(row[:-1]) != row[-1]:
        raise ValueError(f"the checksum of its {table} does not match")
    return tuple(row[:-1])


def _state_row(snapshot: Snapshot) -> tuple[Any, ...]:
    segments = [
        (part.segment.name, part.segment.file.checksum, part.alive_checksum)
        for part in snapshot.parts
    ]
    moments = snapshot.moments
    values = np.concatenate([moments.mean, moments.spread]).astype("<f8").tobytes()
    head = _MOMENTS_HEAD.pack(moments.count, moments.peak)
    return _sealed(snapshot.version, orjson.dumps(segments), head + values)


def _parse_moments(data: bytes) -> Moments:
    count, peak = _MOMENTS_HEAD.unpack_from(data)
    mean, spread = np.frombuffer(data, "<f8", offset=_MOMENTS_HEAD.size).reshape(2, -1)
    return Moments(count, mean, spread, peak)


def create(connection: sqlite3.Connection, settings: Settings) -> None:
    connection.executescript(
        f"PRAGMA auto_vacuum = FULL; PRAGMA application_id = {_APPLICATION_ID};"
        f"PRAGMA user_version = {FORMAT_VERSION}; {';'.join(_SCHEMA)}"
    )
    connection.execute("INSERT INTO settings VALUES (?, ?)", _sealed(orjson.dumps(settings)))
    connection.execute("INSERT INTO state VALUES (?, ?, ?, ?)", _state_row(Snapshot(settings)))


def _check_format(connection: sqlite3.Connection, path: Path) -> None:
    application, version = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("application_id", "user_version")
    )
    if application != _APPLICATION_ID:
        raise ValueError("it is not a vecsel catalogue")
    if version > FORMAT_VERSION:
        raise FormatError(
            f"{path} has format version {version}, but this release reads {FORMAT_VERSION}; "
            "upgrade vecsel"
        )
    # A view or a trigger would be a stranger's SQL, run by us.
    schema = {sql for (sql,) in connection.execute("SELECT sql FROM sqlite_master")}
    if version != FORMAT_VERSION or schema != set(_SCHEMA):
        raise ValueError("its tables have changed")


def _open_part(connection: sqlite3.Connection, files: Files, name: int, checksum: int) -> Part:
    row = connection.execute("SELECT data FROM inline_segments WHERE name = ?", [name]).fetchone()
    segment = files.open_segment(name, row and row[0])
    if segment.file.checksum != checksum:
        raise segment.file.damaged("it is not the file that was committed")
    return Part(segment)


def _read(connection: sqlite3.Connection, known: Snapshot, files: Files, least: int) -> Snapshot:
    version, segments, moments = _only_row(connection, "state")
    # SQLite takes a damaged log for one that ends there, and goes back in time without a word.
    if version < least:
        raise ValueError(
            f"it, with its -wal file, ends at commit {version}, but {least} were made "
            f"(remove {BEACON} to go on without the later ones)"
        )
    if version == known.version:
        return known
    loaded, parts = {part.segment.name: part for part in known.parts}, []
    for name, checksum, alive_checksum in orjson.loads(segments):
        part = loaded.get(name) or _open_part(connection, files, name, checksum)
        if part.alive_checksum != alive_checksum:
            recent = "SELECT documents FROM tombstones WHERE segment = ? AND version > ?"
            dead = b"".join(row[0] for row in connection.execute(recent, [name, known.version]))
            part = part.without(np.frombuffer(dead, "<i4"))
            if part.alive_checksum != alive_checksum:
                raise ValueError("the checksum of its deletes does not match")
        parts.append(part)
    settings = parse_settings(orjson.loads(*_only_row(connection, "settings")))
    snapshot = Snapshot(settings, tuple(parts), _parse_moments(moments), version)
    sizes = {part.segment.vectors.shape[1:] for part in parts}
    if sizes and sizes | {snapshot.moments.mean.shape} != {(settings.dimension,)}:
        raise ValueError("its dimensions disagree")
    if snapshot.moments.count != sum(part.passages for part in parts):
        raise ValueError("its counts disagree")
    return snapshot


def read(
    connection: sqlite3.Connection, known: Snapshot, files: Files, path: Path, least: int
) -> Snapshot:
    """Return the last commit, which is `least` or later, reading only what `known` lacks."""
    try:
        _check_format(connection, path)
        return _read(connection, known, files, least)
    except FileNotFoundError as error:
        raise FormatError(f"{error.filename} is missing; restore the index from a copy") from error
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise FormatError(f"{path} is damaged: {error}; restore the index from a copy") from error


def write(connection: sqlite3.Connection, old: Snapshot, new: Snapshot) -> None:
    """Store the difference between two snapshots."""
    run, before = connection.execute, {part.segment.name: part for part in old.parts}
    for part in new.parts:
        segment, was = part.segment, before.pop(part.segment.name, None)
        if was is None and segment.inline:
            run("INSERT INTO inline_segments VALUES (?, ?)", [segment.name, segment.file.buffer])
        if part.alive is not None and part is not was:
            alive_before = True if was is None or was.alive is None else was.alive
            died = np.flatnonzero(alive_before & ~part.alive).astype("<i4").tobytes()
            run("INSERT INTO tombstones VALUES (?, ?, ?)", [segment.name, new.version, died])
    for name, part in before.items():
        run("DELETE FROM inline_segments WHERE name = ?", [name])
        if part.alive is not None:
            run("DELETE FROM tombstones WHERE segment = ?", [name])
    if new.settings != old.settings:
        run("UPDATE settings SET json = ?, checksum = ?", _sealed(orjson.dumps(new.settings)))
    update = "UPDATE state SET version = ?, segments = ?, moments = ?, checksum = ?"
    if run(f"{update} WHERE version = ?", [*_state_row(new), old.version]).rowcount != 1:
        raise OSError("another writer got past writer.lock; do not remove that file")
