"""Keyword and hybrid search on every route, against bm25s and the formula of docs/search.md."""

import itertools
import math
import shutil
from collections import Counter
from pathlib import Path

import bm25s
import numpy as np
import pyarrow as pa
import pytest
import xxhash
from conftest import run_python
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel import Document
from vecsel.binding import ModelBinding
from vecsel.search import inverting, postings
from vecsel.text.terms import analyzer_for, chunks

DIMENSION = 24
ODDS = 1 / np.arange(1, 601) / np.sum(1 / np.arange(1, 601))


def sentences(count, seed, longest=30):
    """Words of Zipf's law, which no stemmer changes."""
    random = np.random.default_rng(seed)
    return [
        " ".join(f"w{word}" for word in random.choice(600, random.integers(1, longest), p=ODDS))
        for _ in range(count)
    ]


def documents(count, prefix="d", seed=0):
    made = as_documents(embeddings(count, DIMENSION, seed), prefix, seed)
    texts = iter(sentences(count, seed))
    for document in made:
        document.passages = [next(texts) for _ in document.vectors]
    return made


QUERIES = [*sentences(24, 99, longest=8), "w0", "w599 absent", "absent"]


class Encoder:
    """Gives each query a vector that has nothing to do with its words: the hardest case."""

    def encode_queries(self, texts):
        seeds = [xxhash.xxh32_intdigest(text.encode()) for text in texts]
        return np.concatenate([embeddings(1, DIMENSION, seed) for seed in seeds])


@pytest.fixture(autouse=True)
def _encoder(monkeypatch):
    monkeypatch.setattr(ModelBinding, "for_reading", lambda self, settings: Encoder())


def expected_scores(oracle, mode, weighting, document):
    """Return the (id, passage) of every live row, and each query's scores of them."""
    keys, weighted = oracle.weighted(weighting, document)
    words = [oracle.documents[id].passages[passage].split() for id, passage in keys]
    peer = bm25s.BM25(k1=1.2, b=0.5, method="lucene", dtype="float64")
    peer.index(words, show_progress=False)
    count = list if mode == "keyword" else lambda terms: sorted(set(terms))
    keyword = np.array([peer.get_scores(count(query.split())) for query in QUERIES])
    if mode == "keyword":
        return keys, np.where(keyword > 0, keyword, -np.inf)
    queries, vectors = Encoder().encode_queries(QUERIES).astype(np.float64), oracle.vectors()
    weights = oracle.weights(document if weighting == "local" else None)
    weights = np.ones(DIMENSION) if weighting == "none" else weights
    dense = (
        queries @ (weighted - weights * vectors.mean(axis=0)).T / (weights @ vectors.var(axis=0))
    )
    lengths = np.array(list(map(len, words)))
    lacking = (1 - lengths / min(16, lengths.mean())).clip(min=0)
    return keys, dense + 0.27 * keyword / math.log(len(keys) + 1) ** 0.75 - 0.4 * lacking**2


def recall_of(
    index, oracle, mode, k=10, *, keep=lambda metadata: True, weighting="global", **options
):
    """Check the count, scope, order and score of all hits, and return the recall."""
    keys, table = expected_scores(oracle, mode, weighting, options.get("document"))
    table[:, [not keep(oracle.documents[id].metadata) for id, _ in keys]] = -np.inf
    place = {key: row for row, key in enumerate(keys)}
    firsts = [row for row, key in enumerate(keys) if key[1] == 0]
    results = index.search_many(QUERIES, k, mode=mode, weighting=weighting, **options)
    assert index.search(QUERIES[1], k, mode=mode, weighting=weighting, **options) == results[1]
    found = []
    for hits, scores in zip(results, table, strict=True):
        ranked = np.maximum.reduceat(scores, firsts) if options.get("distinct") else scores
        best = np.sort(ranked[ranked > -np.inf])[::-1][:k]
        picked = [place[hit.document_id, hit.passage] for hit in hits]
        units = {hit.document_id for hit in hits} if options.get("distinct") else set(picked)
        assert len(hits) == len(units) == len(best)
        np.testing.assert_allclose([hit.score for hit in hits], scores[picked], atol=2e-5)
        assert (np.diff([hit.score for hit in hits]) <= 0).all()
        found += [score >= best[-1] - 2e-5 for score in scores[picked]]
    return np.mean(found)


