"""Files, folders, globs and data frames, read as Arrow batches in bounded memory."""

import contextlib
import glob
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from vecsel.errors import InputError, InputTypeError, NotFoundError
from vecsel.store.batch import BATCH_ROWS


class TableSource:
    """A table in memory. `name` stands for a source in messages."""

    name = "the table"

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema: pa.Schema = table.schema
        self.rows: int = table.num_rows

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        yield from self._table.select(columns).to_batches(BATCH_ROWS)


class ParquetSource:
    """One file. `partition` holds the columns that its `key=value` folders stand for."""

    def __init__(self, path: Path, partition: dict[str, Any]) -> None:
        self.name = str(path)
        with self._open() as file:
            self.schema: pa.Schema = file.schema_arrow
            self.rows: int = file.metadata.num_rows
        self._partition = {
            k: pa.scalar(v) for k, v in partition.items() if k not in self.schema.names
        }
        for key, value in self._partition.items():
            self.schema = self.schema.append(pa.field(key, value.type))

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # Without a buffer size, Arrow reads a whole row group's column at once.
            with pq.ParquetFile(self.name, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read {self.name} as parquet: {error}") from error

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        stored = [column for column in columns if column not in self._partition]
        with self._open() as file:
            for batch in file.iter_batches(BATCH_ROWS // 2, columns=stored, use_threads=False):
                for key, value in self._partition.items():
                    batch = batch.append_column(key, pa.repeat(value, len(batch)))
                yield batch.select(columns)


Source = TableSource | ParquetSource


def source_rows(source: Source, columns: list[str | None]) -> Iterator[list[Any]]:
    """Yield each row's values in these columns. A column of None gives None."""
    for batch in source.batches(list(dict.fromkeys(filter(None, columns)))):
        for row in batch.to_pylist():
            yield list(map(row.get, columns))


def _partition_value(text: str) -> Any:
    if text == "__HIVE_DEFAULT_PARTITION__":
        return None
    text = unquote(text)
    return int(text) if text.isdecimal() and len(text) < 19 and str(int(text)) == text else text


def _file_source(path: Path, root: Path) -> ParquetSource:
    pairs = (part.split("=", 1) for part in path.parts[len(root.parts) : -1] if "=" in part)
    return ParquetSource(path, {key: _partition_value(value) for key, value in pairs})


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for file in sorted(path.rglob("*")):
        parts = file.relative_to(path).parts
        hidden = any(part.startswith((".", "_")) and "=" not in part for part in parts)
        if file.suffix.lower() in (".parquet", ".pq") and file.is_file() and not hidden:
            yield file


def _path_sources(pattern: str) -> list[ParquetSource]:
    pattern = os.path.expanduser(pattern)
    names = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not names:
        raise NotFoundError(f"no file or folder matches {pattern}")
    # Folders stand for columns from where the pattern stops naming one place.
    root = Path(*itertools.takewhile(lambda part: part == glob.escape(part), Path(pattern).parts))
    root = Path(pattern) if names == [pattern] else root
    sources = [_file_source(file, root) for name in names for file in _files(Path(name))]
    if not sources:
        raise NotFoundError(f"{pattern} holds no .parquet file")
    return sources


def open_sources(source: Any) -> list[Source]:
    """Return the parts of a source, in the order in which their rows count."""
    items = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        # Patterns may overlap, and a file counts once.
        found = (part for item in items for part in _path_sources(os.fspath(item)))
        return list({os.path.realpath(part.name): part for part in found}.values())
    if type(source).__name__ == "LazyFrame":
        raise InputTypeError("got a LazyFrame; call its collect(), or name its parquet files")
    if not hasattr(source, "__arrow_c_stream__") and not hasattr(source, "columns"):
        raise InputTypeError(
            f"got a {type(source).__name__} as the source, expected a path, a list of paths, "
            "an Arrow table or a data frame; for documents and strings use add()"
        )
    try:
        return [TableSource(pa.table(source))]
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"cannot read this {type(source).__name__} as a table: {error}") from error
