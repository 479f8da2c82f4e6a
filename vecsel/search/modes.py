"""Sends queries the way that their mode and their scope call for."""

import threading
from typing import NamedTuple

import numpy as np

from vecsel.records import Floats, Integers
from vecsel.search.request import Request
from vecsel.search.searcher import LISTED_K, Searcher
from vecsel.search.text_query import TermCounts, TextQuery
from vecsel.store.lock import letting_go
from vecsel.store.snapshot import Location
from vecsel.threads import in_chunks


class Queries(NamedTuple):
    """Checked queries: vectors, or texts with their vectors if the mode needs them."""

    texts: list[str] | None
    vectors: Floats  # (queries, d); d is 0 for keyword search
    counts: list[TermCounts] | None = None  # each text's, where the index is one of several shards


def text_query(
    searcher: Searcher, queries: Queries, number: int, request: Request, location: Location | None
) -> TextQuery:
    assert queries.texts is not None
    vector = None if request.mode == "keyword" else queries.vectors[number : number + 1]
    counts = queries.counts[number] if queries.counts else None
    return TextQuery(searcher, request, location, queries.texts[number], vector, counts)


def _one(
    searcher: Searcher, queries: Queries, number: int, request: Request, location: Location | None
) -> tuple[Floats, Integers]:
    if queries.texts is None or request.mode == "dense":
        return searcher.dense(queries.vectors[number : number + 1], request, location)
    return text_query(searcher, queries, number, request, location).best()


def find(
    searcher: Searcher, queries: Queries, request: Request, scopes: Location | list[Location] | None
) -> tuple[Floats, Integers]:
    """Return each query's best scores and their rows, in one document, in one a query, or in all.

    A place with no hit has the row -1.
    """
    if scopes is None or isinstance(scopes, Location):
        if queries.texts is None or request.mode == "dense":
            return searcher.dense(queries.vectors, request, scopes)
        if len(queries.vectors) == 1:
            return _one(searcher, queries, 0, request, scopes)
    if scopes is None and request.mode == "keyword" and request.k <= LISTED_K:
        return _by_keywords(searcher, queries, request)
    return _each(searcher, queries, request, scopes)


def _by_keywords(searcher: Searcher, queries: Queries, request: Request) -> tuple[Floats, Integers]:
    job, scoped = searcher.start(queries.vectors, request, *searcher.weighing("none", None))
    numbers, turn = range(len(queries.vectors)), threading.RLock()

    def run(part: slice) -> None:
        # Two threads in this Python would take longer than one, passing its lock to and fro.
        with letting_go(turn), turn:
            some = [text_query(searcher, queries, at, request, None) for at in numbers[part]]
        for place, scope in scoped:
            TextQuery.match(some, job.pick(part), place, scope)

    in_chunks(len(numbers), run)
    return job.scores, job.rows


def _each(
    searcher: Searcher, queries: Queries, request: Request, scopes: Location | list[Location] | None
) -> tuple[Floats, Integers]:
    count = len(queries.vectors)
    found: dict[int, tuple[Floats, Integers]] = {}

    def run(part: slice) -> None:
        for number in range(count)[part]:
            if number not in found:
                location = scopes[number] if isinstance(scopes, list) else scopes
                found[number] = _one(searcher, queries, number, request, location)

    if scopes is None:
        run(slice(1))  # this loads what all of them need, before several threads each do so
        in_chunks(count, run)
    else:  # a document's rows take less time than the Python around them, so threads gain nothing
        run(slice(None))
    width = max((rows.size for _, rows in found.values()), default=0)
    scores, rows = np.full((count, width), -np.inf, np.float32), np.full((count, width), -1)
    for number, (best, places) in found.items():
        scores[number, : best.size], rows[number, : best.size] = best[0], places[0]
    return scores, rows
