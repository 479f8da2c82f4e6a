"""Every route and every weighting, against the oracle."""

import os

import numpy as np
import pytest
from conftest import Route, run_python
from llvmlite.binding import get_host_cpu_features
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel.search import calibration, routes, sift, tiled
from vecsel.search.codes import make_codes
from vecsel.search.exact import NOT_LOCAL

ROWS = 6000


def filled(vectors, path=None):
    documents = as_documents(vectors)
    index = vecsel.Index(path)
    index.add(documents)
    return index, Oracle(documents)


def weightings(dimension):
    own = np.random.default_rng(1).uniform(0, 3, dimension)
    return [None, "none", "global", "local", own, np.eye(dimension)[1]]


@pytest.mark.parametrize("dimension", [6, 100, 384, 768])
def test_every_weighting_matches_numpy(route, dimension):
    index, oracle = filled(embeddings(ROWS, dimension))
    queries = embeddings(100, dimension, seed=1)
    for weighting in weightings(dimension):
        assert oracle.search_recall(index, queries, weighting=weighting) >= route.recall


def _unnormalised(vectors, random):
    return vectors * random.lognormal(3, 0.5, (len(vectors), 1))


def _duplicated(vectors, random):
    return np.concatenate([vectors[:2500], vectors[random.zipf(1.3, 2 * ROWS) % 2500]])


def _far_from_origin(vectors, random):
    return vectors + 3


def _constant_dimensions(vectors, random):
    return np.where(np.arange(vectors.shape[1]) % 3, vectors, 0.25)


@pytest.mark.parametrize(
    "change", [_unnormalised, _duplicated, _far_from_origin, _constant_dimensions]
)
@pytest.mark.parametrize("name", ["exact", "scan", "signs", "graph"])
def test_awkward_vectors_keep_the_recall(monkeypatch, name, change):
    route = Route(name, monkeypatch)
    index, oracle = filled(change(embeddings(ROWS, 100), np.random.default_rng(0)))
    for weighting in ("none", "global", "local"):
        assert (
            oracle.search_recall(index, embeddings(200, 100, seed=1), weighting=weighting)
            >= route.recall
        )


def test_queries_unlike_the_rows_keep_the_recall(route):
    index, oracle = filled(embeddings(3 * ROWS, 100))
    queries = np.random.default_rng(1).normal(size=(400, 100))
    assert oracle.search_recall(index, queries, weighting="none") >= route.recall


@pytest.mark.parametrize("name", ["scan", "signs"])
def test_scan_keeps_the_recall_on_sparse_vectors(monkeypatch, name):
    route, random = Route(name, monkeypatch), np.random.default_rng(0)
    index, oracle = filled(
        random.exponential(size=(ROWS, 384)) * (random.random((ROWS, 384)) < 0.02)
    )
    for sign in (1, -1):
        assert oracle.search_recall(index, sign * random.random((100, 384))) >= 0.99
    assert oracle.search_recall(index, np.eye(100, 384)) >= 0.99
    assert route.calls[name]


def test_all_copies_of_a_vector_are_found(route):
    vectors = embeddings(ROWS, 100)
    vectors[::100] = vectors[0]
    index = vecsel.Index()
    ids = index.add(vectors)
    hits = index.search(vectors[0], 60, weighting="none")
    assert [hit.document_id for hit in hits] == ids[::100]


def test_filters_keep_the_recall_at_every_selectivity(route):
    index, oracle = filled(embeddings(ROWS, 100))
    queries = embeddings(100, 100, seed=1)
    for share in (0.9, 0.5, 0.1, 0.01, 0.001, 0):
        limit = share * len(index)
        scope = {
            "where": {"n": {"$lt": limit}},
            "keep": lambda metadata, limit=limit: metadata["n"] < limit,
        }
        for weighting in ("global", "local"):
            assert (
                oracle.search_recall(index, queries, weighting=weighting, **scope) >= route.recall
            )


def test_filter_that_excludes_the_neighbourhood_keeps_the_recall(route):
    vectors = embeddings(ROWS, 100)
    index, oracle = filled(vectors[np.argsort(vectors[:, 0])])
    queries = embeddings(1000, 100, seed=1)
    scope = {"where": {"side": False}, "keep": lambda metadata: not metadata["side"]}
    assert (
        oracle.search_recall(index, queries[np.argsort(queries[:, 0])[-200:]], **scope)
        >= route.recall
    )


