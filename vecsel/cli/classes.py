"""The commands `train` and `classify`, which mirror `PrototypeClassifier`."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vecsel.checks import check_path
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
from vecsel.errors import InputError
from vecsel.progress import progress_bar
from vecsel.records import ClassHit, Label

if TYPE_CHECKING:
    from vecsel.classify.classifier import PrototypeClassifier
    from vecsel.classify.rows import Rows


def train(arguments: Namespace) -> None:
    from vecsel.classify.rows import Rows  # imports Arrow

    started, target = time.perf_counter(), check_path(arguments.folder)
    check_target(target)
    rows = Rows(arguments.sources, text=arguments.text, label=arguments.label, id=None)
    labelled = [row for batch in rows.batches() for row in batch if row.label is not None]

    from vecsel.classify.classifier import PrototypeClassifier  # imports torch

    classifier = PrototypeClassifier()
    given = {name: getattr(arguments, name, None) for name in classifier.get_params()}
    classifier.set_params(**{name: value for name, value in given.items() if value is not None})
    classifier.fit([row.text for row in labelled], [row.label for row in labelled])
    classifier.save(target)
    unlabelled = {"skipped_without_label": rows.count - len(labelled)}
    print_result(
        arguments.json,
        classifier.summary_ | unlabelled | {"seconds": time.perf_counter() - started},
    )


def _load(arguments: Namespace) -> "PrototypeClassifier":
    from vecsel.classify.classifier import PrototypeClassifier  # imports torch

    return PrototypeClassifier.load(arguments.folder, device=arguments.device)


def _verdict(arguments: Namespace, classifier: "PrototypeClassifier", best: ClassHit) -> Label:
    rejected = arguments.otherwise is not None and best.score <= classifier.threshold(
        arguments.rate
    )
    return arguments.otherwise if rejected else best.label


def _classify_string(arguments: Namespace) -> None:
    classifier = _load(arguments)
    hits = classifier.search(arguments.string, arguments.k)
    result: dict[str, Any] = {"label": _verdict(arguments, classifier, hits[0]), "classes": hits}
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


def _predictions(arguments: Namespace, rows: "Rows") -> Iterator[dict[str, Any]]:
    classifier = _load(arguments)
    with progress_bar("classifying", rows.count, "rows") as bar:
        for batch in rows.batches():
            found = classifier.search_many([row.text for row in batch], 1)
            for row, (best,) in zip(batch, found, strict=True):
                yield {
                    "id": row.id,
                    "label": _verdict(arguments, classifier, best) if row.text else None,
                    "probability": best.probability if row.text else None,
                    **({} if arguments.label is None else {"expected": row.label}),
                }
            bar.update(len(batch))


def _report(arguments: Namespace, predictions: list[dict[str, Any]]) -> None:
    judged = [one for one in predictions if None not in (one["label"], one["expected"])]
    if not judged:
        raise InputError(f"no row has both a text and a label in {arguments.label!r}")
    # As text, since one file may hold as strings the labels that another held as numbers.
    report = Report.of(*([str(one[key]) for one in judged] for key in ("expected", "label")))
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

    rows = Rows(arguments.sources, text=arguments.text, label=arguments.label, id=arguments.id)
    output = arguments.output and check_path(arguments.output)
    if output and output.resolve() in [Path(source.name).resolve() for source in rows.sources]:
        raise InputError(f"{output} is one of the sources; write to another file")
    predictions = list(_predictions(arguments, rows))
    if output:
        write_predictions(predictions, output)
    if arguments.label is not None:
        _report(arguments, predictions)
    elif output:
        print_result(arguments.json, {"path": arguments.output, "rows": len(predictions)})
    else:
        (print_json if arguments.json else print_predictions)(predictions)
