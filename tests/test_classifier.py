"""`PrototypeClassifier` and `NetVLADEncoder`, as their users meet them."""

import copy
import dataclasses
import pickle
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, recall_score
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from topics import FILLER, QUICK, TOPICS, requests, topic_texts

import vecsel
from vecsel import NetVLADEncoder, PrototypeClassifier
from vecsel.classify import lexical
from vecsel.classify.calibration import fit_gains
from vecsel.classify.training import Trainer

TRAIN, TEST = topic_texts(40), topic_texts(30, seed=1)


def quick(**options):
    return PrototypeClassifier(**QUICK | options)


@pytest.fixture(scope="module")
def trained():
    return quick(steps=240).fit(*TRAIN)


@pytest.fixture(scope="module")
def default():
    return PrototypeClassifier().fit(*requests("requests"))


def test_the_default_learns_from_a_few_real_sentences(default):
    assert default.score(*requests("new")) >= 13 / 15
    vectors = default.encoder_.transform(requests("new")[0])
    assert vectors.shape == (15, 512)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"term_weights": "vector", "loss": "balanced"},
        {"term_weights": "none", "loss": "plain", "word_vectors": "skipgram"},
        {"aggregator": "vlad"},
        {"aggregator": "fisher"},
        {"recipe": "paper", "steps": 200},
    ],
    ids=str,
)
def test_each_network_learns_and_is_saved_whole(options, tmp_path):
    classifier = quick(lexical=False, **options).fit(*TRAIN)
    assert classifier.score(*TEST) > 0.9
    classifier.save(tmp_path)
    loaded = PrototypeClassifier.load(tmp_path)
    assert loaded.get_params() == classifier.get_params()
    np.testing.assert_array_equal(loaded.predict_proba(TEST[0]), classifier.predict_proba(TEST[0]))


def test_the_paper_recipe_has_the_papers_schedule(monkeypatch):
    seen = []
    monkeypatch.setattr(Trainer, "_view", lambda self, document: None)
    monkeypatch.setattr(
        Trainer, "step", lambda self, words, _, pace: seen.append((len(words), self._rates, pace))
    )
    encoder = NetVLADEncoder(word_vectors="cbow", recipe="paper", dimension=8).fit(*TRAIN)
    assert seen == [(32, (0.001, 0.001), 1)] * 8000 + [(32, (0.001, 0.001), 0.1)] * 2000
    assert encoder.model_.network.aggregator.centres.shape == (256, 96)


def test_training_stops_when_validation_gains_nothing():
    labels = np.random.default_rng(0).integers(3, size=len(TRAIN[0]))
    assert quick(steps=100_000, lexical=False).fit(TRAIN[0], labels).summary_["steps"] < 1000
    assert quick(steps=20, lexical=False).fit(*TRAIN).summary_["steps"] == 20


def test_a_seed_repeats_a_fit_and_leaves_the_callers_alone():
    before = torch.get_rng_state()
    first, again, other = (
        quick(random_state=seed).fit(*TRAIN).predict_proba(TEST[0]) for seed in (3, 3, 4)
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before, torch.get_rng_state())


def test_alone_the_score_is_the_cosine_of_the_whole_vectors(monkeypatch):
    prototypes, train = [], Trainer.train
    monkeypatch.setattr(
        Trainer,
        "train",
        lambda self, *parts: (train(self, *parts), prototypes.append(self.prototypes))[0],
    )
    classifier = quick(lexical=False, dimension=4).fit(*TRAIN)
    model = classifier.model_
    cosines = (model.network.encode(model.documents(TEST[0])) @ prototypes[0].T).cpu().numpy()
    for hits, row in zip(classifier.search_many(TEST[0], k=9), cosines, strict=True):
        assert [hit.label for hit in hits] == classifier.classes_[np.argsort(-row)].tolist()
        np.testing.assert_allclose([hit.score for hit in hits], np.sort(row)[::-1], atol=1e-3)


def test_search_predict_and_probabilities_agree(trained):
    chances = trained.predict_proba(TEST[0])
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert trained.predict(TEST[0]).tolist() == trained.classes_[chances.argmax(axis=1)].tolist()
    best, second = trained.search(TEST[0][0], k=2)
    assert (best.label, best.probability) == (TEST[1][0], pytest.approx(chances[0].max()))
    assert best.score > second.score
    assert trained.predict([]).shape == (0,)
    assert trained.predict_proba([]).shape == (0, 3)


def test_probabilities_follow_the_noise_in_the_labels():
    random, (texts, labels) = np.random.default_rng(0), topic_texts(400)
    noisy = np.where(random.random(len(labels)) < 0.45, random.permutation(labels), labels)
    chances = quick().fit(texts, noisy).predict_proba(TEST[0])
    assert chances.max(axis=1).mean() == pytest.approx(0.55 + 0.45 / 3, abs=0.08)


def test_gains_are_those_that_made_the_labels():
    random = np.random.default_rng(0)
    evidence = [random.normal(size=(4000, 5)) / 10, random.normal(size=(4000, 5))]
    labels = (9 * evidence[0] + evidence[1] + random.gumbel(size=(4000, 5))).argmax(axis=1)
    np.testing.assert_allclose(fit_gains(evidence, labels)[0], [9, 1], rtol=0.1)


