"""`ShardedIndex`: sends each query to the shards' actors, and merges what they find."""

import functools
import operator
import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import ray

from vecsel.answers.evidence import Evidence
from vecsel.binding import ModelBinding
from vecsel.checks import check_whole
from vecsel.errors import InputError, UnknownDocumentError, VecselError
from vecsel.ingest.tables import Ingest
from vecsel.integrations.ray import building
from vecsel.integrations.ray.cluster import ensure_ray, ray_errors
from vecsel.integrations.ray.layout import Manifest, Place, shard_of
from vecsel.integrations.ray.serving import HIT_FIELDS, Shard
from vecsel.progress import run_with_clock
from vecsel.records import Floats, Hit, IngestCounts, Integers, Split
from vecsel.search.modes import Queries
from vecsel.search.request import Request
from vecsel.search.text_query import TermCounts
from vecsel.searchable import Scopes, Searchable
from vecsel.sources.finding import remote_sources
from vecsel.store.snapshot import Snapshot
from vecsel.text.names import model_name
from vecsel.weights import Moments

_MOST_SHARDS = 10_000
_SCORE = HIT_FIELDS.index("score")


class _Fetched:
    """The hits that the shards have sent, numbered as rows."""

    def __init__(self, fields: list[tuple[Any, ...]]) -> None:
        self._fields = fields

    def check(self) -> None:
        pass  # nothing is mapped

    def hits(self, rows: Integers, scores: list[float]) -> list[Hit]:
        return [Hit(*self._fields[row]) for row in rows.tolist() if row >= 0]

    def vectors(self, rows: Integers) -> Floats:
        raise InputError("the results of shards carry no vectors")


class _Actors:
    def __init__(self, root: Place, device: str, timeout: float, resources: dict[str, Any]) -> None:
        manifest = Manifest.read(root)
        ensure_ray()
        # With no retries, a query fails at once while an actor is down.
        options = {"max_restarts": -1, "max_task_retries": 0, "num_cpus": 0} | resources
        self.count, actor = len(manifest.checksums), ray.remote(Shard).options(**options)
        self.actors = {
            number: actor.remote(manifest.shard(root, number), checksum, device)
            for number, checksum in enumerate(manifest.checksums)
            if checksum is not None
        }
        self._timeout: float | None = None
        try:
            every = dict.fromkeys(self.actors, ())
            found = run_with_clock("opening the shards", lambda: self._call("describe", every))
        except BaseException:
            self.stop()
            raise
        settings, moments, documents = zip(*found, strict=True)
        if len(dimensions := {one.dimension for one in settings}) > 1:
            raise InputError(f"the shards' vectors have {sorted(dimensions)} values; build again")
        self.snapshot = Snapshot(settings[0], moments=functools.reduce(Moments.__add__, moments))
        self.documents, self._timeout = sum(documents), timeout

    def stop(self) -> None:
        for actor in self.actors.values() if ray.is_initialized() else ():
            ray.kill(actor)

    def _call(self, name: str, calls: dict[int, tuple[Any, ...]]) -> list[Any]:
        futures = {shard: self.actors[shard].call.remote(name, *calls[shard]) for shard in calls}
        results = []
        for shard, future in futures.items():
            with ray_errors(f"shard {shard} did not answer", "it restarts by itself, so try again"):
                results.append(ray.get(future, timeout=self._timeout))
            if isinstance(results[-1], VecselError):
                raise results[-1]
        return results

    def _owner(self, id: str) -> int:
        if (shard := shard_of(id, self.count)) not in self.actors:
            raise UnknownDocumentError(id)
        return shard

    def _everywhere(self, name: str, *arguments: Any) -> list[Any]:
        return self._call(name, dict.fromkeys(self.actors, (self.snapshot.moments, *arguments)))

    def _counted(self, queries: Queries, request: Request) -> Queries:
        """Add the keyword statistics of all shards, which takes a round of its own."""
        if queries.texts is None or request.mode == "dense" or len(self.actors) == 1:
            return queries
        by_text = zip(*self._everywhere("count_terms", queries.texts), strict=True)
        return queries._replace(counts=list(map(TermCounts.total, by_text)))

    def _in_documents(self, queries: Queries, request: Request, ids: list[str]) -> list[Any]:
        places: dict[int, list[int]] = {}
        for place, id in enumerate(ids):
            places.setdefault(self._owner(id), []).append(place)
        calls = {
            shard: (
                self.snapshot.moments,
                Queries(queries.texts and [queries.texts[at] for at in own], queries.vectors[own]),
                request,
                [ids[at] for at in own],
            )
            for shard, own in places.items()
        }
        found: dict[int, Any] = {}
        for own, lists in zip(places.values(), self._call("find", calls), strict=True):
            found.update(zip(own, lists, strict=True))
        return [found[place] for place in range(len(ids))]

    def find(
        self, queries: Queries, request: Request, scopes: Scopes
    ) -> tuple[_Fetched, Floats, Integers]:
        if scopes is None:
            found = self._everywhere("find", self._counted(queries, request), request, None)
            best_first = functools.partial(sorted, key=operator.itemgetter(_SCORE), reverse=True)
            lists = [
                best_first(hit for hits in own for hit in hits)[: request.k]
                for own in zip(*found, strict=True)
            ]
        else:
            ids = scopes if isinstance(scopes, list) else [scopes] * len(queries.vectors)
            lists = self._in_documents(queries, request, ids)
        fields = [hit for hits in lists for hit in hits]
        sizes = np.array(list(map(len, lists)), int)
        filled = np.arange(sizes.max(initial=0)) < sizes[:, None]
        scores, rows = np.full(filled.shape, -np.inf, np.float32), np.full(filled.shape, -1)
        scores[filled], rows[filled] = [hit[_SCORE] for hit in fields], np.arange(len(fields))
        return _Fetched(fields), scores, rows

    def gather(self, question: Queries, request: Request, id: str | None) -> Evidence:
        if id is None:
            found = self._everywhere("gather", self._counted(question, request), request, None)
        else:
            call = self.snapshot.moments, question, request, id
            found = self._call("gather", {self._owner(id): call})
        hits = [hit for evidence in found for hit in evidence.hits]
        best = sorted(range(len(hits)), key=lambda place: -hits[place].score)[: request.k]
        figures = np.concatenate([evidence.figures for evidence in found])
        return Evidence([hits[place] for place in best], figures[best])

    def context(self, hit: Hit) -> str | None:
        call = {self._owner(hit.document_id): (self.snapshot.moments, hit)}
        context: str | None = self._call("context", call)[0]
        return context


