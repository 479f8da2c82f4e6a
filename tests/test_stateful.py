"""Random writes, reopenings and searches, against a plain model."""

import collections

import numpy as np
import pytest
from conftest import Route
from oracle import Oracle, embeddings

import vecsel
from vecsel.search import postings, routes, searcher
from vecsel.store import draft, files

DIMENSION = 16
FILTERS = [
    (None, lambda metadata: True),
    ({"n": {"$lt": 50}}, lambda metadata: metadata["n"] < 50),
    ({"n": 7}, lambda metadata: metadata["n"] == 7),
    ({"$not": {"n": {"$in": [1, 2, 3]}}}, lambda metadata: metadata["n"] not in (1, 2, 3)),
    ({"n": -1}, lambda metadata: False),
]


class Machine:
    def __init__(self, path, seed):
        self.path, self.random, self.oracle = path, np.random.default_rng(seed), Oracle()
        self.index, self.recalls, self.made = vecsel.Index(path), [], 0

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def some_ids(self):
        ids = list(self.oracle.documents)
        count = self.pick([1, 1, 1, 3, 3, len(ids) // 3])
        return [ids[place] for place in self.random.permutation(len(ids))[:count]]

    def store(self, ids):
        documents = []
        for id in ids:
            count = self.pick([1, 1, 4, 30])
            # Documents that draw the same seed are copies of each other.
            vectors = embeddings(count, DIMENSION, self.random.integers(3000))
            words = self.random.integers(40, size=(count, 2))
            documents.append(
                vecsel.Document(
                    id,
                    passages=[f"w{first} w{second}" for first, second in words],
                    vectors=vectors,
                    metadata={"n": int(self.random.integers(100))},
                )
            )
        assert self.index.add(documents) == ids
        self.oracle.add(documents)

    def add(self):
        count = 250 if len(self.oracle.documents) < 200 else self.pick([1, 1, 5, 30])
        self.store([str(number) for number in range(self.made, self.made + count)])
        self.made += count

    def replace(self):
        self.store(self.some_ids())

    def delete(self):
        ids = self.some_ids()
        assert self.index.delete(ids) == len(ids)
        self.oracle.delete(ids)

    def fail(self):
        with pytest.raises(vecsel.UnknownDocumentError):
            self.index.delete([*self.some_ids(), "absent"])

    def optimize(self):
        self.index.optimize()

    def reopen(self):
        if self.path:
            self.index.close()
            self.index = vecsel.Index(self.path)

    def check(self, index):
        oracle, (where, keep) = self.oracle, self.pick(FILTERS)
        assert list(index) == list(oracle.documents)
        np.testing.assert_allclose(index.weights(), oracle.weights(), rtol=1e-4)
        id, exact = self.pick(list(oracle.documents)), self.pick([True, False, False])
        assert index.get(id).passages == oracle.documents[id].passages
        scope = self.pick([None, None, None, id])
        recall = oracle.search_recall(
            index,
            embeddings(self.pick([1, 4]), DIMENSION, self.random.integers(10**4, 10**6)),
            self.pick([1, 10, 10, 70]),
            where=where,
            keep=keep,
            document=scope,
            weighting=self.pick([None, "global", "local", "none", self.random.random(DIMENSION)]),
            distinct=self.pick([True, False]),
            recall=1.0 if exact else 0.99,
        )
        assert recall == 1 or not exact
        self.recalls.append(recall)
        word = f"w{self.random.integers(40)}"
        hits = index.search(word, 10**6, mode="keyword", where=where, document=scope)
        assert {(hit.document_id, hit.passage) for hit in hits} == {
            (document.id, place)
            for document in oracle.documents.values()
            if keep(document.metadata) and scope in (None, document.id)
            for place, text in enumerate(document.passages)
            if word in text.split()
        }


def test_any_run_of_writes_and_searches_matches_a_plain_model(
    monkeypatch, tmp_path, rounds, record_property
):
    route, steps, recalls = Route("graph", monkeypatch), collections.Counter(), []
    for module, name, value in (
        (routes, "EXACT_ROWS", 40),
        (routes, "SIGN_ROWS", 400),
        (routes, "SIGN_DIMENSIONS", 0),
        (routes, "GRAPH_ROWS", 1800),
        (searcher, "LISTED_K", 64),
        (draft, "SEGMENT_ROWS", 3000),
        (files, "INLINE_BYTES", 1 << 14),
        (postings, "STORED_BYTES", 1 << 11),
    ):
        monkeypatch.setattr(module, name, value)
    for seed in range(rounds(2, 30)):
        machine = Machine(None if seed % 3 == 1 else tmp_path / str(seed), seed)
        other = machine.path and vecsel.Index(machine.path, readonly=True)
        machine.add()
        for _ in range(rounds(50, 150)):
            step = machine.pick(["add", "replace", "delete"] * 4 + ["reopen", "fail", "optimize"])
            getattr(machine, step)()
            machine.check(machine.index if other is None else machine.pick([machine.index, other]))
            steps[step] += 1
        assert machine.index.verify()["documents"] == len(machine.oracle.documents)
        recalls += machine.recalls
    assert np.mean(recalls) >= 0.99
    assert (len(steps), len(route.calls)) == (6, 4)
    record_property("random steps", steps.total())
    record_property("their mean recall", float(np.mean(recalls)))
