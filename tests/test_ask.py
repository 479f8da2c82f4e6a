"""`ask`, with the real encoder and cross-encoder."""

import numpy as np
import pytest
import torch
from conftest import HOTELS, run_python
from sentence_transformers import CrossEncoder

import vecsel
from vecsel import Document
from vecsel.text.export import load_pair_model
from vecsel.text.reranker import DEFAULT_RERANKERS, Reranker
from vecsel.text.terms import analyzer_for

RERANKER = DEFAULT_RERANKERS["en"][0]


@pytest.fixture
def reads(monkeypatch):
    """The passages of each call to a reranker."""
    calls, score = [], Reranker.score

    def counted(self, question, passages, analyzer):
        calls.append(passages)
        return score(self, question, passages, analyzer)

    monkeypatch.setattr(Reranker, "score", counted)
    return calls


def test_the_compiled_reranker_gives_the_scores_of_sentence_transformers(hotels):
    question, passages = "Can I bring my dog?", hotels.get("aurelia").passages
    expected = CrossEncoder(RERANKER, device="cpu").predict(
        [(question, passage) for passage in passages], activation_fn=torch.nn.Identity()
    )
    assert load_pair_model(RERANKER, "cpu")._packed
    scores = Reranker(RERANKER, "cpu").score(question, passages, analyzer_for("en"))
    np.testing.assert_allclose(scores, expected, atol=0.25)


@pytest.mark.parametrize("reranker", ["auto", None])
def test_an_answer_has_its_paragraph_and_alternatives(hotels, reranker):
    answer = hotels.ask("When is check-out?", document="aurelia", reranker=reranker)
    assert "by 11 a.m." in answer.hit.text
    paragraphs = hotels.get("aurelia").text.split("\n\n")
    assert [answer.context] == [text.strip() for text in paragraphs if answer.hit.text in text]
    hits = [answer.hit, *answer.alternatives]
    assert len({hit.passage for hit in hits}) == 5
    assert sorted(hits, key=lambda hit: -hit.score) == hits
    assert 0 < answer.confidence < 1


@pytest.mark.parametrize("reranker", ["auto", None])
@pytest.mark.parametrize("document", [None, "aurelia"])
@pytest.mark.parametrize(
    "question",
    [
        "Who won the World Cup in 1998?",
        "How do volcanoes form?",
        "Can I land my helicopter on the roof?",
        "what is the",
        '"" AND (* OR -) NEAR/3 \\',
        "???",
    ],
)
def test_a_question_with_no_answer_is_uncertain(hotels, question, document, reranker):
    assert hotels.ask(question, document=document, reranker=reranker).uncertain


def test_a_tiny_index_knows_what_it_can_answer():
    index = vecsel.Index()
    index.add(Document("a", "Breakfast is served from seven to ten."))
    for _ in range(2):
        assert not index.ask("When is breakfast served?").uncertain
        assert index.ask("Who wrote Hamlet?").uncertain
        assert index.ask("Is there a pool?").uncertain
        index.add(Document("b", "Dogs stay free. Parking costs twenty euros a night."))


def test_only_a_close_call_is_reranked(hotels, reads):
    answer = hotels.ask("Are there chargers for electric cars?")
    assert "chargers" in answer.hit.text
    assert not answer.uncertain
    assert reads == []
    hotels.ask("Can I bring my dog?")
    assert 2 <= len(reads[0]) <= 10


def test_the_reranker_corrects_the_search():
    index = vecsel.Index()
    passages = [
        "Many guests ask how much parking costs.",
        "We charge 25 euros a night to park a car.",
        "Breakfast is served from seven.",
    ]
    index.add(Document("a", passages=passages))
    assert index.ask("How much is parking?", reranker=None).hit.passage == 0
    assert index.ask("How much is parking?").hit.passage == 1


