"""`Index`: checks arguments, and delegates to the store, the searcher and the encoder."""

import dataclasses
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self, get_args

import numpy as np
from numpy.typing import ArrayLike

from vecsel import upkeep
from vecsel.answers.evaluate import Evaluation, evaluate
from vecsel.answers.explain import Explanation, explain
from vecsel.binding import ModelBinding
from vecsel.checks import check_choice, check_id, check_parquet_path, check_path, check_text
from vecsel.errors import InputError, InputTypeError
from vecsel.ingest.assemble import Assembler
from vecsel.ingest.documents import document_entries, stored_document
from vecsel.progress import Progress
from vecsel.queries import listed, read_queries
from vecsel.records import (
    SPLITS,
    Document,
    Floats,
    Id,
    IngestCounts,
    Split,
    Weighting,
    Where,
)
from vecsel.search.filters import parse_filter
from vecsel.search.request import DEFAULT_RECALL, check_request
from vecsel.search.searcher import Searcher
from vecsel.searchable import LocalView, Searchable
from vecsel.store.catalogue import ensure_index
from vecsel.store.database import storage_errors
from vecsel.store.draft import Draft
from vecsel.store.snapshot import Settings
from vecsel.store.store import Store
from vecsel.text.reference import Task
from vecsel.to_faiss import flat_index

if TYPE_CHECKING:
    from vecsel.classify.encoder import NetVLADEncoder


