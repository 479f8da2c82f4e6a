"""Variance-weighted sentence search."""

from vecsel.answers.evaluate import Evaluation
from vecsel.answers.explain import Explanation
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
from vecsel.records import Answer, Document, Hit, IngestCounts
from vecsel.search.results import Results

__version__ = "0.1.0"
__all__ = [
    "Answer",
    "Document",
    "Evaluation",
    "Explanation",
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
