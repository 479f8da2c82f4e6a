"""The commands `train` and `classify`, which mirror `PrototypeClassifier`."""

import os
import re
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecsel.checks import check_parquet_path, check_path, check_text
from vecsel.classify.recipes import REJECTED_RATE
from vecsel.classify.report import Report
from vecsel.classify.saving import check_target
from vecsel.cli.output import (
    print_classes,
    print_json,
    print_predictions,
    print_report,
    print_result,
    print_words,
)
from vecsel.errors import InputError, NotFoundError
from vecsel.progress import Progress, run_with_clock
from vecsel.records import ClassHit, Label

if TYPE_CHECKING:
    from vecsel.classify.classifier import PrototypeClassifier
    from vecsel.classify.rows import Rows


def _check_spellings(labels: Iterable[Label | None]) -> None:
    first: dict[str, str] = {}
    for label in map(str, labels):
        if (other := first.setdefault(label.casefold(), label)) != label:
            raise InputError(
                f"the labels {other!r} and {label!r} differ only in letter case; "
                "spell them alike, or give them different names"
            )


def _classifier_type() -> type["PrototypeClassifier"]:
    from vecsel.classify.classifier import PrototypeClassifier  # imports torch

    return PrototypeClassifier


def train(arguments: Namespace) -> None:
    from vecsel.classify.rows import Rows  # imports Arrow

    started, target = time.perf_counter(), check_path(arguments.folder)
    check_target(target)
    rows = Rows(
        arguments.sources,
        text=arguments.text,
        label=arguments.label,
        id=None,
        encoding=arguments.encoding,
    )
    labelled = [row for batch in rows.batches() for row in batch if row.label is not None]
    _check_spellings(row.label for row in labelled)
    labels = [row.label for row in labelled]
    if any(isinstance(label, str) for label in labels):  # one file's labels may all be digits
        labels = list(map(str, labels))

    classifier = run_with_clock("loading torch", _classifier_type)()
    given = {name: getattr(arguments, name, None) for name in classifier.get_params()}
    classifier.set_params(**{name: value for name, value in given.items() if value is not None})
    classifier.fit([row.text for row in labelled], labels)
    classifier.save(target)
    unlabelled = {
        "skipped_without_label": rows.count - len(labelled),
        "skipped_files": rows.skipped_files,
    }
    print_result(
        arguments.json,
        classifier.summary_ | unlabelled | {"seconds": time.perf_counter() - started},
    )


def _load(arguments: Namespace) -> "PrototypeClassifier":
    return run_with_clock(
        "loading the classifier",
        lambda: _classifier_type().load(arguments.folder, device=arguments.device),
    )


def _verdicts(
    arguments: Namespace, classifier: "PrototypeClassifier"
) -> Callable[[ClassHit], Label]:
    """Return what labels a text, in a type that does not depend on whether it is turned away."""
    if (otherwise := arguments.otherwise) is None:
        return lambda best: best.label
    numbered = classifier.classes_.dtype.kind == "i" and re.fullmatch(r"-?\d{1,18}", otherwise)
    kind = int if numbered else str
    least = classifier.threshold(REJECTED_RATE if arguments.rate is None else arguments.rate)
    return lambda best: kind(best.label if best.score > least else otherwise)


def _classify_string(arguments: Namespace) -> None:
    check_text(arguments.string, "the string")
    classifier = _load(arguments)
    hits = classifier.search(arguments.string, arguments.k)
    result: dict[str, Any] = {"label": _verdicts(arguments, classifier)(hits[0]), "classes": hits}
    if arguments.explain or arguments.html:
        words = classifier.explain(arguments.string)
        result["words"] = [word._asdict() for word in words]
        if arguments.html:
            words.save(arguments.html)
    if arguments.json:
        print_json(result)
        return
    print_classes(result["label"], hits)
    if arguments.explain:
        print_words(words, coloured=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))


def _predictions(
    arguments: Namespace, classifier: "PrototypeClassifier", rows: "Rows"
) -> Iterator[dict[str, Any]]:
    verdict = _verdicts(arguments, classifier)
    with Progress("classifying", rows.count, "rows") as bar:
        for batch in rows.batches():
            found = classifier.search_many([row.text for row in batch], 1)
            for row, (best,) in zip(batch, found, strict=True):
                yield {
                    "id": row.id,
                    "label": verdict(best) if row.text else None,
                    "probability": best.probability if row.text else None,
                    **({} if arguments.label is None else {"expected": row.label}),
                }
            bar.update(len(batch))


def _report(arguments: Namespace, classes: list[Label], predictions: list[dict[str, Any]]) -> None:
    judged = [one for one in predictions if None not in (one["label"], one["expected"])]
    # As text, since one file may hold as strings the labels that another held as numbers.
    names = [*map(str, classes), *filter(None, [arguments.otherwise])]
    spelling = {name.casefold(): name for name in names} | {name: name for name in names}
    given = [str(one["expected"]) for one in judged]
    right = [spelling.get(name, spelling.get(name.casefold(), name)) for name in given]
    if set(right).isdisjoint(names):
        raise InputError(
            f"no row has a text and, in {arguments.label!r}, a class of this model, "
            f"such as {classes[0]!r}"
        )
    report = Report.of(right, [str(one["label"]) for one in judged])
    if arguments.plot:
        report.plot(arguments.plot)
    skipped = len(predictions) - len(judged)
    if arguments.json:
        print_json({**vars(report), "affinity": report.affinity.tolist(), "skipped": skipped})
    else:
        print_report(report, skipped)


def classify(arguments: Namespace) -> None:
    if arguments.string is not None:
        _classify_string(arguments)
        return
    from vecsel.classify.rows import Rows, write_predictions  # imports Arrow

    try:
        rows = Rows(
            arguments.sources,
            text=arguments.text,
            label=arguments.label,
            id=arguments.id,
            encoding=arguments.encoding,
        )
    except NotFoundError as error:
        raise NotFoundError(f"{error}; a text to classify goes after --string") from None
    output = arguments.output and check_parquet_path(arguments.output)
    if output and output.resolve() in [Path(source.name).resolve() for source in rows.sources]:
        raise InputError(f"{output} is one of the sources; write to another file")
    if skipped := rows.skipped_files:
        print(f"vecsel: files left out: {len(skipped):,}, such as {skipped[0]!a}", file=sys.stderr)
    classifier = _load(arguments)
    predictions = list(_predictions(arguments, classifier, rows))
    if output:
        write_predictions(predictions, output)
    if arguments.label is not None:
        _report(arguments, classifier.classes_.tolist(), predictions)
    elif output:
        blank = sum(one["label"] is None for one in predictions)
        counts = {"rows": len(predictions), "without_text": blank}
        print_result(arguments.json, {"path": arguments.output, **counts})
    else:
        (print_json if arguments.json else print_predictions)(predictions)
