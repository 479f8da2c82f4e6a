"""Checks queries against an index's settings, and encodes those that are text."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vecsel.binding import ModelBinding
from vecsel.checks import check_text
from vecsel.errors import InputError, InputTypeError
from vecsel.limits import MOST_HITS, past_limit
from vecsel.search.modes import Queries
from vecsel.search.request import Request, check_vectors
from vecsel.store.snapshot import Settings


def read_queries(
    queries: Any, settings: Settings, request: Request, model: ModelBinding, *, many: bool
) -> Queries:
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
    vectors = model.for_reading(settings).encode_queries(texts)
    if request.mode == "dense" and not (known := vectors.any(axis=1)).all():
        what = f"query {known.argmin()}" if many else "the query"
        raise InputError(f'{what} has no word that the model knows; try mode="keyword"')
    return Queries(texts, check_vectors(vectors, settings, request, many=many))
