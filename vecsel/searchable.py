"""`search`, `search_many` and `ask`, which one index and a set of shards have in common."""

import abc
import os
from collections.abc import Iterable
from typing import Protocol

from numpy.typing import ArrayLike

from vecsel.answers.ask import Shortlist, answer
from vecsel.answers.evidence import Evidence, ask_request, context_of, gather
from vecsel.binding import ModelBinding
from vecsel.checks import check_id, check_text
from vecsel.queries import read_queries, read_scopes
from vecsel.records import Answer, Floats, Hit, Id, Integers, Mode, Weighting, Where
from vecsel.search.modes import Queries, find
from vecsel.search.request import DEFAULT_RECALL, Request, check_request
from vecsel.search.results import HitSource, Results
from vecsel.search.searcher import Searcher
from vecsel.store.snapshot import Location, Snapshot

Scopes = str | list[str] | None  # one document, one for each query, or all


class View(Protocol):
    """One state of what is searched. Of its snapshot, only the settings and moments are read."""

    snapshot: Snapshot

    def find(
        self, queries: Queries, request: Request, scopes: Scopes
    ) -> tuple[HitSource, Floats, Integers]: ...

    def gather(self, question: Queries, request: Request, id: str | None) -> Evidence: ...

    def context(self, hit: Hit) -> str | None: ...


class LocalView:
    def __init__(self, searcher: Searcher) -> None:
        self.searcher, self.snapshot = searcher, searcher.snapshot

    def find(
        self, queries: Queries, request: Request, scopes: Scopes
    ) -> tuple[HitSource, Floats, Integers]:
        located: Location | list[Location] | None
        if isinstance(scopes, str):
            located = self.snapshot.locate(scopes)
        else:
            located = None if scopes is None else list(map(self.snapshot.locate, scopes))
        scores, rows = find(self.searcher, queries, request, located)
        return self.searcher.row_map, scores, rows

    def gather(self, question: Queries, request: Request, id: str | None) -> Evidence:
        return gather(self.searcher, request, self.snapshot.locate(id) if id else None, question)

    def context(self, hit: Hit) -> str | None:
        return context_of(self.snapshot, hit)


class Searchable(abc.ABC):
    _model: ModelBinding

    @abc.abstractmethod
    def _view(self) -> View: ...

    def search(
        self,
        query: str | ArrayLike,
        k: int = 10,
        *,
        document: Id | None = None,
        where: Where | None = None,
        weighting: Weighting = None,
        mode: Mode | None = None,
        distinct: bool = False,
        recall: float = DEFAULT_RECALL,
        vector: ArrayLike | None = None,
    ) -> list[Hit]:
        """Return the k best passages for a text or a vector; fewer only when fewer are in scope.

        `document` and `where` narrow the scope. `weighting` is "global", "local", "none" or d
        weights. `mode` is "hybrid" for a text unless it is "dense" or "keyword", which returns only
        passages that match. `distinct` gives each document's best passage only. `recall` is the
        mean share of the true top k that must be found, and 1.0 is exact. `vector` is a text's
        own, from a model that you run yourself.
        """
        view = self._view()
        snapshot, id = view.snapshot, None if document is None else check_id(document)
        request = check_request(snapshot, k, where, weighting, mode, distinct, recall)
        queries = read_queries(query, snapshot.settings, request, self._model, vector, many=False)
        source, scores, rows = view.find(queries, request, id)
        return source.hits(rows[0], scores.tolist()[0])

    def search_many(
        self,
        queries: Iterable[str] | ArrayLike,
        k: int = 10,
        *,
        document: Id | Iterable[Id] | None = None,
        where: Where | None = None,
        weighting: Weighting = None,
        mode: Mode | None = None,
        distinct: bool = False,
        recall: float = DEFAULT_RECALL,
        vectors: ArrayLike | None = None,
    ) -> Results:
        """Do as `search` for many queries, on all cores. `document` may be one id a query."""
        view = self._view()
        settings = view.snapshot.settings
        request = check_request(view.snapshot, k, where, weighting, mode, distinct, recall)
        checked = read_queries(queries, settings, request, self._model, vectors, many=True)
        return Results(*view.find(checked, request, read_scopes(document, len(checked.vectors))))

    def ask(
        self,
        question: str,
        *,
        document: Id | None = None,
        where: Where | None = None,
        reranker: str | os.PathLike[str] | None = "auto",
        vector: ArrayLike | None = None,
    ) -> Answer | None:
        """Return the best passage for a question, with a confidence; None if the scope is empty.

        `reranker` is a cross-encoder's name or folder, None, or "auto" for the language's own.
        """
        view, id = self._view(), None if document is None else check_id(document)
        settings, request = view.snapshot.settings, ask_request(view.snapshot, where)
        check_text(question, "the question")
        checked = read_queries(question, settings, request, self._model, vector, many=False)
        if not (evidence := view.gather(checked, request, id)).hits:
            return None
        shortlist = Shortlist(question, settings.language, evidence)
        return answer(shortlist, self._model.rerankers(reranker, settings.language), view.context)
