"""One text query against one snapshot: its BM25 statistics, and keyword or hybrid ranking."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vecsel.records import Floats, Integers, Mask
from vecsel.search import routes
from vecsel.search.bm25 import (
    K1,
    B,
    Terms,
    Window,
    find_terms,
    new_window,
    offer_matches,
    score_terms,
)
from vecsel.search.estimates import error_allowance, query_room
from vecsel.search.exact import WHOLE, Job, Table, new_job, offer_scores, score_rows
from vecsel.search.fusion import FULL_LENGTH, KEYWORD_WEIGHT, Blend, fuse_rows, offer_fused
from vecsel.search.inverting import Postings, hash_terms
from vecsel.search.request import Request
from vecsel.search.scope import Scope
from vecsel.search.searcher import LISTED_K, Searcher, sort_all
from vecsel.simd.lanes import LANES
from vecsel.store.snapshot import Location
from vecsel.text.terms import analyzer_for

_NO_VECTOR = np.empty((1, 0), np.float32)


class TermCounts(NamedTuple):
    """What BM25 needs to know of all passages, for one query. Those of several indexes add up."""

    frequencies: Integers  # the passages that have each of the query's distinct terms
    passages: int
    length: int  # the terms in all of them

    @classmethod
    def total(cls, counts: Sequence["TermCounts"]) -> "TermCounts":
        frequencies, passages, lengths = zip(*counts, strict=True)
        return cls(np.sum(frequencies, axis=0), sum(passages), sum(lengths))


def find_postings(
    searcher: Searcher, location: Location | None, text: str
) -> tuple[Counter[str], dict[int, Integers], TermCounts]:
    """Return a query's terms, their postings in each part, and their counts."""
    snapshot, routers = searcher.snapshot, searcher.routers
    terms = Counter(analyzer_for(snapshot.settings.language).query_terms(text))
    hashes, frequencies = hash_terms(list(terms)), np.zeros(len(terms), np.int64)
    spans: dict[int, Integers] = {}
    passages = length = 0
    for place in range(len(routers)) if location is None else [location.part]:
        part, lexicon = snapshot.parts[place], routers[place].lexicon
        postings, spans[place] = lexicon.postings(), np.empty((len(hashes), 2), np.int64)
        if location is None:
            start, stop = 0, part.segment.rows
            live = WHOLE if part.live_rows is None else part.live_rows
            passages, length = passages + part.passages, length + lexicon.live_length(part)
        else:
            start, stop, live = location.start, location.stop, WHOLE
            passages, length = stop - start, int(postings.lengths[start:stop].sum())
        find_terms(postings, hashes, start, stop, live, spans[place], frequencies)
    return terms, spans, TermCounts(frequencies, passages, length)


