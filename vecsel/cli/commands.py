"""The commands on an index. They mirror `Index` and hold no logic of their own."""

import dataclasses
import sys
from argparse import Namespace

import numpy as np

from vecsel.cli.output import (
    print_answer,
    print_evaluation,
    print_explanation,
    print_fields,
    print_hits,
    print_json,
    print_result,
)
from vecsel.errors import FormatError
from vecsel.index import Index, open_existing


def _querying(arguments: Namespace) -> Index:
    return Index(arguments.index, model=arguments.model, device=arguments.device, readonly=True)


def _note_an_empty_filter(index: Index, arguments: Namespace) -> None:
    if arguments.where and not index.ids(arguments.where):
        advice = "check its field names, and the types and letter case of its values"
        print(f"vecsel: no passage matches the filter; {advice}", file=sys.stderr)


def ingest(arguments: Namespace) -> None:
    from vecsel.ingest.tables import Ingest  # imports Arrow

    columns = {
        "id": arguments.id,
        "text": None if arguments.no_text else arguments.text,
        "vector": arguments.vector,
        "metadata": arguments.metadata,
        "encoding": arguments.encoding,
    }
    Ingest(arguments.sources, **columns)  # so that a mistyped file or column leaves no new index
    with Index(
        arguments.index, model=arguments.model, language=arguments.language, device=arguments.device
    ) as index:
        counts = index.ingest(arguments.sources, **columns, split=arguments.split)
    print_result(arguments.json, dataclasses.asdict(counts))


def search(arguments: Namespace) -> None:
    with _querying(arguments) as index:
        hits = index.search(
            arguments.vector if arguments.query is None else arguments.query,
            arguments.k,
            document=arguments.document,
            where=arguments.where,
            weighting=arguments.weighting,
            mode=arguments.mode,
            distinct=arguments.distinct,
            recall=arguments.recall,
        )
        if not hits:
            _note_an_empty_filter(index, arguments)
    (print_json if arguments.json else print_hits)(hits)


def ask(arguments: Namespace) -> None:
    with _querying(arguments) as index:
        answer = index.ask(
            arguments.question,
            document=arguments.document,
            where=arguments.where,
            reranker=arguments.reranker,
        )
        if answer is None:
            _note_an_empty_filter(index, arguments)
    (print_json if arguments.json else print_answer)(answer)


def explain(arguments: Namespace) -> None:
    with _querying(arguments) as index:
        explanation = index.explain(
            arguments.query, arguments.k, document=arguments.document, where=arguments.where
        )
        if not explanation.views["none"].hits:
            _note_an_empty_filter(index, arguments)
    if arguments.plot is not None:
        explanation.plot(arguments.plot)
    if arguments.json:
        print_json({name: getattr(explanation, name) for name in ("query", "agree", "views")})
    else:
        print_explanation(explanation)


def eval_(arguments: Namespace) -> None:
    with _querying(arguments) as index:
        evaluation = index.evaluate(
            arguments.sources,
            text=arguments.text,
            answers=arguments.answers,
            document=arguments.document,
            grades=arguments.grades,
            match=arguments.match,
            encoding=arguments.encoding,
            ask=not arguments.no_ask,
            reranker=arguments.reranker,
        )
    if arguments.json:
        print_json(evaluation)
    else:
        print_evaluation(evaluation)


def get(arguments: Namespace) -> None:
    with Index(arguments.index, readonly=True) as index:
        document = index.get(arguments.id)
    if arguments.json:
        print_json({**vars(document), "vectors": np.asarray(document.vectors).tolist()})
        return
    texts = document.passages or [None] * len(np.asarray(document.vectors))
    passages = {f"passage {number}": text for number, text in enumerate(texts)}
    print_fields({"id": document.id, "metadata": str(document.metadata), **passages})


def weights(arguments: Namespace) -> None:
    with Index(arguments.index, readonly=True) as index:
        values = index.weights(arguments.document).tolist()
    if arguments.json:
        print_json(values)
    else:
        print_fields({str(dimension): f"{value:.6f}" for dimension, value in enumerate(values)})


def info(arguments: Namespace) -> None:
    with Index(arguments.index, readonly=True) as index:
        print_result(arguments.json, index.info())


def delete(arguments: Namespace) -> None:
    with open_existing(arguments.index) as index:
        print_result(arguments.json, {"deleted": index.delete(arguments.ids)})


def export(arguments: Namespace) -> None:
    with Index(arguments.index, readonly=True) as index:
        index.export(arguments.path)
        print_result(arguments.json, {"path": arguments.path, "passages": index.info()["passages"]})


def optimize(arguments: Namespace) -> None:
    with open_existing(arguments.index) as index:
        index.optimize()
        print_result(arguments.json, index.info())


def verify(arguments: Namespace) -> None:
    try:
        with open_existing(arguments.index) as index:
            print_result(arguments.json, {"data": "intact", **index.verify()})
    except FormatError as error:
        if arguments.json:  # the message names only the first few
            print_json({"data": "damaged", "damaged_documents": error.documents})
        raise
