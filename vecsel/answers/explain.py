"""`explain`: what each weighting picks for a query, why, and how crowded its neighbourhood is."""

import dataclasses
import os
from dataclasses import dataclass, field

import numpy as np

from vecsel.checks import check_path
from vecsel.records import WEIGHTINGS, Floats, Hit, Integers
from vecsel.search.request import Request
from vecsel.search.searcher import Searcher
from vecsel.store.snapshot import Location

NEIGHBOURS = 100
_DIMENSIONS = 5
_REACH = 0.1  # a passage this far behind the best, on the hybrid scale, counts 1/e towards crowding


@dataclass(frozen=True)
class Shift:
    """How far one dimension's weight moved the best passage ahead of its rival.

    `weight` is relative to the mean weight, and `shift` is in unweighted scores.
    """

    dimension: int
    weight: float
    shift: float


@dataclass(frozen=True)
class View:
    """A query under one weighting.

    `rival` is the best passage without weights or, if that is also the best here, the second.
    `crowding` is about how many passages are as near to the query as the best one: 1 or more.
    """

    hits: list[Hit]
    rival: Hit | None
    dimensions: list[Shift]
    crowding: float


@dataclass(frozen=True)
class Explanation:
    """`views` has "none", "local" and "global". `agree` says whether they pick the same passage."""

    query: str | None
    views: dict[str, View]
    agree: bool
    # For each view, the query and then its neighbourhood, weighted; and where its hits are there.
    _points: dict[str, tuple[Floats, Integers]] = field(repr=False, compare=False)

    @property
    def crowding(self) -> float:
        """The crowding without weights."""
        return self.views["none"].crowding

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw the query and its neighbourhood by PCA under each weighting, as PNG, SVG or PDF."""
        from vecsel.answers.plot import draw  # imports Matplotlib

        draw(self.query, self.views, self._points, check_path(path))


def _shifts(query: Floats, plain: Floats, weighted: Floats) -> list[Shift]:
    """`plain` and `weighted` each hold the vectors of the best passage and of its rival."""
    extra = query * (weighted - plain)
    shifts = extra[0] - extra[1]
    return [
        Shift(
            int(j),
            float(np.abs(weighted[:, j]).sum() / np.abs(plain[:, j]).sum()),
            float(shifts[j]),
        )
        for j in np.argsort(-np.abs(shifts), kind="stable")[:_DIMENSIONS]
        if shifts[j]
    ]


def explain(
    searcher: Searcher,
    request: Request,
    location: Location | None,
    text: str | None,
    vector: Floats,
) -> Explanation:
    depth = max(request.k, NEIGHBOURS)
    found = {
        name: searcher.dense(
            vector, dataclasses.replace(request, k=depth, weighting=name), location
        )
        for name in WEIGHTINGS
    }
    nearby = np.unique(np.concatenate([rows[0] for _, rows in found.values()]))
    if not len(nearby):
        return Explanation(text, dict.fromkeys(WEIGHTINGS, View([], None, [], 0.0)), True, {})
    plain, plain_best = searcher.weighted(nearby, "none", location), found["none"][1][0, 0]
    views, points = {}, {}
    for name, ((scores,), (rows,)) in found.items():
        weights, _ = searcher.weighing(name, location)
        weighted = searcher.weighted(nearby, name, location) / weights.mean()
        _, gain = searcher.dense_scale(vector[0], weights)
        crowding = float(
            np.exp((scores[:NEIGHBOURS] - scores[0]) * np.float64(gain) / _REACH).sum()
        )
        rival, shifts = None, []
        if len(rows) > 1:
            pair = nearby.searchsorted([rows[0], rows[1] if rows[0] == plain_best else plain_best])
            score = float(weighted[pair[1]] @ vector[0] * weights.mean())
            (rival,) = searcher.row_map.hits(nearby[pair[1:]], [score])
            shifts = _shifts(vector[0], plain[pair], weighted[pair])
        hits = searcher.row_map.hits(rows[: request.k], scores.tolist())
        views[name] = View(hits, rival, shifts, crowding)
        points[name] = (
            np.concatenate([vector, weighted]),
            1 + nearby.searchsorted(rows[: request.k]),
        )
    return Explanation(text, views, len({rows[0, 0] for _, rows in found.values()}) == 1, points)
