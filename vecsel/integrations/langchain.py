"""A LangChain vector store. Its retriever is `as_retriever()`."""

import asyncio
import contextlib
import uuid
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from vecsel import records
from vecsel.checks import check_choice
from vecsel.errors import InputError, UnknownDocumentError
from vecsel.integrations.common import (
    Place,
    as_record,
    check_embedder,
    open_index,
    record_model,
    search_options,
    to_encode,
)
from vecsel.queries import listed
from vecsel.records import SPLITS, Floats, Hit, Split, Where
from vecsel.text.encoder import unit_rows
from vecsel.text.split import split_text

Metadatas = list[dict[str, Any]] | None
Ids = Sequence[str | None] | None


def _records(count: int, metadatas: Metadatas, ids: Ids) -> list[tuple[str, dict[str, Any]]]:
    for name, given in (("metadatas", metadatas), ("ids", ids)):
        if given is not None and len(given) != count:
            raise InputError(f"got {len(given)} {name} for {count} texts")
    named = (id or str(uuid.uuid4()) for id in ids or [None] * count)
    return list(zip(named, metadatas or [{}] * count, strict=True))


def _options(options: dict[str, Any]) -> dict[str, Any]:
    if "score_threshold" in options:
        raise InputError('a score_threshold needs search_type="similarity_score_threshold"')
    options.pop("fetch_k", None)  # other stores need it because they filter after the search
    return search_options(options)


