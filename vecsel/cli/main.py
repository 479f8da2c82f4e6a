"""The command line's arguments, and how it ends."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, get_args

from vecsel import __version__
from vecsel.cli import commands
from vecsel.cli.output import one_line
from vecsel.errors import VecselError
from vecsel.records import Split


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


def _parser() -> _Parser:
    parser = _Parser(prog="vecsel", description="Variance-weighted sentence search.")
    parser.add_argument("--version", action="version", version=f"vecsel {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        run: Callable[[argparse.Namespace], None], summary: str, *, encodes: bool = False
    ) -> Any:
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary)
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
    option("--document", metavar="ID", help="search one document")
    option("--where", metavar="JSON", type=_json, help='a filter, such as \'{"city": "Rome"}\'')
    option("--weighting", type=_weighting, help="global, local, none, or a JSON list of weights")
    option("--mode", help="dense")
    option("--distinct", action="store_true", help="only the best passage of each document")
    option("--recall", type=float, default=0.99, help="1 is exact (default: 0.99)")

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
    arguments = _parser().parse_args(argv)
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
        print("vecsel: interrupted; the index is at its last commit", file=sys.stderr)
        return 130
    return 0
