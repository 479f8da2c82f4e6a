"""The arguments of a search, checked."""

import numbers
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from vecsel.checks import LARGEST_VALUE, as_floats, check_choice, check_finite
from vecsel.errors import InputError, InputTypeError
from vecsel.jit import fixed_kernel
from vecsel.records import WEIGHTINGS, Floats, Mode
from vecsel.search.filters import Filter, parse_filter
from vecsel.store.draft import dimension_error
from vecsel.store.snapshot import Settings, Snapshot

_MODES = get_args(Mode)
DEFAULT_RECALL = 0.99
MIN_PASSAGES = 100  # fewer are too few to estimate a variance, so the default is no weights


@dataclass(slots=True)
class Request:
    k: int
    where: Filter | None
    weighting: str | Floats
    mode: str | None  # None is hybrid for a text and dense for a vector
    distinct: bool
    recall: float


def _own_weights(weighting: Any, dimension: int | None) -> Floats:
    weights = as_floats(weighting, "weighting").copy()
    if weights.ndim != 1 or len(weights) != (dimension or len(weights)):
        raise InputError(
            f"got weights of shape {weights.shape}, expected {dimension or 'd'} numbers, "
            'or "global", "local" or "none"'
        )
    check_finite(weights[None], lambda _: "the weighting")
    if (weights < 0).any():
        place = int(np.argmax(weights < 0))
        raise InputError(
            f"weight {place} is negative ({weights[place]:g}); weights must be 0 or more"
        )
    return weights


def check_request(
    snapshot: Snapshot, k: Any, where: Any, weighting: Any, mode: Any, distinct: Any, recall: Any
) -> Request:
    if type(k) is not int and (isinstance(k, bool) or not isinstance(k, numbers.Integral)):
        raise InputTypeError(f"got k={k!r}, expected a whole number")
    if k < 1:
        raise InputError(f"got k={k}, expected 1 or more")
    if (
        not (type(recall) is float or isinstance(recall, numbers.Real))
        or not 0 < float(recall) <= 1
    ):
        raise InputError(f"got recall={recall!r}, expected a number above 0 and at most 1")
    if mode is not None:
        check_choice("mode", mode, _MODES)
    elif snapshot.settings.whole_documents:  # the many words of such a query would drown its vector
        mode = "dense"
    if weighting is None:
        weighting = "global" if snapshot.moments.count >= MIN_PASSAGES else "none"
    elif isinstance(weighting, str):
        check_choice("weighting", weighting, WEIGHTINGS)
    else:
        weighting = _own_weights(weighting, snapshot.settings.dimension)
    k = min(int(k), snapshot.moments.count or 1)
    return Request(k, parse_filter(where), weighting, mode, bool(distinct), float(recall))


@fixed_kernel
def _count_wild(queries: Floats) -> int:
    """Count the values that `check_finite` refuses, far sooner than it does."""
    count = 0
    for query in range(len(queries)):
        for j in range(queries.shape[1]):
            count += not abs(queries[query, j]) <= np.float32(LARGEST_VALUE)
    return count


def check_vectors(values: Any, settings: Settings, request: Request, *, many: bool) -> Floats:
    """Return query vectors as a (queries, d) array of our own."""
    values = as_floats(values, "a query that is not text")
    queries: Floats = (values if many or values.ndim != 1 else values[None]).copy()
    if queries.ndim != 2 or (not many and len(queries) != 1):
        expected = (
            "(queries, d); for one query use search()"
            if many
            else "(d,); for several use search_many()"
        )
        raise InputError(f"got a query of shape {queries.shape}, expected {expected}")
    if settings.dimension is not None and queries.shape[1] != settings.dimension:
        raise dimension_error(queries.shape[1], settings)
    if _count_wild(queries):
        check_finite(queries, lambda row: f"query {row}" if many else "the query")
    if not isinstance(request.weighting, str) and len(request.weighting) == queries.shape[1]:
        weighted = queries * request.weighting
        check_finite(weighted, lambda row: f"query {row}, times the weights,")
    return queries