@pytest.mark.parametrize("weighting", ["global", "local"])
def test_distinct_gives_the_best_passage_of_the_best_documents(route, weighting):
    index, oracle = filled(embeddings(ROWS, 100))
    index.add(extra := as_documents(embeddings(500, 100, seed=2), "extra"))
    oracle.add(extra)
    for k in (1, 10, 2000):
        found = oracle.search_recall(
            index, embeddings(100, 100, seed=1), k, distinct=True, weighting=weighting
        )
        assert found >= route.recall


def test_any_k_gives_that_many_hits_or_all(route):
    index, oracle = filled(embeddings(ROWS, 100))
    for k in (1, 3, 100, 1024, 1025, ROWS, 10**12):
        queries = embeddings(100 if k <= 100 else 2, 100, seed=1)
        assert oracle.search_recall(index, queries, k, weighting="local") >= route.recall


def test_results_stay_right_through_adds_replacements_deletes_and_reopening(route, path):
    index, oracle = filled(embeddings(ROWS, 100), path)
    random, queries = np.random.default_rng(0), embeddings(100, 100, seed=1)
    for step in range(4):
        replacements = as_documents(2 * embeddings(100, 100, seed=10 + step), seed=step)
        added = replacements + as_documents(embeddings(60, 100, seed=20 + step), f"step{step}-")
        index.add(added)
        oracle.add(added)
        doomed = list(random.choice(list(oracle.documents), 30, replace=False))
        index.delete(doomed)
        oracle.delete(doomed)
        if step % 2:
            index.close()
            index = vecsel.Index(path)
        np.testing.assert_allclose(index.weights(), oracle.weights(), rtol=1e-6)
        for weighting in ("none", "global", "local"):
            assert oracle.search_recall(index, queries, weighting=weighting) >= route.recall


def test_a_later_segment_is_searched_as_well_as_the_first(route):
    index, oracle = filled(embeddings(4 * ROWS, 100))
    index.add(later := as_documents(embeddings(ROWS, 100, seed=2), "later"))
    oracle.add(later)
    assert index.info()["segments"] == 2
    assert oracle.search_recall(index, embeddings(200, 100, seed=1)) >= route.recall


def test_one_query_gives_what_a_batch_gives(route):
    index, _ = filled(embeddings(ROWS, 100))
    queries = embeddings(70, 100, seed=1)
    assert list(index.search_many(queries)) == [index.search(query) for query in queries]


@pytest.mark.parametrize("dimension", [6, 100, 384])
def test_tiles_give_what_the_plain_scan_gives(monkeypatch, dimension):
    Route("scan", monkeypatch)
    (index, _), found = filled(embeddings(ROWS, dimension)), []
    queries, cases = embeddings(70, dimension, seed=1), [(70, 10**6), (19, 40), (2, 3), (9, 1)]
    for least in (1, 10**9):
        monkeypatch.setattr(tiled, "TILED_QUERIES", least)
        found.append(
            [
                list(index.search_many(queries[:count], where={"n": {"$lt": kept}}, recall=recall))
                for count, kept in cases
                for recall in (0.5, 1.0)
            ]
        )
    assert found[0] == found[1]


@pytest.mark.parametrize("least", [1, 10**9])
def test_calibration_knows_the_true_tenth_score_of_each_probe(monkeypatch, least):
    """With tiles, the bounds of a blend are made from those of its two rows."""
    monkeypatch.setattr(tiled, "TILED_QUERIES", least)
    vectors = embeddings(ROWS, 100).astype(np.float32)
    table = filled(vectors)[0]._current().routers[0].table
    weights = np.random.default_rng(0).uniform(0.5, 1, 100).astype(np.float32)
    codes = make_codes(table, np.ones_like(weights), NOT_LOCAL)
    kinds, blends = calibration._make_probes(vectors[:200], vectors.mean(axis=0))
    probes = np.hstack(kinds)
    weighing, rows = (
        calibration.Weighing(codes, weights, NOT_LOCAL),
        np.arange(200, ROWS, dtype="i4"),
    )
    found = calibration._kth_scores(table, rows, weighing, probes, blends)
    expected = np.sort((probes * weights) @ vectors[200:].T)[..., -10]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("dimension", [100, 600])
