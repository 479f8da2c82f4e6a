import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import ndcg_score

import vecsel
from vecsel import Document
from vecsel.text.encoder import Encoder

QUESTIONS = [
    "pets",
    "When must I leave?",
    "car",
    "Is food included?",
    "noise",
    "a cot",
    "money back",
]


@pytest.fixture(scope="module")
def numbered(hotels):
    """The hotels, each passage with a `passage_id`."""
    index = vecsel.Index(model=hotels.info()["model"])
    for id in ("aurelia", "tiber"):
        stored = hotels.get(id)
        names = [{"passage_id": f"{id}#{n}"} for n in range(len(stored.passages))]
        index.add(
            Document(id, passages=stored.passages, vectors=stored.vectors, passage_metadata=names)
        )
    return index


def test_measures_match_scikit_learn_and_scipy(numbered, monkeypatch):
    # One at a time, as `search` does: a vector's last digits depend on its batch.
    encode = Encoder.encode_queries
    monkeypatch.setattr(
        Encoder,
        "encode_queries",
        lambda self, texts: np.vstack([encode(self, [text]) for text in texts]),
    )
    random, rows = np.random.default_rng(0), []
    for text in QUESTIONS:
        for id in ("aurelia", None):
            near = [hit.metadata["passage_id"] for hit in numbered.search(text, 12, document=id)]
            answers = random.choice(near, 3, replace=False).tolist()
            rows.append({"text": text, "doc_id": id, "answers": answers, "grades": [1, 2, 3]})
    evaluation = numbered.evaluate(rows)
    assert (evaluation.questions, evaluation.match, len(evaluation.methods)) == (
        14,
        "passage_id",
        8,
    )

    def measures(mode, weighting):
        for row in rows:
            hits = numbered.search(
                row["text"], 10, document=row["doc_id"], mode=mode, weighting=weighting
            )
            grade = dict(zip(row["answers"], row["grades"], strict=True))
            gains = [grade.pop(hit.metadata["passage_id"], 0) for hit in hits]
            gains += [0] * (10 - len(gains)) + list(grade.values())
            rank = np.flatnonzero(gains)[0] + 1
            yield (
                rank == 1,
                (rank <= 10) / rank,
                ndcg_score([gains], [-np.arange(len(gains))], k=10),
            )

    baseline = np.array(list(measures("dense", "none"))).T
    for method in evaluation.methods[1:-1]:
        expected = np.array(list(measures(method.mode, method.weighting))).T
        for measure, values, base in zip(
            (method.top1, method.mrr, method.ndcg), expected, baseline, strict=True
        ):
            assert (measure.value, measure.gain) == pytest.approx(
                (values.mean(), (values - base).mean())
            )
            interval = (
                stats.ttest_rel(values, base).confidence_interval()
                if (values != base).any()
                else (0, 0)
            )
            assert measure.interval == pytest.approx(tuple(interval))
    asked = [numbered.ask(row["text"], document=row["doc_id"]).hit for row in rows]
    right = [
        hit.metadata["passage_id"] in row["answers"] for hit, row in zip(asked, rows, strict=True)
    ]
    assert evaluation.method("ask").top1.value == pytest.approx(np.mean(right))


def test_answers_may_be_words_or_documents_under_other_headers(hotels):
    frame = pd.DataFrame(
        {
            " Question": ["Is there a curfew?", "Is there a curfew?", None, "No label"],
            "ANSWER": ["NO  curfew", "not in any passage", "x", None],
        }
    )
    evaluation = hotels.evaluate(frame, match="text", ask=False)
    assert (evaluation.questions, evaluation.skipped, evaluation.absent) == (2, 2, 1)
    assert evaluation.method("keyword").top1.value == 0.5
    assert hotels.evaluate(frame[:1], ask=False).match == "text"

    evaluation = hotels.evaluate([{"q": "curfew", "gold": "tiber"}], text="q", answers="gold")
    assert evaluation.match == "document"
    assert evaluation.method("hybrid", "global").ndcg.value == 1
    assert evaluation.method("ask").top1.interval is None


def test_an_answer_inside_a_number_is_no_match(hotels):
    rows = [
        {"text": "How much is a late check-out?", "document": "aurelia", "answers": answers}
        for answers in ("40", ["4 p.m."], "0 euros")
    ]
    evaluation = hotels.evaluate(rows, ask=False)
    assert (evaluation.method("keyword").top1.value, evaluation.absent) == (pytest.approx(2 / 3), 1)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"text": "pets"}, {}, "no answers column"),
        ({"text": "pets", "answers": "zebra"}, {}, "too few of the answers, such as 'zebra'"),
        ({"text": "pets", "answers": "tiber"}, {"match": "city"}, "as 'city'"),
        ({"text": "pets", "answers": "tiber", "doc_id": "ritz"}, {}, "no document with the id"),
        ({"text": "pets", "answers": ["tiber"], "grades": [1, 2]}, {}, "row 0 .* number for each"),
        ({"text": 5, "answers": "tiber"}, {}, "expected a string"),
        ({"text": "", "answers": "tiber"}, {}, "none of the 1 rows"),
    ],
)
def test_labels_that_cannot_be_used_are_named(hotels, row, options, message):
    with pytest.raises(vecsel.VecselError, match=message):
        hotels.evaluate([row], **options)
