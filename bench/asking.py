"""The time and accuracy of `ask`, beside sentence-transformers reranking its top 10."""

import os
from functools import partial

import numpy as np

from bench.harness import MODEL, NO_TELEMETRY, Row, race, report
from bench.labelled import LabelledSet, sets_parser
from vecsel.text.reranker import DEFAULT_RERANKERS


def _compare(labelled: LabelledSet, count: int) -> list[Row]:
    import torch
    from sentence_transformers import CrossEncoder, SentenceTransformer, util

    index, questions = labelled.index(), labelled.part(tuning=False, most=count)
    encoder = SentenceTransformer(MODEL, device="cpu")
    reranker = CrossEncoder(DEFAULT_RERANKERS["en"][0], device="cpu")
    documents = {id: index.get(id) for id in {question["doc_id"] for question in questions}}
    vectors = {id: torch.tensor(document.vectors) for id, document in documents.items()}
    names: dict[str, list[str]] = {}
    for row in labelled.passages:
        names.setdefault(row["doc_id"], []).append(row["passage_id"])

    def ours(text: str, id: str) -> int:
        return index.ask(text, document=id).hit.passage

    def theirs(text: str, id: str) -> int:
        (hits,) = util.semantic_search(
            encoder.encode(text, convert_to_tensor=True), vectors[id], top_k=10
        )
        scores = reranker.predict(
            [(text, documents[id].passages[hit["corpus_id"]]) for hit in hits]
        )
        return hits[np.argmax(scores)]["corpus_id"]

    methods = {"vecsel": ours, "sentence-transformers": theirs}
    right: dict[str, list[bool]] = {name: [] for name in methods}
    seconds = dict.fromkeys(methods, 0.0)

    def run(name: str, batch: list[Row]) -> None:
        for row in batch:
            passage = methods[name](row["text"], row["doc_id"])
            right[name].append(names[row["doc_id"]][passage] in row["answers"])

    for method in methods.values():
        method(questions[0]["text"], questions[0]["doc_id"])
    for start in range(0, len(questions), 50):  # each question is asked once, and they take turns
        works = {name: partial(run, name, questions[start : start + 50]) for name in methods}
        for name, taken in race(works, rounds=1, warm=False).items():
            seconds[name] += taken
    return [
        {
            "set": labelled.name,
            "method": name,
            "questions": len(questions),
            "top-1": np.mean(right[name]),
            "mean, ms": 1000 * seconds[name] / len(questions),
        }
        for name in methods
    ]


def main() -> None:
    os.environ.update(NO_TELEMETRY)
    parser = sets_parser(__doc__)
    parser.add_argument("--questions", type=int, default=500, help="at most, from each set")
    arguments = parser.parse_args()
    rows = [row for labelled in arguments.sets for row in _compare(labelled, arguments.questions)]
    report("asking", {"model": MODEL}, asking=rows)


if __name__ == "__main__":
    main()
