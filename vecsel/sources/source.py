"""What every kind of source offers: named, typed columns, a bounded batch of rows at a time."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from vecsel.errors import InputError, InputTypeError
from vecsel.store.batch import BATCH_BYTES, BATCH_ROWS

SOURCE_ROWS = BATCH_ROWS // 2


def folded(name: str) -> str:
    return name.strip().casefold()


@dataclass(frozen=True)
class Reading:
    """What a caller will look for. Files that declare no types are read by it."""

    texts: frozenset[str]  # columns of strings, whatever those look like
    keys: frozenset[str]  # columns of strings, whole numbers or lists, but never of dates or floats
    encoding: str | None

    @classmethod
    def of(cls, texts: Iterable[object], keys: Iterable[object], encoding: str | None) -> "Reading":
        def names(given: Iterable[object]) -> frozenset[str]:
            return frozenset(folded(name) for name in given if isinstance(name, str))

        return cls(names(texts), names(keys), encoding)


class Columns(NamedTuple):
    """Some rows of a source. A column is an Arrow array, or a list of plain values."""

    rows: int
    by_name: dict[str, Any]

    def values(self, name: str) -> list[Any]:
        column = self.by_name[name]
        if isinstance(column, list):
            return column
        try:
            if (kind := _in_microseconds(column.type)) != column.type:
                column = column.cast(kind, safe=False)
            return list(column.to_pylist(maps_as_pydicts="strict" if kind.num_fields else None))
        except (ValueError, OverflowError, KeyError, pa.ArrowException) as error:
            raise ValueError(
                f"the column {name!r} has a value that Python cannot hold ({error}); "
                "mend it, or leave the column out"
            ) from error


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """Python's own times stop there."""
    if getattr(kind, "unit", None) == "ns":
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz)
        return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")
    if "[ns" not in str(kind):
        return kind
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(kind.key_type, _in_microseconds(kind.item_type))
    inner = _in_microseconds(kind.value_type)
    return inner if pa.types.is_dictionary(kind) else pa.large_list(inner)


class Source:
    name: str  # stands for it in messages
    schema: pa.Schema
    rows: int
    size: int  # about how many bytes its rows take
    own_id: str | None = None  # the column that identifies a row, where the caller names none
    first_row = 0  # of a piece
    missing_hint = ""  # for the message that a column is missing

    def batches(self, names: list[str]) -> Iterator[Columns]:
        raise NotImplementedError

    def pieces(self, size: int) -> Iterator["Source"]:
        """Yield consecutive parts of about this many bytes, if the format can be read in parts."""
        yield self

    def read(self, names: list[str | None]) -> Iterator[list[Any]]:
        """Yield each row's values in these columns. A name of None gives None."""
        for batch in self.batches(list(dict.fromkeys(filter(None, names)))):
            try:
                columns = [batch.values(name) if name else [None] * batch.rows for name in names]
            except ValueError as error:
                raise InputError(f"cannot read {self.name}: {error}") from error
            yield from map(list, zip(*columns, strict=True))

    def find_column(self, role: str, name: object, way_out: str = "") -> str:
        """Return a column's own name, given it in any letter case."""
        if not isinstance(name, str):
            raise InputTypeError(f"got {role}={name!r}, expected the name of a column")
        names: list[str] = self.schema.names
        alike = [other for other in names if other == name] or [
            other for other in names if folded(other) == folded(name)
        ]
        if len(alike) > 1:
            raise InputError(f"{self.name} has two columns named {name!r}; rename one")
        if not alike:
            if not names:
                raise InputError(f"{self.name} is empty, so it has no {role} column {name!r}")
            shown = ", ".join(repr(other[:60]) for other in names[:40]) + self.missing_hint
            raise InputError(
                f"{self.name} has no {role} column {name!r}; its columns are {shown}{way_out}"
            )
        return alike[0]


def in_batches[T](sized_rows: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Group rows, each given with its size."""
    stream = iter(sized_rows)
    while True:
        rows, total = [], 0
        for row, size in itertools.islice(stream, SOURCE_ROWS):
            rows.append(row)
            if (total := total + size) >= BATCH_BYTES // 4:  # Python's objects take more
                break
        if not rows:
            return
        yield rows
