"""`where=`: filters on metadata, evaluated a column at a time."""

import bisect
import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from vecsel.checks import to_json
from vecsel.errors import InputError, InputTypeError
from vecsel.limits import (
    MOST_FILTER_CONDITIONS,
    MOST_FILTER_DEPTH,
    MOST_FILTER_VALUES,
    past_limit,
)
from vecsel.records import Mask
from vecsel.store.segment import Segment

_OPERATORS = "$eq $ne $gt $gte $lt $lte $in $nin $not"
# Values compare only within a kind, so that True is not 1 and "5" is not 5.
_KINDS = {type(None): 0, bool: 1, int: 2, float: 2, str: 3}
_DAY = re.compile(r"(\d{4}-\d\d-\d\d)(T00:00:00(?:\+00:00)?)?")

_CONTAINERS = (dict, Mapping, list, tuple, set, frozenset, range, np.ndarray)

_Key = tuple[int, Any]
_Test = Callable[["Columns"], Mask]


def _keys(value: Any) -> Iterator[_Key]:
    """Yield what a stored value can match: itself, or each item of a list."""
    for item in value if isinstance(value, list) else (value,):
        if type(item) in _KINDS:
            yield _KINDS[type(item)], item


def _equals(key: _Key) -> list[tuple[_Key, _Key]]:
    """Return the ranges of equal keys: a date is its whole day, and midnight is its date."""
    kind, value = key
    if not (isinstance(value, str) and (day := _DAY.fullmatch(value))):
        return [(key, key)]
    date = kind, day[1]
    return [
        (date, date),
        (key, key) if day[2] else ((kind, f"{value}T00:"), (kind, f"{value}T24:")),
    ]


def _lookup(record: Any, name: str) -> Any:
    """Return a field, where "a.b" also reaches into a nested dictionary. A missing one is None."""
    if name in record:
        return record[name]
    for step in name.split("."):
        record = record.get(step) if isinstance(record, dict) else None
    return record


def _lookup_any_case(record: dict[str, Any], name: str) -> Any:
    """Files spell one header in several ways, so letter case counts only where it decides."""
    if (value := _lookup(record, name)) is not None or name in record:
        return value
    folded = name.casefold()
    return next((value for key, value in record.items() if key.casefold() == folded), None)


class _Column:
    """One field, as the sorted distinct values and a (record, rank) pair for each value held."""

    def __init__(self, records: list[bytes], name: str) -> None:
        values = (_lookup_any_case(orjson.loads(record), name) for record in records)
        pairs = [(owner, key) for owner, value in enumerate(values) for key in _keys(value)]
        self.size, self.keys = len(records), sorted({key for _, key in pairs})
        rank = {key: place for place, key in enumerate(self.keys)}
        self.owners = np.array([owner for owner, _ in pairs], np.int32)
        self.ranks = np.array([rank[key] for _, key in pairs], np.int32)

    def matches(self, operator: str, keys: list[_Key]) -> Mask:
        wanted = np.zeros(len(self.keys), bool)
        for key in keys:
            first, last = (bisect.bisect_left(self.keys, (key[0] + step,)) for step in (0, 1))
            equal = [
                (bisect.bisect_left(self.keys, least), bisect.bisect_right(self.keys, most))
                for least, most in _equals(key)
            ]
            low, high = equal[0][0], equal[-1][1]
            ranges = {
                "$gt": (high, last),
                "$gte": (low, last),
                "$lt": (first, low),
                "$lte": (first, high),
            }
            for span in [ranges[operator]] if operator in ranges else equal:
                wanted[slice(*span)] = True
        mask = np.zeros(self.size, bool)
        mask[self.owners[wanted[self.ranks]]] = True
        return mask


class Columns:
    """A segment's metadata records. A field is read when a filter first names it."""

    def __init__(self, segment: Segment) -> None:
        self.size = len(segment.file.arrays["record_offsets"]) - 1
        self.column = functools.lru_cache(64)(lambda name: _Column(segment.records(), name))


def _key(name: str, operator: str, value: Any) -> _Key:
    if type(value) not in _KINDS or (value is None and operator[:2] in ("$g", "$l")):
        raise InputTypeError(
            f"{operator} on {name!r} got {value!r}, expected a string, number, boolean or date; "
            'to match one of several values, use {"$in": [...]}'
        )
    return _KINDS[type(value)], value


