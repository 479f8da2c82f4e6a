"""The command line's arguments, and how it ends."""

import argparse
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args

from vecsel import __version__
from vecsel.cli import commands
from vecsel.errors import VecselError
from vecsel.escaping import one_line
from vecsel.progress import WORKER
from vecsel.records import Mode, Split
from vecsel.search.request import DEFAULT_RECALL


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not JSON ({error})") from None


def _weighting(text: str) -> Any:
    return _json(text) if text.startswith("[") else text


def _scope_options(option: Any) -> None:
    option("--document", metavar="ID", help="only this document")
    option("--where", metavar="JSON", type=_json, help='a filter, such as \'{"city": "Rome"}\'')


def _reranker_option(option: Any) -> None:
    summary = "a cross-encoder's name or folder, or none (default: the language's, if it has one)"
    option("--reranker", metavar="NAME", default="auto", help=summary)


def _parser() -> _Parser:
    parser = _Parser(prog="vecsel", description="Variance-weighted sentence search.")
    parser.add_argument("--version", action="version", version=f"vecsel {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], None], summary: str, *, encodes: bool = False
    ) -> Any:
        subparser = subparsers.add_parser(
            run.__name__.rstrip("_"), help=summary, description=summary
        )
        subparser.set_defaults(run=run)
        option = subparser.add_argument
        option("index", metavar="INDEX", help="the index's folder")
        option("--json", action="store_true", help="print JSON")
        if encodes:
            option(
                "--model", help="a sentence-transformers name or folder; an index remembers its own"
            )
            option("--device", default="auto", help="where to encode: auto, cpu, cuda or mps")
        return option

    option = command(
        commands.ingest, "load parquet files, creating the index if need be", encodes=True
    )
    option("sources", metavar="SOURCE", nargs="+", help="a parquet file, a folder or a glob")
    option("--id", metavar="COLUMN", help="document ids (default: generated from each row)")
    option("--text", metavar="COLUMN", default="text", help="text (default: text)")
    option("--no-text", action="store_true", help="store vectors without text")
    option("--vector", metavar="COLUMN", help="ready vectors; each row is then one passage")
    option(
        "--metadata",
        metavar="COLUMN",
        nargs="*",
        action="extend",
        help="columns to keep (default: all others)",
    )
    option("--split", default="sentence", choices=get_args(Split), help="default: sentence")
    option("--language", help="the language of a new index (default: en)")

    option = command(commands.search, "find the best passages", encodes=True)
    option("query", metavar="QUERY", help="the text to search for").required = False
    option("--vector", metavar="JSON", type=_json, help="search by this vector instead")
    option("-k", "--k", type=int, default=10, help="how many hits (default: 10)")
    _scope_options(option)
    option("--weighting", type=_weighting, help="global, local, none, or a JSON list of weights")
    option("--mode", choices=get_args(Mode), help="default: hybrid for text")
    option("--distinct", action="store_true", help="only the best passage of each document")
    option("--recall", type=float, default=DEFAULT_RECALL, help="1 is exact (default: %(default)s)")

    option = command(commands.ask, "answer a question, with a confidence", encodes=True)
    option("question", metavar="QUESTION")
    _scope_options(option)
    _reranker_option(option)

    option = command(commands.explain, "show what each weighting picks, and why", encodes=True)
    option("query", metavar="QUERY")
    option("-k", "--k", type=int, default=5, help="how many hits for each (default: 5)")
    _scope_options(option)
    option("--plot", metavar="FILE", help="also draw it, as .png, .svg or .pdf")

    option = command(commands.eval_, "measure each method on labelled questions", encodes=True)
    option("sources", metavar="QUESTIONS", nargs="+", help="a parquet file, a folder or a glob")
    option("--text", metavar="COLUMN", help="questions (default: text, question or query)")
    option("--answers", metavar="COLUMN", help="default: answers, answer or answer_text")
    option("--document", metavar="COLUMN", help="default: doc_id, document_id or document")
    option("--grades", metavar="COLUMN", help="the answers' grades (default: grades)")
    option("--match", help="what an answer is: document, text or a metadata field")
    option("--no-ask", action="store_true", help="leave out ask, which takes most of the time")
    _reranker_option(option)

    command(commands.get, "show a document")("id", metavar="ID")
    command(commands.weights, "show the global weights")(
        "--document", metavar="ID", help="or this document's own"
    )
    command(commands.info, "show sizes and settings")
    command(commands.delete, "delete documents")("ids", metavar="ID", nargs="+")
    command(commands.export, "write the index as parquet")("path", metavar="FILE")
    command(commands.optimize, "compact the index and purge deleted text")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.run is commands.search and (arguments.query is None) == (arguments.vector is None):
        parser.error("search needs either a QUERY or --vector")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except VecselError as error:
        print(f"vecsel: {one_line(str(error))}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`; keep Python from flushing into it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("vecsel: interrupted; the index is at its last commit", file=sys.stderr, flush=True)
        if any(thread.name == WORKER for thread in threading.enumerate()):
            os._exit(130)  # it only builds a cache, and Python would wait for it
        return 130
    return 0
