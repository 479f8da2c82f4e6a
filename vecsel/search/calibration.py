"""Measures, for one graph, how far a walk must look to reach each recall."""

import functools
import math
from typing import NamedTuple

import numpy as np

from vecsel.records import Doubles, Floats, Integers, Mask
from vecsel.search.codes import Codes
from vecsel.search.estimates import error_allowance
from vecsel.search.exact import WHOLE, Job, Table, new_job
from vecsel.search.tiled import Blends, scan_batch
from vecsel.search.walk import WALK_K, Graph, Limits, make_scratch, walk
from vecsel.threads import in_chunks

ROWS_PER_ESTIMATE = 5  # rows that a scan covers in the time that a walk takes for one estimate
MARGINS = 0.002 * 1.25 ** np.arange(44)
_PROBES = 512
_FEWEST_PROBES = 100
_FAMILIES = 8  # of probes; a blend is made within one, which is scanned for at once
_MISS_COUNTS = 3.0, 2.0, 2.0, 2.5  # by kind of probe, as room for harder queries and for luck
_SECOND_SHARE = 0.6  # of a blend's second row; at 1, blends outgrow real questions in difficulty
_LEAST_MISSES = 0.003  # a lower share cannot be told from luck with so few probes


class Weighing(NamedTuple):
    """One way to weigh a search, and the codes that go with it."""

    codes: Codes
    weights: Floats
    variance: Doubles

    def job(self, probes: Floats) -> Job:
        return new_job(probes, self.weights, self.variance, WALK_K, distinct=False)


def likeness(weights: Floats, other: Floats, steps: Floats) -> float:
    """Return the cosine between two sets of weights, each dimension counted by its spread."""
    first, second = steps.astype(np.float64) * weights, steps.astype(np.float64) * other
    return float(first @ second / max(math.sqrt((first @ first) * (second @ second)), 1e-300))


class _Trial:
    """Walks with one set of probes, against what a scan finds for them."""

    def __init__(
        self, table: Table, graph: Graph, weighing: Weighing, probes: Floats, kth: Floats
    ) -> None:
        """The probes and their k-th scores come in families, which take turns from here on."""
        self._table, self._graph, self._codes = table, graph, weighing.codes
        probes = probes.swapaxes(0, 1).reshape(kth.size, -1)
        self._new_job = functools.partial(weighing.job, probes)
        self._kth = kth.T.reshape(-1, 1)
        self._unsettled = np.arange(len(probes))

    def run(self, margin: float, budget: int, *, rough: bool) -> tuple[float, float]:
        """Return the share of misses and the mean number of estimates. Margins must rise.

        A probe that has missed nothing is not walked again, but for the first few, which give the
        cost.
        """
        sample = np.arange(min(_FEWEST_PROBES, len(self._kth)))
        probes = sample if rough else np.union1d(sample, self._unsettled)
        job = self._new_job().pick(probes)
        spent = np.empty(len(job.queries))
        # Hasty walks would leave only the easy probes to set the margin.
        limits = Limits(margin, error_allowance(0.99), budget, hasty=False)

        def work(part: slice) -> None:
            scratch = make_scratch(self._codes, self._graph, budget)
            _, spent[part] = walk(
                self._table, self._codes, self._graph, job.pick(part), 0, WHOLE, limits, scratch
            )

        in_chunks(len(spent), work)
        # A walk that gives up misses nothing, since a scan takes over.
        misses = (job.scores < self._kth[probes]) & (spent >= 0)[:, None]
        if not rough:
            self._unsettled = probes[misses.any(axis=1)]
        share = misses.sum() / WALK_K / len(sample if rough else self._kth)
        return float(share), float(np.abs(spent[sample]).mean())


