"""Searches one snapshot: resolves the weights, then passes the queries through each segment."""

from collections.abc import Callable

import numpy as np

from vecsel.records import Doubles, Floats, Integers
from vecsel.search.codes import weighted_rows
from vecsel.search.exact import NOT_LOCAL, Job, new_job, score_rows, search_exactly
from vecsel.search.filters import Filter
from vecsel.search.request import Request
from vecsel.search.results import RowMap
from vecsel.search.routes import Router
from vecsel.search.scope import Scope
from vecsel.store.files import Files
from vecsel.store.snapshot import Location, Snapshot
from vecsel.threads import in_chunks

LISTED_K = 1024  # the kernels keep a sorted list; for a larger k, sorting all scores is faster

Listed = list[tuple[int, Integers]]  # a part's place in the snapshot, and some of its rows


def sort_all(
    searcher: "Searcher", job: Job, listed: Listed, score: Callable[[int, int, Integers], Floats]
) -> None:
    """Fill a job from `score(query, place, rows)`, where -inf stands for no hit."""
    bases, routers = searcher.row_map.bases, searcher.routers
    numbers = np.concatenate([bases[place] + rows.astype(np.int64) for place, rows in listed])
    documents = np.concatenate(
        [np.int64(bases[place]) + routers[place].table.document_of[rows] for place, rows in listed]
    )
    for query in range(len(job.queries)):
        scores = np.concatenate([score(query, place, rows) for place, rows in listed])
        best = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)]
        if job.distinct:
            best = best[np.sort(np.unique(documents[best], return_index=True)[1])]
        best = best[: job.scores.shape[1]]
        job.scores[query, : len(best)], job.rows[query, : len(best)] = scores[best], numbers[best]


