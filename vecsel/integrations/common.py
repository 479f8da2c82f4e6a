"""What the adapters share: opening an index, and the names and texts of their records."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from vecsel.errors import InputError, InputTypeError, ModelError
from vecsel.index import Index
from vecsel.records import Document, Hit
from vecsel.text.encoder import unit_rows
from vecsel.text.reference import FINGERPRINT_TEXT, agree

Place = Index | str | os.PathLike[str] | None

_OPTIONS = ("document", "weighting", "mode", "distinct", "recall")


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


def search_options(options: dict[str, Any]) -> dict[str, Any]:
    """Check the options that a framework hands through to `Index.search`."""
    if unknown := sorted(options.keys() - _OPTIONS):
        raise InputTypeError(
            f"got the search option {unknown[0]!r}; besides the framework's own filter, vecsel "
            f"takes {', '.join(_OPTIONS)}"
        )
    return options


def check_embedder(index: Index, embed: Callable[[list[str]], Any]) -> None:
    """Refuse an embedder that is not the model with which the index has encoded text."""
    settings = index._store.snapshot().settings
    if (record := settings.model_record) is None:
        return
    given, stored = (
        np.array(rows, np.float32) for rows in (embed([FINGERPRINT_TEXT]), [record.fingerprint])
    )
    # Its prompts may differ a little, and it may or may not normalise.
    if not agree(unit_rows(given), unit_rows(stored), 0.85):
        raise ModelError(
            f"this index belongs to {settings.model!r}, and the embedding gives other vectors; "
            "leave it out, or build a new index"
        )
