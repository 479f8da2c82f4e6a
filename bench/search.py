"""Recall against throughput and latency, and build time, beside FAISS HNSW and SymphonyQG."""

import shutil
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
from matplotlib.figure import Figure

import vecsel
from bench.corpus import corpus_parser
from bench.harness import RESULTS, THREADS, Row, race, report, timed
from bench.peers import PEERS, Search
from bench.truth import Truth

K, TARGET = 10, 0.99
RECALLS = (0.8, 0.9, 0.95, 0.98, TARGET, 0.995)
BEAMS = (20, 40, 80, 160, 320, 640)

# A contender at one setting: its recall, a batch of all queries, and all queries one at a time.
Runs = tuple[float, Callable[[], object], Callable[[], object]]


def _ours(index: vecsel.Index, queries: np.ndarray, truth: Truth, recall: float) -> Runs:
    batch = partial(index.search_many, queries, K, recall=recall)
    return (
        truth.recall(batch()),
        batch,
        lambda: [index.search(query, K, recall=recall) for query in queries],
    )


def _theirs(search: Search, truth: Truth, beam: int) -> Runs:
    batch = partial(search, truth.queries, K, beam, THREADS)
    return (
        truth.recall(batch()),
        batch,
        lambda: [search(query, K, beam, 1) for query in truth.queries[:, None]],
    )


def _least_beam(search: Search, truth: Truth) -> int:
    """Give a peer the narrowest beam that reaches the target on these very queries."""
    low, high = K - 1, 128
    while _theirs(search, truth, high)[0] < TARGET and high < 2048:
        low, high = high, 2 * high
    while high - low > 0.01 * high + 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _theirs(search, truth, middle)[0] >= TARGET else (middle, high)
    return high


def _measure(name: str, count: int, runs: dict[tuple[str, float], Runs], rounds: int) -> list[Row]:
    batches = race({key: run[1] for key, run in runs.items()}, rounds)
    singles = race({key: run[2] for key, run in runs.items()}, rounds)
    return [
        {
            "queries": name,
            "method": key[0],
            "setting": key[1],
            "recall": run[0],
            "per second": count / batches[key],
            "one, ms": 1000 * singles[key] / count,
        }
        for key, run in runs.items()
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
    builds, peers = [{"method": "vecsel", "graph, s": timed(index.optimize)[0]}], {}
    for peer, build in PEERS.items():
        seconds, peers[peer] = timed(partial(build, corpus.vectors))
        builds.append({"method": peer, "graph, s": seconds})

    at_target, curves = [], []
    for name in names:
        queries = corpus.queries[name]
        truth = Truth(queries * index.weights(), corpus.vectors, K)
        runs = {("vecsel", TARGET): _ours(index, queries, truth, TARGET)}
        for peer, search in peers.items():
            beam = _least_beam(search, truth)
            runs[peer, beam] = _theirs(search, truth, beam)
        at_target += _measure(name, len(queries), runs, rounds=7)
        runs = {("vecsel", recall): _ours(index, queries, truth, recall) for recall in RECALLS}
        runs |= {
            (peer, beam): _theirs(search, truth, beam)
            for peer, search in peers.items()
            for beam in BEAMS
        }
        curves += _measure(name, len(queries), runs, rounds=1)
    report("search", corpus.settings, at_target=at_target, builds=builds, curves=curves)
    _plot(curves, names)


if __name__ == "__main__":
    main()
