"""Reads a source's columns as checked rows: id, text, vector and metadata."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from pyarrow import types

from vecsel.checks import as_floats, check_finite, to_json
from vecsel.errors import InputError, InputTypeError
from vecsel.ingest.sources import Source
from vecsel.records import Floats
from vecsel.store.catalogue import parse_settings
from vecsel.store.snapshot import Settings

EXPORT_KEY = b"vecsel"  # in the schema of an exported file: the settings of its index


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
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_vector(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return _is_list(kind) and (
        types.is_floating(kind.value_type) or types.is_integer(kind.value_type)
    )


def _is_id(kind: pa.DataType) -> bool:
    return _is_text(kind) or types.is_integer(kind) or isinstance(kind, pa.UuidType)


def _is_metadata(kind: pa.DataType) -> bool:
    kind = _values_type(kind)
    if _is_list(kind):
        return _is_metadata(kind.value_type)
    if types.is_struct(kind):
        return all(_is_metadata(field.type) for field in kind)
    tests = (types.is_floating, types.is_decimal, types.is_boolean, types.is_null)
    times = (types.is_date, types.is_time, types.is_timestamp)
    return _is_id(kind) or any(test(kind) for test in tests + times)


def exported_settings(source: Source) -> Settings | None:
    """Return the settings of the index that exported this source, if one did."""
    stored = (source.schema.metadata or {}).get(EXPORT_KEY)
    try:
        return parse_settings(orjson.loads(stored)) if stored else None
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{source.name} is a vecsel export with damaged settings") from error


def find_column(source: Source, role: str, name: object, way_out: str = "") -> str:
    """Return a column's own name, given it in any letter case."""
    if not isinstance(name, str):
        raise InputTypeError(f"got {role}={name!r}, expected the name of a column")
    names: list[str] = source.schema.names
    alike = [other for other in names if other.strip().casefold() == name.casefold()]
    if name not in names and len(alike) != 1:
        raise InputError(
            f"{source.name} has no {role} column {name!r}; "
            f"its columns are {', '.join(map(repr, names))}{way_out}"
        )
    return name if name in names else alike[0]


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
            id, vector, self._own_columns = (
                id or "id",
                vector or "vector",
                ["metadata", "before", "after"],
            )
        if text is None and vector is None:
            raise InputError(
                "got text=None and no vector; name a text column, a vector column or both"
            )
        self.id = self._column("id", id, _is_id, "strings or integers")
        self.text = self._column("text", text, _is_text, "strings")
        self.vector = self._column("vector", vector, _is_vector, "lists of numbers")
        self._keep = metadata
        if metadata is None or self._own_columns:
            used = [self.id, self.text, self.vector, *self._own_columns, "__index_level_0__"]
            others = [name for name in self._names if name not in used]
            self.metadata = [
                name for name in others if _is_metadata(source.schema.field(name).type)
            ]
            self.skipped_columns = [name for name in others if name not in self.metadata]
        else:
            found = (
                self._column("metadata", name, _is_metadata, "plain values") for name in metadata
            )
            self.metadata, self.skipped_columns = list(filter(None, found)), []
        if self.id is None:  # so that a generated id does not depend on the order of columns
            self.metadata.sort()

    def _column(self, role: str, name: object, fits: Any, expected: str) -> str | None:
        if name is None:
            return None
        way_out = "; for vectors without text, pass text=None (--no-text)" if role == "text" else ""
        name = find_column(self.source, role, name, way_out)
        kind = _values_type(self.source.schema.field(name).type)
        if not fits(kind) and not types.is_null(kind) and not self._only_null_ids(role, name):
            raise InputTypeError(
                f"the {role} column {name!r} of {self.source.name} holds {kind}, "
                f"expected {expected}"
            )
        return name

    def _only_null_ids(self, role: str, name: str) -> bool:
        """Tell whether a null is the real fault: pandas turns integers with a gap into floats."""
        return role == "id" and any(batch[0].null_count for batch in self.source.batches([name]))

    def _row(self, row: int) -> str:
        return f"row {row} of {self.source.name}"

    def _ids(self, column: pa.Array, first: int) -> list[str]:
        ids: list[Any] = column.to_pylist()
        for missing, fault in ((None, "a null"), ("", "an empty")):
            if missing in ids:
                raise InputError(
                    f"{self._row(first + ids.index(missing))} has {fault} id in column "
                    f"{self.id!r}; fill it in, or name no id column to have ids generated"
                )
        return ids if _is_text(column.type) else list(map(str, ids))

    def _vectors(self, column: pa.Array, first: int) -> Floats:
        column = getattr(column, "storage", column)
        if column.null_count:
            row = first + column.is_null().index(True).as_py()
            raise InputError(f"{self._row(row)} has a null vector in column {self.vector!r}")
        sizes = column.value_lengths().to_numpy()
        usual = np.bincount(sizes).argmax()
        if usual == 0 or (sizes != usual).any():
            row = int(np.argmax((sizes != usual) | (sizes == 0)))
            others = f", but its neighbours have {usual}" if usual else ""
            raise InputError(
                f"{self._row(first + row)} has {sizes[row]} values in its vector{others}"
            )
        values = column.flatten().to_numpy(zero_copy_only=False)
        vectors = as_floats(values, "the vectors").reshape(len(column), -1)
        check_finite(vectors, lambda row: f"the vector in {self._row(first + row)}")
        return vectors

    def _records(self, batch: pa.RecordBatch) -> list[bytes]:
        records: list[dict[str, Any]] = [{} for _ in range(len(batch))]
        if self._own_columns:
            records = [orjson.loads(stored) for stored in batch["metadata"].to_pylist()]
        for name in self.metadata:
            column = batch[name]
            if types.is_timestamp(column.type):  # Python's own dates stop at microseconds
                column = column.cast(pa.timestamp("us", column.type.tz), safe=False)
            for record, value in zip(records, column.to_pylist(), strict=True):
                record[name] = value
        if self._own_columns and self._keep is not None:
            records = [
                {key: record[key] for key in self._keep if key in record} for record in records
            ]
        what = f"the metadata of {self.source.name}"
        return [to_json(record, what) for record in records]

    def _numbered(self, columns: list[str | None]) -> Iterator[tuple[int, pa.RecordBatch]]:
        first = 0
        for batch in self.source.batches(list(dict.fromkeys(filter(None, columns)))):
            if len(batch):
                yield first, batch
            first += len(batch)

    def ids(self) -> Iterator[list[str]]:
        """Yield the id column alone."""
        return (self._ids(batch[0], first) for first, batch in self._numbered([self.id]))

    def rows(self) -> Iterator[Rows]:
        """Yield all rows. With no id column, a row's id is a digest of what it holds."""
        columns = [self.id, self.text, self.vector, *self._own_columns, *self.metadata]
        for first, batch in self._numbered(columns):
            try:
                texts = batch[self.text].to_pylist() if self.text else [None] * len(batch)
                rows = Rows([], texts, self._records(batch), None, None)
                if self._own_columns and self.text:
                    sides = batch["before"].to_pylist(), batch["after"].to_pylist()
                    rows.margins = list(zip(*sides, strict=True))
            except (UnicodeDecodeError, OverflowError, orjson.JSONDecodeError) as error:
                raise InputError(
                    f"cannot read {self._row(first)} or one after it: {error}"
                ) from error
            if self.vector:
                rows.vectors = self._vectors(batch[self.vector], first)
            rows.ids = self._ids(batch[self.id], first) if self.id else _digests(rows)
            yield rows


def _digests(rows: Rows) -> list[str]:
    digests = []
    for row, (text, record) in enumerate(zip(rows.texts, rows.records, strict=True)):
        digest = hashlib.sha256(orjson.dumps(text) + record)
        if rows.vectors is not None:
            digest.update(rows.vectors[row].data)
        digests.append(digest.hexdigest()[:32])
    return digests
