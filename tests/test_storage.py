"""What is on disk: segments, purging and disk use."""

import gc
import tracemalloc

import numpy as np
import pytest
from conftest import Route, run_python
from oracle import Oracle, as_documents, embeddings

import vecsel
from vecsel import Document
from vecsel.store import draft


def bytes_in(path):
    return b"".join(file.read_bytes() for file in path.iterdir())


@pytest.mark.parametrize("rows", [10, 5000], ids=["in the catalogue", "in a file"])
def test_optimize_leaves_no_deleted_text(path, rows):
    with vecsel.Index(path) as index:
        secret = Document("SECRET-ID", "SECRET text", vectors=np.ones(16), metadata={"a": "SECRET"})
        replaced = Document("kept", "SECRET draft", vectors=np.ones(16))
        index.add([secret, replaced, *as_documents(embeddings(rows, 16))])
        index.add(Document("kept", "final wording", vectors=np.ones(16)))
        index.delete("SECRET-ID")
        assert b"SECRET" in bytes_in(path)
        index.optimize()
        assert b"SECRET" not in bytes_in(path)
        assert b"final wording" in bytes_in(path)


def test_disk_use_and_segments_follow_the_data_under_single_adds(path):
    vectors = embeddings(1500, 384)
    with vecsel.Index(path) as index:
        for number, vector in enumerate(vectors):
            index.add(Document(number % 1000, vectors=vector))
        assert index.info()["segments"] <= 8
    with vecsel.Index(path) as index:
        assert index.info()["disk_bytes"] < 2 * vectors[:1000].nbytes
        assert (index.get(3).vectors == vectors[1003]).all()


def test_an_add_larger_than_a_segment_is_still_one_commit(monkeypatch, path):
    monkeypatch.setattr(draft, "SEGMENT_ROWS", 8000)
    documents = as_documents(embeddings(30_000, 8))
    with vecsel.Index(path) as index:
        index.add(documents)
        index.add(documents)
        assert index.info()["segments"] > 2
        assert Oracle(documents).search_recall(index, embeddings(20, 8, seed=1), recall=1.0) == 1
        index.optimize()
        files = set(path.glob("*.segment"))
        index.optimize()
        assert set(path.glob("*.segment")) == files  # nothing was left to rewrite


def test_a_long_run_of_single_writes_keeps_recall_disk_and_memory(monkeypatch, path, rounds):
    route, random = Route("graph", monkeypatch), np.random.default_rng(0)
    monkeypatch.setattr("vecsel.store.files.INLINE_BYTES", 1 << 16)
    pool = iter(embeddings(200_000, 96).reshape(-1, 10, 96))
    documents = [Document(str(number), vectors=next(pool)) for number in range(600)]
    oracle, index, memory = Oracle(documents), vecsel.Index(path), []
    index.add(documents)
    tracemalloc.start()
    for step in range(rounds(400, 6000)):
        known = list(oracle.documents)[random.integers(len(oracle.documents))]
        if step % 3 == 0:
            index.delete(known)
            oracle.delete([known])
        else:
            index.add(
                document := Document(known if step % 3 == 1 else f"{step}+", vectors=next(pool))
            )
            oracle.add([document])
        if step % 100 == 99:
            assert oracle.search_recall(index, embeddings(30, 96, seed=step)) >= 0.98
            assert index.info()["segments"] <= 12
            data = sum(file.stat().st_size for file in path.glob("*.segment"))
            assert data < 2 * oracle.vectors().nbytes
            gc.collect()
            memory.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert route.calls["graph"]
    assert max(memory) < memory[0] + 2 * oracle.vectors().nbytes


def test_what_is_not_an_index_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(vecsel.FormatError, match="not a vecsel index"):
        vecsel.Index(tmp_path)
    with pytest.raises(vecsel.FormatError, match="is a file"):
        vecsel.Index(tmp_path / "notes.txt")
    with pytest.raises(FileNotFoundError, match="no vecsel index"):
        vecsel.Index(tmp_path / "absent", readonly=True)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_importing_and_searching_by_vector_load_no_torch_and_leave_no_thread(path):
    output = run_python(
        """
        import sys, threading, vecsel
        threads = threading.active_count()
        index = vecsel.Index(sys.argv[1])
        index.add(vecsel.Document("a", vectors=[[1, 2], [3, 4]]))
        index.search_many([[1, 0], [0, 1]])
        print(threads, threading.active_count(), {"torch", "faiss", "openvino"} & set(sys.modules))
        """,
        path,
    )
    assert output == "1 1 set()\n"
