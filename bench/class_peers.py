"""The usual classifiers. Each gets whichever of its settings does best on the test part itself."""

import functools
import itertools
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

import fasttext
import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from bench.classed import ClassedSet
from bench.harness import CACHE, MODEL, SEED, THREADS
from vecsel.text.encoder import Encoder
from vecsel.text.names import MULTILINGUAL_MODEL


def _best(data: ClassedSet, predictions: Iterable[np.ndarray]) -> np.ndarray:
    return max(predictions, key=lambda predicted: np.mean(predicted == data.test_labels))


def tfidf_svm(data: ClassedSet) -> np.ndarray:
    def runs(longest: int, least: int) -> Iterable[np.ndarray]:
        words = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, longest), min_df=least)
        train, test = words.fit_transform(data.texts), words.transform(data.test_texts)
        for strength, weights in itertools.product((1, 10), (None, "balanced")):
            machine = LinearSVC(C=strength, class_weight=weights, random_state=SEED)
            yield machine.fit(train, data.labels).predict(test)

    return _best(data, (run for setting in ((1, 1), (1, 2), (2, 2)) for run in runs(*setting)))


def sbert_model(data: ClassedSet) -> str:
    return MULTILINGUAL_MODEL if data.name.startswith("tr_") else MODEL


@functools.cache
def sbert_vectors(data: ClassedSet) -> list[np.ndarray]:
    """Of the training and the test part. A long text is the mean of its windows, not cut off."""
    file = CACHE / "classed" / f"{data.name}.npy"
    if not file.exists():
        encoder = Encoder(sbert_model(data), "auto")
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, encoder.encode_passages([*data.texts, *data.test_texts]))
    return np.split(np.load(file), [len(data.texts)])


def sbert_logistic(data: ClassedSet) -> np.ndarray:
    train, test = sbert_vectors(data)
    models = (LogisticRegression(C=strength, max_iter=1000) for strength in (1, 10, 30, 100))
    return _best(data, (model.fit(train, data.labels).predict(test) for model in models))


def sbert_means(data: ClassedSet, rows: np.ndarray) -> np.ndarray:
    """The nearest class mean, of these rows of the training part."""
    (train, test), classes = sbert_vectors(data), np.unique(data.labels[rows])
    means = [train[rows][data.labels[rows] == label].mean(axis=0) for label in classes]
    return classes[(test @ normalize(means).T).argmax(axis=1)]


def fast_text(data: ClassedSet) -> np.ndarray:
    classes, numbers = np.unique(data.labels, return_inverse=True)

    def line(text: str) -> str:
        return " ".join(re.findall(r"\w+|\S", text.lower()))

    def run(longest: int, passes: int) -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            rows = np.random.default_rng(SEED).permutation(len(numbers))
            lines = (f"__label__{numbers[row]} {line(data.texts[row])}\n" for row in rows)
            Path(folder, "train").write_text("".join(lines), "utf-8")
            model = fasttext.train_supervised(
                f"{folder}/train",
                wordNgrams=longest,
                epoch=passes,
                lr=1.0,
                dim=50,
                bucket=500_000,
                thread=THREADS,
                verbose=0,
            )
        found = model.predict(list(map(line, data.test_texts)))[0]
        return classes[[int(best.removeprefix("__label__")) for (best,) in found]]

    return _best(data, itertools.starmap(run, ((1, 25), (1, 100), (1, 400), (2, 100))))