def test_lexical_evidence_sees_what_word_vectors_cannot():
    texts = TRAIN[0] + [text.upper() for text in TRAIN[0]]
    classifier = quick().fit(texts, [text.isupper() for text in texts])
    assert classifier.predict([TEST[0][0], TEST[0][0].upper()]).tolist() == [False, True]


def test_a_large_corpus_is_fitted_in_shards(monkeypatch):
    sizes, svm = [], lexical._svm
    monkeypatch.setattr(lexical, "_SHARD_CHARACTERS", 5000)
    monkeypatch.setattr(
        lexical, "_svm", lambda rows, *rest: sizes.append(rows.shape[0]) or svm(rows, *rest)
    )
    classifier = quick().fit([*TRAIN[0], "comet orbit"], [*TRAIN[1], "sky"])
    assert max(sizes) < 50
    assert sum(sizes[2:]) >= 121
    best = classifier.prototypes_.lexicon.read(TEST[0])[0].argmax(axis=1)
    assert np.mean(classifier.classes_[best] == TEST[1]) > 0.9


def test_none_of_these(default):
    foreign = [
        "Who won the football match?",
        "Photosynthesis makes sugar from light.",
        "",
        "x = y + 2",
    ]
    assert set(default.predict(foreign, otherwise="none", rate=0.2)) == {"none"}
    assert np.mean(default.predict(requests("new")[0], otherwise="none") == "none") < 0.3
    mixed = default.predict(["", "The shower is leaking."], otherwise=-1)
    assert mixed.tolist() == [-1, "repairs"]
    assert default.threshold(0) <= default.threshold() < default.threshold(0.5)


def test_a_class_is_added_without_retraining(tmp_path):
    (texts, labels), (new, right) = requests("requests"), requests("new")
    rows = [row for row, label in enumerate(labels) if label != "dining"]
    classifier = PrototypeClassifier(steps=300).fit(np.array(texts)[rows], np.array(labels)[rows])
    vectors, scores = classifier.encoder_.transform(new), classifier._scores(new)
    classifier.add_class("dining", np.delete(texts, rows)[:10]).save(tmp_path)
    classifier = PrototypeClassifier.load(tmp_path)
    assert classifier.classes_.tolist() == sorted(set(labels))
    assert classifier.report(new, right).recall["dining"] >= 2 / 3
    assert classifier.score(new, right) >= 12 / 15
    np.testing.assert_array_equal(classifier.encoder_.transform(new), vectors)
    np.testing.assert_allclose(np.delete(classifier._scores(new), 2, axis=1), scores, atol=1e-6)
    lone = "Is the swimming pool heated in winter?"
    assert classifier.add_class("pool", [lone]).predict([lone]).tolist() == ["pool"]


@pytest.mark.parametrize(
    ("label", "examples", "message"),
    [
        ("law", ["court"], "already a class"),
        (7, ["cow"], "strings or numbers"),
        ("new", "cow", "list of them"),
        ("new", [], "no example"),
        ("new", ["", "xylophone"], "no example"),
        (None, ["cow"], "missing"),
    ],
)
def test_a_bad_new_class_changes_nothing(trained, label, examples, message):
    with pytest.raises(vecsel.InputError, match=message):
        trained.add_class(label, examples)
    assert len(trained.classes_) == len(trained.prototypes_.vectors) == 3


def test_explain_weighs_the_telling_words_most(trained):
    words = [word for text in TEST[0] for word in trained.explain(text)]
    telling, filler = (
        [w.weight for w in words if (w.word in FILLER.split()) == side] for side in (False, True)
    )
    assert np.mean(telling) > np.mean(filler) + 0.1
    text = "The  Cow,\nxylophone"
    cow, _, unknown = explained = trained.explain(text)[1:]
    assert [text[one.start : one.end] for one in explained] == ["Cow", ",", "xylophone"]
    assert 0 < cow.weight <= 1
    assert unknown.weight == 0
    assert list(trained.explain("")) == []


def test_an_explanation_keeps_text_as_text(trained, tmp_path):
    text, tags, shown = '<script>alert("x")</script> &amp; cow {0}\n\x1b[2J\u202e', [], []
    trained.explain(text).save(tmp_path / "page.html")
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), shown.append
    parser.feed((tmp_path / "page.html").read_text("utf-8"))
    spelled = text.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert "script" not in tags
    assert spelled in "".join(shown)
    coloured = trained.explain(text).to_terminal()
    assert re.sub(r"\x1b\[[\d;]+m", "", coloured) == spelled != coloured


