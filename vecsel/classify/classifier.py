"""`PrototypeClassifier`: a text's class is that of the best prototype."""

import numbers
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp, softmax
from sklearn.base import ClassifierMixin

from vecsel.checks import check_whole
from vecsel.classify.calibration import fit_gains
from vecsel.classify.encoder import NetVLADEncoder
from vecsel.classify.estimator import Estimator, read_examples
from vecsel.classify.inputs import (
    check_alike,
    check_class_count,
    check_document,
    check_documents,
    check_label,
    check_labels,
)
from vecsel.classify.lexical import fit_lexicon
from vecsel.classify.prototypes import Prototypes
from vecsel.classify.recipes import REJECTED_RATE
from vecsel.classify.report import Report
from vecsel.classify.saving import State
from vecsel.errors import InputError, ModelError
from vecsel.progress import run_with_clock
from vecsel.records import ClassHit, Doubles, Floats, Label

_CHUNK = 4096  # texts whose vectors are held at once


def _check_rate(rate: Any) -> None:
    if not isinstance(rate, numbers.Real) or not 0 <= float(rate) < 1:
        raise InputError(f"got rate={rate!r}, expected a number from 0 to under 1")


@dataclass(kw_only=True, eq=False, repr=False)
class PrototypeClassifier(ClassifierMixin, Estimator):
    """Trains a `NetVLADEncoder` and a prototype for each class.

    With `lexical`, a class's score also counts the text's words and runs of characters.
    """

    lexical: bool = True

    def fit(self, X: Any, y: Any) -> Self:
        """Train on texts `X` and their labels `y`. Blank texts are left out."""
        if not isinstance(self.lexical, bool | np.bool_):
            raise InputError(f"got lexical={self.lexical!r}, expected True or False")
        examples, seed = read_examples(X, y), self._seed()
        fit = self._train(examples, seed)
        lexicon, evidence, right = None, [fit.cosines], examples.labels[fit.validation]
        if self.lexical:
            lexicon, scores = run_with_clock(
                "weighing words and spellings",
                lambda: fit_lexicon(
                    examples.texts, examples.labels, fit.validation, fit.cosines, seed
                ),
            )
            evidence.append(scores)
        gains, _ = fit_gains(evidence, right)
        logits = np.tensordot(gains, evidence, 1)
        sums = logsumexp(logits, axis=1) if len(logits) else gains[0] * 0.2
        self.prototypes_ = Prototypes(
            vectors=fit.prototypes,
            offsets=np.zeros(len(fit.prototypes), np.float32),
            sizes=np.bincount(examples.labels),
            held_out=(logits.max(axis=1) / gains[0]).astype(np.float32),
            sample=fit.sample,
            sample_logits=np.random.default_rng(seed)
            .choice(np.atleast_1d(sums), len(fit.sample))
            .astype(np.float32),
            sharpness=float(gains[0]),
            lexical_gain=float(gains[1:].sum() / gains[0]),
            lexicon=lexicon,
        )
        self.model_, self.classes_ = fit.model, examples.classes
        self.summary_ = {
            "documents": len(examples.texts),
            "classes": len(examples.classes),
            "word_vectors": fit.model.words.name,
            "steps": fit.steps,
            "validation_documents": len(right),
            "validation_accuracy": float(np.mean(logits.argmax(axis=1) == right))
            if len(right)
            else None,
            "without_known_words": fit.unread,
            "skipped_without_text": examples.skipped,
        }
        return self

    @property
    def encoder_(self) -> NetVLADEncoder:
        """The fitted encoder. Fitting this classifier again leaves it as it is."""
        encoder = NetVLADEncoder()
        encoder._copy_options(self.get_params())
        encoder.model_ = self.fitted()
        return encoder

    def _scores(self, texts: Any) -> Floats:
        model, checked = self.fitted(), check_documents(texts)
        parts = (checked[start : start + _CHUNK] for start in range(0, len(checked) or 1, _CHUNK))
        return np.concatenate(
            [self.prototypes_.scores(part, model.project(part)) for part in parts]
        )

    def _chances(self, scores: Floats) -> Doubles:
        logits: Doubles = self.prototypes_.sharpness * scores.astype(float)
        return softmax(logits, axis=1) if len(logits) else logits

    def threshold(self, rate: float = REJECTED_RATE) -> float:
        """Return the score at or under which about `rate` of the known classes' texts fall."""
        self.fitted()
        _check_rate(rate)
        if not len(self.prototypes_.held_out):
            raise ModelError(
                "too few texts were trained on to tell when no class fits; use 4 or more a class"
            )
        return float(np.quantile(self.prototypes_.held_out, rate, method="weibull"))

    def predict(
        self, X: Any, *, otherwise: Label | None = None, rate: float = REJECTED_RATE
    ) -> NDArray[Any]:
        """Return each text's best class, or else `otherwise` if it is not above the threshold."""
        _check_rate(rate)
        least = -np.inf if otherwise is None else self.threshold(rate)
        scores = self._scores(X)
        labels: NDArray[Any] = self.classes_[scores.argmax(axis=1)]
        if otherwise is None:
            return labels
        alike = np.asarray(otherwise).dtype.kind == labels.dtype.kind
        return np.where(
            scores.max(axis=1) > least, labels if alike else labels.astype(object), otherwise
        )

    def predict_proba(self, X: Any) -> Doubles:
        """Return (texts, classes) chances, in the order of `classes_`. Each row adds up to 1."""
        return self._chances(self._scores(X))

    def search(self, text: str, k: int = 3) -> list[ClassHit]:
        """Return the k best classes for a text, best first."""
        return self.search_many([check_document(text, "the text")], k)[0]

    def search_many(self, texts: Any, k: int = 3) -> list[list[ClassHit]]:
        """Do as `search` for each text."""
        k, scores = check_whole("k", k, 1, 10**9), self._scores(texts)
        labels, best = self.classes_.tolist(), np.argsort(-scores, kind="stable")[:, :k].tolist()
        return [
            [ClassHit(labels[place], float(row[place]), float(chances[place])) for place in places]
            for places, row, chances in zip(best, scores, self._chances(scores), strict=True)
        ]

    def add_class(self, label: Label, examples: Any) -> Self:
        """Add a class from some of its texts. The encoder and the other classes are kept."""
        model, known, label = self.fitted(), self.classes_.tolist(), check_label(label, "the label")
        if label in known:
            raise InputError(f"there is already a class {label!r}; to change it, fit again")
        check_alike([known[0], label])
        check_class_count(len(known) + 1)
        texts = list(filter(None, check_documents(examples)))
        vectors = model.project(texts)
        if not vectors.any():
            raise InputError(f"got no example of {label!r} with a word that this classifier knows")
        classes = sorted([*known, label])
        self.prototypes_ = self.prototypes_.with_class(classes.index(label), texts, vectors)
        self.classes_, self.summary_ = np.array(classes), self.summary_ | {"classes": len(classes)}
        return self

    def report(self, X: Any, y: Any) -> Report:
        """Compare the predictions for texts `X` with their right labels `y`."""
        self.fitted()
        texts = check_documents(X)
        if not (labels := check_labels(y, len(texts))):
            raise InputError("got no texts to report on")
        check_alike([labels[0], self.classes_[0].item()])
        return Report.of(labels, self.predict(texts).tolist())

    def _state(self) -> State:
        (values, arrays), (own_values, own_arrays) = super()._state(), self.prototypes_.state()
        own_values |= {"classes": self.classes_.tolist(), "summary": self.summary_}
        return values | {"classifier": own_values}, arrays | own_arrays

    def _restore(self, state: State) -> None:
        if not (values := state[0].get("classifier")):
            raise ModelError("this folder holds an encoder and no classes; use NetVLADEncoder.load")
        super()._restore(state)
        self.prototypes_ = Prototypes.restore((values, state[1]))
        self.classes_, self.summary_ = np.array(values["classes"]), values["summary"]
