"""Checks `ask`'s confidence on held-out questions or, with --fit, fits it on the others."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_expit
from sklearn.metrics import roc_auc_score

import vecsel
from bench.harness import SEED, Row, report
from bench.labelled import LabelledSet, sets_parser
from vecsel.answers import ask
from vecsel.answers.confidence import UNCERTAIN, Signs
from vecsel.answers.evidence import ask_request, gather
from vecsel.search.modes import Queries
from vecsel.text.encoder import Encoder
from vecsel.text.reranker import DEFAULT_RERANKERS, Reranker

# The ways in which a question is asked for fitting, and the share of each.
_MIX = {"its document": 0.6, "all": 0.1, "alone": 0.2, "another document": 0.07, "removed": 0.03}


def _scopes(labelled: LabelledSet, questions: list[Row], way: str) -> Iterator[dict[str, Any]]:
    """Yield each question's scope. Two of the ways leave its answer out."""
    random = np.random.default_rng(SEED)
    documents = sorted({row["doc_id"] for row in labelled.passages})
    paragraph_of = {row["passage_id"]: row.get("paragraph_id") for row in labelled.passages}
    for question in questions:
        own, where = question["doc_id"], None
        if way == "another document":
            own = documents[documents.index(own) - random.integers(1, len(documents))]
        elif way == "removed":
            paragraphs = [*filter(None, map(paragraph_of.get, question["answers"]))]
            where = {
                "passage_id": {"$nin": question["answers"]},
                "paragraph_id": {"$nin": paragraphs},
            }
        yield {"document": None if way == "all" else own, "where": where}


def _is_right(question: Row, hit: vecsel.Hit) -> bool:
    return hit.metadata["passage_id"] in question["answers"]


def _shortlists(labelled: LabelledSet, count: int) -> Iterator[tuple[Row, ask.Shortlist]]:
    index, pool = labelled.index(), itertools.cycle(labelled.part(tuning=True))
    encoder = Encoder(index.info()["model"], "auto")
    count = min(count, max(len(labelled.part(tuning=True)), 1200))  # a small set repeats
    for way, share in _MIX.items():
        questions = list(itertools.islice(pool, round(share * count)))
        for question, scope in zip(questions, _scopes(labelled, questions, way), strict=True):
            asked = vecsel.Index() if way == "alone" else index
            if way == "alone":
                asked.add(index.get(question["doc_id"]))
            searcher, text = asked._current(), question["text"]
            request = ask_request(searcher.snapshot, scope["where"])
            location = scope["document"] and searcher.snapshot.locate(scope["document"])
            vector = encoder.encode_queries([text])
            evidence = gather(searcher, request, location, Queries([text], vector))
            if evidence.hits:
                yield question, ask.Shortlist(text, "en", evidence)


def _logistic(examples: list[tuple[Signs, bool]]) -> tuple[float, ...]:
    """No weight may be negative: one that is would only correct for this data's quirks."""
    signs = np.array([(1, *signs) for signs, _ in examples])
    right = np.array([r for _, r in examples])

    def loss(weights: np.ndarray) -> float:
        return -log_expit((2 * right - 1) * (signs @ weights)).sum() + 0.05 * weights @ weights

    # Beside the lead, agreement adds nothing on these sets; it keeps a small weight for others.
    bounds = [(None, None)] + [(0.1 * (sign == "agreement"), None) for sign in Signs._fields]
    return tuple(minimize(loss, np.zeros(len(bounds)), bounds=bounds).x.round(2).tolist())


def _fit(sets: list[LabelledSet], count: int) -> None:
    cases = [
        (question, shortlist)
        for labelled in sets
        for question, shortlist in _shortlists(labelled, count)
    ]

    def examples() -> list[tuple[Signs, bool]]:
        return [
            (found.signs(), _is_right(question, found.ranked()[0])) for question, found in cases
        ]

    ask.SEARCHED = _logistic(examples())  # it decides which calls are close
    cases = [(question, shortlist) for question, shortlist in cases if shortlist.is_close()]
    first, referee = (Reranker(name, "auto") for name in DEFAULT_RERANKERS["en"])
    for _, shortlist in cases:
        shortlist.rerank(first)
    ask.RERANKED = _logistic(examples())  # and this, which stay open
    cases = [(question, shortlist) for question, shortlist in cases if shortlist.is_open()]
    for _, shortlist in cases:
        shortlist.settle(referee)
    print(
        f"SEARCHED = {ask.SEARCHED}\nRERANKED = {ask.RERANKED}\nREFEREED = {_logistic(examples())}"
    )


def calibration_error(chances: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, over ten bins of equal width."""
    bins = (chances * 10).astype(int).clip(max=9)
    return float(np.abs(np.bincount(bins, chances - right)).sum() / len(right))


def _check(labelled: LabelledSet, count: int) -> Row:
    index, questions = labelled.index(), labelled.part(tuning=False, most=count)
    answers = [index.ask(row["text"], document=row["doc_id"]) for row in questions]
    right = np.array([_is_right(row, one.hit) for row, one in zip(questions, answers, strict=True)])
    chances = np.array([answer.confidence for answer in answers])
    row = {
        "set": labelled.name,
        "questions": len(questions),
        "AUC": roc_auc_score(right, chances),
        "calibration error": calibration_error(chances, right),
        "uncertain": np.mean(chances < UNCERTAIN),
        "right if not": right[chances >= UNCERTAIN].mean(),
    }
    for way in ("another document", "removed"):
        pairs = zip(questions[:300], _scopes(labelled, questions, way), strict=False)
        answers = [index.ask(question["text"], **scope) for question, scope in pairs]
        row[f"uncertain, {way}"] = np.mean([answer.uncertain for answer in answers if answer])

    explanations = [index.explain(row["text"], document=row["doc_id"]) for row in questions]
    bests = [explanation.views["none"].hits[0] for explanation in explanations]
    right = np.array(list(map(_is_right, questions, bests)))
    agree = np.array([explanation.agree for explanation in explanations])
    return row | {
        "crowding AUC": roc_auc_score(
            ~right, [explanation.crowding for explanation in explanations]
        ),
        "weightings disagree": np.mean(~agree),
        "dense right if so": right[~agree].mean(),
        "if not": right[agree].mean(),
    }


def main() -> None:
    parser = sets_parser(__doc__)
    parser.add_argument("--fit", action="store_true", help="print new weights for confidence.py")
    parser.add_argument("--questions", type=int, default=3000, help="at most, from each set")
    arguments = parser.parse_args()
    if arguments.fit:
        _fit(arguments.sets, arguments.questions)
    else:
        report(
            "confidence",
            {},
            confidence=[_check(one, arguments.questions) for one in arguments.sets],
        )


if __name__ == "__main__":
    main()