class TextQuery:
    """`vector` is (1, d), or None to rank by keywords alone. `counts` stand in for the index's."""

    def __init__(
        self,
        searcher: Searcher,
        request: Request,
        location: Location | None,
        text: str,
        vector: Floats | None,
        counts: TermCounts | None,
    ) -> None:
        self._searcher, self._request, self._location = searcher, request, location
        self._vector = _NO_VECTOR if vector is None else vector
        self._weights, self._variance = searcher.weighing(request.weighting, location)
        terms, spans, own_counts = find_postings(searcher, location, text)
        frequencies, passages, length = counts or own_counts
        # Beside a dense score, which cannot grow so, a repeated word must not count again.
        repeats = terms.values() if vector is None else [1] * len(terms)
        weights = [
            count * math.log(1 + (passages - frequency + 0.5) / (frequency + 0.5))
            for count, frequency in zip(repeats, frequencies.tolist(), strict=True)
        ]
        self.total_weight = sum(weights)  # of all terms, also those that no passage has
        order = sorted(frequencies.nonzero()[0].tolist(), key=weights.__getitem__, reverse=True)
        ordered = np.array([weights[term] for term in order], np.float32)
        mean_length = length / passages if length else 1.0
        self._terms = {
            place: Terms(found.take(order, axis=0), ordered, K1 * B / mean_length)
            for place, found in spans.items()
        }
        self.blend = None
        if vector is not None:
            self.blend = Blend(
                *searcher.dense_scale(vector[0], self._weights),
                KEYWORD_WEIGHT / math.log(max(passages, 1) + 1) ** 0.75,
                min(float(FULL_LENGTH), mean_length),
            )

    def _job(self, k: int, *, distinct: bool) -> Job:
        return new_job(self._vector, self._weights, self._variance, k, distinct=distinct)

    def score(self, place: int, rows: Integers) -> Floats:
        """Return the ranking, the dense and the BM25 scores of a part's rows, which ascend."""
        router, scores = self._searcher.routers[place], np.empty((3, len(rows)), np.float32)
        postings = router.lexicon.postings()
        score_terms(postings, self._terms[place], rows, scores[2])
        if self.blend is None:
            scores[0] = np.where(scores[2] > 0, scores[2], -np.inf)
        else:
            score_rows(router.table, self._job(0, distinct=False), 0, rows, scores[1])
            fuse_rows(self.blend, postings.lengths, rows, scores)
        return scores

    def best(self) -> tuple[Floats, Integers]:
        """Return the (1, k) best scores and their rows. A place with no hit has the row -1."""
        searcher, request, location = self._searcher, self._request, self._location
        if location is None:
            job, scoped = searcher.start(self._vector, request, self._weights, self._variance)
            if job.scores.size <= LISTED_K:
                for place, scope in scoped:
                    self._search(job, place, scope)
                return job.scores, job.rows
            listed = [(place, scope.rows) for place, scope in scoped]
        else:
            scopes = searcher.routers[location.part].scopes
            rows = scopes.within(location.start, location.stop, request.where)
            job = self._job(min(1 if request.distinct else request.k, len(rows)), distinct=False)
            listed = [(location.part, rows)]
        if job.scores.size > LISTED_K:
            sort_all(searcher, job, listed, lambda _, place, rows: self.score(place, rows)[0])
        elif job.scores.size:
            self._offer(job, *listed[0])
        return job.scores, job.rows

    def _offer(self, job: Job, place: int, rows: Integers) -> None:
        table, base = self._searcher.routers[place].table, self._searcher.row_map.bases[place]
        offer_scores(table, job, base, rows, self.score(place, rows)[0])

    def _sweep(
        self, terms: Terms, job: Job, place: int, scope: Scope
    ) -> tuple[Table, Postings, Terms, Job, int, Mask, Window]:
        """Return the arguments with which both sweeping kernels start."""
        router, base = self._searcher.routers[place], self._searcher.row_map.bases[place]
        return router.table, router.lexicon.postings(), terms, job, base, scope.mask, new_window()

    @staticmethod
    def match(queries: "list[TextQuery]", job: Job, place: int, scope: Scope) -> None:
        """Rank a part by keywords alone, for the job's queries in one call of the kernel."""
        spans, weights, slopes = zip(*[query._terms[place] for query in queries], strict=True)
        terms = Terms(np.concatenate(spans), np.concatenate(weights), slopes[0])
        sizes = np.array(list(map(len, weights)))
        offer_matches(*queries[0]._sweep(terms, job, place, scope), sizes)

    def _search(self, job: Job, place: int, scope: Scope) -> None:
        if self.blend is None:
            self.match([self], job, place, scope)
            return
        # The best rows by meaning are scored in full. Any other has a lower dense score than they
        # have, so it can only get in by its terms, and the postings lead to those that might.
        router, recall = self._searcher.routers[place], self._request.recall
        depth = job.scores.size * (4 if job.distinct else 2)
        while recall < 1 and scope.count > max(routes.EXACT_ROWS, depth) and depth <= LISTED_K:
            nearest = self._job(depth, distinct=False)
            router.search(nearest, 0, scope, recall)
            trial = job._replace(scores=job.scores.copy(), rows=job.rows.copy())
            self._offer(trial, place, np.sort(nearest.rows[nearest.rows >= 0]).astype(np.int32))
            own, codes = router.coded(trial)
            ceiling = nearest.scores.item(-1)
            room = query_room(codes, 1)[0], np.empty(LANES, np.float32)
            terms = self._terms[place]._replace(spans=self._terms[place].spans.copy())
            sweeping, errors = self._sweep(terms, own, place, scope), error_allowance(recall)
            if offer_fused(*sweeping, self.blend, ceiling, codes, *room, errors):
                job.scores[:], job.rows[:] = trial.scores, trial.rows
                return
            depth *= 4
        self._offer(job, place, scope.rows)
