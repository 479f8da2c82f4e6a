"""How likely an answer is to be right: three logistic models, fitted by `bench.confidence`."""

import math
from typing import NamedTuple

UNCERTAIN = 0.65  # a lower confidence is flagged


class Signs(NamedTuple):
    """What speaks for the best passage. Each is bounded, so that none can outvote the rest."""

    lead: float  # in hybrid score, over the best passage with other words; negative if it trailed
    gap: float  # the square root of that lead in the final order
    dense: float  # its dense score, on the hybrid scale
    topical: float  # the same up to 0.3, below which a passage is on another subject
    coverage: float  # its BM25 score, as a share of the most that the question could score
    agreement: float  # 1 if dense search picks the same passage under all three weightings
    endorsement: float  # the reranker's logit above 3; right paraphrases often score far lower
    ruling: float  # the referee's logit above 2


# An intercept, then a weight for each sign.
SEARCHED = (-6.03, 1.3, 4.46, 0.34, 14.88, 0.25, 0.1, 0.0, 0.0)
RERANKED = (-3.67, 1.91, 1.2, 0.0, 8.86, 0.0, 0.1, 0.2, 0.0)
REFEREED = (-4.13, 2.45, 1.15, 0.0, 6.62, 0.0, 0.33, 0.01, 0.48)


def confidence(signs: Signs, model: tuple[float, ...]) -> float:
    odds = model[0] + sum(weight * sign for weight, sign in zip(model[1:], signs, strict=True))
    return 1 / (1 + math.exp(-odds))
