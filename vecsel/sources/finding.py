"""From paths, folders and globs to the sources that they hold."""

import copy
import functools
import glob
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from pyarrow.fs import FileSelector

from vecsel.errors import InputError, NotFoundError
from vecsel.sources.arrow import ParquetSource, TableSource
from vecsel.sources.cells import KEY_KINDS, CellColumn, value_kinds
from vecsel.sources.delimited import DelimitedSource
from vecsel.sources.jsonl import JsonLinesSource
from vecsel.sources.source import Columns, Reading, Source, folded
from vecsel.sources.text import TextFiles
from vecsel.store.database import CATALOGUE, storage_errors

_TABLES: dict[str, Callable[[Path, Reading], Source]] = {
    **dict.fromkeys((".parquet", ".pq"), ParquetSource),
    **dict.fromkeys((".csv", ".tsv"), DelimitedSource),
    **dict.fromkeys((".jsonl", ".ndjson"), JsonLinesSource),
}
_TEXTS = (".txt", ".text", ".md", ".markdown")
_ABOUT_DATA = ("readme", "license", "licence")


class Sources(NamedTuple):
    parts: list[Source]  # in the order in which their rows count
    skipped_files: tuple[str, ...]  # in a folder, but not read


class _File(NamedTuple):
    path: Path
    below: tuple[str, ...]  # its folders and its name, from where a pattern stops naming one place

    @property
    def is_text(self) -> bool:
        return self.path.suffix.lower() in _TEXTS

    def partition(self) -> dict[str, str]:
        pairs = (unquote(part).split("=", 1) for part in self.below[:-1] if "=" in part)
        return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


class _Partitioned(Source):
    """A file, with the columns that its `key=value` folders stand for."""

    def __init__(self, file: Source, cells: dict[str, str], columns: dict[str, CellColumn]) -> None:
        self._file, self.name, self.rows, self.size = file, file.name, file.rows, file.size
        added = [key for key in cells if key not in file.schema.names]
        self.schema = pa.schema(
            [*file.schema, *((key, columns[key].type) for key in added)], file.schema.metadata
        )
        self._cells = {key: (cells[key], columns[key]) for key in added}

    def pieces(self, size: int) -> Iterator[Source]:
        for file in self._file.pieces(size):
            piece = copy.copy(self)
            piece._file, piece.first_row = file, file.first_row
            piece.rows, piece.size = file.rows, file.size
            yield piece

    def batches(self, names: list[str]) -> Iterator[Columns]:
        for batch in self._file.batches([name for name in names if name not in self._cells]):
            for key in self._cells.keys() & names:
                cell, column = self._cells[key]
                batch.by_name[key] = column.read([cell], f"the folder {key}=") * batch.rows
            yield batch


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files that are not hidden, and are not markers such as _SUCCESS."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            if not (path / CATALOGUE).exists():
                yield from _walk(path)
        elif path.suffix or not path.name.startswith("_"):
            yield path


def _is_bookkeeping(folders: tuple[str, ...]) -> bool:
    """Spark and its kin keep unfinished tables and logs in folders such as _temporary."""
    return any(name.startswith("_") and "=" not in name for name in folders)


