"""Checks of the texts and labels that callers pass in."""

import math
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from vecsel.checks import check_text
from vecsel.errors import InputError, InputTypeError
from vecsel.records import Label

MOST_CHARACTERS = 2_000_000
MOST_CLASSES = 1000


def _column(values: Any, what: str) -> list[Any]:
    shape: tuple[int, ...] = getattr(values, "shape", (0,))
    if len(shape) == 2 and shape[1] == 1:
        values = np.asarray(values)[:, 0]
    elif len(shape) != 1:
        raise InputError(f"got {what} of shape {shape}, expected one column")
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InputTypeError(
            f"got a {type(values).__name__} as the {what}, expected a list of them"
        )
    return list(values.to_pylist() if hasattr(values, "to_pylist") else values)


def is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    nan = isinstance(value, float | np.floating) and math.isnan(value)
    return value is None or nan or type(value).__name__ == "NAType"


def check_document(text: Any, what: str) -> str:
    """Return a text, or "" for a missing one."""
    if is_missing(text):
        return ""
    if isinstance(text, str) and len(text) > MOST_CHARACTERS:
        raise InputError(
            f"{what} has {len(text):,} characters, but the limit is {MOST_CHARACTERS:,}; split it"
        )
    return str(check_text(text, what))


def check_documents(texts: Any) -> list[str]:
    return [check_document(text, f"text {row}") for row, text in enumerate(_column(texts, "texts"))]


def check_label(label: Any, what: str) -> Label:
    if is_missing(label):
        raise InputError(f"{what} is missing; leave out the texts that have no label")
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, str):
        return str.__str__(check_text(label, what))
    if isinstance(label, float) and label.is_integer():  # as pandas holds integers beside nulls
        label = int(label)
    if isinstance(label, int) and abs(label) < 2**63:
        return label
    raise InputTypeError(f"{what} is {label!r}, expected one string or whole number")


def check_alike(labels: list[Label]) -> None:
    kinds = {isinstance(label, str): label for label in labels}
    if len(kinds) > 1:
        raise InputTypeError(
            f"got the labels {kinds[True]!r} and {kinds[False]!r}; use strings or numbers, not both"
        )


def check_labels(labels: Any, count: int) -> list[Label]:
    checked = [
        check_label(label, f"label {row}") for row, label in enumerate(_column(labels, "labels"))
    ]
    if len(checked) != count:
        raise InputError(f"got {len(checked)} labels for {count} texts")
    check_alike(checked)
    return checked


def check_class_count(count: int) -> None:
    if count < 2:
        raise InputError(f"a classifier needs texts of 2 or more classes, but got {count}")
    if count > MOST_CLASSES:
        raise InputError(
            f"got {count:,} classes, but the limit is {MOST_CLASSES:,}; check that the labels "
            "are not ids, or search an Index"
        )
