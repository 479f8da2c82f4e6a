"""CSV and TSV. The header is the first row that has the columns that the caller looks for."""

import contextlib
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from vecsel.errors import InputError
from vecsel.limits import MOST_CHARACTERS, MOST_COLUMNS, past_limit
from vecsel.sources.cells import KEY_KINDS, CellColumn, value_kinds
from vecsel.sources.source import Columns, Reading, Source, folded, in_batches
from vecsel.sources.text import read_lines

_SEPARATORS = ",;\t|"
_HEADER_LINES = 100
_HEADER_CHARACTERS = 1_000_000


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    start: int  # the lines up to the header's end
    quoted: bool = True


def _names(header: list[str]) -> list[str]:
    return [cell.strip().strip('"') for cell in header]


def _layouts(path: Path, reading: Reading) -> list[_Layout]:
    """Return the likeliest header under each separator that finds it."""
    with contextlib.closing(read_lines(path, reading.encoding)) as lines:
        head = [line[:_HEADER_CHARACTERS] for line in itertools.islice(lines, _HEADER_LINES)]
    found = []
    for separator in ("\t" if path.suffix.lower() == ".tsv" else "") + _SEPARATORS:
        reader, widths = csv.reader(head, delimiter=separator), list[int]()
        for row in reader:
            if not (names := [folded(name) for name in _names(row) if name]):
                widths = []
                continue
            known = len((reading.texts | reading.keys).intersection(names))
            # Right below rows as full as this one, a lone "text" is a value and not a column.
            if known > 1 or sum(width >= len(names) for width in widths) <= (len(names) == 1):
                rank = known, len(names) > 1, -reader.line_num, len(names)
                found.append((rank, _Layout(separator, row, reader.line_num)))
            widths.append(len(names))
    best = max((rank for rank, _ in found), default=None)
    return [layout for rank, layout in found if rank == best] or [_Layout(",", [], 0)]


class DelimitedSource(Source):
    def __init__(self, path: Path, reading: Reading) -> None:
        self.name, self._path, self._reading = str(path), path, reading
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
        layouts, errors = _layouts(path, reading), []
        if len(layouts[0].header) > MOST_COLUMNS:
            raise past_limit(self.name, "columns", MOST_COLUMNS, "keep a vector in one cell")
        self.missing_hint = f" (a header must be within the first {_HEADER_LINES} lines)"
        wanted = (reading.texts | reading.keys).intersection(map(folded, _names(layouts[0].header)))
        for layout in itertools.chain.from_iterable(map(self._quotings, layouts)):
            self._layout = layout
            try:
                self._survey(whole=bool(wanted))  # if none, the missing column is the fault to name
                return
            except csv.Error as error:
                errors.append(error)
        raise InputError(f"cannot read {self.name}: {errors[0]}")

    def _quotings(self, layout: _Layout) -> list[_Layout]:
        """Many a TSV quotes nothing, and there a stray quotation mark must not join two rows."""
        if layout.separator != "\t":
            return [layout]
        bare, tabs, opened = layout._replace(quoted=False), len(layout.header) - 1, False
        for line in itertools.islice(self._lines(), layout.start, None):
            if line.strip() and line.count("\t") < tabs:
                return [layout, bare]
            opened = opened or line.count('"') % 2 == 1
        return [bare, layout] if opened and tabs else [layout, bare]

    def _lines(self) -> Iterator[str]:
        return read_lines(self._path, self._reading.encoding)

    def _rows(self) -> Iterator[tuple[list[str], int]]:
        separator, header, start, quoted = self._layout
        width, done = len(header), 0
        reader = csv.reader(
            itertools.islice(self._lines(), start, None),
            delimiter=separator,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=width > 1 and all(cell[:1] == " " for cell in header[1:]),
            strict=True,
        )
        try:
            for row in reader:
                # Rows of bare separators hold nothing, and joined files repeat their header.
                if row and (width == 1 or (row != header and any(map(str.strip, row)))):
                    if len(row) < width or any(map(str.strip, row[width:])):
                        raise csv.Error(f"it has {len(row)} cells, but the header has {width}")
                    yield row[:width], sum(map(len, row)) + width
                done = reader.line_num
        except csv.Error as error:
            raise csv.Error(
                f"line {start + done + 1}: {error}; put a cell that holds {separator!r}, a line "
                'break or " in quotation marks, double each " inside it, and remove any footer'
            ) from None

    def _column(self, name: str) -> CellColumn:
        if folded(name) in self._reading.texts or not name:
            return CellColumn((), marks_missing=False)
        if folded(name) in self._reading.keys:
            return CellColumn(KEY_KINDS, marks_missing=False)
        return CellColumn(value_kinds(self._layout.separator), marks_missing=True)

    def _survey(self, *, whole: bool) -> None:
        """Read the file once, for its faults, its size and its types."""
        names, self.rows, self.size = _names(self._layout.header), 0, self._path.stat().st_size
        columns = list(map(self._column, names))
        for rows in in_batches(self._rows()) if whole else ():
            self.rows += len(rows)
            for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
                column.see(cells)
        fields, self._columns = [], {}
        for place, (name, column) in enumerate(zip(names, columns, strict=True)):
            if name:
                fields.append((name, column.type))
                self._columns[name] = place, column
            elif column.filled:  # such as pandas' row numbers; this type is reported, not kept
                fields.append((f"unnamed column {place + 1}", pa.binary()))
        self.schema = pa.schema(fields)

    def batches(self, names: list[str]) -> Iterator[Columns]:
        try:
            for rows in in_batches(self._rows()):
                cells, by_name = list(zip(*rows, strict=True)), {}
                for name in names:
                    place, column = self._columns[name]
                    by_name[name] = column.read(cells[place], f"the column {name!r} of {self.name}")
                yield Columns(len(rows), by_name)
        except InputError:
            raise
        except (csv.Error, ValueError) as error:
            raise InputError(f"{self.name} changed while it was read") from error
