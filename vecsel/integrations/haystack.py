"""A Haystack document store and its retriever.

Haystack builds its components from their annotations, and calls them by keyword.
"""

import contextlib
import datetime
from typing import Any, Self

import numpy as np
from haystack import Document, component, default_from_dict, default_to_dict
from haystack.document_stores.errors import DuplicateDocumentError
from haystack.document_stores.types import DuplicatePolicy, FilterPolicy
from haystack.document_stores.types.filter_policy import apply_filter_policy
from haystack.errors import FilterError

from vecsel import records
from vecsel.checks import check_choice
from vecsel.errors import InputError, InputTypeError, UnknownDocumentError, VecselError
from vecsel.integrations.common import Place, as_record, open_index, to_encode
from vecsel.records import SPLITS, Mode, Split, Where

Filters = dict[str, Any] | None

_OWN = "_haystack"  # in the metadata: the id, what made the vector, and the rarer fields
_RARE = ("blob", "sparse_embedding", "multivector_embedding")
_ORDERS = {">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_OPERATORS = _ORDERS | {"==": "$eq", "!=": "$ne", "in": "$in", "not in": "$nin"}
_NOTHING: Where = {"$or": []}


class BadFilterError(InputError, FilterError):
    """A filter that Haystack does not allow, or that vecsel cannot apply."""


class DuplicateError(VecselError, DuplicateDocumentError):
    """A document's id is known, and the policy is to fail."""


def _comparison(field: str, operator: str, value: Any) -> Where:
    if field in ("content", "embedding", "score", *_RARE):
        raise BadFilterError(f"cannot filter on {field!r}; use the id or a field of meta")
    if isinstance(value, list | tuple) != (operator.endswith("in")) or isinstance(value, tuple):
        raise BadFilterError(f"got {value!r} for {operator!r}; only 'in' and 'not in' take a list")
    if operator in _ORDERS and value is None:
        return _NOTHING
    if operator in _ORDERS and isinstance(value, str):
        try:
            datetime.datetime.fromisoformat(value)
        except ValueError:
            raise BadFilterError(f"got {value!r} for {operator!r}, expected an ISO date") from None
    name = f"{_OWN}.id" if field == "id" else field.removeprefix("meta.")
    return {name: {_OPERATORS[operator]: value}}


def _where(filters: dict[str, Any]) -> Where:
    try:
        if "field" in filters:
            return _comparison(filters["field"], filters["operator"], filters["value"])
        parts = list(map(_where, filters["conditions"]))
        joined: dict[str, Where] = {
            "AND": {"$and": parts},
            "OR": {"$or": parts},
            "NOT": {"$not": {"$and": parts}},
        }
        return joined[filters["operator"]]
    except KeyError as error:
        raise BadFilterError(f"{error} is missing or unknown in the filter {filters!r}") from None


def _document(id: str, text: str | None, metadata: dict[str, Any], **fields: Any) -> Document:
    own = metadata.pop(_OWN, {})
    if rare := {name: own[name] for name in _RARE if name in own}:
        fields |= {name: getattr(Document.from_dict(rare), name) for name in rare}
    return Document(id=id, content=text, meta=metadata, **fields)


class VecselDocumentStore:
    """`index` is an `Index`, its folder, or None for one in memory.

    A document with an embedding is stored with it. The index's model encodes the others, and with
    a `split` a hit is then a sentence or a paragraph.
    """

    def __init__(
        self,
        index: Place = None,
        *,
        model: str | None = None,
        language: str | None = None,
        split: Split = "none",
    ) -> None:
        check_choice("split", split, SPLITS)
        self.index, self._split = open_index(index, model, language), split
        self._options = {"model": model, "language": language, "split": split}

    def to_dict(self) -> dict[str, Any]:
        path = self.index.path and str(self.index.path)
        return dict(default_to_dict(self, index=path, **self._options))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        store: Self = default_from_dict(cls, data)
        return store

    def count_documents(self) -> int:
        return len(self.index)

    def _ids(self, filters: Filters) -> list[str]:
        return self.index.ids(_where(filters) if filters else None)

    def filter_documents(self, filters: Filters = None) -> list[Document]:
        """Return whole documents, oldest first, with the embeddings that they came with."""
        documents = []
        for id in self._ids(filters):
            with contextlib.suppress(UnknownDocumentError):  # it has just been deleted
                found = self.index.get(id)
                metadata = dict(found.metadata or {})
                given = metadata.get(_OWN, {}).get("vector") == "given"
                embedding = np.asarray(found.vectors)[0].tolist() if given else None
                documents.append(_document(id, found.text, metadata, embedding=embedding))
        return documents

    def _stored(self, document: Document, lacking: int | None) -> records.Document:
        """`lacking` is the dimension of an index that has no model."""
        kind = "given" if document.embedding is not None else "none" if lacking else "ours"
        own = {"id": document.id, "vector": kind}
        if rare := [name for name in _RARE if getattr(document, name) is not None]:
            fields = document.to_dict(flatten=False)
            own |= {name: fields[name] for name in rare}
        metadata = document.meta | {_OWN: own}
        if kind == "ours":
            return to_encode(self.index, document.id, document.content, metadata)
        vector = document.embedding if kind == "given" else np.zeros(lacking or 0)
        return records.Document(document.id, document.content, vectors=vector, metadata=metadata)

    def write_documents(
        self, documents: list[Document], policy: DuplicatePolicy = DuplicatePolicy.NONE
    ) -> int:
        """Write all or none. With no policy, a known id is an error."""
        if not isinstance(documents, list) or not all(
            isinstance(one, Document) for one in documents
        ):
            raise InputTypeError("write_documents() takes a list of Haystack's Documents")

        def new_documents() -> Any:  # read under the writer lock, so that the policy holds
            chosen: dict[str, Document] = {}
            for document in documents:
                if policy == DuplicatePolicy.OVERWRITE or not (
                    document.id in chosen or document.id in self.index
                ):
                    chosen[document.id] = document
                elif policy != DuplicatePolicy.SKIP:
                    raise DuplicateError(f"the id {document.id!r} is there already")
            sizes = (len(one.embedding) for one in documents if one.embedding is not None)
            info = self.index.info()
            lacking = None if info["model"] else info["dimension"] or next(sizes, None)
            yield from (self._stored(document, lacking) for document in chosen.values())

        return len(self.index.add(new_documents(), split=self._split))

    def delete_documents(self, document_ids: list[str]) -> None:
        self.index.delete(document_ids, missing_ok=True)

    def delete_all_documents(self) -> None:
        self.index.delete(self.index.ids(), missing_ok=True)

    def delete_by_filter(self, filters: dict[str, Any]) -> int:
        return self.index.delete(self.index.ids(_where(filters)), missing_ok=True)

    def update_by_filter(self, filters: dict[str, Any], meta: dict[str, Any]) -> int:
        """Lay `meta` over that of each matching document, and keep its passages and vectors."""

        def updated() -> Any:
            for found in map(self.index.get, self.index.ids(_where(filters))):
                found.metadata = {**(found.metadata or {}), **meta}
                extras = found.passage_metadata
                found.passage_metadata = extras and [{**extra, **meta} for extra in extras]
                yield found

        return len(self.index.add(updated()))


@component
class VecselRetriever:
    """Takes a `query`, a `query_embedding`, or both. The options are those of `Index.search`."""

    def __init__(
        self,
        document_store: VecselDocumentStore,
        *,
        filters: Filters = None,
        top_k: int = 10,
        mode: Mode | None = None,
        weighting: str | list[float] | None = None,
        distinct: bool = False,
        recall: float = 0.99,
        filter_policy: FilterPolicy | str = FilterPolicy.REPLACE,
    ) -> None:
        if not isinstance(document_store, VecselDocumentStore):
            raise InputTypeError("document_store must be a VecselDocumentStore")
        self.document_store, self.filters, self.top_k = document_store, filters, top_k
        self.mode, self.weighting, self.distinct, self.recall = mode, weighting, distinct, recall
        self.filter_policy = FilterPolicy.from_str(str(filter_policy))

    def to_dict(self) -> dict[str, Any]:
        names = ("document_store", "filters", "top_k", "mode", "weighting", "distinct", "recall")
        options = {name: getattr(self, name) for name in names}
        return dict(default_to_dict(self, **options, filter_policy=self.filter_policy.value))

    @component.output_types(documents=list[Document])
    def run(
        self,
        query: str | None = None,
        query_embedding: list[float] | None = None,
        filters: Filters = None,
        top_k: int | None = None,
        document: str | None = None,
    ) -> dict[str, list[Document]]:
        """`document` is the id of the one document to search."""
        if (asked := query_embedding if query is None else query) is None:
            raise InputError("got neither a query nor a query_embedding")
        filters = apply_filter_policy(self.filter_policy, self.filters, filters)
        where, index = _where(filters) if filters else {}, self.document_store.index
        if query is None or (query_embedding is not None and self.mode == "dense"):
            # A document that came without an embedding can only be found by its words.
            where = {"$and": [where, {f"{_OWN}.vector": {"$ne": "none"}}]}
        hits = index.search(
            asked,
            self.top_k if top_k is None else top_k,
            document=document,
            where=where,
            weighting=self.weighting,
            mode=self.mode,
            distinct=self.distinct,
            recall=self.recall,
            vector=None if query is None else query_embedding,
        )
        named = (as_record(index, hit) for hit in hits)
        found = [
            _document(id, hit.text, metadata, score=hit.score)
            for hit, (id, metadata) in zip(hits, named, strict=True)
        ]
        return {"documents": found}
