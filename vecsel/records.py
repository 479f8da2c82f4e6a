"""The plain values that go into an index and come out of it."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
# Inside kernels these are NumPy scalars, whose width matters there.
Int = Any
Float = Any

Id = str | int
Label = str | int
Span = tuple[int, int]
Split = Literal["sentence", "paragraph", "none"]
Mode = Literal["dense", "keyword", "hybrid"]
Weighting = Literal["global", "local", "none"] | ArrayLike | None
Where = Mapping[str, Any]

SPLITS = get_args(Split)
WEIGHTINGS = ("none", "local", "global")


@dataclass(eq=False)
class Document:
    """Whole text to be split, or ready passages with or without vectors, or vectors alone.

    With both `text` and `passages`, the passages must occur in the text, in order. With `text`
    and one vector, the text is one passage. `passage_metadata`, one mapping a passage, is laid
    over `metadata`.
    """

    id: Id
    text: str | None = None
    _: KW_ONLY
    passages: Sequence[str | None] | None = None
    vectors: ArrayLike | None = None
    metadata: Mapping[str, Any] | None = None
    passage_metadata: Sequence[Mapping[str, Any]] | None = None


@dataclass(slots=True)
class Hit:
    """One passage found. `text`, `start` and `end` are None for a vector stored without text."""

    document_id: str
    passage: int
    text: str | None
    start: int | None
    end: int | None
    score: float
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """The best passage for a question. `context` is its paragraph.

    `confidence` estimates the chance that the passage answers the question, and `uncertain` says
    that it is too low to rely on. `alternatives` are the next best passages.
    """

    hit: Hit
    context: str | None
    confidence: float
    uncertain: bool
    alternatives: list[Hit]


@dataclass(slots=True)
class ClassHit:
    """One class for a text: its score, and the chance that it is the right one."""

    label: Label
    score: float
    probability: float


@dataclass(frozen=True)
class IngestCounts:
    """What an ingest did. `seconds` runs to the commit; merging and graph building follow it."""

    rows: int
    documents: int
    passages: int
    replaced: int
    resumed: int
    skipped: int
    skipped_columns: tuple[str, ...]
    skipped_files: tuple[str, ...]
    seconds: float
    maintenance_seconds: float
