"""What `add` takes, checked and turned into entries; and what `get` gives back."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from vecsel.checks import as_floats, check_finite, check_id, check_text, to_records
from vecsel.errors import CALLERS_OWN, InputError, InputTypeError
from vecsel.ingest.assemble import Assembler, Entry, join_passages
from vecsel.limits import MOST_PASSAGES, check_document_size, check_id_length
from vecsel.records import Document, Floats, Span
from vecsel.store.batch import Batch


def _matrix(values: Any, what: str) -> Floats:
    vectors = as_floats(values, what)
    if vectors.ndim not in (1, 2) or vectors.shape[-1] == 0:
        raise InputError(f"{what} have the shape {vectors.shape}, expected (n, d)")
    vectors = np.atleast_2d(vectors)
    check_finite(vectors, lambda row: f"row {row} of {what}")
    return vectors


def _record(metadata: object, what: str) -> bytes:
    if not isinstance(metadata, Mapping):
        raise InputTypeError(f"{what} is a {type(metadata).__name__}, expected a dictionary")
    return to_records([metadata], what)[0]


def _find_passages(text: str, passages: list[str | None], name: str) -> list[Span | None]:
    spans: list[Span | None] = []
    end = 0
    for number, passage in enumerate(passages):
        if passage is None:
            spans.append(None)
        elif (start := text.find(passage, end)) >= 0:
            spans.append((start, end := start + len(passage)))
        else:
            raise InputError(
                f"passage {number} of {name} is not in its text, after the passages before it; "
                "give either text or passages"
            )
    return spans


def _passages(document: Document, vectors: Floats | None, name: str) -> list[str | None]:
    if document.passages is None:
        assert vectors is not None
        if document.text is not None and len(vectors) > 1:
            raise InputError(f"{name} has one text and {len(vectors)} vectors; give passages= too")
        return [document.text] * len(vectors)
    if isinstance(document.passages, str | bytes) or not isinstance(document.passages, Iterable):
        raise InputTypeError(f"the passages of {name} must be a list of strings")
    passages = list(itertools.islice(document.passages, MOST_PASSAGES + 1))
    size = sum(len(passage) for passage in passages if isinstance(passage, str))
    check_document_size(str(document.id), size, len(passages))
    if vectors is not None and len(vectors) != len(passages):
        raise InputError(f"{name} has {len(passages)} passages but {len(vectors)} vectors")
    for number, passage in enumerate(passages):
        if vectors is None or (passage is not None and str(passage).strip()):
            check_text(passage, f"passage {number} of {name}")
    return passages


def _entry(document: Document, assembler: Assembler) -> Entry:
    id = check_text(check_id(document.id), "an id")
    check_id_length(id, "an id")
    name = f"document {id!r}"
    metadata = {} if document.metadata is None else document.metadata
    record = _record(metadata, f"the metadata of {name}")
    if document.vectors is None and document.passages is None:
        if document.text is None:
            raise InputError(f"{name} has no text, passages or vectors")
        entry = assembler.from_texts(
            id, [check_text(document.text, f"the text of {name}")], [record]
        )
    else:
        vectors = None
        if document.vectors is not None:
            shape: tuple[int, ...] = getattr(document.vectors, "shape", ())
            check_document_size(id, 0, shape[0] if len(shape) == 2 else 0)
            # A copy: the caller's generator may fill the same array for its next document.
            vectors = _matrix(document.vectors, f"the vectors of {name}").copy()
        passages = _passages(document, vectors, name)
        if not passages:
            raise InputError(f"{name} has no passages")
        if document.text is None:
            text, spans = join_passages(passages)
        else:
            text = document.text
            if vectors is None or str(text).strip():
                check_text(text, f"the text of {name}")
            spans = _find_passages(text, passages, name)
        check_document_size(id, 0, len(spans))
        entry = Entry(id, text, spans, [record] * len(spans), vectors)
    if (extras := document.passage_metadata) is not None:
        if len(extras) != len(entry.spans) or not all(isinstance(item, Mapping) for item in extras):
            raise InputError(f"passage_metadata of {name} must be {len(entry.spans)} dictionaries")
        entry.records = [
            _record({**metadata, **item}, f"the metadata of {name}") for item in extras
        ]
    return entry


def _is_matrix(documents: Any) -> bool:
    """Tell an array, or a list or column of vectors, from documents and strings."""
    if hasattr(documents, "__array__"):
        documents = np.asarray(documents)
        if documents.dtype.kind not in "OUT":
            return True
    elif not isinstance(documents, list | tuple):
        return False
    return len(documents) > 0 and isinstance(documents[0], list | tuple | np.ndarray)


def _callers(documents: Iterable[Any]) -> Iterator[Any]:
    try:
        yield from documents
    except Exception as error:
        error.add_note(CALLERS_OWN)
        raise


def document_entries(documents: Any, assembler: Assembler, ids: dict[str, None]) -> Iterator[Entry]:
    """Yield an entry for each document, and collect the ids in `ids`."""
    if hasattr(documents, "columns"):
        raise InputTypeError("add() does not take a table; use ingest() and name its columns")
    if _is_matrix(documents):
        vectors, prefix = _matrix(documents, "the vectors"), uuid.uuid4().hex[:20]
        for row in range(len(vectors)):
            ids[id := f"{prefix}-{row}"] = None
            yield Entry(id, "", [None], [b"{}"], vectors[row : row + 1])
        return
    if isinstance(documents, str | bytes | Mapping) or not isinstance(documents, Iterable):
        documents = [documents]
    for item in _callers(documents):
        if isinstance(item, str):
            item = Document(uuid.uuid4().hex, check_text(item, f"text {len(ids)}"))
        elif not isinstance(item, Document):
            raise InputTypeError(
                f"add() got a {type(item).__name__}, expected a Document, a string, "
                "an iterable of those, or an n × d array"
            )
        entry = _entry(item, assembler)
        if entry.id in ids:
            raise InputError(
                f"the id {entry.id!r} occurs twice in this add(); "
                "give one Document with all of its passages, or different ids"
            )
        ids[entry.id] = None
        yield entry


def _metadata(record: bytes) -> Any:
    try:
        return orjson.loads(record)
    except ValueError:  # only a document that was read unchecked has such a record
        return {"damaged": record.decode(errors="replace")}


def stored_document(batch: Batch) -> Document:
    """Return a batch of one as the Document that, added again, would store the same."""
    text = batch.texts[0].decode(errors="replace")
    passages = [
        None if start < 0 else text[start:end] for start, end in batch.spans[:, 2:].tolist()
    ]
    has_text, varies = any(passage is not None for passage in passages), len(set(batch.records)) > 1
    return Document(
        batch.ids[0].decode(),
        text if has_text else None,
        passages=passages if has_text else None,
        vectors=batch.vectors,
        metadata=_metadata(batch.records[0]),
        passage_metadata=list(map(_metadata, batch.records)) if varies else None,
    )
