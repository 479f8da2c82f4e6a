"""Variance-weighted sentence search, and classes by NetVLAD prototypes."""

import importlib
from typing import TYPE_CHECKING, Any

from vecsel.answers.evaluate import Evaluation
from vecsel.answers.explain import Explanation
from vecsel.errors import (
    FormatError,
    InputError,
    InputTypeError,
    ModelError,
    NotFittedError,
    NotFoundError,
    ReadOnlyError,
    ShardError,
    StorageError,
    UnknownDocumentError,
    VecselError,
)
from vecsel.index import Index
from vecsel.records import Answer, Document, Hit, IngestCounts
from vecsel.search.results import Results

if TYPE_CHECKING:
    from vecsel.classify.classifier import PrototypeClassifier
    from vecsel.classify.encoder import NetVLADEncoder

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
    "NetVLADEncoder",
    "NotFittedError",
    "NotFoundError",
    "PrototypeClassifier",
    "ReadOnlyError",
    "Results",
    "ShardError",
    "StorageError",
    "UnknownDocumentError",
    "VecselError",
]
_NEED_TORCH = {"NetVLADEncoder": "encoder", "PrototypeClassifier": "classifier"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'vecsel' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vecsel.classify.{_NEED_TORCH[name]}"), name)
