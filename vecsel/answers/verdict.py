"""What a closer reading adds to a passage's hybrid score. The weights come from tuning sets."""

import math
import re

from vecsel.records import Hit
from vecsel.text.split import is_heading

_DOUBTFUL = -4.0  # a logit; lower ones say little about which passage is better
_PRONOUN_FIRST = re.compile(
    r"\W*(?:\w+\W+){0,3}(?:he|she|it|they|this|these|his|her|its|their)\b", re.IGNORECASE
)
_SEVERAL_SENTENCES = re.compile(r"[a-z)][.!?]\s+[A-Z]")


def _from_context(hit: Hit, text: str, score_before: float) -> float:
    """The reranker underrates a lone sentence whose subject is named before it."""
    if _SEVERAL_SENTENCES.search(text):
        return 0.0
    return (
        3.5 * max(score_before - hit.score, 0)
        + 0.7 * bool(_PRONOUN_FIRST.match(text))
        + 0.35 / (1 + hit.passage)  # a document's first sentences tend to sum it up
    )


def bonuses(rivals: list[Hit], logits: list[float], coverages: list[float]) -> list[float]:
    """Return a bonus for each rival, of which the least is 0."""
    # The smaller signs only break ties among passages that look like answers.
    trust = 1 / (1 + math.exp(min((_DOUBTFUL - max(logits)) / 2, 50)))
    before = {(hit.document_id, hit.passage + 1): hit.score for hit in rivals}
    found = []
    for hit, logit, coverage in zip(rivals, logits, coverages, strict=True):
        text, score_before = hit.text or "", before.get((hit.document_id, hit.passage), hit.score)
        found.append(
            0.5 * max(logit, _DOUBTFUL + 0.35 * (logit - _DOUBTFUL))
            + trust * (_from_context(hit, text, score_before) + coverage)
            - 3.0 * is_heading(text)  # the reranker likes them, but they answer nothing
        )
    return [bonus - min(found) for bonus in found]