def _pattern_files(pattern: str, reading: Reading, skipped: list[str]) -> list[_File]:
    pattern = os.path.expanduser(pattern)
    if os.path.exists(pattern) and not os.path.isdir(pattern):
        if not os.path.isfile(pattern):
            raise InputError(f"{pattern} is a pipe or a device; save its rows to a file first")
        return [_File(Path(pattern), (Path(pattern).name,))]
    if os.path.isdir(pattern):
        root, matches = Path(pattern), [Path(pattern)]
    else:
        fixed = itertools.takewhile(lambda part: part == glob.escape(part), Path(pattern).parts)
        root, matches = Path(*fixed), sorted(map(Path, glob.glob(pattern, recursive=True)))
    if not matches:
        raise NotFoundError(f"no file or folder matches {pattern}")
    found = (path for match in matches for path in (_walk(match) if match.is_dir() else [match]))
    paths = list(dict.fromkeys(found))
    # A pattern that ends in a suffix has chosen its files, whatever that suffix is.
    chosen = set(matches) if Path(pattern).suffix else set()
    tables = {
        path
        for path in paths
        if path.suffix.lower() in _TABLES and not _is_bookkeeping(path.parts[len(root.parts) : -1])
    }
    fitting = (reading.texts | reading.keys) <= {*TextFiles.COLUMNS, "label"}

    def is_wanted(path: Path) -> bool:
        if path in chosen or path.suffix.lower() not in _TEXTS:
            return path.is_file() and (path in chosen or path in tables)
        about = path.stem.lower() in _ABOUT_DATA and (tables or reading.keys & {"label", "folder"})
        return path.is_file() and not about and (fitting or not tables)

    skipped += [str(path) for path in paths if not is_wanted(path) and path.name != "_SUCCESS"]
    files = [_File(path, path.parts[len(root.parts) :]) for path in filter(is_wanted, paths)]
    if not files:
        raise NotFoundError(f"{pattern} holds no {', '.join([*_TABLES, *_TEXTS])} file")
    return files


def _table_sources(
    files: list[_File], reading: Reading, filesystem: Any = None
) -> Iterator[Source]:
    partitions = [file.partition() for file in files]
    columns: dict[str, CellColumn] = {}
    for key, cell in dict.fromkeys(pair for cells in partitions for pair in cells.items()):
        kinds = KEY_KINDS if folded(key) in reading.keys else value_kinds(",")
        column = CellColumn(() if folded(key) in reading.texts else kinds, marks_missing=False)
        columns.setdefault(key, column).see([cell])
    for file, cells in zip(files, partitions, strict=True):
        kind = (_TABLES | {".json": JsonLinesSource}).get(file.path.suffix.lower(), ParquetSource)
        source = (
            ParquetSource(file.path, reading, filesystem)
            if filesystem
            else kind(file.path, reading)
        )
        if source.schema or len(files) == 1:  # Spark writes an empty file for an empty part
            yield _Partitioned(source, cells, columns) if cells else source


def remote_sources(filesystem: Any, path: str, reading: Reading) -> Sources:
    """Return a parquet file, or those under a folder, of a PyArrow file system."""
    with storage_errors(Path(path)):
        infos = [filesystem.get_file_info(path)]
        if not infos[0].is_file:
            infos = filesystem.get_file_info(
                FileSelector(path, allow_not_found=True, recursive=True)
            )
    paths = sorted(Path(info.path) for info in infos if info.is_file)
    found = [_File(one, one.relative_to(path).parts) for one in paths if one.name[0] not in "._"]
    files = [
        file
        for file in found
        if _TABLES.get(file.path.suffix.lower()) is ParquetSource
        and not _is_bookkeeping(file.below[:-1])
    ]
    if not files:
        raise NotFoundError(f"{path} holds no .parquet file")
    skipped = tuple(str(file.path) for file in sorted(set(found) - set(files)))
    return Sources(list(_table_sources(files, reading, filesystem)), skipped)


def open_sources(source: Any, reading: Reading) -> Sources:
    if isinstance(source, functools.partial) and source.func is remote_sources:
        found: Sources = source(reading)
        return found
    items = source if isinstance(source, list | tuple) else [source]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        return Sources([TableSource(source)], ())
    skipped: list[str] = []
    # Patterns may overlap, and a file counts once.
    files: dict[str, _File] = {}
    for item in items:
        with storage_errors(Path(item)):
            for file in _pattern_files(os.fspath(item), reading, skipped):
                files.setdefault(os.path.realpath(file.path), file)
    parts = list(_table_sources([file for file in files.values() if not file.is_text], reading))
    if texts := [(file.path, "/".join(file.below)) for file in files.values() if file.is_text]:
        parts.append(TextFiles(texts, reading))
    if not parts:
        raise InputError(f"all {len(files)} files are empty")
    return Sources(parts, tuple(name for name in skipped if os.path.realpath(name) not in files))
