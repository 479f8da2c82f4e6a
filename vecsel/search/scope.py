"""The rows of a segment that a search may return. One mask governs every route."""

import functools

import numpy as np

from vecsel.records import Integers, Mask
from vecsel.search.exact import WHOLE
from vecsel.search.filters import Columns, Filter
from vecsel.store.segment import Segment
from vecsel.store.snapshot import Part

_KEPT = 8  # filters whose masks a segment keeps


class Scope:
    def __init__(self, total: int, mask: Mask | None) -> None:
        self.count = total if mask is None else int(np.count_nonzero(mask))
        self.mask = WHOLE if mask is None or self.count == total else mask

    @functools.cached_property
    def rows(self) -> Integers:
        if self.mask is WHOLE:
            return np.arange(self.count, dtype=np.int32)
        return np.flatnonzero(self.mask).astype(np.int32)


class Scopes:
    """One segment's recent scopes."""

    def __init__(self, segment: Segment) -> None:
        self._segment, self._columns = segment, Columns(segment)
        self._whole = Scope(segment.rows, None)
        self._recent: dict[Filter | None, tuple[Part, Scope]] = {}

    def get(self, part: Part, where: Filter | None) -> Scope:
        known = self._recent.get(where)
        if known is not None and known[0] is part:
            return known[1]
        mask = part.live_rows
        if where is not None:
            matches = where.records(self._columns)[self._segment.record_of]
            mask = matches if mask is None else matches & mask
        scope = self._whole if mask is None else Scope(self._segment.rows, mask)
        # Replaced whole, never changed, so that other threads need no lock.
        self._recent = dict([*list(self._recent.items())[1 - _KEPT :], (where, (part, scope))])
        return scope

    def within(self, start: int, stop: int, where: Filter | None) -> Integers:
        """Return those of a live document's rows that match."""
        rows = self._whole.rows[start:stop]
        if where is None:
            return rows
        return rows[where.records(self._columns)[self._segment.record_of[start:stop]]]
