"""Parquet files, and tables in memory."""

import contextlib
import copy
import itertools
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vecsel.errors import InputError, InputTypeError
from vecsel.escaping import one_line
from vecsel.sources.source import SOURCE_ROWS, Columns, Reading, Source
from vecsel.store.batch import batch_rows
from vecsel.threads import read_ahead

_SAMPLE_ROWS = 16


def _columns(batch: pa.RecordBatch) -> Columns:
    return Columns(len(batch), dict(zip(batch.schema.names, batch.columns, strict=True)))


class TableSource(Source):
    name = "the table"

    def __init__(self, frame: Any) -> None:
        kind = type(frame).__name__
        if kind == "LazyFrame":
            raise InputTypeError("got a LazyFrame; call its collect(), or name its parquet files")
        if not hasattr(frame, "__arrow_c_stream__") and not hasattr(frame, "columns"):
            raise InputTypeError(
                f"got a {kind} as the source, expected a path, a list of paths, "
                "an Arrow table or a data frame; for documents and strings use add()"
            )
        try:
            self._table = pa.table(frame)
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise InputError(f"cannot read this {kind} as a table: {error}") from error
        self.schema, self.rows = self._table.schema, len(self._table)
        self.size = self._table.get_total_buffer_size()

    def batches(self, names: list[str]) -> Iterator[Columns]:
        # A slice may share the buffers of a far larger table.
        rows = max(batch_rows(self.size / max(self.rows, 1)), _SAMPLE_ROWS)
        return map(_columns, self._table.select(names).to_batches(rows))


class ParquetSource(Source):
    def __init__(self, path: PurePath, reading: Reading, filesystem: Any = None) -> None:
        self.name, self._filesystem = str(path), filesystem
        with self._open() as file:
            self.schema, self.rows = file.schema_arrow, file.metadata.num_rows
            groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            sizes = [group.total_byte_size / max(group.num_rows, 1) for group in groups]
            # The stored sizes count a repeated value once.
            if sample := next(file.iter_batches(_SAMPLE_ROWS, use_threads=False), None):
                sizes.append(sample.get_total_buffer_size() / _SAMPLE_ROWS)
        self._groups = dict(enumerate(group.num_rows for group in groups))
        self._batch_rows = min(batch_rows(max(sizes, default=1)), SOURCE_ROWS)
        self.size = int(max(sizes, default=0) * self.rows)

    def pieces(self, size: int) -> Iterator[Source]:
        starts = dict(
            zip(self._groups, itertools.accumulate([0, *self._groups.values()]), strict=False)
        )
        rows = max(size * self.rows // max(self.size, 1), 1)
        for _, numbers in itertools.groupby(starts, lambda number: starts[number] // rows):
            piece = copy.copy(self)
            piece._groups = {number: self._groups[number] for number in numbers}
            piece.first_row, piece.rows = starts[min(piece._groups)], sum(piece._groups.values())
            piece.size = self.size * piece.rows // max(self.rows, 1)
            yield piece

    @contextlib.contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        try:
            # Without a buffer size, Arrow reads a whole row group's column at once.
            with pq.ParquetFile(
                self.name,
                filesystem=self._filesystem,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
            ) as file:
                yield file
        except (pa.ArrowException, OSError, UnicodeError) as error:
            known = Path(self.name).suffix.lower() in (".parquet", ".pq")
            advice = "unpack it, or save it as .parquet, .csv, .tsv, .jsonl, .txt or .md"
            cause = one_line(str(error)) if known or isinstance(error, OSError) else advice
            if known and not getattr(error, "errno", None):
                cause = f"it is damaged, or of another format ({cause})"
            raise InputError(f"cannot read {self.name} as parquet: {cause}") from error

    def batches(self, names: list[str]) -> Iterator[Columns]:
        if not self._groups:
            return
        with self._open() as file:
            batches = file.iter_batches(
                self._batch_rows, list(self._groups), names, use_threads=False
            )
            yield from read_ahead(map(_columns, batches))