def test_stripes_change_no_result(monkeypatch, dimension):
    """A scope's first query reads the signs as they are. At this recall, any slip would show."""
    Route("signs", monkeypatch)
    monkeypatch.setattr(sift, "BLOCK", 4096)
    index, _ = filled(embeddings(17_003, dimension))
    queries, scopes = embeddings(7, dimension, seed=1), [None, {"side": True}, {"n": {"$lt": 3}}]
    first = [[index.search(one, where=where, recall=0.1) for where in scopes] for one in queries]
    for where, expected in zip(scopes, zip(*first, strict=True), strict=True):
        assert tuple(index.search_many(queries, where=where, recall=0.1)) == expected
        assert tuple(index.search(one, where=where, recall=0.1) for one in queries) == expected


@pytest.mark.parametrize("recall", [0.9, 0.99])
@pytest.mark.parametrize("name", ["scan", "signs"])
def test_a_scan_keeps_the_recall_where_all_rows_nearly_tie(monkeypatch, name, recall):
    route, random = Route(name, monkeypatch), np.random.default_rng(0)
    axes = np.linalg.qr(random.normal(size=(384, 384)))[0]
    index, oracle = filled(random.normal(size=(3000, 384)) * np.repeat([0.01, 1], [40, 344]) @ axes)
    queries = random.normal(size=(500, 40)) @ axes[:40]
    assert oracle.search_recall(index, queries, weighting="none", recall=recall) >= recall
    assert route.calls[name]


