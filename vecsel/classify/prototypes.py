"""The classes: their prototypes, the scores of texts, and new classes from a few examples."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit, logsumexp

from vecsel.classify.lexical import Features, Lexicon
from vecsel.classify.saving import State
from vecsel.records import Doubles, Floats, Integers
from vecsel.search.exact import NOT_LOCAL, Table, new_job, score_rows

_ARRAYS = ("vectors", "offsets", "sizes", "held_out", "sample", "sample_logits")
_RIDGE = 3.0


def _products(prototypes: Floats, queries: Floats) -> Floats:
    """Score with the index's exact kernel, as a segment of one passage a document."""
    rows, width = np.arange(len(prototypes), dtype=np.int32), prototypes.shape[1]
    table = Table(
        prototypes, rows, np.arange(len(rows) + 1), np.full_like(rows, -1), prototypes[:0]
    )
    job = new_job(queries, np.ones(width, np.float32), NOT_LOCAL, len(rows), distinct=False)
    for query, scores in enumerate(job.scores):
        score_rows(table, job, query, rows, scores)
    return job.scores


def _direction(points: Floats, count: int) -> tuple[Doubles, Doubles]:
    """Return the ridge direction towards the first points, and each point's score as if unseen."""
    centred = points - (centre := points.mean(axis=0, dtype=float))
    targets = (np.arange(len(points)) < count) - count / len(points)
    solved = np.linalg.solve(centred.T @ centred + _RIDGE * np.eye(len(centre)), centred.T)
    direction, leverages = solved @ targets, np.einsum("nd,dn->n", centred, solved)
    seen = centred @ direction
    left_out = (seen - leverages * targets) / (1 - leverages)
    # A lone example has no others to be judged by, so it keeps half of its own pull.
    scores = left_out + (seen - left_out) / (2 * count) + centre @ direction
    spread = scores.std() or 1
    return direction / spread, scores / spread


def _compete(scores: Doubles, rivals: Doubles, count: int, emphasis: float) -> tuple[float, float]:
    """Return the gain and the offset that make logits of the scores, beside those of the rivals."""

    def loss(line: Doubles) -> float:
        leads = line[0] * scores + line[1] - rivals
        right = emphasis * log_expit(leads[:count]).sum() + log_expit(-leads[count:]).sum()
        return float(line[0] ** 2 / 2 - right)

    gain, offset = minimize(loss, [1, rivals.mean()], bounds=[(0, None), (None, None)]).x
    return gain, offset


@dataclass(frozen=True, eq=False)
class Prototypes:
    """A class's score is `vector · prototype + offset + lexical_gain * its lexical score`."""

    vectors: Floats  # (classes, dimension)
    offsets: Floats  # (classes,); 0 for a trained class
    sizes: Integers  # (classes,): the documents of each
    held_out: Floats  # the best score of each validation document
    sample: Floats  # (n, dimension): documents that a new class must leave to their own
    sample_logits: Floats  # (n,): the logarithm of their sum over classes, as for unseen documents
    sharpness: float  # scores times this are logits
    lexical_gain: float
    lexicon: Lexicon | None

    def scores(self, texts: list[str], vectors: Floats) -> Floats:
        scores: Floats = _products(self.vectors, vectors) + self.offsets
        blank = ~vectors.any(axis=1)
        if self.lexicon is not None:
            evidence, matched = self.lexicon.read(texts)
            scores += self.lexical_gain * evidence
            blank &= ~matched
        # With no evidence, the chances are the classes' shares, and no class fits.
        floor = self.held_out.min(initial=-1)
        scores[blank] = floor + np.log(self.sizes / self.sizes.sum()) / self.sharpness
        return scores

    def with_class(self, place: int, texts: list[str], vectors: Floats) -> Self:
        """Fit one more prototype, with all others held as they are."""
        count, logits = len(vectors), self.sharpness * self.scores(texts, vectors)
        rivals = np.r_[logsumexp(logits, axis=1), self.sample_logits]
        points = np.concatenate([vectors, self.sample])
        direction, scores = _direction(points, count)
        # The new class counts as one of average size, however few its examples.
        emphasis = max(len(self.sample) / len(self.sizes) / count, 1)
        gain, offset = _compete(scores, rivals, count, emphasis)
        return dataclasses.replace(
            self,
            vectors=np.insert(self.vectors, place, direction * gain / self.sharpness, axis=0),
            offsets=np.insert(self.offsets, place, offset / self.sharpness),
            sizes=np.insert(self.sizes, place, count),
            sample=points,
            sample_logits=np.logaddexp(rivals, gain * scores + offset).astype(np.float32),
            lexicon=self.lexicon and self.lexicon.with_class(place),
        )

    def state(self) -> State:
        values = {"sharpness": self.sharpness, "lexical_gain": self.lexical_gain}
        arrays = {f"classes.{name}": getattr(self, name) for name in _ARRAYS}
        if lexicon := self.lexicon:
            values["lead"] = lexicon.lead
            arrays["lexicon.hashes"] = lexicon.features.hashes
            arrays["lexicon.scales"] = lexicon.features.scales
            arrays["lexicon.weights"] = lexicon.weights.astype(np.float16)
        return values, arrays

    @classmethod
    def restore(cls, state: State) -> Self:
        (values, arrays), lexicon = state, None
        if "lead" in values:
            features = Features(arrays["lexicon.hashes"], arrays["lexicon.scales"])
            lexicon = Lexicon(features, values["lead"], arrays["lexicon.weights"])
        return cls(
            **{name: arrays[f"classes.{name}"] for name in _ARRAYS},
            sharpness=values["sharpness"],
            lexical_gain=values["lexical_gain"],
            lexicon=lexicon,
        )
