"""One shard, searched with the statistics of all. It runs in a Ray actor, and imports no Ray."""

import contextlib
import copy
import dataclasses
import functools
import operator
from pathlib import Path
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

from vecsel.answers.evidence import Evidence
from vecsel.errors import FormatError, VecselError
from vecsel.integrations.ray.layout import Place
from vecsel.records import Hit
from vecsel.search.modes import Queries
from vecsel.search.request import Request
from vecsel.search.results import Results
from vecsel.search.searcher import Searcher
from vecsel.search.text_query import TermCounts, find_postings
from vecsel.searchable import LocalView, Scopes
from vecsel.store.database import storage_errors
from vecsel.store.files import Files
from vecsel.store.snapshot import Settings, Snapshot
from vecsel.store.store import Store
from vecsel.weights import Moments

HIT_FIELDS = [field.name for field in dataclasses.fields(Hit)]
_FIELDS = operator.attrgetter(*HIT_FIELDS)  # tuples are pickled several times sooner than hits


def open_shard(folder: Path) -> tuple[Snapshot, int]:
    """Return a shard's snapshot, and a checksum of what it holds."""
    with contextlib.closing(Store(folder, Settings(), readonly=True)) as store:
        snapshot = store.snapshot()
    contents = [(part.segment.file.checksum, part.alive_checksum) for part in snapshot.parts]
    return snapshot, xxh3_64_intdigest(orjson.dumps(contents)) or 1


class Shard:
    """Holds nothing that a restart would lose: every search brings the moments of all shards."""

    def __init__(self, place: Place, checksum: int, device: str) -> None:
        self._place, self._checksum, self._device = place, checksum, device
        self._view: LocalView | None = None

    @functools.cached_property
    def _opened(self) -> tuple[Files, Snapshot]:
        with storage_errors(Path(self._place.path)):
            snapshot, checksum = open_shard(folder := self._place.on_this_machine())
        if checksum != self._checksum:
            raise FormatError(f"{self._place.path} has changed since it was built; build again")
        return Files(folder), snapshot

    def _under(self, moments: Moments) -> LocalView:
        if self._view is None:
            files, snapshot = self._opened
            whole = dataclasses.replace(snapshot, moments=copy.deepcopy(moments))
            self._view = LocalView(Searcher(whole, files, self._device))
        self._view.searcher.row_map.check()
        return self._view

    def call(self, name: str, *arguments: Any) -> Any:
        """Return a method's result, or our error, which Ray would otherwise log and wrap."""
        try:
            return getattr(self, name)(*arguments)
        except VecselError as error:
            return error

    def describe(self) -> tuple[Settings, Moments, int]:
        _, snapshot = self._opened
        return snapshot.settings, snapshot.moments, sum(part.documents for part in snapshot.parts)

    def count_terms(self, moments: Moments, texts: list[str]) -> list[TermCounts]:
        return [find_postings(self._under(moments).searcher, None, text)[2] for text in texts]

    def find(
        self, moments: Moments, queries: Queries, request: Request, scopes: Scopes
    ) -> list[list[tuple[Any, ...]]]:
        # Ray hands arrays over read-only, which would compile each kernel a second time.
        queries, request = queries._replace(vectors=queries.vectors.copy()), copy.deepcopy(request)
        results = Results(*self._under(moments).find(queries, request, scopes))
        return [list(map(_FIELDS, hits)) for hits in results]

    def gather(
        self, moments: Moments, question: Queries, request: Request, id: str | None
    ) -> Evidence:
        question = question._replace(vectors=question.vectors.copy())
        return self._under(moments).gather(question, request, id)

    def context(self, moments: Moments, hit: Hit) -> str | None:
        return self._under(moments).context(hit)
