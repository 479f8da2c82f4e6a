"""Checks of what callers pass in. Each returns the value in the form that the rest relies on."""

import datetime
import decimal
import numbers
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from vecsel.errors import InputError, InputTypeError
from vecsel.limits import MOST_CHARACTERS, MOST_DIMENSIONS, MOST_METADATA_BYTES, past_limit
from vecsel.records import Floats

LARGEST_VALUE = 1e15  # products of two such values still add up within float32
_FLOAT = np.dtype(np.float32)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"got {name}={value!r}, expected one of {', '.join(map(repr, choices))}")


def check_whole(name: str, value: Any, least: int, most: int) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not least <= int(value) <= most
    ):
        raise InputError(f"got {name}={value!r}, expected a whole number from {least} to {most:,}")
    return int(value)


def check_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputTypeError(f"got the path {path!r}, expected a non-empty string or a Path")
    return Path(path).expanduser().absolute()


def check_id(id: object) -> str:
    """Return an id as text. An integer stands for its digits."""
    if isinstance(id, str):
        if id:
            return id
        raise InputError("got an empty id; give each document a non-empty string or an integer")
    if isinstance(id, numbers.Integral | uuid.UUID) and not isinstance(id, bool):
        return str(id)
    raise InputTypeError(f"got the id {id!r}, expected a string or an integer")


def check_text(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise InputTypeError(f"{what} is of type {type(text).__name__}, expected a string")
    if len(text) > MOST_CHARACTERS:
        raise past_limit(what, "characters", MOST_CHARACTERS, "split it")
    if not text or text.isspace():
        raise InputError(f"{what} is empty")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"{what} is not valid Unicode at character {error.start}") from None
    return text


def as_floats(values: Any, what: str) -> Floats:
    """Return real numbers as a contiguous float32 array, which may be the caller's own."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # a pandas column of arrays
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{what} must be numbers, in rows of one length: {error}") from None
    if array.ndim and array.shape[-1] > MOST_DIMENSIONS:
        raise past_limit(f"a row of {what}", "values", MOST_DIMENSIONS, "check its shape")
    if array.dtype == _FLOAT and (flags := array.flags).c_contiguous and flags.aligned:
        return array
    if array.dtype.kind not in "fiub":
        raise InputTypeError(
            f"{what} must be real numbers, not {type(values).__name__} of {array.dtype}"
        )
    with np.errstate(over="ignore"):
        return np.array(array, np.float32, order="C")


def check_finite(vectors: Floats, describe: Callable[[int], str]) -> None:
    """Refuse NaN, infinite and huge values. `describe` names a row for the message."""
    if vectors.size and not -LARGEST_VALUE <= vectors.min() <= vectors.max() <= LARGEST_VALUE:
        row, column = np.argwhere(~(np.abs(vectors) <= LARGEST_VALUE))[0]
        value = f"{vectors[row, column]:g}".replace("-inf", "inf")
        named = {"nan": "NaN", "inf": "an infinite or huge value"}  # as float32 holds the latter
        raise InputError(
            f"{describe(int(row))} has {named.get(value, value)} at position {column}; "
            f"values must be finite and within ±{LARGEST_VALUE:g}"
        )


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC)  # so that text order is time order
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, np.datetime64):
        return value.astype("M8[us]").item() if value.dtype == "M8[ns]" else value.item()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError


def to_json(values: Iterable[Any], what: str) -> list[bytes]:
    """Return each of these as JSON. Dates become ISO 8601 text, and NaN becomes null."""
    dumps, option = orjson.dumps, orjson.OPT_PASSTHROUGH_DATETIME
    try:
        # A copy: orjson's own result keeps a buffer of 4 KB, however short it is.
        return [memoryview(dumps(value, _plain, option)).tobytes() for value in values]
    except TypeError as error:
        raise InputTypeError(
            f"{what} cannot be stored ({error}); use string keys, and strings, 64-bit numbers, "
            "booleans, None, dates, lists or dictionaries as values"
        ) from None


def to_records(metadata: Iterable[Any], what: str) -> list[bytes]:
    records = to_json(metadata, what)
    if max(map(len, records), default=0) > MOST_METADATA_BYTES:
        raise past_limit(what, "bytes", MOST_METADATA_BYTES, "keep the large fields elsewhere")
    return records


def check_parquet_path(path: object) -> Path:
    """Parquet bytes under a spreadsheet's name would mislead, and might replace a source."""
    if (target := check_path(path)).suffix.lower() in (".csv", ".tsv", ".txt", ".json", ".jsonl"):
        raise InputError(f"vecsel writes parquet, not {target.suffix}; name a .parquet file")
    return target