def test_the_report_agrees_with_scikit_learn(trained, tmp_path):
    right = [
        "$x^$" if row % 7 == 0 else label
        for row, label in enumerate(np.random.default_rng(0).permutation(TEST[1]).tolist())
    ]
    report, predicted = trained.report(TEST[0], right), trained.predict(TEST[0])
    np.testing.assert_allclose(
        report.affinity, confusion_matrix(right, predicted, normalize="true")
    )
    assert list(report.recall.values()) == pytest.approx(
        recall_score(right, predicted, average=None)
    )
    assert report.mean_recall == pytest.approx(recall_score(right, predicted, average="macro"))
    assert report.accuracy == pytest.approx(trained.score(TEST[0], right))
    report.plot(tmp_path / "affinity.png")
    assert (tmp_path / "affinity.png").read_bytes().startswith(b"\x89PNG")


def test_both_classes_work_in_scikit_learn(trained):
    texts, labels = pd.Series(TRAIN[0], index=range(500, 620)), pd.Categorical(TRAIN[1])
    assert is_classifier(trained)
    assert not hasattr(clone(trained), "encoder_")
    assert (
        cross_val_score(make_pipeline(quick()), texts, labels, cv=2, scoring="neg_log_loss").min()
        > -0.5
    )
    pipeline = make_pipeline(NetVLADEncoder(**QUICK), LogisticRegression())
    search = GridSearchCV(
        pipeline, {"netvladencoder__clusters": np.array([2, 4])}, cv=2, error_score="raise"
    )
    assert search.fit(texts, labels).score(*TEST) > 0.9
    for twin in (pickle.loads(pickle.dumps(trained)), copy.deepcopy(trained)):
        np.testing.assert_array_equal(twin.predict_proba(TEST[0]), trained.predict_proba(TEST[0]))


@pytest.mark.parametrize("with_lexicon", [True, False])
def test_texts_with_nothing_to_go_on_get_the_classes_shares(with_lexicon):
    texts, labels = topic_texts(20, topics=("farm", "sea", "sea", "sea"))
    texts = [f"{text}." for text in texts]
    classifier = quick(lexical=with_lexicon).fit(
        [*texts, "", None, " "], [*labels, "sea", "sea", "farm"]
    )
    assert classifier.summary_["skipped_without_text"] == 3
    blank = ["", "  \n", None, float("nan"), "жжж, 語."]
    np.testing.assert_allclose(classifier.predict_proba(blank), [[0.25, 0.75]] * 5, atol=1e-4)
    assert set(classifier.predict(blank, otherwise="none", rate=0)) == {"none"}
    assert not classifier.encoder_.transform(blank).any()


def test_classes_of_one_example_are_learned():
    texts = list(TOPICS.values())
    classifier = quick().fit(texts, [4.0, 3.0, 2.0, 1.0])
    assert classifier.predict(texts).tolist() == [4, 3, 2, 1]
    with pytest.raises(vecsel.ModelError, match="too few"):
        classifier.threshold()
    assert np.isfinite(quick().fit(["a", "a"], [0, 1]).predict_proba(["a"])).all()


def test_a_document_of_100000_words_counts_to_its_end():
    long = "the old day was there " * 10_000 + "judge court appeal jury the " * 10_000
    classifier = quick().fit([*TRAIN[0], long], [*TRAIN[1], "law"])
    assert classifier.predict(
        [long, long.replace("judge court appeal jury", "cow barn hay goat")]
    ).tolist() == ["law", "farm"]
    assert len(classifier.explain(long)) == 100_000


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        (["a", "b"], ["x", "x"], "2 or more classes, but got 1"),
        ([], [], "2 or more classes"),
        (["a", "b"], ["x", None], "label 1 is missing"),
        (["a", "b"], [1, float("nan")], "label 1 is missing"),
        (["a", "b"], pd.array([1, None]), "label 1 is missing"),
        (["a", "b"], None, "got no labels"),
        (["a", "b"], ["x"], "1 labels for 2 texts"),
        (["a", "b"], ["x", 1], "strings or numbers"),
        (["a", "b"], [0.5, 1.5], "one string or whole number"),
        (["a", "b"], [["x"], ["y"]], "one string or whole number"),
        (["a", "b", ""], "xyz", "str as the labels"),
        (["a", "b", ""], ["x", "y", "z"], "class 'z' is empty"),
        (["a", 3], [0, 1], "text 1 is of type int"),
        (["a", "\ud800"], [0, 1], "not valid Unicode"),
        (["a", "b" * 2_000_001], [0, 1], "limit is 2,000,000"),
        (["a"] * 1001, range(1001), "limit is 1,000"),
        (pd.DataFrame({"a": ["x", "y"], "b": ["x", "y"]}), [0, 1], "one column"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_bad_examples_are_named_and_keep_the_last_fit(trained, texts, labels, message):
    before = trained.model_
    with pytest.raises(vecsel.InputError, match=message):
        trained.fit(texts, labels)
    assert trained.model_ is before


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(PrototypeClassifier)])
def test_a_bad_option_is_named(name):
    with pytest.raises(vecsel.InputError, match=f"got {name}=-1"):
        quick(**{name: -1}).fit(*TRAIN)


@pytest.mark.parametrize(
    "use", [lambda one: one.predict(["a"]), lambda one: one.explain("a"), lambda one: one.save("x")]
)
def test_use_before_fit_is_an_error(use):
    with pytest.raises(vecsel.NotFittedError, match="call fit"):
        use(PrototypeClassifier())
