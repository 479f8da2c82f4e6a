"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from vecsel.errors import InputError
from vecsel.limits import MOST_COLUMNS, past_limit
from vecsel.sources.source import Columns, Reading, Source, folded, in_batches
from vecsel.sources.text import read_lines

_ONE_A_LINE = (
    'each line must be one JSON object, as pandas writes with orient="records", lines=True'
)
# A column of mixed values has the last of their types. The values themselves stay as they are.
_TYPES = {
    type(None): pa.null(),
    int: pa.int64(),
    str: pa.string(),
    bool: pa.bool_(),
    float: pa.float64(),
    dict: pa.struct([]),
    list: pa.list_(pa.float64()),
}


class JsonLinesSource(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self._path, self._encoding = str(path), path, reading.encoding
        seen: dict[tuple[str, type], None] = {}
        self.rows = self.size = 0
        self._wanted, self._spellings = reading.texts | reading.keys, dict[str, str]()
        for row, size in self._rows():
            seen.update(dict.fromkeys(zip(row, map(type, row.values()), strict=True)))
            self.rows, self.size = self.rows + 1, self.size + size
            if len(seen) > MOST_COLUMNS and len({name for name, _ in seen}) > MOST_COLUMNS:
                raise past_limit(self.name, "keys", MOST_COLUMNS, "nest them under one")
        types = {
            name: next(_TYPES[kind] for kind in reversed(_TYPES) if (name, kind) in seen)
            for name, _ in seen
        }
        numbered = (name for name, kind in seen if kind is int and folded(name) in reading.texts)
        self._spelled = {name for name in numbered if types[name] in (pa.int64(), pa.string())}
        self.schema = pa.schema(types | dict.fromkeys(self._spelled, pa.string()))

    def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
        for number, line in enumerate(read_lines(self._path, self._encoding), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)  # unlike orjson, it takes the NaN that Python writes
                if not isinstance(row, dict):
                    raise ValueError(f"it is a {type(row).__name__}")
                if any(
                    folded(key) in self._wanted
                    for key in row
                    if isinstance(row[key], dict) and "0" in row[key]
                ):
                    raise ValueError("it holds whole columns")
                if "\\ud" in line or "\\uD" in line:  # half of a surrogate pair is not text
                    json.dumps(row, ensure_ascii=False).encode()
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"cannot read line {number} of {self.name}: {error}; {_ONE_A_LINE}"
                ) from None
            yield {self._spelling(key): value for key, value in row.items()}, len(line)

    def _spelling(self, key: str) -> str:
        """A column that is looked for is one column, however each line spells it."""
        return (
            self._spellings.setdefault(name, key) if (name := folded(key)) in self._wanted else key
        )

    def batches(self, names: list[str]) -> Iterator[Columns]:
        for rows in in_batches(self._rows()):
            columns = {name: [row.get(name) for row in rows] for name in names}
            for name in self._spelled.intersection(names):
                columns[name] = [None if value is None else str(value) for value in columns[name]]
            yield Columns(len(rows), columns)
