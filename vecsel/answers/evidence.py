"""What an index knows of a question's best passages, before any reranker reads them."""

from typing import NamedTuple

import numpy as np

from vecsel.records import WEIGHTINGS, Doubles, Hit, Where
from vecsel.search.modes import Queries, text_query
from vecsel.search.request import DEFAULT_RECALL, Request, check_request
from vecsel.search.searcher import Searcher
from vecsel.store.snapshot import Location, Snapshot
from vecsel.text.split import paragraph_around

CANDIDATES = 10
_CONTEXT_BYTES = 20_000


class Evidence(NamedTuple):
    """Hits in the order of a hybrid search, and a row of figures for each."""

    hits: list[Hit]
    figures: Doubles  # dense score on the hybrid scale; coverage; dense score under each weighting


def ask_request(snapshot: Snapshot, where: Where | None) -> Request:
    return check_request(snapshot, CANDIDATES, where, None, "hybrid", False, DEFAULT_RECALL)


def gather(
    searcher: Searcher, request: Request, location: Location | None, question: Queries
) -> Evidence:
    query = text_query(searcher, question, 0, request, location)
    scores, rows = query.best()
    rows = rows[rows >= 0]
    hits, figures = searcher.row_map.hits(rows, scores[0].tolist()), np.zeros((5, len(rows)))
    if hits and query.blend is not None:
        for place, picks, own in searcher.row_map.by_segment(rows):
            _, dense, keyword = query.score(place, own)
            figures[0, picks] = (dense - query.blend.dense_offset) * query.blend.dense_gain
            figures[1, picks] = keyword / (query.total_weight or 1)
        if not searcher.snapshot.moments.spread.any():  # with one passage, there is no dense scale
            figures[0] = figures[1]
        figures[2:] = [
            searcher.weighted(rows, weighting, location) @ question.vectors[0]
            for weighting in WEIGHTINGS
        ]
    return Evidence(hits, figures.T)


def context_of(snapshot: Snapshot, hit: Hit) -> str | None:
    """Return a hit's paragraph."""
    location = snapshot.locate(hit.document_id)
    segment = snapshot.parts[location.part].segment
    before, after = segment.surroundings(location.start + hit.passage, _CONTEXT_BYTES)
    return hit.text and paragraph_around(before, hit.text, after)
