"""Test accuracy of the default classifier beside its peers; its projection; and `add_class`."""

import copy

import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import vecsel
from bench.class_peers import fast_text, sbert_logistic, sbert_means, tfidf_svm
from bench.classed import ClassedSet, classed_parser, remember_word_vectors
from bench.confidence import calibration_error
from bench.harness import SEED, Row, report

_EXAMPLES = 10


def _nearest_prototype(classifier: vecsel.PrototypeClassifier, texts: np.ndarray) -> np.ndarray:
    """What `lexical=False` predicts, since that option leaves training as it is."""
    products = classifier.encoder_.transform(texts) @ classifier.prototypes_.vectors.T
    return classifier.classes_[products.argmax(axis=1)]


def _accuracy(data: ClassedSet, fitted: list[vecsel.PrototypeClassifier]) -> list[Row]:
    predictions = {
        "default": [one.predict(data.test_texts) for one in fitted],
        "NetVLAD + TTW alone": [_nearest_prototype(one, data.test_texts) for one in fitted],
        "TF-IDF + SVM": [tfidf_svm(data)],
        "SBERT + logistic regression": [sbert_logistic(data)],
        "fastText": [fast_text(data)],
    }
    return [{"method": method, **data.judge(*runs)} for method, runs in predictions.items()]


def _details(data: ClassedSet, classifier: vecsel.PrototypeClassifier) -> Row:
    chances, model = classifier.predict_proba(data.test_texts), classifier.fitted()
    right = classifier.classes_[chances.argmax(axis=1)] == data.test_labels
    row = {"calibration error": calibration_error(chances.max(axis=1), right)}
    ways = {
        "whole": lambda texts: model.network.encode(model.documents(list(texts))).cpu().numpy(),
        "projected": classifier.encoder_.transform,
    }
    for name, encode in ways.items():
        neighbours = KNeighborsClassifier(10, weights="distance").fit(
            encode(data.texts), data.labels
        )
        row[f"10 neighbours, {name}"] = neighbours.score(encode(data.test_texts), data.test_labels)
    return row


def _new_classes(data: ClassedSet) -> list[Row]:
    """Train without the 4th, 6th and 8th largest classes, then add each in turn."""
    classes, sizes = np.unique(data.labels, return_counts=True)
    if not len(withheld := classes[np.argsort(-sizes, kind="stable")[3:8:2]]):
        return []
    kept = np.flatnonzero(~np.isin(data.labels, withheld))
    old = ~np.isin(data.test_labels, withheld)
    trained = vecsel.PrototypeClassifier().fit(data.texts[kept], data.labels[kept])
    rejected = trained.predict(data.test_texts, otherwise="none of these") == "none of these"
    figures: dict[str, list] = {"add_class": [], "SBERT class means": []}
    for label in withheld:
        own = np.random.default_rng(SEED).permutation(np.flatnonzero(data.labels == label))[
            :_EXAMPLES
        ]
        grown, new = copy.copy(trained).add_class(label, data.texts[own]), data.test_labels == label
        predictions = grown.predict(data.test_texts), sbert_means(data, np.r_[kept, own])
        for runs, predicted in zip(figures.values(), predictions, strict=True):
            right, claimed = predicted == data.test_labels, (predicted == label) & (old | new)
            runs.append(
                (right[new].mean(), right[new].sum() / max(claimed.sum(), 1), right[old].mean())
            )
    columns = ("recall", "precision", "accuracy of the others")
    rows = [
        {"method": method, **dict(zip(columns, np.mean(runs, axis=0), strict=True))}
        for method, runs in figures.items()
    ]
    rows[0] |= {"before, rejected: known": rejected[old].mean(), "withheld": rejected[~old].mean()}
    return rows


def main() -> None:
    parser = classed_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    remember_word_vectors()
    for data in arguments.sets:
        fitted = [
            vecsel.PrototypeClassifier(random_state=seed).fit(data.texts, data.labels)
            for seed in range(arguments.seeds)
        ]
        report(
            f"classes-{data.name}",
            {"set": data.name, "seeds": arguments.seeds},
            accuracy=_accuracy(data, fitted),
            details=[_details(data, fitted[0])],
            new_classes=_new_classes(data),
        )


if __name__ == "__main__":
    main()
