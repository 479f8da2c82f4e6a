"""Measures, for one graph, how far a walk must look to reach each recall."""

import math
from typing import NamedTuple

import numpy as np

from vecsel.records import Doubles, Floats
from vecsel.search.codes import Codes, error_allowance, scan
from vecsel.search.exact import Table, new_job
from vecsel.search.threads import in_chunks
from vecsel.search.walk import WALK_K, WHOLE, Graph, Limits, make_scratch, walk

ROWS_PER_ESTIMATE = 4  # rows that a scan covers in the time that a walk takes for one estimate
MARGINS = 40.0 * 1.25 ** np.arange(24)
_PROBES = 768
_LEAST_MISSES = 0.003  # a lower share cannot be told from luck with so few probes


class Weighing(NamedTuple):
    """One way to weigh a search, and the codes that go with it."""

    codes: Codes
    weights: Floats
    variance: Doubles


def _curve(
    table: Table, graph: Graph, weighing: Weighing, probes: Floats, others: np.ndarray
) -> Doubles:
    """Return the share of misses and the mean estimates at each margin, as a (2, margins) array."""
    codes, weights, variance = weighing
    truth = new_job(probes, weights, variance, WALK_K, distinct=False)
    in_chunks(len(probes), lambda part: scan(table, codes, truth.pick(part), 0, others, 4.0))
    budget, spent = len(others), np.empty(len(probes))
    curve = np.tile([[1.0], [math.inf]], len(MARGINS))
    for step, margin in enumerate(MARGINS.tolist()):
        job = new_job(probes, weights, variance, WALK_K, distinct=False)
        limits = Limits(margin, error_allowance(0.99), budget)

        def run(part: slice) -> None:
            scratch = make_scratch(codes, graph, budget)
            spent[part] = walk(table, codes, graph, job.pick(part), 0, WHOLE, limits, scratch)[1]  # noqa: B023

        in_chunks(len(probes), run)
        misses = np.mean(job.scores < truth.scores[:, -1:])
        cost = np.abs(spent).mean()
        if misses <= _LEAST_MISSES:
            curve[0, step:], curve[1, step:] = _LEAST_MISSES, cost
            break
        curve[0, step:], curve[1, step:] = misses, cost
        if cost * ROWS_PER_ESTIMATE > len(others):
            break
    return curve


def calibrate(table: Table, graph: Graph, weighings: list[Weighing]) -> Doubles:
    """Return the worst misses and the least cost at each margin, over two kinds of probe.

    The probes are rows, hidden from the graph meanwhile, and sums of two such rows. A sum lies
    between neighbourhoods as a real question does, and is as hard as the hardest sets of questions
    that we have measured. Rows alone would promise too much.
    """
    count = len(table.vectors)
    hidden = np.zeros(count, bool)
    picks = np.random.default_rng(0).choice(count, min(_PROBES, count // 16), replace=False)
    hidden[picks] = True
    hidden[graph.entries] = False
    rows = table.vectors[picks[hidden[picks]]]
    edges = np.where(hidden[graph.edges], np.arange(count, dtype=np.int32)[:, None], graph.edges)
    edges.flags.writeable = False
    others = np.flatnonzero(~hidden).astype(np.int32)
    curves = np.array(
        [
            _curve(table, Graph(edges, graph.entries), weighing, probes, others)
            for weighing in weighings
            for probes in (rows[::2].copy(), rows + np.roll(rows, 1, axis=0))
        ]
    )
    worst_from_here = np.maximum.accumulate(curves[:, 0].max(axis=0)[::-1])[::-1]
    return np.array([worst_from_here, curves[:, 1].mean(axis=0)])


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
