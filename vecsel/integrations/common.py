"""What the adapters share: opening an index, and the names and texts of their records."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecsel.errors import InputError
from vecsel.index import Index
from vecsel.records import Document, Hit

Place = Index | str | os.PathLike[str] | None


def open_index(index: Place, model: str | None, language: str | None) -> Index:
    if not isinstance(index, Index):
        return Index(index, model=model, language=language)
    if model is not None or language is not None:
        raise InputError("got an open Index and a model or a language; give those to the Index")
    return index


def record_model(index: Index) -> None:
    """Tie a new index to its model, although the vectors that it is given come through `encode`."""
    if index._store.snapshot().settings.dimension is None and not index._store.readonly:
        index._write(index._model.for_writing)


def to_encode(index: Index, id: str, text: str | None, metadata: Mapping[str, Any]) -> Document:
    """Return a document for the index's own model. A blank one, which loaders make, is kept too."""
    if text and not text.isspace():
        return Document(id, text, metadata=metadata)
    return Document(id, text, vectors=np.zeros_like(index.encode(["."])), metadata=metadata)


def as_record(index: Index, hit: Hit) -> tuple[str, dict[str, Any]]:
    """Return a hit's id and metadata. A part of a document gets an id of its own, and its place."""
    if hit.passage == 0 and index.count_passages(hit.document_id) <= 1:
        return hit.document_id, hit.metadata
    place = {"document_id": hit.document_id, "start": hit.start, "end": hit.end}
    return f"{hit.document_id}#{hit.passage}", place | hit.metadata
