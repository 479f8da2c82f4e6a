"""The usual classifiers. Those with settings get the best on a fifth of the training part."""

import functools
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import fasttext
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from bench.classed import ClassedSet
from bench.harness import CACHE, MODEL, SEED, THREADS
from bench.labelled import MULTILINGUAL
from vecsel.text.encoder import Encoder


def _tuned(run: Callable, settings: Iterable[Any], train: Any, labels: Any, test: Any) -> Any:
    fitting, held, fitting_labels, right = train_test_split(
        train, labels, test_size=0.2, random_state=SEED
    )
    best = max(settings, key=lambda one: np.mean(run(one, fitting, fitting_labels, held) == right))
    return run(best, train, labels, test)


def tfidf_svm(data: ClassedSet) -> np.ndarray:
    def run(setting: tuple[int, float], texts: Any, labels: Any, test: Any) -> Any:
        words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, setting[0]))
        machine = LinearSVC(C=setting[1], random_state=SEED).fit(words.fit_transform(texts), labels)
        return machine.predict(words.transform(test))

    return _tuned(run, itertools.product((1, 2), (1, 10)), data.texts, data.labels, data.test_texts)


@functools.cache
def sbert_vectors(data: ClassedSet) -> list[np.ndarray]:
    """Of the training and the test part. A long text is the mean of its windows, not cut off."""
    file = CACHE / "classed" / f"{data.name}.npy"
    if not file.exists():
        encoder = Encoder(MULTILINGUAL if data.name.startswith("tr_") else MODEL, "auto")
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, encoder.encode_passages([*data.texts, *data.test_texts]))
    return np.split(np.load(file), [len(data.texts)])


def sbert_logistic(data: ClassedSet) -> np.ndarray:
    def run(strength: float, vectors: Any, labels: Any, test: Any) -> Any:
        return LogisticRegression(C=strength, max_iter=1000).fit(vectors, labels).predict(test)

    train, test = sbert_vectors(data)
    return _tuned(run, (1, 10, 30, 100), train, data.labels, test)


def sbert_means(data: ClassedSet, rows: np.ndarray) -> np.ndarray:
    """The nearest class mean, of these rows of the training part."""
    (train, test), classes = sbert_vectors(data), np.unique(data.labels[rows])
    means = [train[rows][data.labels[rows] == label].mean(axis=0) for label in classes]
    return classes[(test @ normalize(means).T).argmax(axis=1)]


def fast_text(data: ClassedSet) -> np.ndarray:
    classes, numbers = np.unique(data.labels, return_inverse=True)

    def line(text: str) -> str:
        return " ".join(re.findall(r"\w+|\S", text.lower()))

    def run(setting: tuple[int, int], texts: Any, labels: Any, test: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            rows = np.random.default_rng(SEED).permutation(len(texts))
            lines = (f"__label__{labels[row]} {line(texts[row])}\n" for row in rows)
            Path(folder, "train").write_text("".join(lines), "utf-8")
            model = fasttext.train_supervised(
                f"{folder}/train",
                wordNgrams=setting[0],
                epoch=setting[1],
                lr=1.0,
                dim=50,
                bucket=500_000,
                thread=THREADS,
                verbose=0,
            )
        found = model.predict(list(map(line, test)))[0]
        return np.array([int(best.removeprefix("__label__")) for (best,) in found])

    settings = ((1, 25), (1, 100), (1, 400), (2, 100))
    return classes[_tuned(run, settings, data.texts, numbers, data.test_texts)]
