"""Texts and labels from the sources of `ingest`, and predictions to parquet."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vecsel.checks import check_id
from vecsel.classify.inputs import check_document, check_label, is_missing
from vecsel.records import Label
from vecsel.sources.finding import open_sources
from vecsel.sources.source import Reading
from vecsel.store.database import storage_errors
from vecsel.store.disk import replacing

_BATCH = 128


class Row(NamedTuple):
    id: Label | None  # without an id column, the row's number through all sources, from 0
    text: str
    label: Label | None


class Rows:
    """Finds the named columns in every source, before any row is read."""

    def __init__(
        self, source: Any, *, text: str, label: str | None, id: str | None, encoding: str | None
    ) -> None:
        reading = Reading.of([text], [label, id], encoding)
        self.sources, self.skipped_files = open_sources(source, reading)
        self.count = sum(source.rows for source in self.sources)
        self._columns = [
            [
                None if name is None else source.find_column(role, name, f"; name it with --{role}")
                for role, name in (("id", id or source.own_id), ("text", text), ("label", label))
            ]
            for source in self.sources
        ]

    def _rows(self) -> Iterator[Row]:
        numbers = itertools.count()
        for source, columns in zip(self.sources, self._columns, strict=True):
            for place, (id, text, label) in enumerate(source.read(columns)):
                where = f"in row {place} of {source.name}"
                label = label.strip() if isinstance(label, str) else label
                if columns[0] is None:
                    id = next(numbers)
                elif not is_missing(id) and not isinstance(id, int):
                    id = check_id(id)
                yield Row(
                    id,
                    check_document(text, f"the text {where}"),
                    None if is_missing(label) else check_label(label, f"the label {where}"),
                )

    def batches(self) -> Iterator[list[Row]]:
        rows = self._rows()
        while batch := list(itertools.islice(rows, _BATCH)):
            yield batch


def _array(values: list[Any]) -> pa.Array:
    # Sources may differ in the type of a column.
    if any(isinstance(value, str) for value in values):
        values = [None if value is None else str(value) for value in values]
    return pa.array(values)


def write_predictions(predictions: list[dict[str, Any]], path: Path) -> None:
    names = predictions[0] if predictions else ("id", "label", "probability")
    table = pa.table({name: _array([one[name] for one in predictions]) for name in names})
    with storage_errors(path), replacing(path) as temporary:
        pq.write_table(table, temporary, write_page_checksum=True)
