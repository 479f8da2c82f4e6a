"""What the commands print: tables for people, JSON for programs."""

import dataclasses
import json
import shutil
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from vecsel.answers.evaluate import Evaluation, Measure
from vecsel.answers.explain import Explanation
from vecsel.classify.explanation import WordWeights
from vecsel.classify.report import Report
from vecsel.escaping import one_line
from vecsel.records import Answer, ClassHit, Hit, Label


def print_json(value: Any) -> None:
    # ASCII only, so it too is safe on a terminal.
    print(json.dumps(value, default=dataclasses.asdict))


def print_fields(fields: Mapping[str, Any]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        if isinstance(value, tuple):
            value = ", ".join(value[:20]) + f" and {len(value) - 20:,} more" * (len(value) > 20)
        elif name.endswith("prompt") and value:
            value = repr(value)
        elif isinstance(value, int | float):
            value = f"{round(value, 3):,}"
        print(f"{name.replace('_', ' '):{width}}  {one_line(value or '-')}")


def print_result(as_json: bool, fields: Mapping[str, Any]) -> None:
    (print_json if as_json else print_fields)(fields)


def print_hits(hits: list[Hit]) -> None:
    if not hits:
        print("no passages found")
        return
    rows = [("score", "document", "passage", "text")] + [
        (f"{hit.score:.4f}", one_line(hit.document_id), str(hit.passage), one_line(hit.text or "-"))
        for hit in hits
    ]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    columns = shutil.get_terminal_size((0, 0)).columns  # 0 in a pipe, where a hit stays on one line
    for score, document, passage, text in rows:
        head = f"{score:>{widths[0]}}  {document:{widths[1]}}  {passage:>{widths[2]}}  "
        lines = textwrap.wrap(text, max(columns - len(head), 30)) if columns else [text]
        print(head + ("\n" + " " * len(head)).join(lines))


def _print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def print_answer(answer: Answer | None) -> None:
    if answer is None:
        print("no passages in scope")
        return
    hit, doubt = answer.hit, " (uncertain)" if answer.uncertain else ""
    fields = {
        "answer": hit.text,
        "from": f"{hit.document_id}, passage {hit.passage}, score {hit.score:.4f}",
        "confidence": f"{answer.confidence:.2f}{doubt}",
    }
    print_fields(fields | ({} if answer.context == hit.text else {"context": answer.context}))
    if answer.alternatives:
        print("\nalternatives")
        print_hits(answer.alternatives)


def print_explanation(explanation: Explanation) -> None:
    if not explanation.views["none"].hits:
        print("no passages in scope")
        return
    for name, view in explanation.views.items():
        print(f"weighting {name}, crowding {view.crowding:.1f}")
        print_hits(view.hits)
        if view.rival and view.dimensions:
            rival = f"{one_line(view.rival.document_id)}, passage {view.rival.passage}"
            print(f"dimensions that moved the best against {rival}:")
            rows = [
                (str(one.dimension), f"{one.weight:.2f}", f"{one.shift:+.4f}")
                for one in view.dimensions
            ]
            _print_table([("dimension", "weight", "shift"), *rows])
        print()
    print(f"the weightings {'agree' if explanation.agree else 'disagree'} on the best passage")


def _measure(measure: Measure | None, *, baseline: bool) -> str:
    if measure is None:
        return "-"
    if baseline or measure.interval is None:
        return f"{measure.value:.3f}"
    low, high = measure.interval
    return f"{measure.value:.3f} [{low:+.3f}, {high:+.3f}]" + ("*" if low * high > 0 else "")


def print_evaluation(evaluation: Evaluation) -> None:
    rows = [
        (
            row.mode,
            row.weighting or "-",
            *(_measure(one, baseline=not place) for one in (row.top1, row.mrr, row.ndcg)),
        )
        for place, row in enumerate(evaluation.methods)
    ]
    _print_table([("mode", "weighting", "top-1", "MRR@10", "nDCG@10"), *rows])
    print(
        f"\nquestions: {evaluation.questions:,}; not in the index: {evaluation.absent:,}; "
        f"rows skipped: {evaluation.skipped:,}; matched by: {one_line(evaluation.match)}\n"
        "[ ]: 95% interval of the gain over the first row; *: it excludes 0"
    )


def _cell(value: Any) -> str:
    return (
        "-"
        if value is None
        else f"{value:.3f}"
        if isinstance(value, float)
        else one_line(str(value))
    )


def _print_cells(header: tuple[str, ...], rows: Iterable[Iterable[Any]]) -> None:
    _print_table([header, *(tuple(map(_cell, row)) for row in rows)])


def print_classes(label: Label, hits: list[ClassHit]) -> None:
    print(f"label  {_cell(label)}\n")
    _print_cells(("class", "score", "probability"), map(dataclasses.astuple, hits))


def print_words(words: WordWeights, *, coloured: bool) -> None:
    print()
    if coloured:
        print(words.to_terminal())
    else:
        _print_cells(("word", "weight"), (word[:2] for word in words))


def print_predictions(predictions: list[dict[str, Any]]) -> None:
    _print_cells(("id", "label", "probability"), (one.values() for one in predictions))


def print_report(report: Report, skipped: int) -> None:
    rows = ((label, count, report.recall[label]) for label, count in report.documents.items())
    _print_cells(("class", "documents", "recall"), rows)
    print(
        f"\naccuracy: {report.accuracy:.3f}; mean recall: {report.mean_recall:.3f}; "
        f"rows skipped, with no text or no label: {skipped:,}"
    )
