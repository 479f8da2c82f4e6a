"""Recall against throughput and latency, and build time, beside FAISS HNSW and SymphonyQG."""

import shutil
from unittest import mock

from matplotlib.figure import Figure

import vecsel
from bench import peers
from bench.contest import Entry, Task, library_entry, ours, ours_matched, time_all, tune
from bench.corpus import corpus_parser
from bench.harness import RESULTS, Row, report, timed
from bench.truth import Truth

K = 10
PEERS = ("FAISS HNSW32", "SymphonyQG 32", "SymphonyQG 64")
RECALLS = (0.8, 0.9, 0.95, 0.98, 0.99)
BEAMS = (40, 80, 160, 320)


def _measure(name: str, task: Task, entries: list[Entry], rounds: int) -> list[Row]:
    times = (time_all(entries, task, batch=batch, rounds=rounds) for batch in (True, False))
    return [
        {
            "queries": name,
            "method": entry.name,
            "setting": entry.setting,
            "recall": entry.recall,
            "per second": 1 / batched,
            "one, ms": 1000 * single,
        }
        for entry, batched, single in zip(entries, *times, strict=True)
    ]


def _plot(rows: list[Row], names: list[str]) -> None:
    figure = Figure(figsize=(5.5 * len(names), 8), layout="constrained")
    grid = figure.subplots(2, len(names), squeeze=False, sharex="col", sharey="row")
    labels = {"per second": "queries a second, in a batch", "one, ms": "milliseconds for one query"}
    for line, (column, label) in zip(grid, labels.items(), strict=True):
        for axes, name in zip(line, names, strict=True):
            for method in dict.fromkeys(row["method"] for row in rows):
                points = [row for row in rows if (row["queries"], row["method"]) == (name, method)]
                axes.plot(
                    [row["recall"] for row in points],
                    [row[column] for row in points],
                    "o-",
                    label=method,
                )
            axes.set(
                title=f"{name} queries",
                xlabel=f"recall at {K}",
                ylabel=label,
                yscale="log",
                xlim=(0.9, 1),
            )
            axes.grid(which="both", alpha=0.3)
    grid[0, 0].legend(fontsize="small")
    figure.savefig(RESULTS / "search.png", dpi=80)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--queries", nargs="*", help="the sets to use (default: the first two)")
    arguments = parser.parse_args()
    corpus = arguments.corpus
    names = arguments.queries or list(corpus.queries)[:2]

    shutil.rmtree(corpus.folder / "index.vecsel", ignore_errors=True)
    index = vecsel.Index(corpus.folder / "index.vecsel")
    with mock.patch("vecsel.search.routes.GRAPH_ROWS", 2**62):  # to time the graph by itself
        index.ingest(corpus.parquet, id="id", vector="vector")
    builds = [
        {"method": "vecsel", "graph, s": timed(index.optimize)[0]},
        {"method": PEERS[0], "graph, s": peers.build(corpus, PEERS[0])},
    ]
    libraries = {name: peers.load(corpus, name) for name in PEERS}

    at_target, curves = [], []
    for name in names:
        queries = corpus.queries[name]
        task = Task(queries, Truth(queries * index.weights(), corpus.vectors, K))
        own = [ours(index, task, 0.99), ours_matched(index, task)]
        at_target += _measure(name, task, [*own, *tune(libraries, task)], 7)
        entries = [ours(index, task, recall) for recall in RECALLS]
        entries += [
            library_entry(*peer, task, beam) for peer in libraries.items() for beam in BEAMS
        ]
        curves += _measure(name, task, entries, 1)
    report("search", corpus.settings, at_target=at_target, builds=builds, curves=curves)
    _plot(curves, names)


if __name__ == "__main__":
    main()
