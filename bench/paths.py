"""Every way of searching by vector, beside whichever peer is fastest at it."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from bench import peers
from bench.contest import Entry, Task, contest, ours, ours_matched, tune
from bench.corpus import DOCUMENT_PASSAGES, Corpus, row_of
from bench.harness import SEED, Row, report
from bench.libraries import Library
from bench.truth import Truth

K = 10


class Paths:
    def __init__(self, corpus: Corpus, names: list[str]) -> None:
        self._corpus, self._index = corpus, corpus.index()
        loaded = {name: peers.load(corpus, name) for name in names}
        self._libraries = {name: peer for name, peer in loaded.items() if isinstance(peer, Library)}
        self._stores = {name: peer for name, peer in loaded.items() if name not in self._libraries}

    def _truth(self, queries: np.ndarray, k: int, scope: np.ndarray | None = None) -> Truth:
        return Truth(queries * self._index.weights(), self._corpus.vectors, k, scope)

    @cached_property
    def _tasks(self) -> dict[str, Task]:
        sets = {"passages": self._corpus.queries["held-out"], "questions": self._corpus.questions}
        return {name: Task(queries, self._truth(queries, 100)) for name, queries in sets.items()}

    def _task(self, name: str, k: int = K, target: float = 0.99) -> Task:
        task = self._tasks[name]
        return dataclasses.replace(task, truth=task.truth.at(k), target=target)

    def _own(self, task: Task) -> list[Entry]:
        return [ours(self._index, task, task.target), ours_matched(self._index, task)]

    def plain(self) -> Iterator[Row]:
        for k, target in ((1, 0.99), (K, 0.99), (100, 0.99), (K, 0.95)):
            for name in self._tasks:
                task = self._task(name, k, target)
                own, libraries = self._own(task), tune(self._libraries, task)
                what = f"{name}, k = {k}" if target == 0.99 else f"{name}, recall {target}"
                yield contest(f"A batch of {what}", own, libraries, task, batch=True)
                if target == 0.99 and (k == K or name == "questions"):
                    yield contest(f"One of the {what}", own, libraries, task, batch=False)
                    if stores := tune(self._stores, task):
                        yield contest(f"One of the {what}, stores", own, stores, task, batch=False)

    def filters(self) -> Iterator[Row]:
        queries, places = self._corpus.questions, self._corpus.table["place"].to_numpy()
        for share in (0.5, 0.1, 0.01, 0.001):
            if share * len(self._index) >= 1:
                task = Task(queries, self._truth(queries, K, places < share), share=share)
                own, rivals = self._own(task), tune(self._libraries, task)
                kept = f"{100 * share:g}% kept"
                yield contest(f"A batch, {kept}", own, rivals, task, batch=True)
                rivals += tune(self._stores, task)
                yield contest(f"One query, {kept}", own, rivals, task, batch=False)

    def variants(self) -> Iterator[Row]:
        """The peer is our own plain search. bench.recall measures the recall of these."""
        task = self._task("questions")
        plain = ours(self._index, task, task.target)._replace(name="plain search")
        for name, value in (("weighting", "local"), ("distinct", True)):
            own = ours(self._index, task, task.target, **{name: value})._replace(recall=None)
            yield contest(f"`{name}={value!r}`", [own], [plain], task, batch=False)

    def exact(self) -> Iterator[Row]:
        task = self._task("questions", target=1.0)
        own, flat = [ours(self._index, task, 1.0)], tune(self._libraries, task)
        yield contest("`recall=1.0`, a batch", own, flat, task, batch=True)
        yield contest("`recall=1.0`, one query", own, flat, task, batch=False)

    def document(self) -> Iterator[Row]:
        """A server reads each query's hits and drops them. Keeping all also times new memory."""
        task, index = self._task("passages"), self._index
        documents = np.random.default_rng(SEED).integers(len(index), size=len(task.queries))
        blocks = self._corpus.vectors.reshape(len(index), DOCUMENT_PASSAGES, -1)[documents]
        scores, ids = np.einsum("qpd,qd->qp", blocks, task.truth.queries), documents.tolist()

        def entry(name: str, search: Callable, pairs: list, row: Callable, keep: Callable) -> Entry:
            rows = np.array([list(map(row, search(*pair))) for pair in pairs[:20]])
            found = np.take_along_axis(scores[:20], rows - DOCUMENT_PASSAGES * np.c_[ids[:20]], 1)
            recall = float(np.mean(found >= np.sort(scores[:20])[:, [-K]] - 1e-6))
            return Entry(
                name, 0, recall, lambda _, n: lambda: [keep(search(*pair)) for pair in pairs[:n]]
            )

        def search(query: np.ndarray, id: str) -> list:
            return index.search(query, K, document=id)

        mine = list(zip(task.queries, map(str, ids), strict=True))
        theirs = list(zip(task.truth.queries, ids, strict=True))
        for work, keep in (("One document", len), ("One document, all hits kept", tuple)):
            own = entry("vecsel", search, mine, row_of, keep)
            rivals = [
                entry(name, store.query(K, 64, "document"), theirs, lambda hit: int(hit[0]), keep)
                for name, store in self._stores.items()
            ]
            yield contest(work, [own], rivals, task, batch=False)


def main() -> None:
    parser = peers.peers_parser(__doc__)
    kinds = ["plain", "document", "filters", "variants", "exact"]
    parser.add_argument("--only", nargs="+", choices=kinds, default=kinds)
    arguments = parser.parse_args()
    paths, corpus = Paths(arguments.corpus, arguments.peers), arguments.corpus
    rows = [row for kind in arguments.only for row in getattr(paths, kind)()]
    report(f"paths-{corpus.folder.name}", corpus.settings | {"peers": arguments.peers}, ratios=rows)


if __name__ == "__main__":
    main()