def _hide(graph: Graph, copies: Integers) -> tuple[Graph, Integers, Mask]:
    """Return the graph with no way to some rows, those rows, and a mask with their copies too."""
    count = len(copies)
    firsts = np.setdiff1d(np.arange(len(copies)), [*copies[copies >= 0], *graph.entries])
    picks = chain = np.random.default_rng(0).permutation(firsts)[: min(_PROBES, len(firsts) // 12)]
    hidden = np.zeros(count, bool)
    while len(chain):
        hidden[chain] = True
        chain = copies[chain][copies[chain] >= 0]
    edges = np.where(hidden[graph.edges], np.arange(count, dtype=np.int32)[:, None], graph.edges)
    edges.flags.writeable = False
    return graph._replace(edges=edges), picks, hidden


def _make_probes(rows: Floats, center: Floats) -> tuple[list[Floats], Blends]:
    """Return n rows, n / 2 directions, n / 2 centred rows and 4n blends, each by family."""
    size = len(rows) // (2 * _FAMILIES) * 2
    rows = rows[: _FAMILIES * size].reshape(_FAMILIES, size, -1)
    centred = rows[:, : size // 2] - center
    directions = np.random.default_rng(0).standard_normal(centred.shape, np.float32)
    # Misses come from a few unlucky queries, so the hard kind needs many probes.
    pairs = np.array([(n, (n + size // part) % size) for part in (3, 4, 5, 7) for n in range(size)])
    blends = rows[:, pairs[:, 0]] + _SECOND_SHARE * rows[:, pairs[:, 1]]
    return [rows, directions, centred, blends], Blends(pairs, _SECOND_SHARE)


def _kth_scores(
    table: Table, rows: Integers, weighing: Weighing, probes: Floats, blends: Blends
) -> Floats:
    jobs = list(map(weighing.job, probes))
    in_chunks(
        len(jobs),
        lambda part: scan_batch(table, weighing.codes, jobs[part][0], 0, rows, 4.0, blends),
        most=1,
    )
    return np.array([job.scores[:, -1] for job in jobs])


def _curve(trials: list[_Trial], budget: int) -> Doubles:
    """The trials are one for each kind of probe."""
    curve, results = np.empty((2, len(MARGINS))), np.ones((len(trials), 2))
    for step, margin in enumerate(MARGINS.tolist()):
        for result, trial, count in zip(results, trials, _MISS_COUNTS, strict=True):
            if result[0] > _LEAST_MISSES:
                result[:] = np.multiply(
                    trial.run(margin, budget, rough=result[0] > 0.12), (count, 1)
                )
        # The cost that picks a route is that of rows and blends; odd probes give up by themselves.
        curve[:, step] = max(results[:, 0].max(), _LEAST_MISSES), results[[0, -1], 1].mean()
    curve[0] = np.maximum.accumulate(curve[0, ::-1])[::-1]
    return curve


def calibrate(table: Table, graph: Graph, copies: Integers, weighings: list[Weighing]) -> Doubles:
    """Return each weighing's worst share of misses and mean cost at each margin: (w, 2, margins).

    The probes are rows, hidden from the graph meanwhile, blends of two such rows, random
    directions, and rows less their mean, since rows far from the origin all point one way. A blend
    lies between neighbourhoods as a real question does, and misses about half as much as the
    hardest sets of questions that we have measured, at any size of index.
    """
    graph, picks, hidden = _hide(graph, copies)
    rows, others = table.vectors[picks], np.flatnonzero(~hidden).astype(np.int32)
    if len(rows) < _FEWEST_PROBES:
        return np.tile([[1.0], [math.inf]], (len(weighings), 1, len(MARGINS)))
    kinds, blends = _make_probes(rows, graph.signs.center)
    probes, ends = np.hstack(kinds), np.cumsum([kind.shape[1] for kind in kinds[:-1]])
    curves = []
    for way in weighings:
        kths = np.hsplit(_kth_scores(table, others, way, probes, blends), ends)
        trials = [_Trial(table, graph, way, *own) for own in zip(kinds, kths, strict=True)]
        curves.append(_curve(trials, len(others) // ROWS_PER_ESTIMATE))
    return np.array(curves)


def choose_margin(curve: Doubles, recall: float) -> tuple[float, float]:
    """Return the margin for a recall and what it costs; the cost is infinite if none reaches it."""
    misses, costs = curve
    if misses[-1] > 1 - recall:
        return 0.0, math.inf
    step = int(np.argmax(misses <= 1 - recall))
    if step == 0:
        return float(MARGINS[0]), float(costs[0])
    share = math.log(misses[step - 1] / (1 - recall)) / math.log(misses[step - 1] / misses[step])
    margin, cost = (
        low + share * (high - low)
        for low, high in (MARGINS[step - 1 : step + 1], costs[step - 1 : step + 1])
    )
    return float(margin), float(cost)
