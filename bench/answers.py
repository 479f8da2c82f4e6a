"""Accuracy of each mode and weighting, and of `ask`, measured by `Index.evaluate`."""

from pathlib import Path

import vecsel
from bench.harness import Row, report
from bench.labelled import LabelledSet, sets_parser


def _rows(labelled: LabelledSet, index: vecsel.Index, *, ask: bool) -> list[Row]:
    """Top-1 accuracy within a document, or nDCG@10 for a set that is searched whole."""
    measure = "top1" if labelled.questions[0]["doc_id"] else "ndcg"
    parts = filter(None, (labelled.part(tuning=False), labelled.part(tuning=True)))
    evaluations = [index.evaluate(part, ask=ask and measure == "top1") for part in parts]
    rows = []
    for methods in zip(*(evaluation.methods for evaluation in evaluations), strict=True):
        measures = [getattr(method, measure) for method in methods]
        total = sum(
            one.value * its.questions for one, its in zip(measures, evaluations, strict=True)
        )
        rows.append(
            {
                "set": labelled.name,
                "measure": measure,
                "mode": methods[0].mode,
                "weighting": methods[0].weighting,
                "all": total / sum(evaluation.questions for evaluation in evaluations),
                "held out": measures[0].value,
                "its gain": "{:+.3f} to {:+.3f}".format(*measures[0].interval),
                "its questions": evaluations[0].questions,
            }
        )
    return rows


def _splitting(labelled: LabelledSet, model: str | None) -> Row:
    """How often the top hit holds `answer_text`, with ready passages and with vecsel's own."""
    row: Row = {"set": labelled.name}
    for name, raw in (("ready passages", False), ("split by vecsel", True)):
        evaluation = labelled.index(model, raw=raw).evaluate(
            labelled.questions, answers="answer_text", match="text", ask=False
        )
        row[name] = evaluation.method("hybrid", "global").top1.value
    return row


def main() -> None:
    parser = sets_parser(__doc__)
    parser.add_argument("--model", help="default: MiniLM, or its multilingual kin for Turkish")
    parser.add_argument("--search-only", action="store_true", help="leave out ask and splitting")
    arguments = parser.parse_args()
    accuracy, splitting = [], []
    for labelled in arguments.sets:
        accuracy += _rows(labelled, labelled.index(arguments.model), ask=not arguments.search_only)
        if "answer_text" in labelled.questions[0] and not arguments.search_only:
            splitting.append(_splitting(labelled, arguments.model))
    name = f"answers-{Path(arguments.model).name}" if arguments.model else "answers"
    report(name, {"model": arguments.model}, accuracy=accuracy, splitting=splitting)


if __name__ == "__main__":
    main()
