"""How likely an answer is to be right: two logistic models, fitted by `bench.confidence`."""

import math
from typing import NamedTuple

UNCERTAIN = 0.6  # a lower confidence is flagged


class Signs(NamedTuple):
    """What speaks for the best passage. Each is bounded, so that none can outvote the rest."""

    lead: float  # in hybrid score, over the best passage with other words; negative if it trailed
    gap: float  # the square root of that lead in the final order
    dense: float  # its dense score on the hybrid scale, unless the reranker has judged it
    coverage: float  # its BM25 score, as a share of the most that the question could score
    agreement: float  # 1 if dense search picks the same passage under all three weightings
    logit: float  # the reranker's score, if it ran


# An intercept, then a weight for each sign.
SEARCHED = (-3.62, 0.36, 4.36, 2.95, 1.84, 0.02, 0.0)
RERANKED = (-1.71, 2.29, 0.97, 0.0, 0.0, 0.0, 0.23)


def confidence(signs: Signs, model: tuple[float, ...]) -> float:
    odds = model[0] + sum(weight * sign for weight, sign in zip(model[1:], signs, strict=True))
    return 1 / (1 + math.exp(-odds))
