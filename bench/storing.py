"""Building an index from parquet, one durable add, and opening, each beside its peers."""

import contextlib
import itertools
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import vecsel
from bench import peers
from bench.corpus import Corpus
from bench.harness import Row, race, report, timed
from bench.stores import STORES

_ADDS = 200
_OPENERS = {
    "vecsel": "import vecsel; vecsel.Index(place, readonly=True).search(query[0])",
    "FAISS HNSW32": "import faiss; faiss.read_index(place).search(query, 10)",
}


def _row(work: str, seconds: dict[str, float]) -> Row:
    own, peer = seconds.pop("vecsel"), min(seconds, key=seconds.__getitem__)
    ratio = seconds[peer] / own
    return {
        "work": work,
        "ms": 1000 * own,
        "peer": peer,
        "its ms": 1000 * own * ratio,
        "ratio": ratio,
    }


def _build(corpus: Corpus, names: list[str]) -> Row:
    def own() -> None:
        with vecsel.Index(corpus.folder / "index.vecsel") as index:
            index.ingest(corpus.parquet, id="id", vector="vector")

    indexed = [name for name in names if name in STORES and not STORES[name].exact]
    for _ in range(1 + (len(corpus.table) < 10_000)):  # or the imports would be timed
        shutil.rmtree(corpus.folder / "index.vecsel", ignore_errors=True)
        seconds = {"vecsel": timed(own)[0]} | {name: peers.build(corpus, name) for name in indexed}
    return _row("Parquet to an indexed store", seconds)


def _add(corpus: Corpus) -> Row:
    texts, ids = corpus.table["text"][:_ADDS].to_pylist(), map(str, itertools.count(10**9))
    rows = list(zip(texts, corpus.vectors[:_ADDS], strict=True))
    with tempfile.TemporaryDirectory(dir=corpus.folder) as folder:
        shutil.copytree(corpus.folder / "index.vecsel", copy := Path(folder, "index"))
        bare = sqlite3.connect(Path(folder, "bare"), isolation_level=None)
        with vecsel.Index(copy) as index, contextlib.closing(bare):
            bare.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
                "CREATE TABLE passages (id TEXT PRIMARY KEY, text TEXT, vector BLOB)"
            )
            insert = partial(bare.execute, "INSERT INTO passages VALUES (?, ?, ?)")
            seconds = race(
                {
                    "vecsel": lambda: [
                        index.add(vecsel.Document(next(ids), text, vectors=[vector]))
                        for text, vector in rows
                    ],
                    "SQLite": lambda: [insert((next(ids), text, row.data)) for text, row in rows],
                }
            )
    return _row("One durable `add`", {name: took / _ADDS for name, took in seconds.items()})


def _open(corpus: Corpus) -> Row:
    """A whole process, with its imports, on files that the system has cached."""
    np.save(query := corpus.folder / "query.npy", corpus.queries["held-out"][:1])
    places = corpus.folder / "index.vecsel", peers.ensure(corpus, "FAISS HNSW32")
    start = "import sys, numpy; place, query = sys.argv[1], numpy.load(sys.argv[2]); "
    works = {
        name: partial(
            subprocess.run, [sys.executable, "-c", start + code, place, query], check=True
        )
        for (name, code), place in zip(_OPENERS.items(), places, strict=True)
    }
    return _row("Opening, to the first hit", race(works, rounds=3))


def main() -> None:
    arguments = peers.peers_parser(__doc__).parse_args()
    corpus = arguments.corpus
    rows = [_build(corpus, arguments.peers), _add(corpus), _open(corpus)]
    report(f"storing-{corpus.folder.name}", corpus.settings, ratios=rows)


if __name__ == "__main__":
    main()