def filled(index, count):
    """Fill an index with several segments, replacements and deletes, and return its oracle."""
    oracle = Oracle()
    for batch in (documents(count), documents(count // 8, "e", 1), documents(60, "d", 2)):
        index.add(batch)
        oracle.add(batch)
    doomed = list(oracle.documents)[5::7]
    index.delete(doomed)
    oracle.delete(doomed)
    return oracle


CASES = [
    {},
    {"k": 1},
    {"k": 100},
    {"k": 1100},
    {"distinct": True},
    {"distinct": True, "k": 2000},
    {"where": {"side": True}, "keep": lambda metadata: metadata["side"]},
    {"where": {"n": {"$lt": 9}}, "keep": lambda metadata: metadata["n"] < 9},
]


def test_keyword_search_is_exactly_bm25_over_the_live_passages(index):
    oracle = filled(index, 9000)
    for _ in range(2):
        for case in CASES:
            assert recall_of(index, oracle, "keyword", **case) == 1, case
        index.optimize()


def test_hybrid_search_keeps_its_recall_on_every_route(route):
    index = vecsel.Index()
    oracle = filled(index, 6000)
    index.search(np.ones(DIMENSION), recall=1)  # exact hybrid scores have a kernel of their own
    for case in [*CASES, {"weighting": "none"}, {"weighting": "local"}]:
        assert recall_of(index, oracle, "hybrid", recall=route.recall, **case) >= route.recall, case


@pytest.mark.parametrize("mode", ["keyword", "hybrid"])
def test_a_document_is_searched_with_its_own_statistics(mode):
    index = vecsel.Index()
    oracle = filled(index, 600)
    ids = [id for id, document in oracle.documents.items() if len(document.passages) > 4][::6]
    for id in ids:
        for case in ({}, {"weighting": "local"}, {"distinct": True}):
            assert recall_of(index, oracle, mode, document=id, **case) == 1
    results = index.search_many(QUERIES[: len(ids)], mode=mode, document=ids)
    assert list(results) == [
        index.search(query, mode=mode, document=id) for query, id in zip(QUERIES, ids, strict=False)
    ]
    assert index.search("w0", mode=mode, document=ids[0], where={"n": -1}) == []


@pytest.mark.parametrize("mode", ["keyword", "hybrid"])
def test_of_equal_passages_the_first_added_come_first(mode):
    index, vectors = vecsel.Index(), Encoder().encode_queries(["rare"] * 9000)
    index.add(documents(1500))
    index.add(Document("copies", passages=["rare"] * 9000, vectors=vectors))
    assert [hit.passage for hit in index.search("rare", mode=mode)] == list(range(10))


def test_text_is_hybrid_by_default_and_passages_without_text_are_found():
    index = vecsel.Index()
    assert index.search("w1", mode="keyword") == index.search("w1", weighting="global") == []
    index.add([Document("bare", vectors=embeddings(3, DIMENSION)), *documents(5)])
    assert (
        index.search("w1") == index.search("w1", mode="hybrid") != index.search("w1", mode="dense")
    )
    assert len(index.search("w1")) == 8
    assert "bare" not in {hit.document_id for hit in index.search("w0 w1", mode="keyword")}
    for mode in ("keyword", "hybrid"):
        with pytest.raises(vecsel.InputError, match="not text"):
            index.search(np.ones(DIMENSION), mode=mode)


def test_another_reader_sees_keywords_with_the_commit(path):
    with vecsel.Index(path) as writer, vecsel.Index(path, readonly=True) as reader:
        for word, gone in (("cats", "dog"), ("dogs", "cat")):
            writer.add(Document("a", word, vectors=np.ones((1, DIMENSION))))
            assert [hit.text for hit in reader.search(word, mode="keyword")] == [word]
            assert reader.search(gone, mode="keyword") == []


@pytest.mark.parametrize("fault", ["absent", "empty", "cut", "altered", "foreign", "other rules"])
def test_postings_that_cannot_be_trusted_are_built_again(path, tmp_path, monkeypatch, fault):
    with vecsel.Index(path) as index:
        index.add(documents(4000))
        expected = list(index.search_many(QUERIES, mode="keyword"))
    (file,) = path.glob("*.terms")
    data = file.read_bytes()
    if fault == "absent":  # as in an index from before keyword search
        file.unlink()
    elif fault == "foreign":
        vecsel.Index(tmp_path / "other").add(documents(4000, seed=5))
        shutil.copy(next(tmp_path.glob("other/*.terms")), file)
    elif fault == "other rules":
        monkeypatch.setattr(postings, "RULES", "a newer stemmer")
    else:
        altered = data[:50_000] + b"\xff" * 8 + data[50_008:]
        file.write_bytes({"empty": b"", "cut": data[:-99], "altered": altered}[fault])
    with vecsel.Index(path, readonly=True) as index:
        assert list(index.search_many(QUERIES, mode="keyword")) == expected
    with vecsel.Index(path) as index:
        index.add(documents(1, "new"))
    assert (file.read_bytes() == data) == (fault != "other rules")
    monkeypatch.setattr(postings, "build_postings", None)
    vecsel.Index(path).search("w1", mode="keyword", document="d0")


@pytest.mark.parametrize(("step", "slots"), [(1 << 26, 1 << 19), (300, 4)])
def test_postings_count_every_term_of_every_row(monkeypatch, step, slots):
    monkeypatch.setattr("vecsel.store.segment.BATCH_BYTES", step)
    monkeypatch.setattr(inverting, "_FIRST_SLOTS", slots)
    random, pieces = np.random.default_rng(0), [*"abIÉ' .,\n\t中文", "ing", "s ", "  "]
    texts = ["x" + "".join(random.choice(pieces, size)) for size in random.integers(60, size=400)]
    texts += ["?!", "a", "b " * 70_000, "z" * 5000]
    index, analyzer = vecsel.Index(), analyzer_for("en")
    index.ingest(pa.table({"text": [None, *texts], "v": [[1.0]] * (len(texts) + 1)}), vector="v")
    built = inverting.build_postings(index._store.snapshot().parts[0].segment, analyzer)
    rows = [
        [xxhash.xxh3_64_intdigest(term.encode()) for term in itertools.chain(*terms)]
        for terms in (map(analyzer.terms, chunks(text.encode())) for text in ["", *texts])
    ]
    counts = Counter((term, row) for row, terms in enumerate(rows) for term in terms)
    found = np.repeat(built.hashes, np.diff(built.offsets)), built.rows, built.counts
    assert list(zip(*(array.tolist() for array in found), strict=True)) == sorted(
        (*key, min(count, 65535)) for key, count in counts.items()
    )
    assert built.lengths.tolist() == list(map(len, rows))


def test_every_kernel_runs_from_the_cache_without_the_compiler():
    script = """
        import sys, pytest
        sys.path.insert(0, sys.argv[1])
        from conftest import Route
        import test_keywords, vecsel
        patch = pytest.MonkeyPatch()
        patch.setattr(test_keywords.ModelBinding, "for_reading", lambda *_: test_keywords.Encoder())
        for name in ("exact", "scan", "graph"):
            route, index = Route(name, patch), vecsel.Index()
            index.add(test_keywords.documents(3000))
            for mode in ("dense", "keyword", "hybrid"):
                print(index.search("w1 w70", 2, mode=mode, recall=route.recall))
        print("numba.np.linalg" in sys.modules)
        """
    first, second = (run_python(script, Path(__file__).parent).splitlines() for _ in range(2))
    assert second == [*first[:-1], "False"]
