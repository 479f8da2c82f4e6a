"""Variance-weighted sentence search."""

from vecsel.errors import (
    FormatError,
    InputError,
    InputTypeError,
    ModelError,
    NotFoundError,
    ReadOnlyError,
    StorageError,
    UnknownDocumentError,
    VecselError,
)
from vecsel.index import Index
from vecsel.records import Document, Hit, IngestCounts
from vecsel.search.results import Results

__version__ = "0.1.0"
__all__ = [
    "Document",
    "FormatError",
    "Hit",
    "Index",
    "IngestCounts",
    "InputError",
    "InputTypeError",
    "ModelError",
    "NotFoundError",
    "ReadOnlyError",
    "Results",
    "StorageError",
    "UnknownDocumentError",
    "VecselError",
]
