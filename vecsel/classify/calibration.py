"""Turns kinds of evidence into logits, by how each does on documents that it was not fitted on."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from vecsel.records import Doubles, Floats, Integers

_USUAL = np.array([20.0, 3.0])  # the gains of the cosine and of the lexical score
_DOUBT = 0.5  # how far their logarithms tend to stray; it keeps a few documents from ruling


def fit_gains(evidence: list[Floats], labels: Integers) -> tuple[Doubles, float]:
    """Return the gains of the cosines and, if given, of the lexical scores, and the log loss."""
    scores, usual = np.array(evidence, float), _USUAL[: len(evidence)]

    def loss(strays: Doubles) -> float:
        chances = log_softmax(np.tensordot(usual * np.exp(strays), scores, 1), axis=1)
        return float(
            strays @ strays / (2 * _DOUBT**2) - chances[np.arange(len(labels)), labels].sum()
        )

    best = minimize(loss, np.zeros(len(usual)), bounds=[(-5, 5)] * len(usual))
    return usual * np.exp(best.x), best.fun / max(len(labels), 1)
