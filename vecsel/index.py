"""`Index`: checks arguments, and delegates to the store, the searcher and the encoder."""

import contextlib
import dataclasses
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from vecsel.checks import check_choice, check_id, check_text
from vecsel.errors import InputError, InputTypeError
from vecsel.ingest.assemble import Assembler
from vecsel.ingest.documents import document_entries, stored_document
from vecsel.progress import progress_bar
from vecsel.records import Document, Floats, Hit, Id, IngestCounts, Split, Weighting, Where
from vecsel.search.request import Request, check_request, check_vectors
from vecsel.search.results import Results
from vecsel.search.searcher import Searcher
from vecsel.store.catalogue import FORMAT_VERSION
from vecsel.store.database import storage_errors
from vecsel.store.draft import Draft
from vecsel.store.snapshot import Settings
from vecsel.store.store import Store
from vecsel.text.binding import ModelBinding, model_name

_SPLITS = get_args(Split)
_log = logging.getLogger("vecsel")


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputTypeError(f"got the path {path!r}, expected a non-empty string or a Path")
    return Path(path).expanduser().absolute()


def _listed(values: Any) -> list[Any]:
    return (
        list(values)
        if isinstance(values, Iterable) and not isinstance(values, str | bytes)
        else [values]
    )


class Index:
    """Passages of documents, searched by a variance-weighted inner product.

    `path` is a folder, opened or created; without one the index lives in memory. `model` is a
    sentence-transformers name or folder. It and `language` are stored, and need not be repeated.
    `device` is where text is encoded. Threads may share an index, and processes a folder.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        model: str | os.PathLike[str] | None = None,
        language: str | None = None,
        device: str = "auto",
        readonly: bool = False,
    ) -> None:
        if language is not None:
            if not isinstance(language, str) or not re.fullmatch(
                r"[a-zA-Z]{2,3}([-_]\w+)*", language
            ):
                raise InputError(f'got language={language!r}, expected a code such as "en" or "tr"')
            language = re.split("[-_]", language)[0].lower()
        self.path = None if path is None else _path(path)
        self._language = language
        self._model = ModelBinding(model_name(model), device)
        self._store = Store(
            self.path, Settings(language or "en", self._model.asked), readonly=readonly
        )
        self._searcher: Searcher | None = None
        try:
            stored = self._store.snapshot().settings
            if language not in (None, stored.language):
                raise InputError(
                    f"got language={language!r}, but this index is in {stored.language!r}"
                )
            if self._model.adopt(stored) != stored and not readonly:
                with self._writing() as draft:
                    draft.settings = self._model.adopt(draft.settings)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Wait for a write in progress, then let go of the files. Hits stay readable."""
        self._store.close()
        self._searcher = None
        self._model.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"vecsel.Index({str(self.path)!r})" if self.path else "vecsel.Index()"

    def __len__(self) -> int:
        """Count documents."""
        return sum(part.documents for part in self._store.snapshot().parts)

    def __contains__(self, id: object) -> bool:
        snapshot = self._store.snapshot()
        try:
            return snapshot.find(check_id(id)) is not None
        except InputError:
            return False

    def _current(self) -> Searcher:
        snapshot, searcher = self._store.snapshot(), self._searcher
        if searcher is None or searcher.snapshot is not snapshot:
            searcher = self._searcher = Searcher(snapshot, self._store.files, searcher)
        return searcher

    @contextlib.contextmanager
    def _writing(self) -> Iterator[Draft]:
        """Commit the draft, then merge and build whatever that has made due."""
        with self._store.writing():
            with self._store.committing() as draft:
                yield draft
            self._maintain()

    def _maintain(self) -> None:
        try:
            self._store.merge_due()
            self._build_graphs()
        except Exception as error:
            # The write has been committed, so it must not be reported as failed.
            _log.warning(
                "the write is stored, but searches may be slower until a later one: %s", error
            )

    def _build_graphs(self) -> None:
        searcher = self._current()
        for router in searcher.routers:
            if router.needs_graph:
                with storage_errors(self.path):
                    router.build_graph(searcher.snapshot.moments)

    def _assembler(self, draft: Draft, split: Split) -> Assembler:
        return Assembler(lambda: self._model.for_writing(draft), draft.settings.language, split)

    def add(
        self,
        documents: Document | str | Iterable[Document | str] | ArrayLike,
        *,
        split: Split = "sentence",
    ) -> list[str]:
        """Store documents, all or none, durably, and return their ids. A known id is replaced.

        A string, or a row of an n × d array, becomes a document with a new id.
        """
        check_choice("split", split, _SPLITS)
        ids: dict[str, None] = {}
        total = len(documents) if isinstance(documents, list | tuple) else None
        with self._writing() as draft, progress_bar("adding", total, "documents") as bar:
            assembler = self._assembler(draft, split)
            draft.append(assembler.batches(document_entries(documents, assembler, ids), bar.update))
        return list(ids)

    def ingest(
        self,
        source: Any,
        *,
        id: str | None = None,
        text: str | None = "text",
        vector: str | None = None,
        metadata: Sequence[str] | None = None,
        split: Split = "sentence",
    ) -> IngestCounts:
        """Stream in parquet files, a folder, a glob, an Arrow table or a data frame, all or none.

        The arguments name columns; `metadata=None` keeps every other one of a supported type.
        Rows that share an id form one document, in row order. With `vector`, a row is a passage.
        """
        from vecsel.ingest.tables import Ingest  # imports Arrow, which a search does not need

        check_choice("split", split, _SPLITS)
        started = time.perf_counter()
        with self._store.writing():
            ingest = Ingest(source, id=id, text=text, vector=vector, metadata=metadata)
            with (
                self._store.committing() as draft,
                progress_bar("ingesting", ingest.rows, "rows") as bar,
            ):
                for exported in ingest.exports:
                    if draft.settings.dimension is None and self._language is None:
                        draft.settings = dataclasses.replace(
                            draft.settings, language=exported.language
                        )
                    draft.settings = self._model.join_export(draft.settings, exported)
                assembler = self._assembler(draft, split)
                replaced = draft.append(
                    assembler.batches(ingest.entries(assembler, self.path, bar.update))
                )
            committed = time.perf_counter()
            self._maintain()
        return IngestCounts(
            rows=ingest.rows,
            documents=assembler.documents,
            passages=assembler.passages,
            replaced=replaced,
            skipped=ingest.skipped,
            skipped_columns=ingest.skipped_columns,
            seconds=committed - started,
            maintenance_seconds=time.perf_counter() - committed,
        )

    def delete(self, ids: Id | Iterable[Id]) -> int:
        """Delete documents, all or none, and return how many. An unknown id is an error."""
        wanted = dict.fromkeys(map(check_id, _listed(ids)))
        with self._writing() as draft:
            draft.delete(wanted)
        return len(wanted)

    def optimize(self) -> None:
        """Merge all segments, rebuild graphs if need be, and purge deleted text from the files."""
        with self._store.writing():
            self._store.purge()
            for router in self._current().routers:
                router.graph()  # loading is what finds a damaged one
            self._build_graphs()

    def _queries(self, queries: Any, searcher: Searcher, request: Request, *, many: bool) -> Floats:
        settings = searcher.snapshot.settings
        if many and not (hasattr(queries, "shape") and np.asarray(queries).dtype.kind not in "OUT"):
            if isinstance(queries, str) or not isinstance(queries, Iterable):
                raise InputTypeError(
                    "search_many() takes a list of texts or vectors; for one use search()"
                )
            queries = list(queries)
            if not queries:
                return np.empty((0, settings.dimension or 0), np.float32)
        texts = queries if many else [queries]
        if isinstance(texts, list) and isinstance(texts[0], str):
            for number, text in enumerate(texts):
                check_text(text, f"query {number}" if many else "the query")
            if settings.dimension is None:  # nothing was ever added, so no model is needed
                return np.empty((len(texts), 0), np.float32)
            queries = self._model.for_reading(settings).encode_queries(texts)
        return check_vectors(queries, settings, request, many=many)

    def search(
        self,
        query: str | ArrayLike,
        k: int = 10,
        *,
        document: Id | None = None,
        where: Where | None = None,
        weighting: Weighting = None,
        mode: Literal["dense"] | None = None,
        distinct: bool = False,
        recall: float = 0.99,
    ) -> list[Hit]:
        """Return the k best passages for a text or a vector; fewer only when fewer are in scope.

        `document` and `where` narrow the scope. `weighting` is "global", "local", "none" or d
        weights. `distinct` gives each document's best passage only. `recall` is the mean share of
        the true top k that must be found, and 1.0 is exact.
        """
        searcher = self._current()
        snapshot = searcher.snapshot
        request = check_request(snapshot, k, where, weighting, mode, distinct, recall)
        location = None if document is None else snapshot.locate(check_id(document))
        queries = self._queries(query, searcher, request, many=False)
        if location is None:
            scores, rows = searcher.everywhere(queries, request)
        else:
            scores, rows = searcher.in_document(queries, request, location)
        return searcher.row_map.hits(rows.tolist()[0], scores.tolist()[0])

    def search_many(
        self,
        queries: Iterable[str] | ArrayLike,
        k: int = 10,
        *,
        document: Id | Iterable[Id] | None = None,
        where: Where | None = None,
        weighting: Weighting = None,
        mode: Literal["dense"] | None = None,
        distinct: bool = False,
        recall: float = 0.99,
    ) -> Results:
        """Do as `search` for many queries, on all cores. `document` may be one id a query."""
        searcher = self._current()
        snapshot = searcher.snapshot
        request = check_request(snapshot, k, where, weighting, mode, distinct, recall)
        ids = [] if document is None else _listed(document)
        locations = [snapshot.locate(check_id(id)) for id in ids]
        vectors = self._queries(queries, searcher, request, many=True)
        if document is None:
            found = searcher.everywhere(vectors, request)
        elif ids and ids[0] is document:
            found = searcher.in_document(vectors, request, locations[0])
        elif len(ids) == len(vectors):
            found = searcher.in_documents(vectors, request, locations)
        else:
            raise InputError(
                f"got {len(ids)} documents for {len(vectors)} queries; give one id, or one a query"
            )
        return Results(searcher.row_map, *found)

    def get(self, id: Id) -> Document:
        """Return a document with its text, passages, vectors and metadata."""
        snapshot = self._store.snapshot()
        location = snapshot.locate(check_id(id))
        return stored_document(
            snapshot.parts[location.part].segment.batch(np.array([location.document]))
        )

    def weights(self, document: Id | None = None) -> Floats:
        """Return the global weights, or one document's own."""
        snapshot = self._store.snapshot()
        if document is not None:
            return snapshot.document_weights(snapshot.locate(check_id(document)))
        if snapshot.settings.dimension is None:
            raise InputError("this index is empty, so it has no weights yet; add documents first")
        return snapshot.global_weights.copy()

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write one parquet file, from which `ingest` makes an index with the same results."""
        from vecsel.ingest.export import write_parquet  # imports Arrow

        target, snapshot = _path(path), self._store.snapshot()
        if self.path is not None and target.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{target} is inside the index's own folder; export to another place")
        with storage_errors(target):
            write_parquet(snapshot, target)

    def info(self) -> dict[str, Any]:
        """Return sizes and settings."""
        searcher = self._current()
        parts, settings = searcher.snapshot.parts, searcher.snapshot.settings
        record = settings.model_record
        return {
            "path": self.path and str(self.path),
            "format_version": FORMAT_VERSION,
            "documents": sum(part.documents for part in parts),
            "passages": searcher.snapshot.moments.count,
            "deleted_passages": sum(part.segment.rows - part.passages for part in parts),
            "dimension": settings.dimension,
            "model": settings.model,
            "query_prompt": record and record.query_prompt,
            "passage_prompt": record and record.passage_prompt,
            "language": settings.language,
            "segments": len(parts),
            "graphs": sum(router.has_graph for router in searcher.routers),
            "disk_bytes": self._store.files.size(),
        }
