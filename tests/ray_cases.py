"""Shards against a single index. test_ray.py runs these, cut off from the network."""

import dataclasses
import os
import signal
import socket
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from oracle import embeddings
from pyarrow import fs
from test_docs import run_examples

import vecsel
from vecsel.integrations.ray import ShardedIndex, building, start_local
from vecsel.integrations.ray.layout import shard_of

QUERIES = embeddings(5, 12, seed=1)
TEXTS = ["w1 w2 w2", "w30 absent", "w7", "absent", "w3 w40"]
COLUMNS = {"id": "doc", "vector": "v"}


@pytest.fixture(scope="module", autouse=True)
def _ray():
    assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
    start_local(num_cpus=2, object_store_memory=1 << 27, log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Documents whose rows lie in several files, and whose words differ from shard to shard."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("source")
    ids = random.integers(300, size=3000)
    bent = np.array([shard_of(str(id), 3) for id in ids])
    words = [random.zipf(1.3 + shard / 3, random.integers(1, 9 + 9 * shard)) % 50 for shard in bent]
    table = pa.table(
        {
            "doc": ids,
            "text": [" ".join(f"w{word}" for word in own) for own in words],
            "v": (embeddings(3000, 12) + np.eye(12, dtype=np.float32)[bent] / 3).tolist(),
            "n": ids % 7,
            "part": np.arange(3000) // 1000,
        }
    )
    pq.write_to_dataset(table, folder, partition_cols=["part"], row_group_size=300)
    return folder


@pytest.fixture(scope="module")
def single(source):
    (index := vecsel.Index()).ingest(source, **COLUMNS)
    return index


@pytest.fixture(scope="module")
def built(source, tmp_path_factory):
    path = tmp_path_factory.mktemp("shards")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(building, "PIECE_BYTES", 60_000)
        counts = ShardedIndex.build(source, path, shards=3, **COLUMNS)
    assert (counts.rows, counts.documents, counts.passages) == (3000, 300, 3000)
    return path


@pytest.fixture(scope="module")
def sharded(built):
    with ShardedIndex(built) as index:
        yield index


def assert_same(found, expected):
    """Passages of equal scores may come in any order."""
    for hits, right in zip(found, expected, strict=True):
        scores = [hit.score for hit in right]
        assert [hit.score for hit in hits] == pytest.approx(scores, abs=1e-5)
        for place, (hit, other) in enumerate(zip(hits, right, strict=True)):
            tied = sum(abs(score - other.score) < 2e-5 for score in scores) > 1
            assert (
                tied
                or place == len(hits) - 1
                or dataclasses.replace(hit, score=other.score) == other
            )


@pytest.mark.parametrize("mode", ["dense", "keyword", "hybrid"])
@pytest.mark.parametrize("weighting", ["global", "local", "none", np.arange(12.0)], ids=range(4))
def test_exact_results_equal_a_single_indexs(sharded, single, mode, weighting):
    for scope in (
        {},
        {"where": {"n": {"$in": [1, 2]}, "part": 1}},
        {"distinct": True},
        {"document": "7"},
        {"document": list("12345")},
    ):
        options = {"mode": mode, "weighting": weighting, "recall": 1.0, "vectors": QUERIES, **scope}
        assert_same(*(index.search_many(TEXTS, 15, **options) for index in (sharded, single)))
    assert_same(*([index.search(QUERIES[0], 5000)] for index in (sharded, single)))
    np.testing.assert_allclose(sharded.weights(), single.weights(), rtol=1e-6)


def test_each_shard_is_an_ordinary_index_of_whole_documents(built, single):
    shards = [vecsel.Index(folder, readonly=True) for folder in sorted(built.glob("*/shard-*"))]
    assert sorted(id for shard in shards for id in shard) == sorted(single)
    for id in single:
        found, expected = shards[shard_of(id, 3)].get(id), single.get(id)
        assert (found.passages, found.passage_metadata) == (
            expected.passages,
            expected.passage_metadata,
        )
    assert sum(shard.verify()["passages"] for shard in shards) == 3000


def test_errors_are_those_of_an_index(sharded, source, tmp_path):
    with pytest.raises(vecsel.UnknownDocumentError, match="'absent'"):
        sharded.search(QUERIES[0], document="absent")
    with pytest.raises(vecsel.ModelError, match="has no model"):
        sharded.search("text")
    assert len(sharded.search_many([])) == 0
    with pytest.raises(vecsel.NotFoundError):
        ShardedIndex(tmp_path)
    with pytest.raises(vecsel.FormatError, match="holds other files"):
        ShardedIndex.build(source, source, shards=2, **COLUMNS)
    bad = pa.table({"doc": [1, 2], "text": ["a", "b"], "v": [[1.0], [np.nan]]})
    with pytest.raises(vecsel.InputError, match=r"row 1 .* NaN"):
        ShardedIndex.build(bad, tmp_path, shards=2, **COLUMNS)
    assert not list(tmp_path.iterdir())


def test_a_killed_actor_fails_queries_until_it_is_back(sharded, single):
    expected = single.search(QUERIES[0], recall=1.0)
    actor = sharded._actors.actors[1]
    os.kill(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())), signal.SIGKILL)
    with pytest.raises(vecsel.ShardError, match=r"shard 1 did not answer.*try again"):
        sharded.search(QUERIES[0])
    elsewhere = next(id for id in single if shard_of(id, 3) != 1)
    assert sharded.search(QUERIES[0], document=elsewhere)  # which needs only its own shard
    for _ in range(600):
        try:
            assert_same([sharded.search(QUERIES[0], recall=1.0)], [expected])
            return
        except vecsel.ShardError:
            time.sleep(0.1)
    pytest.fail("the actor did not come back")


