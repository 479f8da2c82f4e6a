"""`recall=1.0` on vectors that are made to break the bounds of its codes."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import Route
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel.search import refine, routes
from vecsel.search.codes import make_codes
from vecsel.search.exact import NOT_LOCAL, Table


def _runs(random, dimension):
    """Neighbours of one sign give the largest of the sums that a tile keeps in sixteen bits."""
    runs = np.arange(dimension) // 32 == random.integers(dimension // 32, size=(1064, 1))
    both = runs * random.choice([-1, 1], (1064, 1)) + random.normal(0, 0.01, runs.shape)
    return both[:1000], both[1000:]


def _rounded_away(random, dimension):
    """Rows line up with what a query loses beside its one large value, as far as rows can."""
    signs = random.choice([-1.0, 1.0], dimension)
    rows = signs * np.where(random.random((500, dimension)) < 0.1, -1, 1)
    rows[:, 0] = random.choice([-1, 1], 500)
    queries = signs * random.uniform(0.4, 0.49, (64, dimension))
    queries[:, 0] = 127
    return np.concatenate([rows, -rows]), queries


@pytest.mark.parametrize("dimension", [100, 768])
@pytest.mark.parametrize("make", [_runs, _rounded_away])
def test_no_row_of_the_result_is_ruled_out(monkeypatch, make, dimension):
    vectors, queries = make(np.random.default_rng(0), dimension)
    index, documents = vecsel.Index(), as_documents(vectors)
    index.add(documents)
    oracle = Oracle(documents)
    for least, some in ((10**9, queries), (10**9, queries[:1]), (0, queries[:1])):
        monkeypatch.setattr(routes, "REFINED_ROWS", least)
        assert oracle.search_recall(index, some, weighting="none", recall=1.0) == 1


@pytest.mark.parametrize("name", ["scan", "graph"])
def test_four_bits_first_change_no_result(monkeypatch, path, name):
    route, random = Route(name, monkeypatch), np.random.default_rng(0)
    monkeypatch.setattr(refine, "BLOCK", 1000)
    vectors = embeddings(3003, 100) * random.lognormal(0, 0.5, (3003, 1)) + 1
    with vecsel.Index(path) as index:
        index.add(as_documents(vectors[random.integers(3003, size=4000)]))  # with ties
    queries = np.concatenate([embeddings(20, 100, seed=1), random.normal(size=(20, 100))])
    cases = [{}, {"k": 1}, {"k": 200}, {"distinct": True}, {"where": {"side": True}}]

    def results():
        with vecsel.Index(path) as index:  # a graph's codes come from its file
            return [index.search(one, recall=1.0, **case) for one in queries for case in cases]

    monkeypatch.setattr(routes, "REFINED_ROWS", 0)
    route.calls.clear()
    found = results()
    assert not route.calls
    Route("exact", monkeypatch)
    assert found == results()


@pytest.mark.parametrize("weighting", ["none", "global", "local"])
def test_a_batch_over_a_few_rows_is_exact_at_any_recall(weighting):
    """The rows nearly tie for these queries, so four bits would miss some."""
    random, index = np.random.default_rng(0), vecsel.Index()
    axes = np.linalg.qr(random.normal(size=(128, 128)))[0]
    rows = random.normal(size=(1000, 128)) * np.repeat([0.01, 1], [20, 108]) @ axes
    index.add(
        vecsel.Document(str(n), vectors=pair, metadata={"part": n % 5})
        for n, pair in enumerate(rows.reshape(-1, 2, 128))
    )
    queries = random.normal(size=(1000, 20)) @ axes[:20]
    options = {"where": {"part": 3}, "weighting": weighting}
    found = index.search_many(queries, recall=0.5, **options)
    assert list(found) == [index.search(one, recall=1.0, **options) for one in queries]


def test_threads_of_one_query_each_make_the_codes_once(monkeypatch):
    index, made = vecsel.Index(), []
    index.add(embeddings(1000, 100))

    def slowly(*arguments, fine):
        made.append(fine)
        time.sleep(0.1)  # so that the other threads come meanwhile
        return make_codes(*arguments, fine=fine)

    monkeypatch.setattr(routes, "make_codes", slowly)
    monkeypatch.setattr(routes, "REFINED_ROWS", 0)
    monkeypatch.setattr(
        "vecsel.threads.numba", SimpleNamespace(config=SimpleNamespace(NUMBA_NUM_THREADS=4))
    )
    index.search_many(embeddings(4, 100, seed=1), recall=1.0)
    assert sorted(made) == [False, True]


@pytest.mark.parametrize("fine", [False, True])
def test_codes_know_their_worst_row(fine):
    vectors, none = embeddings(700, 100).astype(np.float32), np.empty(0, np.int32)
    codes = make_codes(
        Table(vectors, none, none, none, vectors[:0]),
        np.ones(100, np.float32),
        NOT_LOCAL,
        fine=fine,
    )
    levels = codes.packed if fine else np.hstack([codes.packed & 15, codes.packed >> 4])
    levels = levels[:, :100] - codes.zeros
    errors = (vectors - codes.center) / codes.steps / codes.scales[:, None] - levels
    worst = [np.square(rows).sum(axis=1).max() for rows in (errors, levels)]
    np.testing.assert_allclose(codes.worst, worst, rtol=1e-4)
