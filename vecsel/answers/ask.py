"""`ask`: a hybrid search, cross-encoders if the call is close, and a confidence."""

import math
from collections.abc import Callable

import numpy as np

from vecsel.answers.confidence import REFEREED, RERANKED, SEARCHED, UNCERTAIN, Signs, confidence
from vecsel.answers.evidence import Evidence
from vecsel.answers.verdict import bonuses
from vecsel.records import Answer, Hit
from vecsel.text.reranker import Reranker, Rerankers
from vecsel.text.terms import analyzer_for

_ALTERNATIVES = 4
_CLOSE = 0.4  # the call is close if another passage is within this of the best hybrid score
_RIVAL = 0.5  # those within this are then read
_SURE = 0.9  # under this confidence the call is close even without one: there may be no answer
_SETTLED = 0.8  # under this confidence after reranking, the referee reads the finalists
_FINALISTS = 4
_TIE = 2.0  # a finalist is within this of the best
_RULING_WEIGHT = 0.3


class Shortlist:
    """A question's best passages, at least one. `hits` stay in the order of the hybrid search."""

    def __init__(self, question: str, language: str, evidence: Evidence) -> None:
        self._question, self._analyzer, self.hits = question, analyzer_for(language), evidence.hits
        self._hybrid = [hit.score for hit in self.hits]
        self._dense, self._coverage, *weighted = evidence.figures.T
        self._logits, self._rulings = np.zeros((2, len(self.hits)))
        self._order, self._readers = list(range(len(self.hits))), 0
        # Passages in the same words are one answer, not rivals.
        self._wordings = [hit.text or place for place, hit in enumerate(self.hits)]
        self._agree = len({self._wordings[scores.argmax()] for scores in weighted}) == 1

    def _lead(self, scores: list[float]) -> float:
        """Return how far the best passage is ahead of all in other words, or else of the mean."""
        best = self._order[0]
        pairs = zip(scores, self._wordings, strict=True)
        others = [score for score, wording in pairs if wording != self._wordings[best]]
        return scores[best] - max(others, default=min(scores[best], 0.0))

    def signs(self) -> Signs:
        best, final = self._order[0], [hit.score for hit in self.hits]
        dense = min(max(float(self._dense[best]), 0.0), 1.0)
        return Signs(
            lead=min(self._lead(self._hybrid), 0.6),
            gap=math.sqrt(min(self._lead(final), 4.0 if self._readers else 0.6)),
            dense=dense,
            topical=min(dense, 0.3),
            coverage=float(self._coverage[best]),
            agreement=float(self._agree),
            endorsement=min(max(float(self._logits[best]) - 3, 0.0), 9.0),
            ruling=min(max(float(self._rulings[best]) - 2, 0.0), 6.0),
        )

    def ranked(self) -> list[Hit]:
        return [self.hits[place] for place in self._order]

    def confidence(self) -> float:
        chance = confidence(self.signs(), (SEARCHED, RERANKED, REFEREED)[self._readers])
        # Some passage matches a question of stop words best, but it asked for nothing.
        return chance if self._analyzer.telling_terms(self._question) else chance / 2

    def is_close(self) -> bool:
        return self._lead(self._hybrid) <= _CLOSE or not self._agree or self.confidence() < _SURE

    def rerank(self, reranker: Reranker) -> None:
        """Reorder the best passage and its rivals. Their scores only rise, so none drops out."""
        rivals = [hit for hit in self.hits if hit.score >= self.hits[0].score - _RIVAL]
        texts = [hit.text for hit in rivals if hit.text]
        if len(texts) < len(rivals) or not reranker.can_read(self._question):
            return
        self._logits[: len(rivals)] = reranker.score(self._question, texts, self._analyzer)
        signs = (values[: len(rivals)].tolist() for values in (self._logits, self._coverage))
        for hit, bonus in zip(rivals, bonuses(rivals, *signs), strict=True):
            hit.score += bonus
        self._reorder()

    def _reorder(self) -> None:
        self._order.sort(key=lambda place: -self.hits[place].score)
        self._readers += 1

    def _finalists(self) -> list[int]:
        floor = self.ranked()[0].score - _TIE
        return [place for place in self._order[:_FINALISTS] if self.hits[place].score > floor]

    def is_open(self) -> bool:
        """Tell whether the reranker has read the passages and left the answer in doubt."""
        readable = all(self.hits[place].text for place in self._finalists())
        return self._readers == 1 and readable and self.confidence() < _SETTLED

    def settle(self, referee: Reranker) -> None:
        places = self._finalists()
        texts = [self.hits[place].text or "" for place in places]
        self._rulings[places] = logits = referee.score(self._question, texts, self._analyzer)
        for place, lead in zip(places, (logits - logits.min()).tolist(), strict=True):
            self.hits[place].score += _RULING_WEIGHT * lead
        self._reorder()


def answer(
    shortlist: Shortlist, rerankers: Rerankers | None, context_of: Callable[[Hit], str | None]
) -> Answer:
    if rerankers is not None and shortlist.is_close():
        shortlist.rerank(rerankers.first)
        if shortlist.is_open() and (referee := rerankers.referee()):
            shortlist.settle(referee)
    chance, (best, *others) = shortlist.confidence(), shortlist.ranked()
    return Answer(best, context_of(best), chance, chance < UNCERTAIN, others[:_ALTERNATIVES])