def test_killed_workers_are_retried_and_any_file_system_will_do(
    monkeypatch, source, single, tmp_path
):
    def dying_once(task, owner, step):
        """The first attempt at the first task dies just after `step`."""

        def run(plan, number, *others):
            if number == 0 and not (mark := tmp_path / step).exists():
                function = getattr(owner, step)

                def deadly(*arguments, **options):
                    function(*arguments, **options)
                    mark.touch()
                    os.kill(os.getpid(), signal.SIGKILL)

                setattr(owner, step, deadly)
            return task(plan, number, *others)

        return run

    monkeypatch.setattr(building, "deal", dying_once(building.deal, pq, "write_table"))
    monkeypatch.setattr(
        building, "index_shard", dying_once(building.index_shard, vecsel.Index, "ingest")
    )
    remote = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    sources = fs.SubTreeFileSystem(str(source.parent), fs.LocalFileSystem())
    options = {"filesystem": remote, "source_filesystem": sources, **COLUMNS}
    assert ShardedIndex.build(source.name, "bucket/all", shards=2, **options).passages == 3000
    assert {"write_table", "ingest"} < {path.name for path in tmp_path.iterdir()}
    with ShardedIndex("bucket/all", filesystem=remote) as index:
        assert len(index) == 300
        assert_same(*([one.search(QUERIES[0], 5000)] for one in (index, single)))


def test_text_is_encoded_and_asked_as_in_one_index(hotels, tmp_path, monkeypatch):
    run_examples("docs/ray.md", tmp_path, monkeypatch)
    with ShardedIndex(f"file://{tmp_path}/hotels.shards") as index:
        for question in ("Can I bring my dog?", "Can I land my helicopter on the roof?"):
            for scope in ({}, {"document": "aurelia"}):
                found, expected = (one.ask(question, **scope) for one in (index, hotels))
                assert (found.hit.text, found.context) == (expected.hit.text, expected.context)
                assert found.confidence == pytest.approx(expected.confidence, abs=0.02)
        assert index.ask("Dogs?", where={"city": "Atlantis"}) is None
