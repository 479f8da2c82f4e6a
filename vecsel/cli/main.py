"""The command line's arguments, and how it ends."""

import argparse
import atexit
import gc
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args

from vecsel import __version__
from vecsel.classify.recipes import AGGREGATORS, LOSSES, RECIPES, REJECTED_RATE, TERM_WEIGHTS
from vecsel.cli import classes, commands
from vecsel.errors import VecselError
from vecsel.escaping import one_line
from vecsel.progress import WORKER
from vecsel.records import Mode, Split
from vecsel.search.request import DEFAULT_RECALL

_FILTER = '{"city": "Rome"}'

atexit.register(gc.freeze)  # or Python spends seconds at its exit on collecting torch's objects


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {one_line(message)}; see {self.prog} --help\n")


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not JSON ({error})") from None


def _filter(text: str) -> Any:
    try:
        return _json(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}; a filter looks like '{_FILTER}'") from None


def _weighting(text: str) -> Any:
    return _json(text) if text.startswith("[") else text


def _scope_options(option: Any) -> None:
    option("--document", metavar="ID", help="only this document")
    option("--where", metavar="JSON", type=_filter, help=f"a filter, such as '{_FILTER}'")


def _source_options(option: Any, name: str, count: str) -> None:
    summary = "a parquet, CSV, TSV, JSON Lines, text or Markdown file, a folder or a glob"
    option("sources", metavar=name, nargs=count, help=summary)
    option("--encoding", help="of text files, such as cp1252 (default: UTF-8 or UTF-16)")


def _reranker_option(option: Any) -> None:
    summary = "a cross-encoder's name or folder, or none (default: the language's, if it has one)"
    option("--reranker", metavar="NAME", default="auto", help=summary)


def _train_options(option: Any) -> None:
    _source_options(option, "SOURCE", "+")
    option("--label", metavar="COLUMN", default="label", help="classes (default: label)")
    summary = "auto (the default), sbert, skipgram, cbow, a model's name or folder, or a file"
    option("--word-vectors", metavar="KIND", help=summary)
    option("--aggregator", choices=AGGREGATORS, help="default: netvlad")
    option("--term-weights", choices=TERM_WEIGHTS, help="what a weight multiplies (default: term)")
    option("--recipe", choices=RECIPES, help="default: laptop")
    option("--loss", choices=LOSSES, help="default: the recipe's")
    option("--clusters", type=int, help="default: the recipe's")
    option("--steps", type=int, help="the most training steps (default: the recipe's)")
    option("--dimension", type=int, help="of a document vector (default: 512)")
    option("--no-lexical", dest="lexical", action="store_false", help="NetVLAD's score alone")
    option("--random-state", "--seed", metavar="SEED", type=int, help="default: 0")


def _classify_options(option: Any) -> None:
    _source_options(option, "SOURCE", "*")
    option("--id", metavar="COLUMN", help="ids to show (default: row numbers, from 0)")
    option("--label", metavar="COLUMN", help="the right classes; report the accuracy")
    option("--plot", metavar="FILE", help="with --label, draw the affinity matrix")
    option("--output", metavar="FILE", help="write the predictions as parquet")
    option("--string", metavar="TEXT", help="classify this one text instead")
    option("-k", "--k", type=int, default=3, help="how many classes to show for it (default: 3)")
    option("--explain", action="store_true", help="show the weight of each of its words")
    option("--html", metavar="FILE", help="write those weights as a web page")
    option("--otherwise", metavar="LABEL", help="the answer when no class fits")
    summary = "the share of known classes' texts that may get that answer (default: {})"
    option("--rate", type=float, help=summary.format(REJECTED_RATE))


def _parser() -> _Parser:
    parser = _Parser(prog="vecsel", description="Search your documents, or sort them into classes.")
    parser.add_argument("--version", action="version", version=f"vecsel {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], None], summary: str, *, encodes: bool = False
    ) -> Any:
        subparser = subparsers.add_parser(
            run.__name__.rstrip("_"), help=summary, description=summary
        )
        subparser.set_defaults(run=run, parser=subparser)
        option = subparser.add_argument
        if run.__module__ == classes.__name__:
            option("folder", metavar="MODEL", help="the classifier's folder")
            option("--text", metavar="COLUMN", default="text", help="texts (default: text)")
        else:
            option("index", metavar="INDEX", help="the index's folder")
            if encodes:
                option("--model", help="a model's name or folder; an index remembers its own")
        if encodes:
            option("--device", default="auto", help="where to encode: auto, cpu, cuda or mps")
        option("--json", action="store_true", help="print JSON")
        return option

    option = command(commands.ingest, "load files, creating the index if need be", encodes=True)
    _source_options(option, "SOURCE", "+")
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
    option("--split", choices=get_args(Split), help="default: sentence; none for a trained model")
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
    _source_options(option, "QUESTIONS", "+")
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
    command(commands.verify, "check every stored byte, and rebuild damaged caches")
    _train_options(command(classes.train, "train a classifier on labelled texts", encodes=True))
    _classify_options(command(classes.classify, "sort texts into its classes", encodes=True))
    return parser


def _swapped(arguments: argparse.Namespace) -> str | None:
    given = vars(arguments)
    name, first = ("index", given["index"]) if "index" in given else ("model", given["folder"])
    if arguments.run in (commands.ingest, classes.train):  # which make a folder, and may read one
        swapped = os.path.isfile(first)
    else:
        later = [given.get(key) or "" for key in ("query", "question", "id", "path")]
        later += given.get("ids", []) + given.get("sources", [])
        swapped = not os.path.isdir(first) and any(map(os.path.isdir, later))
    return f"the {name}'s folder comes first, and {first!r} is no folder" if swapped else None


def _misuse(arguments: argparse.Namespace, unknown: list[str]) -> str | None:
    """Name what is wrong with the arguments taken together."""
    if unknown:
        advice = "" if unknown[0].startswith("-") else "; put a text of several words in quotes"
        return f"unrecognized arguments: {' '.join(unknown)}{advice}"
    if swapped := _swapped(arguments):
        return swapped
    if arguments.run is commands.search and (arguments.query is None) == (arguments.vector is None):
        return "give either a QUERY or --vector"
    if arguments.run is not classes.classify:
        return None
    if (arguments.string is None) != bool(arguments.sources):
        return "give either a SOURCE or --string"
    needs = {
        "explain": "string",
        "html": "string",
        "plot": "label",
        "rate": "otherwise",
        "label": "sources",
        "output": "sources",
    }
    for option, needed in needs.items():
        if getattr(arguments, option) and getattr(arguments, needed) in (None, []):
            return f"--{option} needs {'a SOURCE' if needed == 'sources' else '--' + needed}"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    arguments, unknown = _parser().parse_known_args(argv)
    if misuse := _misuse(arguments, unknown):
        arguments.parser.error(misuse)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack some of the text's letters
        sys.stdout.reconfigure(errors="backslashreplace")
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
        again = ", and the same command resumes" * (arguments.run is commands.ingest)
        print(f"vecsel: interrupted; what is stored is at its last commit{again}", file=sys.stderr)
        sys.stderr.flush()
        if any(thread.name == WORKER for thread in threading.enumerate()):
            os._exit(130)  # it only builds a cache, and Python would wait for it
        return 130
    return 0