class ShardedIndex(Searchable):
    """Published shards, each served by a Ray actor, behind the searches of `Index`.

    `path` is a folder or a URI, or a path on `filesystem`. Queries are encoded and reranked in
    this process. `timeout` is the seconds that a shard may take, and `resources` are Ray's options
    for each actor, such as `num_gpus`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: Any = None,
        model: str | None = None,
        device: str = "auto",
        timeout: float = 300.0,
        resources: dict[str, Any] | None = None,
    ) -> None:
        self._model = ModelBinding(model, device, None)
        self._actors: _Actors | None = _Actors(
            Place.of(path, filesystem), device, timeout, resources or {}
        )
        try:
            self._model.adopt(self._actors.snapshot.settings)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def build(
        source: Any,
        path: str | os.PathLike[str],
        *,
        shards: int,
        id: str,
        text: str | None = "text",
        vector: str | None = None,
        metadata: Sequence[str] | None = None,
        split: Split | None = None,
        encoding: str | None = None,
        model: str | None = None,
        language: str | None = None,
        device: str = "auto",
        filesystem: Any = None,
        source_filesystem: Any = None,
        resources: dict[str, Any] | None = None,
    ) -> IngestCounts:
        """Do as `Index.ingest`, into new shards that then replace any at `path`, all at once."""
        if id is None:
            raise InputError("got id=None, but shards are chosen by id; name a column")
        shards, root = check_whole("shards", shards, 1, _MOST_SHARDS), Place.of(path, filesystem)
        if source_filesystem is not None or (isinstance(source, str) and "://" in source):
            place = Place.of(source, source_filesystem)
            source = functools.partial(remote_sources, place.files, place.path)
        ingest = Ingest(
            source, id=id, text=text, vector=vector, metadata=metadata, encoding=encoding
        )
        ensure_ray()
        options = {
            "split": split,
            "model": model_name(model),
            "language": language,
            "device": device,
        }
        done = building.build(root, ingest.readers, shards, resources or {}, **options)
        names = ("documents", "passages", "resumed", "skipped")
        return ingest.counts(**{name: sum(getattr(one, name) for one in done) for name in names})

    def _view(self) -> _Actors:
        if self._actors is None:
            raise InputError("these shards are closed; open them again with ShardedIndex(path)")
        return self._actors

    def close(self) -> None:
        """Stop the actors."""
        actors, self._actors = self._actors, None
        if actors is not None:
            actors.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __len__(self) -> int:
        """Count documents."""
        return self._view().documents

    def weights(self) -> Floats:
        """Return the global weights, which all shards share."""
        return self._view().snapshot.global_weights.copy()