class Index(Searchable):
    """Passages of documents, searched by a variance-weighted inner product.

    `path` is a folder, opened or created; without one the index lives in memory. `model` is a
    sentence-transformers name or folder, or a fitted `NetVLADEncoder`. It and `language` are
    stored, and need not be repeated. `device` is where to encode and search. Threads may share an
    index, and processes a folder.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        model: "str | os.PathLike[str] | NetVLADEncoder | None" = None,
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
        self.path = None if path is None else check_path(path)
        self._language = language
        self._model = ModelBinding(model, device, self.path)
        self._store = Store(
            self.path, Settings(language or "en", self._model.asked), readonly=readonly
        )
        self._last_view: LocalView | None = None
        try:
            stored = self._store.snapshot().settings
            adopted = self._adopt(stored)
            if not readonly:
                self._model.store()
            if adopted != stored and not readonly:
                self._write(self._enter)
        except BaseException:
            self.close()
            raise

    def _adopt(self, stored: Settings) -> Settings:
        """Return the settings with the language and the model asked for, or refuse them."""
        if self._language not in (None, stored.language):
            if stored.dimension is not None or self._store.readonly:
                raise InputError(
                    f"got language={self._language!r}, but this index is in {stored.language!r}"
                )
            stored = dataclasses.replace(stored, language=str(self._language))
        return self._model.adopt(stored)

    def _enter(self, draft: Draft) -> None:
        draft.settings = self._adopt(draft.settings)

    def close(self) -> None:
        """Wait for a write in progress, then let go of the files. Hits stay readable."""
        self._store.close()
        self._last_view = None
        self._model.unload()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process that is sent an index opens the folder for itself."""
        if self.path is None:
            raise InputTypeError("an index in memory cannot be sent to a worker; give it a path")
        options: dict[str, Any] = {"model": self._model.named, "device": self._model.device}
        return functools.partial(
            open_existing, self.path, readonly=self._store.readonly, **options
        ), ()

    def __repr__(self) -> str:
        return f"vecsel.Index({str(self.path)!r})" if self.path else "vecsel.Index()"

    def __len__(self) -> int:
        """Count documents."""
        return sum(part.documents for part in self._store.snapshot().parts)

    def __iter__(self) -> Iterator[str]:
        """Yield the ids of the documents that there are now, oldest first."""
        return self._store.snapshot().ids()

    def __contains__(self, id: object) -> bool:
        snapshot = self._store.snapshot()
        try:
            return snapshot.find(check_id(id)) is not None
        except InputError:
            return False

    def _current(self) -> Searcher:
        return self._view().searcher

    def _view(self) -> LocalView:
        snapshot, view = self._store.snapshot(), self._last_view
        if view is None or view.snapshot is not snapshot:
            previous = view.searcher if view else None
            searcher = Searcher(snapshot, self._store.files, self._model.device, previous)
            view = self._last_view = LocalView(searcher)
        return view

    def _write[T](self, change: Callable[[Draft], T]) -> T:
        """Commit a change, then merge and build whatever that has made due."""

        def work() -> T:
            with self._store.committing() as draft:
                result = change(draft)
            upkeep.maintain(self._store, self._current)
            draft.forget_saved_work()
            return result

        return self._store.write(work)

    def _assembler(self, draft: Draft, split: Split | None) -> Assembler:
        if split is None:
            split = "none" if draft.settings.whole_documents else "sentence"
        check_choice("split", split, SPLITS)
        return Assembler(lambda: self._model.for_writing(draft), draft, split)

    def add(
        self,
        documents: Document | str | Iterable[Document | str] | ArrayLike,
        *,
        split: Split | None = None,
    ) -> list[str]:
        """Store documents, all or none, durably, and return their ids. A known id is replaced.

        A string, or a row of an n × d array, becomes a document with a new id. Text is split into
        sentences by default, and kept whole for a `NetVLADEncoder`.
        """
        ids: dict[str, None] = {}
        total = len(documents) if isinstance(documents, list | tuple) else None

        def change(draft: Draft) -> None:
            assembler = self._assembler(draft, split)
            entries = document_entries(documents, assembler, ids)
            with Progress("adding", total, "documents") as bar:
                draft.append(assembler.batches(entries, bar.update))

        self._write(change)
        return list(ids)

    def ingest(
        self,
        source: Any,
        *,
        id: str | None = None,
        text: str | None = "text",
        vector: str | None = None,
        metadata: Sequence[str] | None = None,
        split: Split | None = None,
        encoding: str | None = None,
    ) -> IngestCounts:
        """Stream in files, a folder, a glob, an Arrow table or a data frame, all or none.

        The arguments name columns; `metadata=None` keeps every other one of a supported type.
        Rows that share an id form one document, in row order. With `vector`, a row is a passage.
        """
        from vecsel.ingest.tables import Ingest  # imports Arrow, which a search does not need

        ingest = Ingest(
            source, id=id, text=text, vector=vector, metadata=metadata, encoding=encoding
        )

        def change(draft: Draft) -> IngestCounts:
            for exported in ingest.exports:
                if draft.settings.dimension is None and self._language is None:
                    draft.settings = dataclasses.replace(draft.settings, language=exported.language)
                draft.settings = self._model.join_export(draft.settings, exported)
            return ingest.run(draft, self._assembler(draft, split))

        counts = self._write(change)
        rest = time.perf_counter() - ingest.started - counts.seconds
        return dataclasses.replace(counts, maintenance_seconds=rest)

    def delete(self, ids: Id | Iterable[Id], *, missing_ok: bool = False) -> int:
        """Delete documents, all or none, and return how many. An unknown id is an error, unless
        `missing_ok`.
        """
        wanted = dict.fromkeys(map(check_id, listed(ids)))
        return self._write(lambda draft: draft.delete(wanted, missing_ok=missing_ok))

    def optimize(self) -> None:
        """Merge all segments, rebuild graphs if need be, and purge deleted text from the files."""

        def work() -> None:
            self._store.purge()
            upkeep.build_caches(self._store, self._current(), for_cpus=True)

        self._store.write(work)

    def explain(
        self,
        query: str | ArrayLike,
        k: int = 5,
        *,
        document: Id | None = None,
        where: Where | None = None,
    ) -> Explanation:
        """Return the k best passages by dense score under each weighting, and what moved them."""
        searcher = self._current()
        snapshot = searcher.snapshot
        request = check_request(snapshot, k, where, None, "dense", False, DEFAULT_RECALL)
        location = None if document is None else snapshot.locate(check_id(document))
        texts, vector, _ = read_queries(query, snapshot.settings, request, self._model, many=False)
        return explain(searcher, request, location, texts[0] if texts else None, vector)

    def evaluate(
        self,
        questions: Any,
        *,
        text: str | None = None,
        answers: str | None = None,
        document: str | None = None,
        grades: str | None = None,
        match: str | None = None,
        encoding: str | None = None,
        ask: bool = True,
        reranker: str | os.PathLike[str] | None = "auto",
    ) -> Evaluation:
        """Measure each mode and weighting, and `ask`, on labelled questions.

        `questions` is a source as for `ingest`, or a list of dictionaries; the next four arguments
        name its columns. `match` says what an answer is: "document" for an id, "text" for words
        that the right passage holds, or else a metadata field. By default the answers decide.
        """
        from vecsel.answers.labels import Judge, read_questions  # imports Arrow

        searcher = self._current()
        settings = searcher.snapshot.settings
        names = {"text": text, "answers": answers, "document": document, "grades": grades}
        labelled, skipped = read_questions(questions, names, encoding)
        judge = Judge(searcher.snapshot, labelled, match)
        encoder = self._model.for_reading(settings)
        chosen = self._model.rerankers(reranker, settings.language) if ask else None
        methods = evaluate(searcher, labelled, judge, encoder, chosen, ask=ask)
        return Evaluation(len(labelled), skipped, judge.absent, judge.match, methods)

    def get(self, id: Id, *, unchecked: bool = False) -> Document:
        """Return a document with its text, passages, vectors and metadata.

        `unchecked` returns one from a damaged block as it now is, where otherwise this raises.
        """
        snapshot = self._store.snapshot()
        location = snapshot.locate(check_id(id))
        segment = snapshot.parts[location.part].segment
        return stored_document(segment.batch(np.array([location.document]), unchecked=unchecked))

    def ids(self, where: Where | None = None) -> list[str]:
        """Return the ids of the documents that have a matching passage, oldest first."""
        return self._current().ids(parse_filter(where))

    def passage_ids(self, where: Where | None = None) -> list[tuple[str, int]]:
        """Return the document id and the number of each matching passage."""
        return self._current().passage_ids(parse_filter(where))

    def count_passages(self, id: Id) -> int:
        """Count a document's passages. An unknown id has none."""
        location = self._store.snapshot().find(check_id(id))
        return 0 if location is None else location.stop - location.start

    def encode(self, texts: Iterable[str], *, kind: Task = "query") -> Floats:
        """Return the model's vector for each text, as a "query" or as a "passage"."""
        check_choice("kind", kind, get_args(Task))
        checked = [check_text(text, f"text {place}") for place, text in enumerate(listed(texts))]
        settings = self._store.snapshot().settings
        return self._model.encode(settings, checked, queries=kind == "query")

    def to_faiss(self, weighting: Weighting = None) -> tuple[Any, list[tuple[str, int]]]:
        """Return a flat FAISS index with the weights folded in, and its rows' `passage_ids`."""
        searcher = self._current()
        request = check_request(searcher.snapshot, 1, None, weighting, "dense", False, 1.0)
        return flat_index(searcher, request.weighting), searcher.passage_ids(None)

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

        target, snapshot = check_parquet_path(path), self._store.snapshot()
        if self.path is not None and target.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{target} is inside the index's own folder; export to another place")
        with storage_errors(target):
            write_parquet(snapshot, target)

    def verify(self) -> dict[str, Any]:
        """Read every stored byte, and raise FormatError, naming the damage, if one has changed.

        Damaged caches are rebuilt, unless the index is read-only. The result names them.
        """
        self._model.verify(self._store.snapshot().settings)
        return upkeep.verify(self._store)

    def info(self) -> dict[str, Any]:
        """Return sizes and settings."""
        return upkeep.describe(self._store, self._current())


def open_existing(path: str | os.PathLike[str], **options: Any) -> Index:
    """Open an index, also for writing, but never create one."""
    with storage_errors(folder := check_path(path)):
        ensure_index(folder, None)
    return Index(folder, **options)
