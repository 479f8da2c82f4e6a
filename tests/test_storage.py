"""What is on disk: commits, purging, damage, and sharing a folder."""

import contextlib
import errno
import multiprocessing
import os
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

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


def test_another_handle_sees_a_commit_in_every_read(path):
    with vecsel.Index(path) as writer, vecsel.Index(path, readonly=True) as reader:
        assert reader.search([1, 0]) == []
        writer.add([Document("a", vectors=[1, 0]), *as_documents(embeddings(50, 2) / 2)])
        assert reader.search([1, 0])[0].document_id == reader.get("a").id == "a"
        writer.delete("a")
        assert "a" not in reader
        assert reader.search([1, 0])[0].document_id != "a"
        with pytest.raises(PermissionError, match="readonly=True"):
            reader.delete("d0")


WRITER = """
import sys, numpy as np, vecsel
index = vecsel.Index(sys.argv[1])
for n in range(int(sys.argv[3])):
    rows = 3000 if n % 7 == 0 else 3
    vectors = np.full((rows, 16), n)
    index.add([vecsel.Document(f"{sys.argv[2]}{n}{half}", vectors=vectors) for half in "ab"])
    print(n, flush=True)
"""


def start_writer(path, prefix, count):
    return subprocess.Popen(
        [sys.executable, "-c", WRITER, path, prefix, str(count)], stdout=subprocess.PIPE, text=True
    )


def test_a_killed_writer_loses_no_acknowledged_write_and_leaves_no_half(path):
    for attempt in range(5):
        with start_writer(path, f"{attempt}-", 10**6) as writer:
            first = writer.stdout.readline()
            time.sleep(0.013 * attempt**2)
            writer.kill()
            acknowledged = len((first + writer.stdout.read()).split())
        with vecsel.Index(path) as index:
            assert acknowledged
            assert len(index) % 2 == 0
            for n in range(acknowledged):
                assert (index.get(f"{attempt}-{n}b").vectors == n).all()


def test_processes_write_in_turn_while_another_reads(path):
    writers = [start_writer(path, prefix, 40) for prefix in "xy"]
    with vecsel.Index(path) as index:
        while any(writer.poll() is None for writer in writers):
            assert len(index) % 2 == 0
            index.search(np.ones(16))
        assert len(index) == 160
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0


def test_threads_search_while_others_write(index):
    index.add(embeddings(3000, 16))

    def write(name):
        for n in range(50):
            index.add(Document(name, passages=[str(n)] * 3, vectors=np.full((3, 16), 9)))

    with ThreadPoolExecutor(2) as pool:
        writes = [pool.submit(write, name) for name in "xy"]
        while not all(write.done() for write in writes):
            texts = [hit.text for hit in index.search(np.ones(16)) if hit.document_id == "x"]
            assert texts == texts[:1] * 3
        for write in writes:
            write.result()
    assert index.get("y").passages == ["49"] * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_searches_writes_and_builds(monkeypatch, path):
    Route("graph", monkeypatch)
    index, queries = vecsel.Index(path), embeddings(100, 16, seed=1)
    index.add(embeddings(3000, 16))
    expected = list(index.search_many(queries))

    def work():
        assert list(index.search_many(queries)) == expected
        index.add(embeddings(3000, 16, seed=2))
        assert index.info()["graphs"] == 1

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
    assert len(index) == 6000


def test_a_full_disk_gives_an_error_and_the_last_commit(monkeypatch, path):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with vecsel.Index(path) as index:
        index.add(embeddings(5, 16))
        monkeypatch.setattr(os, "fsync", full)
        with pytest.raises(vecsel.StorageError, match="No space left"):
            index.add(embeddings(9000, 16))
        assert len(index) == 5
        assert not list(path.glob("*.segment"))


def test_what_is_not_an_index_is_refused_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(vecsel.FormatError, match="not a vecsel index"):
        vecsel.Index(tmp_path)
    with pytest.raises(vecsel.FormatError, match="is a file"):
        vecsel.Index(tmp_path / "notes.txt")
    with pytest.raises(FileNotFoundError, match="no vecsel index"):
        vecsel.Index(tmp_path / "absent", readonly=True)
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_a_newer_format_is_refused(path):
    vecsel.Index(path).close()
    with contextlib.closing(sqlite3.connect(path / "catalogue.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(vecsel.FormatError, match=r"format version 99.*upgrade"):
        vecsel.Index(path)


@pytest.mark.parametrize("pattern", ["*.segment", "catalogue.sqlite"])
@pytest.mark.parametrize("keep", [None, 0, 100, 5000])
def test_a_missing_or_cut_file_is_named(path, pattern, keep):
    with vecsel.Index(path) as index:
        index.add(embeddings(5000, 16))
    (file,) = path.glob(pattern)
    file.unlink() if keep is None else os.truncate(file, keep)
    with pytest.raises(vecsel.FormatError, match=pattern.strip("*")):
        vecsel.Index(path)


def test_a_merge_refuses_to_copy_damage(path):
    with vecsel.Index(path) as index:
        index.delete(index.add(embeddings(5000, 16))[0])
    (file,) = path.glob("*.segment")
    file.write_bytes(b"oops" + file.read_bytes()[4:])
    with vecsel.Index(path) as index, pytest.raises(vecsel.FormatError, match="checksum"):
        index.optimize()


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