def test_the_referee_reads_only_what_the_reranker_leaves_open(hotels, reads):
    question = "Can I land my helicopter on the roof?"
    answer = hotels.ask(question)
    rivals, finalists = reads
    assert 2 <= len(finalists) <= 4
    assert set(finalists) <= set(rivals)

    # Each model's scores, taken from sentence-transformers, give the lead between the best two.
    first = hotels.ask(question, reranker=RERANKER)
    assert len(reads) == 3
    before = {hit.text: hit.score for hit in [first.hit, *first.alternatives]}
    best, second = answer.hit, answer.alternatives[0]
    logits = CrossEncoder(DEFAULT_RERANKERS["en"][1], device="cpu").predict(
        [(question, best.text), (question, second.text)], activation_fn=torch.nn.Identity()
    )
    lead = before[best.text] - before[second.text] + 0.3 * (logits[0] - logits[1])
    assert best.score - second.score == pytest.approx(lead, abs=0.1)


def test_a_heading_is_not_the_answer(hotels):
    for question, words in [
        ("Can I bring my dog?", "Dogs and cats"),
        ("Where can I leave my car?", "garage"),
    ]:
        assert words in hotels.ask(question, document="aurelia").hit.text


def test_the_same_words_in_several_documents_are_no_rivals():
    index, text = vecsel.Index(), "Check-out is at noon. Dogs stay free. We have no pool."
    index.add([Document("a", text), Document("b", text)])
    assert not index.ask("When is check-out?").uncertain


def test_the_default_reranker_is_for_english_alone(reads):
    index = vecsel.Index(language="de")
    index.add("Hunde sind erlaubt. Katzen sind nicht erlaubt.")
    assert index.ask("Was ist erlaubt?").hit == index.search("Was ist erlaubt?")[0]
    assert reads == []
    index.ask("Was ist erlaubt?", reranker=RERANKER)
    assert len(reads) == 1


def test_scope_is_kept_and_only_an_empty_one_gives_none(hotels):
    answer = hotels.ask("Can I smoke?", where={"stars": 2})
    assert {hit.document_id for hit in [answer.hit, *answer.alternatives]} == {"tiber"}
    assert hotels.ask("Can I smoke?", where={"city": "Atlantis"}) is None
    assert hotels.ask("Can I smoke?", document="tiber", where={"stars": 5}) is None
    assert vecsel.Index().ask("Can I smoke?") is None


def test_nothing_long_is_cut_off(hotels):
    filler = "The corridor was repainted in pale green during the spring. " * 400
    passages, reranker = [filler + "The sauna opens at six.", filler], Reranker(RERANKER, "cpu")
    scores = reranker.score("When does the sauna open?", passages, analyzer_for("en"))
    assert scores[0] > scores[1] + 3
    assert (
        "chargers" in hotels.ask("Well, so. " * 400 + "Chargers for electric cars? " * 100).hit.text
    )


def test_passages_without_text_can_be_answers(hotels):
    index = vecsel.Index(model=hotels.info()["model"])
    index.add(Document("a", vectors=hotels.get("aurelia").vectors))
    answer = index.ask("Can I smoke?")
    assert answer.context is None
    assert "moking" in hotels.get("aurelia").passages[answer.hit.passage]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"question": " "}, vecsel.InputError, "the question is empty"),
        ({"question": [0.1] * 384}, vecsel.InputTypeError, "expected a string"),
        ({"document": "nowhere"}, KeyError, "nowhere"),
        ({"reranker": 3}, vecsel.InputTypeError, "reranker=3"),
        ({"reranker": "./absent"}, vecsel.ModelError, "no reranker folder"),
        ({"reranker": "sentence-transformers/all-MiniLM-L6-v2"}, vecsel.ModelError, "not trained"),
    ],
)
def test_bad_arguments_are_named(hotels, arguments, error, message):
    with pytest.raises(error, match=message):
        hotels.ask(**{"question": "Is there a pool?", **arguments})


def test_asking_imports_no_torch(path):
    vecsel.Index(path).ingest(HOTELS, id="id")
    for name in DEFAULT_RERANKERS["en"]:
        load_pair_model(name, "cpu")
    script = """
        import sys, vecsel
        vecsel.Index(sys.argv[1]).ask("Can I bring my dog?")
        print("torch" in sys.modules)
        """
    assert run_python(script, path) == "False\n"