class Searcher:
    def __init__(
        self, snapshot: Snapshot, files: Files, device: str, previous: "Searcher | None" = None
    ) -> None:
        """`previous` hands on the codes, graphs and postings of the segments that remain."""
        known = {router.segment.name: router for router in previous.routers} if previous else {}
        self.snapshot = snapshot
        self.routers: list[Router] = [
            known.get(part.segment.name)
            or Router(part.segment, files, snapshot.settings.language, device)
            for part in snapshot.parts
        ]
        self.row_map = RowMap([part.segment for part in snapshot.parts])
        self._ones = np.ones(len(snapshot.moments.mean), np.float32)
        self._variance = snapshot.moments.variance if snapshot.moments.spread.any() else NOT_LOCAL

    def weighing(
        self, weighting: str | Floats, location: Location | None
    ) -> tuple[Floats, Doubles]:
        """Return a job's weights and variance."""
        if not isinstance(weighting, str):
            return weighting, NOT_LOCAL
        if weighting == "none" or not self.routers:
            return self._ones, NOT_LOCAL
        if weighting == "local" and location is not None:
            return self.snapshot.document_weights(location), NOT_LOCAL
        return self.snapshot.global_weights, self._variance if weighting == "local" else NOT_LOCAL

    def dense_scale(self, query: Floats, weights: Floats) -> tuple[float, float]:
        """Return the offset and the gain that make dense scores alike for all models and weights.

        The mean passage then scores 0, and a typical one scores about 1 against itself.
        """
        spread = float(weights @ self._variance) if len(self._variance) else 0.0
        if not spread:
            return 0.0, 1.0
        return float((query * weights) @ self.snapshot.moments.mean), 1 / spread

    def scopes(self, where: Filter | None) -> list[tuple[int, Scope]]:
        """Return the place and the scope of each part that has rows in scope."""
        return [
            (place, scope)
            for place, part in enumerate(self.snapshot.parts)
            if (scope := self.routers[place].scopes.get(part, where)).count
        ]

    def start(
        self, queries: Floats, request: Request, weights: Floats, variance: Doubles
    ) -> tuple[Job, list[tuple[int, Scope]]]:
        """Return a job for all documents, with k at most the rows in scope, and their scopes."""
        scoped = self.scopes(request.where)
        k = min(request.k, sum([scope.count for _, scope in scoped]))
        return new_job(queries, weights, variance, k, distinct=request.distinct), scoped

    def ids(self, where: Filter | None) -> list[str]:
        ids: list[bytes] = []
        for place, scope in self.scopes(where):
            segment = self.routers[place].segment
            ids += segment.ids(np.unique(segment.document_of[scope.rows]))
        return list(map(bytes.decode, ids))

    def passage_ids(self, where: Filter | None) -> list[tuple[str, int]]:
        pairs: list[tuple[str, int]] = []
        for place, scope in self.scopes(where):
            segment = self.routers[place].segment
            documents = segment.document_of[scope.rows]
            numbers = (scope.rows - segment.first_rows[documents]).tolist()
            pairs += zip(map(bytes.decode, segment.ids(documents)), numbers, strict=True)
        return pairs

    def weighted(self, rows: Integers, weighting: str, location: Location | None) -> Floats:
        """Return the vectors of rows, counted through all parts, each times its weights."""
        vectors = np.empty((len(rows), len(self._ones)), np.float32)
        for place, picks, own in self.row_map.by_segment(rows):
            table = self.routers[place].table
            vectors[picks] = weighted_rows(table, *self.weighing(weighting, location), own)
        return vectors

    def _sort_all(self, job: Job, listed: Listed) -> None:
        def score(query: int, place: int, rows: Integers) -> Floats:
            scores = np.empty(len(rows), np.float32)
            score_rows(self.routers[place].table, job, query, rows, scores)
            return scores

        sort_all(self, job, listed, score)

    def dense(
        self, queries: Floats, request: Request, location: Location | None
    ) -> tuple[Floats, Integers]:
        """Return the scores and the rows of each query's best passages; -1 where it has no hit."""
        weights, variance = self.weighing(request.weighting, location)
        if location is None:
            return self._everywhere(queries, request, weights, variance)
        router = self.routers[location.part]
        rows = router.scopes.within(location.start, location.stop, request.where)
        k = min(1 if request.distinct else request.k, len(rows))
        job = new_job(queries, weights, variance, k, distinct=False)
        if k > LISTED_K:
            self._sort_all(job, [(location.part, rows)])
        elif k:
            search_exactly(router.table, job, self.row_map.bases[location.part], rows)
        return job.scores, job.rows

    def _everywhere(
        self, queries: Floats, request: Request, weights: Floats, variance: Doubles
    ) -> tuple[Floats, Integers]:
        job, scoped = self.start(queries, request, weights, variance)
        if job.scores.shape[1] > LISTED_K:
            in_chunks(len(queries), lambda part: self._sort_scopes(job.pick(part), scoped))
            return job.scores, job.rows

        # A GPU takes the whole batch at once, and the cores share what is left.
        left = []
        for place, scope in scoped if len(queries) else ():
            router, base = self.routers[place], self.row_map.bases[place]
            if router.resident is not None and router.search_on_gpu(job, base, scope):
                continue
            if len(queries) == 1:
                router.search(job, base, scope, request.recall)
            else:
                router.prepare(job, scope, request.recall)
                left.append((router, base, scope))

        def run(part: slice) -> None:
            some = job.pick(part)
            for router, base, scope in left:
                router.search(some, base, scope, request.recall)

        if left:
            in_chunks(len(queries), run)
        return job.scores, job.rows

    def _sort_scopes(self, job: Job, scoped: list[tuple[int, Scope]]) -> None:
        listed = []
        for place, scope in scoped:
            lists = self.routers[place].shortlists(job, scope) or []
            known = [rows[rows >= 0] for _, rows in lists if rows is not None]
            whole = not lists or len(known) < len(lists)
            listed.append((place, scope.rows if whole else np.unique(np.concatenate(known))))
        self._sort_all(job, listed)
