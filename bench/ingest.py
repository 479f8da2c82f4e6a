"""Rows a second from parquet to a commit, and the memory that ingest and search take (Linux)."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np

import vecsel
from bench.corpus import corpus_parser
from bench.harness import Row, in_new_process, own_memory, report
from vecsel.search import routes


def _ingest(parquet: Path, id: str | None) -> Row:
    routes.GRAPH_ROWS = 2**62  # bench.search times the graph
    samples = [own_memory()]

    def watch() -> None:
        while True:
            samples.append(own_memory())
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    with tempfile.TemporaryDirectory(dir=parquet.parent) as folder, vecsel.Index(folder) as index:
        counts = index.ingest(parquet, id=id, vector="vector")
    return {
        "documents": counts.documents,
        "rows a second": counts.rows / counts.seconds,
        "with keywords": counts.rows / (counts.seconds + counts.maintenance_seconds),
        "peak, MB": max(samples) / 1e6,
    }


def _search(folder: Path, queries: np.ndarray) -> list[Row]:
    warm = vecsel.Index()  # load the libraries first: they cost the same at any size
    warm.add(np.tile(queries, (3, 1)))
    warm.search_many(queries)
    before, index, rows = own_memory(), vecsel.Index(folder, readonly=True), []
    for weighting in ("global", "local"):
        index.search_many(queries, weighting=weighting)
        each = (own_memory() - before) / index.info()["passages"]
        rows.append({"after searching with": weighting, "bytes a passage": each})
    return rows


def main() -> None:
    corpus = corpus_parser(__doc__).parse_args().corpus
    corpus.index().close()
    ingests = []
    for id in ("id", None):
        runs = sorted(
            (in_new_process(_ingest, corpus.parquet, id) for _ in range(3)),
            key=lambda row: row["rows a second"],
        )
        ingests.append({"ids": "a column" if id else "generated", **runs[1]})
    for _ in range(2):  # the first may have to compile kernels, which takes 50 MB
        memory = in_new_process(_search, corpus.folder / "index.vecsel", corpus.queries["held-out"])
    report("ingest", corpus.settings, ingest=ingests, memory=memory)


if __name__ == "__main__":
    main()
