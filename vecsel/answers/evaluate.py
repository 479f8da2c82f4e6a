"""`evaluate`: how often each mode and weighting finds the answers to labelled questions."""

import math
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from vecsel.answers.ask import Shortlist, answer
from vecsel.answers.evidence import ask_request, context_of, gather
from vecsel.errors import InputError
from vecsel.progress import Progress
from vecsel.records import WEIGHTINGS, Doubles, Hit
from vecsel.search.modes import Queries, find
from vecsel.search.request import DEFAULT_RECALL, Request
from vecsel.search.results import Results
from vecsel.search.searcher import Searcher
from vecsel.store.snapshot import Location
from vecsel.text.encoder import Encoder
from vecsel.text.reranker import Rerankers

if TYPE_CHECKING:
    from vecsel.answers.labels import Judge, Question

DEPTH = 10
_BATCH = 256
_METHODS = [
    *(("dense", weighting) for weighting in WEIGHTINGS),
    ("keyword", None),
    *(("hybrid", weighting) for weighting in WEIGHTINGS),
]


@dataclass(frozen=True)
class Measure:
    """A mean over questions, and its gain over plain dense search with a 95% interval.

    The interval is a paired t interval, and is None for a single question.
    """

    value: float
    gain: float
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class MethodScores:
    """`mode` is that of `search`, or "ask", which has only `top1`. MRR and nDCG are at 10."""

    mode: str
    weighting: str | None
    top1: Measure
    mrr: Measure | None
    ndcg: Measure | None


@dataclass(frozen=True)
class Evaluation:
    """`skipped` counts rows with no question or no answer, and `match` is how answers were read.

    `absent` counts the questions whose answers are not in the index. They are misses.
    """

    questions: int
    skipped: int
    absent: int
    match: str
    methods: list[MethodScores]

    def method(self, mode: str, weighting: str | None = None) -> MethodScores:
        """Return one method's scores. "keyword" and "ask" have no weighting."""
        rows = {(row.mode, row.weighting): row for row in self.methods}
        if (mode, weighting) not in rows:
            raise InputError(f"got the method {(mode, weighting)}, expected one of {list(rows)}")
        return rows[mode, weighting]


def _discounted(gains: list[float]) -> float:
    return sum(gain / math.log2(2 + place) for place, gain in enumerate(gains[:DEPTH]) if gain)


def _scores(judge: "Judge", question: "Question", hits: list[Hit]) -> tuple[float, float, float]:
    gains = judge.gains(question, hits)
    rank = next((place + 1 for place, gain in enumerate(gains) if gain), math.inf)
    return rank == 1, 1 / rank, _discounted(gains) / _discounted(judge.ideal(question))


def _measure(values: Doubles, baseline: Doubles) -> Measure:
    from scipy.special import stdtrit  # slow to import

    gains, interval = values - baseline, None
    gain = float(gains.mean())
    if len(gains) > 1:
        half = float(stdtrit(len(gains) - 1, 0.975) * gains.std(ddof=1) / math.sqrt(len(gains)))
        interval = max(gain - half, -1.0), min(gain + half, 1.0)
    return Measure(float(values.mean()), gain, interval)


def evaluate(
    searcher: Searcher,
    questions: "list[Question]",
    judge: "Judge",
    encoder: Encoder,
    rerankers: Rerankers | None,
    *,
    ask: bool,
) -> list[MethodScores]:
    """Return the scores of every method, plain dense search first."""
    batches: list[tuple[list[Question], list[Location] | None]] = []
    for scoped in (True, False):
        alike = [question for question in questions if bool(question.document) == scoped]
        for batch in (alike[start : start + _BATCH] for start in range(0, len(alike), _BATCH)):
            found = [searcher.snapshot.locate(one.document) for one in batch if one.document]
            batches.append((batch, found or None))

    scores: dict[tuple[str, str | None], list[tuple[float, float, float]]] = {}
    asking = ask_request(snapshot := searcher.snapshot, None)
    with Progress("evaluating", len(questions), "questions") as bar:
        for batch, locations in batches:
            texts = [question.text for question in batch]
            queries = Queries(texts, encoder.encode_queries(texts))
            for mode, weighting in _METHODS:
                distinct = judge.match == "document"
                request = Request(DEPTH, None, weighting or "none", mode, distinct, DEFAULT_RECALL)
                results = Results(searcher.row_map, *find(searcher, queries, request, locations))
                scores.setdefault((mode, weighting), []).extend(
                    _scores(judge, *pair) for pair in zip(batch, results, strict=True)
                )
            for place, question in enumerate(batch):
                if ask:
                    location = locations[place] if locations else None
                    one = Queries([question.text], queries.vectors[[place]])
                    evidence = gather(searcher, asking, location, one)
                    shortlist = Shortlist(question.text, snapshot.settings.language, evidence)
                    hits = [answer(shortlist, rerankers, partial(context_of, snapshot)).hit]
                    scores.setdefault(("ask", None), []).append(_scores(judge, question, hits))
                bar.update()

    baseline, methods = np.array(scores["dense", "none"], np.float64).T, []
    for (mode, weighting), rows in scores.items():
        top1, mrr, ndcg = map(_measure, np.array(rows, np.float64).T, baseline)
        ranked = (None, None) if mode == "ask" else (mrr, ndcg)
        methods.append(MethodScores(mode, weighting, top1, *ranked))
    return methods
