"""Gives a column of text cells the type that all of its cells have."""

import ast
import datetime
import itertools
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import dateutil.parser
import orjson
import pyarrow as pa

from vecsel.errors import InputError

_MISSING = frozenset(
    {
        "NA",
        "N/A",
        "n/a",
        "NaN",
        "nan",
        "NULL",
        "null",
        "None",
        "\\N",
        "inf",
        "-inf",
        "#N/A",
        "#DIV/0!",
        "#VALUE!",
        "#REF!",
        "#NAME?",
        "#NUM!",
    }
)
_TIME = r"(?:(?:T|,? +)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?(?: ?(?:Z|UTC|[+-][\d:]{2,5}))?)?"
_MONTH = r"[A-Za-z]{3,9}\.?"
_DATE = re.compile(
    r"(?:(?P<year>\d{4})[-/]\d\d?[-/]\d\d?"
    r"|(?P<first>\d\d?)(?:(?P<dots>\.\d\d?\.\d{4})|-\d\d?-\d{4}|/\d\d?/(?:\d\d){1,2})"
    rf"|\d\d? {_MONTH} \d{{4}}|\d\d?-{_MONTH}-(?:\d\d){{1,2}}|{_MONTH} \d\d?,? \d{{4}}){_TIME}",
    re.ASCII,
)


class Kind(NamedTuple):
    type: pa.DataType
    parse: Callable[[str], Any]  # raises ValueError for a cell of another kind


def _whole(cell: str) -> int:
    """Only a number that gives its cell back, so that 007 stays as it is."""
    if len(cell) > 20 or str(number := int(cell)) != cell or abs(number) >= 2**63:
        raise ValueError
    return number


def _decimals(point: str, grouping: str) -> Kind:
    grouping += "\xa0\u202f'’"  # a plain space would also fit a telephone number
    grouped = rf"|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}}){{1,4}}"
    plain = str.maketrans(point, ".", grouping)
    pattern = re.compile(rf"-?(?:0|[1-9]\d{{0,14}}{grouped})(?:[{point}]\d+)?(?:[eE][-+]\d\d)?")

    def parse(cell: str) -> float:
        if not pattern.fullmatch(cell):
            raise ValueError
        return float(cell.translate(plain))

    return Kind(pa.float64(), parse)


def _truth(cell: str) -> bool:
    return bool(("false", "true").index(cell[:6].lower()))


def _date(cell: str, *, day_first: bool) -> datetime.date:
    if not (match := _DATE.fullmatch(cell)):
        raise ValueError
    try:
        moment = datetime.datetime.fromisoformat(cell)
    except ValueError:
        day_first = bool(match["dots"] or (day_first and match["first"]))
        moment = dateutil.parser.parse(cell, dayfirst=day_first)
        # It swaps the day and the month where they would not fit.
        if match["first"] and int(match["first"]) != (moment.day if day_first else moment.month):
            raise
    return moment if ":" in cell else moment.date()


def parse_nested(cell: str) -> Any:
    """JSON, or a list or a dictionary as pandas writes one."""
    if cell[0] + cell[-1] not in ("[]", "{}"):
        raise ValueError
    try:
        return orjson.loads(cell)
    except ValueError:
        try:
            value = ast.literal_eval(cell) if len(cell) < 100_000 and "\\" not in cell else None
            orjson.dumps(value)
        except (SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError from None
        if repr(value) != cell:
            raise
        return value


def _whole_with_point(cell: str) -> int:
    """pandas writes whole numbers so, in a column that has a gap."""
    return _whole(cell[:-2] if cell.endswith(".0") else "")


_PLAIN_KINDS = (Kind(pa.int64(), _whole), Kind(pa.list_(pa.float64()), parse_nested))
KEY_KINDS = (*_PLAIN_KINDS, Kind(pa.int64(), _whole_with_point))


def value_kinds(separator: str) -> tuple[Kind, ...]:
    """A decimal comma goes with another separator, and a point for thousands with a semicolon."""
    commas = [] if separator == "," else [_decimals(",", "." if separator == ";" else "")]
    dates = [Kind(pa.date32(), partial(_date, day_first=first)) for first in (True, False)]
    return *_PLAIN_KINDS, _decimals(".", ","), *commas, Kind(pa.bool_(), _truth), *dates


class CellColumn:
    """Sees all of a column's cells, and then reads them. With no kind left, they are strings."""

    def __init__(self, kinds: Iterable[Kind], *, marks_missing: bool) -> None:
        self._kinds, self._missing = list(kinds), _MISSING if marks_missing else frozenset()
        self._clashes: dict[tuple[Kind, Kind], str] = {}
        self._typed = self.filled = False

    def see(self, cells: Iterable[str]) -> None:
        if self.filled and not self._kinds:
            return
        distinct = dict.fromkeys(filter(None, map(str.strip, cells)))
        self.filled |= bool(distinct)
        known, values = [cell for cell in distinct if cell not in self._missing], {}
        for kind in self._kinds:
            try:
                values[kind] = list(map(kind.parse, known))
            except (ValueError, OverflowError):
                continue
        self._kinds, self._typed = list(values), self._typed or bool(known)
        for first, second in itertools.combinations(values, 2):
            if values[first] != values[second]:
                pairs = zip(known, values[first], values[second], strict=True)
                self._clashes[first, second] = next(cell for cell, a, b in pairs if a != b)

    @property
    def type(self) -> pa.DataType:
        if self._typed and self._kinds:
            return self._kinds[0].type
        return pa.string() if self.filled else pa.null()

    def read(self, cells: Iterable[str], what: str) -> list[Any]:
        if not self._typed or not self._kinds:
            return [cell or None for cell in cells]
        for pair in itertools.combinations(self._kinds, 2):
            if cell := self._clashes.get(pair):
                raise InputError(
                    f"{what} is ambiguous: {cell!r} may be {pair[0].parse(cell)} or "
                    f"{pair[1].parse(cell)}; write dates as YYYY-MM-DD, or the file with commas "
                    "between cells and points in numbers; or leave the column out with metadata= "
                    "(--metadata)"
                )
        parse, missing = self._kinds[0].parse, self._missing | {""}
        return [None if cell in missing else parse(cell) for cell in map(str.strip, cells)]
