"""The next state of an index, built by its one writer. Nobody sees it until it is committed."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from vecsel.errors import InputError
from vecsel.records import Integers
from vecsel.store.arrays import expand_runs
from vecsel.store.batch import Batch, batch_rows
from vecsel.store.files import Files
from vecsel.store.journal import Journal
from vecsel.store.segment import Segment
from vecsel.store.segment_writer import write_segment
from vecsel.store.snapshot import Part, Settings, Snapshot
from vecsel.weights import Moments

SEGMENT_ROWS = 1 << 21  # bounds the memory and the time that one graph takes to build
_FEW_DOCUMENTS = 16  # up to here, ids are looked up one by one


def _moments(segment: Segment, documents: Integers) -> Moments:
    rows = expand_runs(segment.first_rows[documents], segment.counts[documents])
    total, size = Moments.empty(segment.vectors.shape[1]), batch_rows(segment.vectors[0].nbytes)
    for start in range(0, len(rows), size):
        total += Moments.of(segment.vectors[rows[start : start + size]])
    return total


def dimension_error(got: int, settings: Settings) -> InputError:
    advice = f"; encode with {settings.model}" if settings.model else ""
    return InputError(
        f"got {got} values a vector, but this index holds {settings.dimension}{advice}"
    )


class Draft:
    def __init__(self, base: Snapshot, files: Files) -> None:
        self.base, self._files = base, files
        self.settings, self.parts, self._moments = base.settings, list(base.parts), base.moments
        self._damaged: set[int] = set()  # segments in which a removed document was damaged
        self.folder = files.folder
        self.journal: Journal | None = None

    def forget_saved_work(self) -> None:
        """Call this when nothing is left that a second attempt would have to do."""
        if self.journal is not None:
            self.journal.finish()

    def append(self, batches: Iterable[Batch]) -> int:
        """Add documents, by distinct ids, to an unchanged draft. Return how many they replace."""
        counted = map(self._count, batches)
        head = list(itertools.islice(counted, 1))
        if head and len(head[0].ids) <= _FEW_DOCUMENTS:
            head += itertools.islice(counted, 1)
            if len(head) == 1:
                return self._append_few(head[0])
        replaced = 0
        for segment in self._write(itertools.chain(head, counted)):
            for place, part in enumerate(self.parts):
                replaced += self._remove(place, part.segment.shared_with(segment))
            self.parts.append(Part(segment))
        return replaced

    def _append_few(self, batch: Batch) -> int:
        """Most small adds make a merge due. Writing them straight into its result saves a write."""
        replaced, end = self.delete(map(bytes.decode, batch.ids), missing_ok=True), len(self.parts)
        due = self.inline_merge(coming=len(batch.vectors))
        self.merge(due[0] if due and due[1] == end else end, end, [batch])
        return replaced

    def _count(self, batch: Batch) -> Batch:
        dimension = batch.vectors.shape[1]
        if self.settings.dimension is None:
            self.settings = dataclasses.replace(self.settings, dimension=dimension)
        elif dimension != self.settings.dimension:
            raise dimension_error(dimension, self.settings)
        self._moments += Moments.of(batch.vectors)
        return batch

    def _write(self, batches: Iterator[Batch]) -> Iterator[Segment]:
        def fill(batch: Batch | None) -> Iterator[Batch]:
            rows = 0
            while batch is not None:
                yield batch
                rows += len(batch.vectors)
                batch = next(batches, None) if rows < SEGMENT_ROWS else None

        for first in batches:
            yield self._files.create_segment(
                lambda writer, first=first: write_segment(  # type: ignore[misc]
                    writer, fill(first), first.vectors.shape[1], self._files.folder
                )
            )

    def delete(self, ids: Iterable[str], *, missing_ok: bool) -> int:
        """Delete documents, by distinct ids, from a draft that has no other change."""
        found: dict[int, list[int]] = {}
        for location in filter(None, map(self.base.find if missing_ok else self.base.locate, ids)):
            found.setdefault(location.part, []).append(location.document)
        return sum(self._remove(place, np.array(documents)) for place, documents in found.items())

    def _remove(self, place: int, documents: Integers) -> int:
        """Delete distinct documents from a part, and return how many of them were alive."""
        part, segment = self.parts[place], self.parts[place].segment
        if part.alive is not None:
            documents = documents[part.alive[documents]]
        if len(documents):
            if len(segment.damaged_among(documents)):
                self._damaged.add(segment.name)
            else:
                self._moments -= _moments(segment, documents)
            self.parts[place] = part.without(documents)
        return len(documents)

    def merge(self, start: int, stop: int, more: Iterable[Batch] = ()) -> None:
        """Rewrite neighbouring parts and `more` as one, in order and without their dead rows."""
        parts = self.parts[start:stop]
        batches = itertools.chain.from_iterable(part.segment.batches(part.alive) for part in parts)
        self.parts[start:stop] = map(Part, self._write(itertools.chain(batches, more)))

    def due_merge(self, coming: int = 0) -> tuple[int, int] | None:
        """Return a run of parts that is worth merging, if so many more rows are `coming`.

        A part is merged once the parts after it reach a third of its size, so there are O(log n)
        parts and a row is rewritten O(log n) times. It is rewritten alone once a quarter is dead.
        """
        sizes = [part.passages for part in self.parts]
        for place, part in enumerate(self.parts):
            later = sum(sizes[place + 1 :]) + coming
            if later and 3 * later >= sizes[place] and sizes[place] + later <= SEGMENT_ROWS:
                return place, len(sizes)
            if 4 * sizes[place] < 3 * part.segment.rows:
                return place, place + 1
        return None

    def inline_merge(self, coming: int = 0) -> tuple[int, int] | None:
        """The same, if the run is small enough to be merged in the commit that makes it due."""
        due = self.due_merge(coming)
        return due if due and all(part.segment.inline for part in self.parts[slice(*due)]) else None

    def any_merge(self) -> tuple[int, int] | None:
        """Return a run of parts that fit into one segment, or else a part with dead rows."""
        for place, part in enumerate(self.parts):
            totals = itertools.accumulate(later.passages for later in self.parts[place:])
            fitting = sum(total <= SEGMENT_ROWS for total in totals)
            if fitting > 1 or part.alive is not None:
                return place, place + max(fitting, 1)
        return None

    def finish(self) -> Snapshot:
        for place, part in reversed(list(enumerate(self.parts))):
            if part.segment.name in self._damaged:
                self.merge(place, place + 1)
        parts = tuple(part for part in self.parts if part.passages)
        if self._damaged or self._moments.imprecise:
            self._moments = Moments.empty(len(self._moments.mean))
            for part in parts:
                for documents in part.segment.groups(part.alive):
                    part.segment.check_documents(documents)
                    self._moments += _moments(part.segment, documents)
        return Snapshot(self.settings, parts, self._moments, self.base.version + 1)
