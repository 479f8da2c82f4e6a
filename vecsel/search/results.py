"""Turns rows into hits: at once for one query, and on access for many."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol, overload

import numpy as np
import orjson

from vecsel.records import Floats, Hit, Integers
from vecsel.search.hits import HitReader
from vecsel.store.segment import Segment

if TYPE_CHECKING:
    import pyarrow as pa


class HitSource(Protocol):
    def check(self) -> None:
        """Raise if reading a hit is no longer safe."""

    def hits(self, rows: Integers, scores: list[float]) -> list[Hit]: ...

    def vectors(self, rows: Integers) -> Floats: ...


class RowMap:
    """Numbers the rows of a snapshot's segments, oldest first."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.bases = [0, *itertools.accumulate(segment.rows for segment in segments)]

    @functools.cached_property
    def _readers(self) -> list[HitReader]:
        return list(map(HitReader, self.segments))

    def by_segment(self, rows: Integers) -> Iterator[tuple[int, Integers, Integers]]:
        """Yield a segment's place, where its rows are among these, and those rows, ascending."""
        order = np.argsort(rows)
        cuts = rows[order].searchsorted(self.bases)
        for place, (low, high) in enumerate(itertools.pairwise(cuts)):
            if low < high:
                picks = order[low:high]
                yield place, picks, (rows[picks] - self.bases[place]).astype(np.int32)

    def check(self) -> None:
        for segment in self.segments:
            segment.file.check_length()

    def vectors(self, rows: Integers) -> Floats:
        self.check()
        dimension = self.segments[0].vectors.shape[1] if self.segments else 0
        vectors = np.empty((len(rows), dimension), np.float32)
        for place, picks, own in self.by_segment(rows):
            vectors[picks] = self.segments[place].vectors[own]
        return vectors

    def hits(self, rows: Integers, scores: list[float]) -> list[Hit]:
        """Return a hit for each row up to the first -1."""
        if len(self._readers) == 1:
            return self._readers[0].read(rows, scores, 0)
        places = {bisect.bisect(self.bases, row) - 1 for row in rows.tolist() if row >= 0}
        if len(places) == 1:
            (place,) = places
            return self._readers[place].read(rows, scores, self.bases[place])
        hits: dict[int, Hit] = {}
        for place, picks, _ in self.by_segment(rows):
            order = picks.tolist()
            own = [scores[pick] for pick in order]
            hits.update(
                zip(
                    order,
                    self._readers[place].read(rows[picks], own, self.bases[place]),
                    strict=True,
                )
            )
        return [hits[pick] for pick in range(len(hits))]


class Results(Sequence[list[Hit]]):
    """The hits of many queries, in the order of the queries.

    `scores` is a (queries, hits) array, best first. Where a query has fewer hits than the others,
    its row ends in -inf.
    """

    def __init__(self, row_map: HitSource, scores: Floats, rows: Integers) -> None:
        width = int((rows >= 0).any(axis=0).sum())
        self._row_map, self._rows, self.scores = row_map, rows[:, :width], scores[:, :width]
        self.scores.flags.writeable = False

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, query: int) -> list[Hit]: ...
    @overload
    def __getitem__(self, query: slice) -> "Results": ...
    def __getitem__(self, query: int | slice) -> "list[Hit] | Results":
        if isinstance(query, slice):
            return Results(self._row_map, self.scores[query], self._rows[query])
        self._row_map.check()
        return self._row_map.hits(self._rows[query], self.scores[query].tolist())

    def vectors(self, query: int) -> Floats:
        """Return the stored vector of each of one query's hits."""
        return self._row_map.vectors(self._rows[query][self._rows[query] >= 0])

    def __repr__(self) -> str:
        return f"<Results: {len(self)} queries, up to {self.scores.shape[1]} hits each>"

    def to_arrow(self) -> "pa.Table":
        """Return a hit a row: `query` and `rank`, from 0, then its fields, metadata as JSON."""
        import pyarrow as pa  # slow to import, and a search does not need it

        whole, text = pa.int64(), pa.string()
        schema = pa.schema(
            {
                "query": whole,
                "rank": whole,
                "document_id": text,
                "passage": whole,
                "text": text,
                "start": whole,
                "end": whole,
                "score": pa.float32(),
                "metadata": text,
            }
        )
        rows = [
            (
                query,
                rank,
                hit.document_id,
                hit.passage,
                hit.text,
                hit.start,
                hit.end,
                hit.score,
                orjson.dumps(hit.metadata),
            )
            for query, hits in enumerate(self)
            for rank, hit in enumerate(hits)
        ]
        return (
            pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()
        )