class VecselVectorStore(VectorStore):
    """`index` is an `Index`, its folder, or None for one in memory.

    Without `embedding`, the index's own model encodes. With a `split`, a hit is a sentence or a
    paragraph. Searches take `filter`, and the options of `Index.search`.
    """

    def __init__(
        self,
        embedding: Embeddings | None = None,
        *,
        index: Place = None,
        model: str | None = None,
        language: str | None = None,
        split: Split = "none",
    ) -> None:
        check_choice("split", split, SPLITS)
        if embedding is not None and not isinstance(embedding, Embeddings):
            raise InputError(f"got embedding={embedding!r}; pass an index or a folder as index=")
        self.index = open_index(index, model, language)
        self._embedding = embedding
        self._split = split
        if embedding is not None:
            check_embedder(self.index, embedding.embed_documents)

    @property
    def embeddings(self) -> Embeddings | None:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings | None = None,
        metadatas: Metadatas = None,
        *,
        ids: Ids = None,
        **options: Any,
    ) -> Self:
        store = cls(embedding, **options)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    @classmethod
    def from_documents(
        cls, documents: list[Document], embedding: Embeddings | None = None, **options: Any
    ) -> Self:
        store: Self = super().from_documents(documents, embedding, **options)
        return store

    def _add(self, documents: list[records.Document]) -> list[str]:
        self.index.add({one.id: one for one in documents}.values(), split=self._split)
        return [str(one.id) for one in documents]

    def _embedded(self, documents: list[records.Document], embedding: Embeddings) -> None:
        language = self.index.info()["language"] if self._split != "none" else ""
        passages = []
        for document in documents:
            text = document.text or ""
            spans = split_text(text, self._split, language) or [(0, len(text))]
            document.passages = own = [text[start:end] for start, end in spans]
            passages.append(own)
        flat = [passage for own in passages for passage in own]
        vectors = iter(embedding.embed_documents(flat) if flat else [])
        for document, own in zip(documents, passages, strict=True):
            document.vectors = [next(vectors) for _ in own]

    def add_texts(
        self, texts: Iterable[str], metadatas: Metadatas = None, *, ids: Ids = None, **unused: Any
    ) -> list[str]:
        """A known id replaces its text. LangChain's indexing API passes a `batch_size`."""
        texts = listed(texts)
        rows = zip(_records(len(texts), metadatas, ids), texts, strict=True)
        if self._embedding is None:
            record_model(self.index)
            return self._add([to_encode(self.index, id, text, data) for (id, data), text in rows])
        documents = [records.Document(id, text, metadata=data) for (id, data), text in rows]
        self._embedded(documents, self._embedding)
        return self._add(documents)

    def add_embeddings(
        self,
        text_embeddings: Iterable[tuple[str, Any]],
        metadatas: Metadatas = None,
        ids: Ids = None,
    ) -> list[str]:
        """Store texts, unsplit, with the vectors that you have."""
        pairs = list(text_embeddings)
        rows = zip(_records(len(pairs), metadatas, ids), pairs, strict=True)
        return self._add(
            [
                records.Document(id, text, vectors=vector, metadata=data)
                for (id, data), (text, vector) in rows
            ]
        )

    def delete(self, ids: list[str] | None = None, *, filter: Where | None = None) -> bool:
        """Delete by ids, by a filter, or by both at once. An unknown id is ignored."""
        if ids is None and not filter:
            raise InputError("got no ids and no filter; to delete all, pass list(store.index)")
        for id in ids or ():
            if "#" in id and id not in self.index and id.rpartition("#")[0] in self.index:
                raise InputError(f"{id!r} is one passage; only whole documents can be deleted")
        if filter:
            matching = self.index.ids(filter)
            ids = matching if ids is None else list(set(ids).intersection(matching))
        self.index.delete(ids or [], missing_ok=True)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        documents = []
        for id in ids:
            with contextlib.suppress(UnknownDocumentError):
                found = self.index.get(id)
                documents.append(Document(found.text or "", id=id, metadata=found.metadata))
        return documents

    def _document(self, hit: Hit) -> Document:
        id, metadata = as_record(self.index, hit)
        return Document(hit.text or "", id=id, metadata=metadata)

    def _vector(self, query: str) -> Floats:
        if self._embedding is None:
            return self.index.encode([query])
        return np.array([self._embedding.embed_query(query)], np.float32)

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Where | None = None, **options: Any
    ) -> list[tuple[Document, float]]:
        """The scores are those of `Index.search`: higher is better."""
        embeds = self._embedding is not None and options.get("mode") != "keyword"
        vector = self._vector(query) if embeds else None
        hits = self.index.search(query, k, where=filter, vector=vector, **_options(options))
        return [(self._document(hit), hit.score) for hit in hits]

    def similarity_search(
        self, query: str, k: int = 4, filter: Where | None = None, **options: Any
    ) -> list[Document]:
        return [
            found for found, _ in self.similarity_search_with_score(query, k, filter, **options)
        ]

    def similarity_search_by_vector(
        self, embedding: list[float], k: int = 4, filter: Where | None = None, **options: Any
    ) -> list[Document]:
        return list(
            map(self._document, self.index.search(embedding, k, where=filter, **_options(options)))
        )

    def _with_vectors(
        self, query: str | None, vector: Any, k: int, filter: Where | None = None, **options: Any
    ) -> tuple[list[Hit], Floats]:
        queries, vectors = (vector, None) if query is None else ([query], vector)
        results = self.index.search_many(
            queries, k, where=filter, vectors=vectors, **_options(options)
        )
        return results[0], results.vectors(0)

    def _similarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        """Relevance is the cosine, from 0 to 1, since a threshold needs a scale that stays put."""
        hits, vectors = self._with_vectors(query, vector := self._vector(query), k, **options)
        if not hits:
            return []
        cosines = (unit_rows(vectors) @ unit_rows(vector)[0]).clip(0, 1)
        return list(zip(map(self._document, hits), cosines.tolist(), strict=True))

    async def _asimilarity_search_with_relevance_scores(
        self, query: str, k: int = 4, **options: Any
    ) -> list[tuple[Document, float]]:
        search = self._similarity_search_with_relevance_scores
        return await asyncio.to_thread(search, query, k, **options)

    def _diverse(
        self, query: str | None, vector: Floats, k: int, fetch_k: int, share: float, **options: Any
    ) -> list[Document]:
        hits, vectors = self._with_vectors(query, vector, fetch_k, **options)
        picks = maximal_marginal_relevance(vector, vectors, share, k)
        return [self._document(hits[pick]) for pick in picks]

    def max_marginal_relevance_search(
        self, query: str, k: int = 4, fetch_k: int = 20, lambda_mult: float = 0.5, **options: Any
    ) -> list[Document]:
        return self._diverse(query, self._vector(query), k, fetch_k, lambda_mult, **options)

    def max_marginal_relevance_search_by_vector(
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        **options: Any,
    ) -> list[Document]:
        vector = np.array([embedding], np.float32)
        return self._diverse(None, vector, k, fetch_k, lambda_mult, **options)