@pytest.mark.parametrize("weighting", ["global", "local"])
def test_a_hopeless_walk_gives_up_early_and_signs_take_over(monkeypatch, path, weighting):
    route = Route("graph", monkeypatch)
    index, oracle = filled(embeddings(ROWS, 100), path)
    index.close()
    walks, walk = [], routes.walk
    monkeypatch.setattr(routes, "SIGN_ROWS", 0)
    monkeypatch.setattr(routes, "SIGN_DIMENSIONS", 0)
    monkeypatch.setattr(tiled, "TILED_QUERIES", 10**9)
    monkeypatch.setattr(routes, "_choose", lambda *arguments: (1e6, 0.0))  # a margin without end
    monkeypatch.setattr(routes, "walk", lambda *given: walks.append(walk(*given)) or walks[-1])
    queries = embeddings(50, 100, seed=1)
    assert oracle.search_recall(vecsel.Index(path), queries, weighting=weighting) >= 0.99
    spent = np.concatenate([counts for _, counts in walks])
    assert ((spent > -ROWS // 4) & (spent < 0)).all()
    assert route.calls["signs"]
    assert not route.calls["scan"]


def test_recall_of_one_is_exact_where_there_is_a_graph(monkeypatch):
    Route("graph", monkeypatch)
    index, oracle = filled(embeddings(ROWS, 100))
    assert index.info()["graphs"] == 1
    assert (
        oracle.search_recall(index, np.random.default_rng(0).normal(size=(200, 100)), recall=1.0)
        == 1
    )


@pytest.mark.parametrize(
    "change", [_unnormalised, _duplicated, _far_from_origin, _constant_dimensions]
)
def test_codes_rule_out_no_row_of_an_exact_result(monkeypatch, change):
    index, random = vecsel.Index(), np.random.default_rng(0)
    index.add(change(embeddings(ROWS, 100), random))
    queries = np.concatenate(
        [embeddings(300, 100, seed=1), np.eye(100), random.normal(size=(99, 100))]
    )
    found = {}
    for name in ("exact", "scan"):
        route = Route(name, monkeypatch)
        found[name] = [
            list(index.search_many(size * queries, recall=1.0)) for size in (1, 1e-30, 1e12)
        ]
        assert set(route.calls) == {name}
    assert found["scan"] == found["exact"]


def test_local_weights_find_the_best_of_many_copies(monkeypatch):
    Route("graph", monkeypatch)
    index, oracle = filled(_duplicated(embeddings(ROWS, 100), np.random.default_rng(1)))
    assert oracle.search_recall(index, embeddings(1000, 100, seed=1), weighting="local") >= 0.99


def test_maintenance_never_changes_an_exact_result(index):
    vectors = embeddings(900, 20)[np.random.default_rng(0).integers(300, size=2000)]  # many ties
    documents = as_documents(vectors)
    for part in (documents[:150], documents[150:180], documents[180:], documents[3:9]):
        index.add(part)
    index.delete(["d20", "d160"])
    queries = embeddings(20, 20, seed=1)

    def results():
        return [
            list(index.search_many(queries, 30, weighting=w, recall=1.0))
            for w in ("global", "local")
        ]

    before = results()
    assert index.info()["segments"] > 1
    index.optimize()
    assert index.info()["segments"] == 1
    assert results() == before


@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_a_damaged_graph_is_ignored_then_rebuilt(monkeypatch, path, damage):
    route = Route("graph", monkeypatch)
    index, oracle = filled(embeddings(ROWS, 20), path)
    index.close()
    (file,) = path.glob("*.graph")
    data = file.read_bytes()
    file.unlink()
    if damage != "remove":
        file.write_bytes(
            data[:1000] + b"\xff" * 9 + data[1009:] if damage == "flip" else data[:5000]
        )
    with vecsel.Index(path) as index:
        assert oracle.search_recall(index, embeddings(50, 20, seed=1)) >= 0.99
        assert not route.calls["graph"]
        index.optimize()
    with vecsel.Index(path, readonly=True) as index:
        assert oracle.search_recall(index, embeddings(50, 20, seed=1)) >= 0.99
        assert route.calls["graph"]


def test_a_wide_enough_margin_reaches_any_recall_that_can_be_measured(monkeypatch):
    """Tight clusters end a walk early, which a wider margin has to overcome."""
    Route("graph", monkeypatch)
    random = np.random.default_rng(0)
    centres = random.normal(size=(150, 64)) * np.arange(1, 65) ** -0.5
    index, _ = filled((centres.repeat(30, 0) + 0.1 * random.normal(size=(4500, 64))).astype("f4"))
    for curve in index._current().routers[0].graph().curves:
        assert routes.choose_margin(curve, 0.995)[1] < 4500


def test_a_large_index_walks_a_graph_by_itself(monkeypatch):
    walks, walk = [], routes.walk
    monkeypatch.setattr(routes, "walk", lambda *arguments: walks.append(1) or walk(*arguments))
    index, oracle = filled(embeddings(routes.GRAPH_ROWS, 32))
    assert oracle.search_recall(index, embeddings(200, 32, seed=1)) >= 0.99
    assert walks


TARGETS = {"generic": ""}
if get_host_cpu_features().get("avx512f"):  # or else all the other tests run without it
    TARGETS["haswell"] = "+avx,+avx2,+fma"


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_are_right_without_avx512(target):
    output = run_python(
        """
        import pytest
        from conftest import Route
        from oracle import Oracle, as_documents, embeddings
        import test_mismatches, test_rounding, test_routes, test_tiles, vecsel
        with pytest.MonkeyPatch.context() as patch:
            test_routes.test_stripes_change_no_result(patch, 100)
        test_mismatches.test_counts_are_exact_up_to_the_longest_row()
        test_rounding.test_no_sum_overflows_even_for_tokens_that_follow_the_weights(384)
        for kind in test_tiles.TESTED:
            test_tiles.test_products_are_exact_up_to_the_largest_values(kind)
        for name in ("exact", "scan", "signs", "graph"):
            for dimension in (6, 100, 768):
                with pytest.MonkeyPatch.context() as patch:
                    route = Route(name, patch)
                    index, documents = vecsel.Index(), as_documents(embeddings(4000, dimension))
                    index.add(documents)
                    for weighting in ("global", "local"):
                        queries = embeddings(400, dimension, seed=1)
                        found = Oracle(documents).search_recall(index, queries, weighting=weighting)
                        assert found >= route.recall and route.calls[name], (name, dimension, found)
                    assert Oracle(documents).search_recall(index, queries[:5], recall=1.0) == 1
        from numba.core.registry import cpu_target
        print(cpu_target.target_context.codegen().magic_tuple())
        """,
        env={
            **os.environ,
            "NUMBA_CPU_NAME": target,
            "NUMBA_CPU_FEATURES": TARGETS[target],
            "PYTHONPATH": os.path.dirname(__file__),
        },
    )
    assert target in output
    assert "avx512" not in output
