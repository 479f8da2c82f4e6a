"""Searches one snapshot: resolves the weights, then passes the queries through each segment."""

import numpy as np

from vecsel.records import Floats, Integers
from vecsel.search.exact import NOT_LOCAL, Job, new_job, score_rows, search_exactly
from vecsel.search.request import Request
from vecsel.search.results import RowMap
from vecsel.search.routes import Router
from vecsel.search.threads import in_chunks
from vecsel.store.files import Files
from vecsel.store.snapshot import Location, Snapshot

LISTED_K = 1024  # the kernels keep a sorted list; for a larger k, sorting all scores is faster

_Rows = list[tuple[Router, int, Integers]]  # a segment, the number of its first row, rows in scope


def _sort_all(job: Job, scoped: _Rows) -> None:
    numbers = np.concatenate([base + rows.astype(np.int64) for _, base, rows in scoped])
    documents = np.concatenate(
        [base + router.table.document_of[rows].astype(np.int64) for router, base, rows in scoped]
    )
    scores = np.empty(len(numbers), np.float32)
    for query in range(len(job.queries)):
        done = 0
        for router, _, rows in scoped:
            score_rows(router.table, job, query, rows, scores[done : (done := done + len(rows))])
        best = np.argsort(-scores, kind="stable")
        if job.distinct:
            best = best[np.sort(np.unique(documents[best], return_index=True)[1])]
        best = best[: job.scores.shape[1]]
        job.scores[query, : len(best)], job.rows[query, : len(best)] = scores[best], numbers[best]


class Searcher:
    def __init__(self, snapshot: Snapshot, files: Files, previous: "Searcher | None") -> None:
        """`previous` hands on the codes and graphs of the segments that remain."""
        known = {router.segment.name: router for router in previous.routers} if previous else {}
        self.snapshot = snapshot
        self.routers: list[Router] = [
            known.get(part.segment.name) or Router(part.segment, files) for part in snapshot.parts
        ]
        self.row_map = RowMap([part.segment for part in snapshot.parts])
        self._ones = np.ones(len(snapshot.moments.mean), np.float32)
        self._variance = snapshot.moments.variance if snapshot.moments.spread.any() else NOT_LOCAL

    def _weights(self, weighting: str | Floats) -> Floats:
        if not isinstance(weighting, str):
            return weighting
        return self._ones if weighting == "none" else self.snapshot.global_weights

    def in_document(
        self, queries: Floats, request: Request, location: Location
    ) -> tuple[Floats, Integers]:
        """Return the scores and the rows of each query's best passages in one document."""
        router, base = self.routers[location.part], self.row_map.bases[location.part]
        rows = router.scopes.within(location.start, location.stop, request.where)
        if isinstance(request.weighting, str) and request.weighting == "local":
            weights = self.snapshot.document_weights(location)
        else:
            weights = self._weights(request.weighting)
        k = min(1 if request.distinct else request.k, len(rows))
        job = new_job(queries, weights, NOT_LOCAL, k, distinct=False)
        if k > LISTED_K:
            _sort_all(job, [(router, base, rows)])
        elif k:
            search_exactly(router.table, job, base, rows)
        return job.scores, job.rows

    def in_documents(
        self, queries: Floats, request: Request, locations: list[Location]
    ) -> tuple[Floats, Integers]:
        """The same, with a document for each query."""
        k = min(
            request.k, max((location.stop - location.start for location in locations), default=0)
        )
        job = new_job(queries, self._ones, NOT_LOCAL, k, distinct=False)
        for query, location in enumerate(locations):
            scores, rows = self.in_document(queries[query : query + 1], request, location)
            job.scores[query, : rows.size], job.rows[query, : rows.size] = scores[0], rows[0]
        return job.scores, job.rows

    def everywhere(self, queries: Floats, request: Request) -> tuple[Floats, Integers]:
        """The same, across documents. A place with no hit has the row -1."""
        scoped, count = [], 0
        for router, base, part in zip(
            self.routers, self.row_map.bases, self.snapshot.parts, strict=False
        ):
            scope = router.scopes.get(part, request.where)
            if scope.count:
                scoped.append((router, base, scope))
                count += scope.count
        k, weighting = min(request.k, count), request.weighting
        variance = (
            self._variance if isinstance(weighting, str) and weighting == "local" else NOT_LOCAL
        )
        job = new_job(queries, self._weights(weighting), variance, k, distinct=request.distinct)

        def run(job: Job) -> None:
            if k > LISTED_K:
                _sort_all(job, [(router, base, scope.rows) for router, base, scope in scoped])
            else:
                for router, base, scope in scoped:
                    router.search(job, base, scope, request.recall)

        if len(queries) == 1:
            run(job)
        else:
            for router, _, scope in scoped:
                router.prepare(job, scope, request.recall)
            in_chunks(len(queries), lambda part: run(job.pick(part)))
        return job.scores, job.rows
