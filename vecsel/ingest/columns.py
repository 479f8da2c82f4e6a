"""Reads a source's columns as checked rows: id, text, vector and metadata."""

import copy
import decimal
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import types

from vecsel.checks import as_floats, check_finite, check_id, to_records
from vecsel.errors import InputError, InputTypeError
from vecsel.limits import MOST_ID_CHARACTERS, check_id_length
from vecsel.records import Floats
from vecsel.sources.source import Columns, Source
from vecsel.store.snapshot import Settings
from vecsel.store.tables import parse_settings

_SPARK_VECTOR = ["type", "size", "indices", "values"]
EXPORT_KEY = b"vecsel"  # in the schema of an exported file: the settings of its index
ROWS_KEY = b"vecsel rows"  # in that of rows dealt out for a shard, whose metadata is JSON too


@dataclass
class Rows:
    """Consecutive rows of a source."""

    ids: list[str]
    texts: list[str | None]
    records: list[bytes]
    vectors: Floats | None
    margins: list[tuple[str, str]] | None  # in an export, the text before and after each passage


def _values_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_list(kind: pa.DataType) -> bool:
    return types.is_nested(kind) and hasattr(kind, "value_type") and not types.is_map(kind)


def _is_vector(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if types.is_struct(kind):
        return [field.name for field in kind] == _SPARK_VECTOR
    return _is_list(kind) and (
        types.is_floating(kind.value_type) or types.is_integer(kind.value_type)
    )


def _is_id(kind: pa.DataType) -> bool:
    whole = types.is_integer(kind) or (types.is_decimal(kind) and kind.scale == 0)
    return _is_text(kind) or whole or isinstance(kind, pa.UuidType)


def _is_metadata(kind: pa.DataType) -> bool:
    kind = _values_type(kind)
    if _is_list(kind):
        return _is_metadata(kind.value_type)
    if types.is_struct(kind):
        return all(_is_metadata(field.type) for field in kind)
    if types.is_map(kind):
        return _is_text(kind.key_type) and _is_metadata(kind.item_type)
    tests = (types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    times = (types.is_date, types.is_time, types.is_timestamp, types.is_duration)
    return (
        _is_id(kind) or isinstance(kind, pa.JsonType) or any(test(kind) for test in tests + times)
    )


def exported_settings(source: Source) -> Settings | None:
    """Return the settings of the index that exported this source, if one did."""
    stored = (source.schema.metadata or {}).get(EXPORT_KEY)
    try:
        return parse_settings(orjson.loads(stored)) if stored else None
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{source.name} is a vecsel export with damaged settings") from error


class Reader:
    """Finds and checks the named columns in one source, before any row is read."""

    def __init__(
        self,
        source: Source,
        *,
        id: str | None,
        text: str | None,
        vector: str | None,
        metadata: Sequence[str] | None,
    ) -> None:
        self.source, self._names = source, source.schema.names
        if repeated := [name for name, count in Counter(self._names).items() if count > 1]:
            raise InputError(f"{source.name} has two columns named {repeated[0]!r}; rename one")
        self.exported = exported_settings(source)
        self._own_columns = []
        if self.exported and {"id", "vector", "metadata", "before", "after"} <= set(self._names):
            id = id or "id"
            vector = vector or "vector"
            self._own_columns = ["metadata", "before", "after"]
        elif ROWS_KEY in (source.schema.metadata or {}):
            self._own_columns = ["metadata"]
        if text is None and vector is None:
            raise InputError(
                "got text=None and no vector; name a text column, a vector column or both"
            )
        self.id = self._column(
            "id", source.own_id if id is None else id, _is_id, "strings or integers"
        )
        self.text = self._column("text", text, _is_text, "strings")
        self.vector = self._column(
            "vector", vector, _is_vector, "lists of numbers, such as [0.5, 1]"
        )
        self._keep = metadata
        # A field's name, and the column that fills it.
        self.metadata: dict[str, str] = {}
        self.skipped_columns: list[str] = []
        if metadata is None or self._own_columns:
            unread = ["text"] * bool(self._own_columns)
            used = [
                *unread,
                self.id,
                self.text,
                self.vector,
                *self._own_columns,
                "__index_level_0__",
            ]
            for field in source.schema:
                if field.name not in used and _is_metadata(field.type):
                    self.metadata[field.name] = field.name
                elif field.name not in used:
                    self.skipped_columns.append(field.name)
        else:
            for name in metadata:
                if column := self._column("metadata", name, _is_metadata, "plain values"):
                    self.metadata[name] = column
        if self.id is None:  # so that a generated id does not depend on the order of columns
            self.metadata = dict(sorted(self.metadata.items()))

    def _column(self, role: str, name: object, fits: Any, expected: str) -> str | None:
        if name is None:
            return None
        way_out = "; name it with text= (--text), or pass text=None (--no-text) for vectors alone"
        name = self.source.find_column(role, name, way_out if role == "text" else "")
        kind = _values_type(self.source.schema.field(name).type)
        if not fits(kind) and not types.is_null(kind) and not self._only_null_ids(role, name):
            raise InputTypeError(
                f"the {role} column {name!r} of {self.source.name} holds {kind}, "
                f"expected {expected}"
            )
        return name

    def _only_null_ids(self, role: str, name: str) -> bool:
        """Tell whether a null is the real fault: pandas turns integers with a gap into floats."""
        return role == "id" and any(id is None for (id,) in self.source.read([name]))

    def _row(self, row: int) -> str:
        return f"row {row} of {self.source.name}"

    def _ids(self, batch: Columns) -> list[str]:
        """A missing id is an empty one."""
        ids = batch.values(str(self.id))
        if set(map(type, ids)) <= {str, int}:
            return list(map(str, ids))
        return ["" if id is None else _id_text(id) for id in ids]

    def _check_ids(self, rows: Rows, first: int) -> None:
        if "" not in rows.ids and max(map(len, rows.ids)) <= MOST_ID_CHARACTERS:
            return
        for row, (id, text) in enumerate(zip(rows.ids, rows.texts, strict=True), first):
            check_id_length(id, f"the id in {self._row(row)}")
            if not id and (self.vector or (text and text.strip())):
                raise InputError(
                    f"{self._row(row)} has an empty or null id in column {self.id!r}; "
                    "fill it in, or name no id column to have ids generated"
                )

    def _vector_lists(self, column: Any, first: int) -> pa.Array:
        if isinstance(column, list):
            try:
                return pa.array(column, pa.large_list(pa.float64()))
            except (pa.ArrowException, TypeError, OverflowError) as error:
                raise InputTypeError(
                    f"the vector in {self._row(first)}, or in one after it, is not a list of "
                    f"numbers: {str(error)[:200]}"
                ) from None
        if types.is_struct(column.type):
            kind, _, _, column = column.flatten()
            if 0 in kind.to_pylist():
                raise InputError(f"{self.source.name} has sparse Spark vectors; make them dense")
        return getattr(column, "storage", column)

    def _vectors(self, column: Any, first: int) -> Floats:
        column = self._vector_lists(column, first)
        if column.null_count:
            row = first + column.is_null().index(True).as_py()
            raise InputError(f"{self._row(row)} has a null vector in column {self.vector!r}")
        sizes = np.from_dlpack(column.value_lengths())  # to_numpy would import pandas
        lengths, counts = np.unique(sizes, return_counts=True)
        usual = lengths[counts.argmax()]
        if usual == 0 or (sizes != usual).any():
            row = int(np.argmax((sizes != usual) | (sizes == 0)))
            others = f", but its neighbours have {usual}" if usual else ""
            raise InputError(
                f"{self._row(first + row)} has {sizes[row]} values in its vector{others}"
            )
        if (flat := column.flatten()).null_count:
            row, place = divmod(flat.is_null().index(True).as_py(), usual)
            raise InputError(
                f"the vector in {self._row(first + row)} has NaN or a null at position {place}"
            )
        values = np.from_dlpack(flat).reshape(len(column), -1)
        vectors = as_floats(values, f"the vectors of {self.source.name}")
        check_finite(vectors, lambda row: f"the vector in {self._row(first + row)}")
        return vectors

    def _records(self, batch: Columns) -> list[bytes]:
        records: list[dict[str, Any]] = [{} for _ in range(batch.rows)]
        if self._own_columns:
            records = [{**orjson.loads(stored)} for stored in batch.values("metadata")]
        for key, name in self.metadata.items():
            for record, value in zip(records, batch.values(name), strict=True):
                record[key] = value
        if self._own_columns and self._keep is not None:
            records = [
                {key: record[key] for key in self._keep if key in record} for record in records
            ]
        return to_records(records, f"the metadata of a row of {self.source.name}")

    def _batches[T](
        self, names: list[str | None], read: Callable[[Columns, int], T]
    ) -> Iterator[T]:
        first = self.source.first_row
        for batch in self.source.batches(list(dict.fromkeys(filter(None, names)))):
            try:
                if batch.rows:
                    yield read(batch, first)
            except InputError:
                raise
            except (ValueError, OverflowError, KeyError, TypeError, pa.ArrowException) as error:
                raise InputError(
                    f"cannot read {self._row(first)} or one after it: {error}"
                ) from error
            first += batch.rows

    def pieces(self, size: int) -> Iterator["Reader"]:
        """Yield readers of consecutive parts of the source, of about this many bytes if it can."""
        for source in self.source.pieces(size):
            piece = copy.copy(self)
            piece.source = source
            yield piece

    def ids(self) -> Iterator[list[str]]:
        """Yield the id column alone."""
        return self._batches([self.id], lambda batch, _: self._ids(batch))

    def _rows(self, batch: Columns, first: int) -> Rows:
        texts = batch.values(self.text) if self.text else [None] * batch.rows
        rows = Rows([], texts, self._records(batch), None, None)
        if "before" in self._own_columns and self.text:
            rows.margins = list(zip(batch.values("before"), batch.values("after"), strict=True))
        if self.vector:
            rows.vectors = self._vectors(batch.by_name[self.vector], first)
        rows.ids = self._ids(batch) if self.id else _digests(rows)
        self._check_ids(rows, first)
        return rows

    def rows(self) -> Iterator[Rows]:
        """Yield all rows. With no id column, a row's id is a digest of what it holds."""
        names = [self.id, self.text, self.vector, *self._own_columns, *self.metadata.values()]
        return self._batches(names, self._rows)


def _id_text(id: object) -> str:
    # pandas holds whole numbers beside nulls as floats.
    if isinstance(id, decimal.Decimal) or (
        isinstance(id, float) and id % 1 == 0 and abs(id) < 2**53
    ):
        return str(int(id))
    return check_id(id) if id != "" else ""


def _digests(rows: Rows) -> list[str]:
    fields: list[Iterable[Any]] = [map(orjson.dumps, rows.texts), rows.records]
    if rows.vectors is not None:
        view, size = rows.vectors.data.cast("B"), rows.vectors[0].nbytes
        fields.append(view[start : start + size] for start in range(0, len(view), size))
    return [hashlib.sha256(b"".join(row)).hexdigest()[:32] for row in zip(*fields, strict=True)]
