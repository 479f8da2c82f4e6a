"""Checks queries against an index's settings, and encodes those that are text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vecsel.binding import ModelBinding
from vecsel.checks import check_id, check_text
from vecsel.errors import InputError, InputTypeError
from vecsel.limits import MOST_HITS, past_limit
from vecsel.search.modes import Queries
from vecsel.search.request import Request, check_vectors
from vecsel.store.snapshot import Settings


def read_queries(
    queries: Any,
    settings: Settings,
    request: Request,
    model: ModelBinding,
    given: Any = None,
    *,
    many: bool,
) -> Queries:
    """`given` has the caller's own vectors for texts, which then need no model."""
    usual = type(queries) is np.ndarray and given is None and request.mode is None
    if usual and not many and request.k <= MOST_HITS:  # nothing below would object
        vectors = check_vectors(queries, settings, request, many=False)
        return tuple.__new__(Queries, (None, vectors, None))
    if many and not (hasattr(queries, "shape") and np.asarray(queries).dtype.kind not in "OUT"):
        if isinstance(queries, str) or not isinstance(queries, Iterable):
            raise InputTypeError(
                "search_many() takes a list of texts or vectors; for one use search()"
            )
        queries = list(queries)
        if not queries:
            return Queries(None, np.empty((0, settings.dimension or 0), np.float32))
    if (len(queries) if many and getattr(queries, "ndim", 1) > 0 else 1) * request.k > MOST_HITS:
        raise past_limit("this search", "hits", MOST_HITS, "lower k, or send fewer queries a call")
    texts = queries if many else [queries]
    if not isinstance(texts, list) or not isinstance(texts[0], str):
        if given is not None:
            raise InputError("got a vector beside a query that is not text; pass only one of them")
        if request.mode in ("keyword", "hybrid"):
            raise InputError(
                f"got mode={request.mode!r} and a query that is not text; "
                'pass text, or use mode="dense"'
            )
        return Queries(None, check_vectors(queries, settings, request, many=many))
    for number, text in enumerate(texts):
        check_text(text, f"query {number}" if many else "the query")
    if request.mode == "keyword" or settings.dimension is None:  # neither needs a model
        return Queries(texts, np.empty((len(texts), 0), np.float32))
    if given is not None:
        if len(vectors := check_vectors(given, settings, request, many=many)) != len(texts):
            raise InputError(f"got {len(vectors)} vectors for {len(texts)} queries")
        return Queries(texts, vectors)
    vectors = model.for_reading(settings).encode_queries(texts)
    if request.mode == "dense" and not (known := vectors.any(axis=1)).all():
        what = f"query {known.argmin()}" if many else "the query"
        raise InputError(f'{what} has no word that the model knows; try mode="keyword"')
    return Queries(texts, check_vectors(vectors, settings, request, many=many))


def listed(values: Any) -> list[Any]:
    several = isinstance(values, Iterable) and not isinstance(values, str | bytes)
    return list(values) if several else [values]


def read_scopes(document: Any, count: int) -> str | list[str] | None:
    """Return the id of the one document to search, an id for each query, or None for all."""
    if document is None:
        return None
    if (ids := listed(document)) and ids[0] is document:
        return check_id(document)
    if len(ids) != count:
        raise InputError(
            f"got a list of {len(ids)} for document= and {count} queries; "
            "give one id for all of them, or a list with one for each"
        )
    return list(map(check_id, ids))
