"""Brings each contender to a recall at its least effort, and races vecsel with the fastest."""

import bisect
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import vecsel
from bench.harness import THREADS, Row, race, timed
from bench.libraries import Library, Setting
from bench.stores import Store
from bench.truth import Truth

_HOPELESS = 6  # a peer this many times slower than the best so far is given no more effort
_MOST_EFFORT = 1 << 13
_STORE_QUERIES = 300
_RECALLS = (0.5, 0.6, 0.7, 0.75, 0.8, 0.83, 0.86, *(step / 100 for step in range(88, 100)))


@dataclass(frozen=True, eq=False)
class Task:
    queries: np.ndarray  # not weighted
    truth: Truth
    target: float = 0.99
    share: float | None = None  # of the rows that a filter keeps

    @property
    def k(self) -> int:
        return self.truth.best.shape[1]


class Entry(NamedTuple):
    """A contender at one setting. `start(batch, count)` returns work on the first queries."""

    name: str
    setting: float
    recall: float
    start: Callable[[bool, int], Callable[[], object]]


def ours(index: vecsel.Index, task: Task, recall: float, **options: Any) -> Entry:
    k, where = task.k, task.share and {"place": {"$lt": task.share}}
    weighting, distinct = options.get("weighting"), options.get("distinct", False)

    def start(batch: bool, count: int) -> Callable[[], Any]:
        queries = task.queries[:count]
        if batch:
            return lambda: index.search_many(queries, k, where=where, recall=recall, **options)
        rows = list(queries)
        return lambda: sum(
            len(
                index.search(
                    row, k, where=where, recall=recall, weighting=weighting, distinct=distinct
                )
            )
            for row in rows
        )

    return Entry("vecsel", recall, task.truth.recall(start(True, len(task.queries))()), start)


def ours_matched(index: vecsel.Index, task: Task) -> Entry:
    """Treat vecsel as the peers are: the least `recall=` that reaches the target on the queries."""
    entry = functools.cache(functools.partial(ours, index, task))
    recalls = [recall for recall in _RECALLS if recall < task.target]
    place = bisect.bisect(recalls, False, key=lambda recall: entry(recall).recall >= task.target)
    return entry([*recalls, task.target][place])


def library_entry(name: str, library: Library, task: Task, effort: int) -> Entry:
    def start(batch: bool, count: int) -> Callable[[], Any]:
        setting = Setting(task.k, effort, THREADS if batch else 1, task.truth.scope)
        queries = task.truth.queries[:count]
        rows = list(queries[:, None])

        def work() -> Any:
            find = library.finder(setting)  # libraries share their number of threads
            return find(queries) if batch else sum(len(find(row)) for row in rows)

        return work

    count = 20 if library.exact else len(task.queries)
    return Entry(name, effort, task.truth.recall(start(True, count)()), start)


def _store_entry(name: str, store: Store, task: Task, effort: int, patience: float) -> Entry:
    def start(_: bool, count: int) -> Callable[[], Any]:
        query = store.query(task.k, effort, task.share and "place")
        rows = list(task.truth.queries[:count])
        return lambda: sum(len(query(row, task.share)) for row in rows)

    query, rows = store.query(task.k, effort, task.share and "place"), []
    query(task.truth.queries[0], task.share)
    started = time.perf_counter()
    for vector in task.truth.queries[: 20 if store.exact else _STORE_QUERIES]:
        found = [int(row) for row, _ in query(vector, task.share)]
        rows.append(found + [-1] * (task.k - len(found)))
        if time.perf_counter() - started > patience * (len(rows) + 5):
            raise TimeoutError
    return Entry(name, effort, task.truth.recall(np.array(rows)), start)


def _least_effort(entry: Callable[[int], Entry], task: Task, patience: float) -> Entry | None:
    low, high = task.k - 1, task.k
    while True:
        seconds, found = timed(functools.partial(entry, high))
        if found.recall >= task.target:
            break
        if high > _MOST_EFFORT or seconds > patience * len(task.queries) + 0.02:
            return None
        low, high = high, 2 * high + 12
    while high - low > 0.02 * high + 1:
        if (middle := entry((low + high) // 2)).recall >= task.target:
            high, found = int(middle.setting), middle
        else:
            low = int(middle.setting)
    return found


def _pace(entry: Entry, batch: bool, most: int) -> float:
    """Return a first guess at the seconds of a query: the best of three, as a host may pause."""
    entry.start(batch, min(4, most))()  # the first use may load or compile something
    for count in (min(4, most), min(64, most), most):
        work = entry.start(batch, count)
        if (seconds := min(timed(work)[0] for _ in range(3))) > (0.1 if batch else 0.015):
            break
    return seconds / count


def tune(peers: dict[str, Library | Store], task: Task) -> list[Entry]:
    """Return the peers that reach the target, each at its least effort on these very queries."""
    entries, patience = [], math.inf
    for name, peer in peers.items():
        if task.target == 1 and not peer.exact:
            continue
        try:
            if isinstance(peer, Library):
                entry = functools.partial(library_entry, name, peer, task)
            else:
                entry = functools.partial(_store_entry, name, peer, task, patience=patience)
            found = _least_effort(entry, task, patience)
        except TimeoutError:
            continue
        if found is not None:
            entries.append(found)
            pace = _pace(found, isinstance(peer, Library), len(task.queries))
            patience = min(patience, _HOPELESS * pace)
    return entries


def time_all(entries: list[Entry], task: Task, *, batch: bool, rounds: int = 5) -> list[float]:
    """Return the seconds of a query for each entry. One at a time, slow ones get fewer."""
    most, works = len(task.queries), {}
    for place, entry in enumerate(entries):
        count = most if batch else int(np.clip(0.25 / _pace(entry, batch, most), 16, most))
        works[place, count] = entry.start(batch, count)
    return [seconds / count for (_, count), seconds in race(works, rounds).items()]


def contest(work: str, own: list[Entry], peers: list[Entry], task: Task, *, batch: bool) -> Row:
    """`own` is vecsel as a user calls it, and then perhaps at the matched recall."""
    rivals = peers
    if len(peers) > 2:
        rivals = sorted(peers, key=lambda entry: _pace(entry, batch, len(task.queries)))[:2]
    seconds = time_all([*own, *rivals], task, batch=batch)
    theirs, rival = min(zip(seconds[len(own) :], rivals, strict=True), key=lambda pair: pair[0])
    row = {"work": work, "ms": 1000 * seconds[0], "recall": own[0].recall, "peer": rival.name}
    row |= {"its ms": 1000 * theirs, "its recall": rival.recall, "ratio": theirs / seconds[0]}
    if own[1:]:
        row |= {"matched": theirs / seconds[1], "at": own[1].setting, "reaching": own[1].recall}
    print(*(f"{cell:.4g}" if isinstance(cell, float) else cell for cell in row.values()), sep=" | ")
    return row
