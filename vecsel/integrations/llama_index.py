"""A LlamaIndex vector store. A source document is a vecsel document, and its nodes the passages."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llama_index.core.bridge.pydantic import PrivateAttr
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.schema import BaseNode, NodeRelationship, RelatedNodeInfo, TextNode
from llama_index.core.vector_stores.types import (
    BasePydanticVectorStore,
    MetadataFilter,
    MetadataFilters,
    VectorStoreQuery,
    VectorStoreQueryResult,
)
from llama_index.core.vector_stores.utils import metadata_dict_to_node, node_to_metadata_dict

from vecsel.errors import InputError, UnknownDocumentError
from vecsel.index import Index
from vecsel.integrations.common import Place, open_index, record_model, search_options
from vecsel.records import Document, Where

_ID, _SOURCE, _CONTENT, _TYPE = "_node_id", "_source_id", "_node_content", "_node_type"
_MODES = {"default": "dense", "hybrid": "hybrid", "sparse": "keyword", "text_search": "keyword"}
_OPERATORS = {"==": "$eq", "!=": "$ne", ">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"} | {
    "in": "$in",
    "nin": "$nin",
    "any": "$in",
    "contains": "$eq",
}

Passage = tuple[str | None, Any, dict[str, Any]]  # text, vector and metadata


def _condition(one: MetadataFilter) -> Where:
    operator = one.operator.value
    if operator == "all" and isinstance(one.value, list):
        return {"$and": [{one.key: value} for value in one.value]}
    if operator == "is_empty":  # no number, no boolean and no string but the empty one
        present = [{one.key: test} for test in ({"$gte": -np.inf}, {"$gte": False}, {"$gt": ""})]
        return {"$not": {"$or": present}}
    if operator not in _OPERATORS:
        raise InputError(f"cannot filter by {operator!r}; to match words, use the hybrid mode")
    return {one.key: {_OPERATORS[operator]: one.value}}


def _where(filters: MetadataFilters | None) -> Where:
    if filters is None or not filters.filters:
        return {}
    parts = [
        _where(one) if isinstance(one, MetadataFilters) else _condition(one)
        for one in filters.filters
    ]
    joined: dict[str, Where] = {
        "and": {"$and": parts},
        "or": {"$or": parts},
        "not": {"$not": {"$or": parts}},
    }
    return joined[filters.condition.value if filters.condition else "and"]


def _scope(node_ids: list[str] | None, filters: MetadataFilters | None) -> Where:
    return (
        _where(filters)
        if node_ids is None
        else {"$and": [_where(filters), {_ID: {"$in": node_ids}}]}
    )


def _node(source: str, number: int, text: str | None, metadata: dict[str, Any]) -> BaseNode:
    if _CONTENT in metadata:
        return metadata_dict_to_node(metadata, text)
    # This passage came in through vecsel itself.
    relationships = {NodeRelationship.SOURCE: RelatedNodeInfo(node_id=source)}
    return TextNode(
        id_=f"{source}#{number}", text=text or "", metadata=metadata, relationships=relationships
    )


def _passage(node: BaseNode) -> Passage:
    stored = node_to_metadata_dict(node, remove_text=isinstance(node, TextNode))
    own = {_ID: node.node_id, _CONTENT: stored[_CONTENT], _TYPE: stored[_TYPE]}
    own[_SOURCE] = node.ref_doc_id or node.node_id
    return node.get_content(), node.get_embedding(), node.metadata | own


class VecselVectorStore(BasePydanticVectorStore):
    """`index` is an `Index`, its folder, or None for one in memory.

    A retriever's `vector_store_kwargs` are options of `Index.search`.
    """

    stores_text: bool = True
    _index: Index = PrivateAttr()

    def __init__(
        self, index: Place = None, *, model: str | None = None, language: str | None = None
    ) -> None:
        super().__init__()
        self._index = open_index(index, model, language)

    @classmethod
    def class_name(cls) -> str:
        return "VecselVectorStore"

    @property
    def client(self) -> Index:
        return self._index

    def _passages(self, id: str) -> list[Passage]:
        with contextlib.suppress(UnknownDocumentError):
            found = self._index.get(id)
            vectors = np.asarray(found.vectors)
            texts = found.passages or [None] * len(vectors)
            records = found.passage_metadata or [found.metadata or {}] * len(vectors)
            return list(zip(texts, vectors, map(dict, records), strict=True))
        return []

    def _rewrite(
        self, ids: Callable[[], list[str]], change: Callable[[str, list[Passage]], list[Passage]]
    ) -> None:
        """Change some documents' passages, reading them under the writer lock."""
        emptied = []

        def documents() -> Iterator[Document]:
            for id in ids():
                if not (passages := change(id, self._passages(id))):
                    emptied.append(id)
                    continue
                texts, vectors, records = zip(*passages, strict=True)
                yield Document(id, passages=texts, vectors=vectors, passage_metadata=records)

        self._index.add(documents())
        if emptied:
            self._index.delete(emptied, missing_ok=True)

    def add(self, nodes: Sequence[BaseNode], **unused: Any) -> list[str]:
        """Add nodes to their source documents. A known node id replaces that node."""
        new = {node.node_id: _passage(node) for node in nodes}
        by_source: dict[str, list[Passage]] = {}
        for passage in new.values():
            by_source.setdefault(passage[2][_SOURCE], []).append(passage)

        def change(id: str, passages: list[Passage]) -> list[Passage]:
            return [one for one in passages if one[2].get(_ID) not in new] + by_source.get(id, [])

        def ids() -> list[str]:
            return list(dict.fromkeys([*by_source, *self._index.ids(_scope(list(new), None))]))

        self._rewrite(ids, change)
        return [node.node_id for node in nodes]

    def delete(self, ref_doc_id: str, **unused: Any) -> None:
        self._index.delete(ref_doc_id, missing_ok=True)

    def _matching(self, where: Where) -> dict[str, set[int]]:
        """Return the numbers of the matching passages of each document."""
        found: dict[str, set[int]] = {}
        for id, number in self._index.passage_ids(where):
            found.setdefault(id, set()).add(number)
        return found

    def get_nodes(
        self, node_ids: list[str] | None = None, filters: MetadataFilters | None = None
    ) -> list[BaseNode]:
        return [
            _node(id, number, text, metadata)
            for id, numbers in self._matching(_scope(node_ids, filters)).items()
            for number, (text, _, metadata) in enumerate(self._passages(id))
            if number in numbers
        ]

    def delete_nodes(
        self,
        node_ids: list[str] | None = None,
        filters: MetadataFilters | None = None,
        **unused: Any,
    ) -> None:
        if not (where := _scope(node_ids, filters)):
            raise InputError("got no node ids and no filters; to delete all, call clear()")
        doomed: dict[str, set[int]] = {}

        def ids() -> list[str]:
            doomed.update(self._matching(where))
            return list(doomed)

        self._rewrite(
            ids,
            lambda id, passages: [
                one for number, one in enumerate(passages) if number not in doomed[id]
            ],
        )

    def clear(self) -> None:
        self._index.delete(self._index.ids(), missing_ok=True)

    def query(self, query: VectorStoreQuery, **options: Any) -> VectorStoreQueryResult:
        if (mode := _MODES.get(query.mode.value)) is None or query.alpha is not None:
            raise InputError(f"vecsel takes the query modes {', '.join(_MODES)}, and no alpha")
        # A VectorStoreIndex lists the nodes that it keeps itself, which are none of ours.
        index, where = self._index, _scope(query.node_ids or None, query.filters)
        if query.doc_ids is not None:
            if len(query.doc_ids) == 1 and query.doc_ids[0] in index:
                options["document"] = query.doc_ids[0]
            else:
                known = {id for id in query.doc_ids if id in index}
                if known - set(index.ids({_SOURCE: {"$in": query.doc_ids}})):
                    raise InputError(
                        "of documents that LlamaIndex did not add, search one at a time"
                    )
                where = {"$and": [where, {_SOURCE: {"$in": query.doc_ids}}]}
        mode = options.setdefault("mode", mode)
        by_vector = mode == "dense" and query.query_embedding is not None
        asked: Any = query.query_embedding if by_vector else query.query_str
        k = (mode == "hybrid" and query.hybrid_top_k) or query.similarity_top_k
        vector = None if by_vector else query.query_embedding
        hits = index.search(asked, k, where=where, vector=vector, **search_options(options))
        nodes = [_node(hit.document_id, hit.passage, hit.text, hit.metadata) for hit in hits]
        scores, ids = [hit.score for hit in hits], [node.node_id for node in nodes]
        return VectorStoreQueryResult(nodes, scores, ids)


class VecselEmbedding(BaseEmbedding):
    """vecsel's own encoder, with the model of an index or of its store."""

    _index: Index = PrivateAttr()

    def __init__(self, index: Index | VecselVectorStore) -> None:
        super().__init__(model_name="vecsel", embed_batch_size=2048)
        self._index = index if isinstance(index, Index) else index.client
        record_model(self._index)

    @classmethod
    def class_name(cls) -> str:
        return "VecselEmbedding"

    def _get_query_embedding(self, query: str) -> list[float]:
        return list(self._index.encode([query])[0].tolist())

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self._get_query_embedding(query)

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return list(self._index.encode(texts, kind="passage").tolist())

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]
