"""One committed state of an index. Nothing in it changes, so any thread may read it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from xxhash import xxh3_64_intdigest

from vecsel.errors import UnknownDocumentError
from vecsel.records import Floats, Integers, Mask
from vecsel.store.arrays import ArrayFile
from vecsel.store.segment import Segment
from vecsel.weights import Moments, variance_weights

HUB_NAME = r"\w[\w.-]*(/\w[\w.-]*)?"
NETVLAD = "netvlad:"  # starts the name of a model that is stored with its index


@dataclass(frozen=True)
class ModelRecord:
    """What identifies a model: its prompts, and the vector that it gave for a fixed text."""

    query_prompt: str
    passage_prompt: str
    fingerprint: list[float]


@dataclass(frozen=True)
class Settings:
    language: str = "en"
    model: str | None = None
    dimension: int | None = None  # set by the first add
    model_record: ModelRecord | None = None  # set when text is first encoded and stored

    @property
    def whole_documents(self) -> bool:
        """Whether the model was trained on whole documents, and so takes them unsplit."""
        return self.model is not None and self.model.startswith(NETVLAD)


@dataclass(frozen=True, eq=False)
class Part:
    """A segment, and which of its documents are alive. None means all of them."""

    segment: Segment
    alive: Mask | None = None

    def without(self, documents: Integers) -> "Part":
        alive = np.ones(self.segment.documents, bool) if self.alive is None else self.alive.copy()
        alive[documents] = False
        return Part(self.segment, alive)

    @cached_property
    def alive_checksum(self) -> int:
        return 0 if self.alive is None else xxh3_64_intdigest(np.packbits(self.alive).data)

    @cached_property
    def live_rows(self) -> Mask | None:
        return None if self.alive is None else np.repeat(self.alive, self.segment.counts)

    def rows(self) -> Integers:
        """Return the live rows."""
        live = self.live_rows
        return np.arange(self.segment.rows) if live is None else np.flatnonzero(live)

    @cached_property
    def passages(self) -> int:
        live = self.live_rows
        return self.segment.rows if live is None else int(np.count_nonzero(live))

    @property
    def documents(self) -> int:
        return self.segment.documents if self.alive is None else int(np.count_nonzero(self.alive))


@dataclass(slots=True)
class Location:
    """Where a live document lies: its part's place in the snapshot, and its rows there."""

    part: int
    document: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Snapshot:
    settings: Settings
    parts: tuple[Part, ...] = ()  # oldest first
    moments: Moments = field(default_factory=lambda: Moments.empty(0))
    version: int = 0

    @cached_property
    def mapped_files(self) -> list[ArrayFile]:
        return [part.segment.file for part in self.parts if not part.segment.inline]

    def find(self, id: str) -> Location | None:
        key = id.encode("utf-8", "surrogatepass")
        for place, part in enumerate(self.parts):
            found = part.segment.find(key)
            if found and (part.alive is None or part.alive[found[0]]):
                return Location(place, *found)
        return None

    def ids(self) -> Iterator[str]:
        for part in self.parts:
            live = part.segment.live_documents(part.alive)
            yield from map(bytes.decode, part.segment.ids(live))

    def locate(self, id: str) -> Location:
        if (location := self.find(id)) is None:
            raise UnknownDocumentError(id)
        return location

    @cached_property
    def global_weights(self) -> Floats:
        return variance_weights(self.moments.spread)

    def document_weights(self, location: Location) -> Floats:
        segment = self.parts[location.part].segment
        row = segment.spread_of[location.document]
        return variance_weights(
            segment.spreads[row] if row >= 0 else np.zeros_like(self.moments.mean)
        )