def _join(tests: list[_Test], *, every: bool) -> _Test:
    operation = np.logical_and if every else np.logical_or
    return lambda columns: functools.reduce(
        operation, (test(columns) for test in tests), np.full(columns.size, every)
    )


def _negate(test: _Test) -> _Test:
    return lambda columns: ~test(columns)


def _comparison(name: str, operator: str, operand: Any) -> _Test:
    if operator == "$not":
        return _negate(_field(name, operand))
    if operator not in _OPERATORS.split():
        raise InputError(f"got the operator {operator!r} on {name!r}, expected one of {_OPERATORS}")
    several = operator in ("$in", "$nin")
    if several and not isinstance(operand, list):
        raise InputTypeError(f"{operator} on {name!r} got {operand!r}, expected a list")
    keys = [_key(name, operator, value) for value in (operand if several else [operand])]

    def test(columns: Columns) -> Mask:
        return columns.column(name).matches(operator, keys)

    return _negate(test) if operator in ("$ne", "$nin") else test


def _field(name: str, condition: Any) -> _Test:
    if not isinstance(condition, dict) or not condition:
        return _comparison(name, "$eq", condition)
    return _join([_comparison(name, *item) for item in condition.items()], every=True)


def _clause(name: str, condition: Any) -> _Test:
    if name == "$not":
        return _negate(_filter(condition))
    if name in ("$and", "$or"):
        if not isinstance(condition, list):
            raise InputTypeError(f"{name} got {condition!r}, expected a list of filters")
        return _join([_filter(part) for part in condition], every=name == "$and")
    if name.startswith("$"):
        raise InputError(f"got {name!r} in a filter, expected a field name, $and, $or or $not")
    return _field(name, condition)


def _filter(where: Any) -> _Test:
    if not isinstance(where, dict):
        raise InputTypeError(
            f'got the filter {where!r}, expected a dictionary like {{"city": "Rome"}}'
        )
    return _join([_clause(*item) for item in where.items()], every=True)


def _plain(where: Any) -> Any:
    """Return a filter in plain types. Its size is counted first, since its parts may be shared."""
    conditions = values = 0

    def visit(value: Any, level: int, depth: int) -> Any:
        nonlocal conditions, values
        if type(value) in (str, int) or (type(value) is float and math.isfinite(value)):
            return value
        if isinstance(value, float | np.floating) and not math.isfinite(value):
            if math.isnan(value):
                raise InputError("the filter compares with NaN; use None to match a missing value")
            return math.copysign(np.finfo(np.float64).max, value)  # JSON has no infinity
        if not isinstance(value, _CONTAINERS) or getattr(value, "ndim", 1) == 0:
            return value
        values += len(value)
        if values > MOST_FILTER_VALUES:
            raise past_limit("the filter", "values", MOST_FILTER_VALUES, "search in several calls")
        if level > MOST_FILTER_DEPTH or depth > 4 * MOST_FILTER_DEPTH:
            raise past_limit("the filter", "nested levels", MOST_FILTER_DEPTH, "flatten it")
        if not isinstance(value, Mapping):
            return [visit(item, level, depth + 1) for item in value]
        conditions += len(value)
        if conditions > MOST_FILTER_CONDITIONS:
            raise past_limit("the filter", "conditions", MOST_FILTER_CONDITIONS, "use $in")
        return {
            key: visit(item, level + (key in ("$and", "$or", "$not")), depth + 1)
            for key, item in value.items()
        }

    return visit(where, 0, 0)


class Filter:
    """A checked filter. Equal filters are the same object for a while, so masks can be kept."""

    def __init__(self, json: bytes) -> None:
        self._json, self._test = json, _filter(orjson.loads(json))

    def __reduce__(self) -> tuple[Any, ...]:
        return _remember, (self._json,)

    def records(self, columns: Columns) -> Mask:
        """Return which of a segment's metadata records match."""
        return self._test(columns)


@functools.lru_cache(64)
def _remember(json: bytes) -> Filter:
    return Filter(json)


def parse_filter(where: object) -> Filter | None:
    if where is None or (isinstance(where, Mapping) and not where):
        return None
    if callable(where):
        raise InputTypeError(
            'a function cannot be a filter; use a dictionary like {"city": "Rome"}'
        )
    return _remember(*to_json([_plain(where)], "the filter"))
