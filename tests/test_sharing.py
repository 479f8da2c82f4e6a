"""Threads and processes that share an index."""

import collections
import gc
import itertools
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import ledger
import numpy as np
import pytest
from conftest import Route, forked, in_child, run_python, unshared
from oracle import as_documents, embeddings

import vecsel
from vecsel import Document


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


def writes(name, count):
    """Each add gives a writer's pair of documents one new revision."""
    for revision in range(count):
        extra = ledger.named(f"{name}-{revision}-", 20 if revision % 6 == 0 else 1)
        yield "add", [f"{name}-left", f"{name}-right", *extra], revision
        if revision % 4 == 3:
            yield "delete", [f"{name}-{revision - 1}-0"], revision
        if revision % 25 == 20:
            yield "optimize", [], revision


def write_all(index, name, count):
    for write in writes(name, count):
        ledger.apply(index, *write)


def all_written(names, count):
    state = {}
    for write in itertools.chain.from_iterable(writes(name, count) for name in names):
        state = ledger.after(state, *write)
    return state


def read_while(busy, index):
    """Check that each read is of one commit, and of none before the last. Return their number."""
    latest, count = collections.defaultdict(int), 0
    while not count or busy():
        count += 1
        query, mode = [(np.ones(ledger.DIMENSION), "dense"), ("says", "keyword")][count % 2]
        found = collections.defaultdict(list)
        for hit in index.search(query, 10**6, mode=mode):
            found[hit.document_id].append(hit)
        for id in (id for id in found if id.endswith("left")):
            revision = found[id][0].metadata["revision"]
            assert revision >= latest[id]
            latest[id] = revision
            for side in (id, id.replace("left", "right")):
                texts = [hit.text for hit in sorted(found[side], key=lambda hit: hit.passage)]
                assert texts == ledger.document(side, revision).passages
        assert len(index.search(np.ones(ledger.DIMENSION), 3)) >= min(len(found), 3)
    return count


def test_many_threads_search_while_others_write(monkeypatch, index, rounds, record_property):
    ledger.shrink(monkeypatch)
    count = rounds(14, 60)
    with ThreadPoolExecutor(10) as pool:
        writers = [pool.submit(write_all, index, name, count) for name in "xy"]

        def busy():
            return not all(writer.done() for writer in writers)

        readers = [pool.submit(read_while, busy, index) for _ in range(rounds(4, 8))]
        reads = sum(filter(None, (future.result() for future in writers + readers)))
    assert ledger.read(index) == all_written("xy", count)
    record_property(f"reads by threads, {'on disk' if index.path else 'in memory'}", reads)


def test_processes_write_in_turn_while_others_read(monkeypatch, path, rounds, record_property):
    ledger.shrink(monkeypatch)
    ledger.filled(path.with_name("warm"))
    ledger.reopened(path.with_name("warm"))
    count, stop = rounds(26, 200), multiprocessing.get_context("fork").Event()
    vecsel.Index(path).close()

    def open_again_and_again():
        while not stop.is_set():
            with vecsel.Index(path, readonly=True) as index:
                read_while(lambda: False, index)
                index.verify()

    writers = [forked(lambda name: write_all(vecsel.Index(path), name, count), n) for n in "xyz"]
    opener = forked(open_again_and_again)
    with vecsel.Index(path, readonly=True) as index:
        reads = read_while(lambda: any(writer.is_alive() for writer in writers), index)
        stop.set()
        opener.join(120)
        assert [child.exitcode for child in (*writers, opener)] == [0] * 4
        assert ledger.read(index) == all_written("xyz", count)
    record_property("writes by three processes", 3 * len(list(writes("x", count))))
    record_property("reads beside them", reads)


def test_processes_that_create_one_index_at_once_lose_nothing(path):
    def create(folder, id):
        vecsel.Index(folder).add(Document(id, vectors=[1]))

    for folder in (path / name for name in "12345"):
        children = [forked(create, folder, id) for id in "abcd"]
        for child in children:
            child.join(120)
        assert sorted(vecsel.Index(folder)) == list("abcd")


def test_results_outlive_the_files_that_they_came_from(monkeypatch, path):
    ledger.shrink(monkeypatch)
    state = ledger.filled(path)
    with vecsel.Index(path, readonly=True) as reader, vecsel.Index(path) as writer:
        results, hits = (reader.search_many(np.eye(ledger.DIMENSION)) for _ in range(2))
        hits = list(hits)
        writer.delete(state)
        writer.optimize()
        assert not list(path.glob("*.segment"))
        assert list(results) == hits


def test_a_forked_child_searches_writes_and_builds(monkeypatch, path):
    Route("graph", monkeypatch)
    index, queries = vecsel.Index(path), embeddings(100, 16, seed=1)
    index.add(embeddings(3000, 16))
    expected = list(index.search_many(queries))

    def work():
        found = list(index.search_many(queries))
        index.add(embeddings(3000, 16, seed=2))
        return found, index.info()["graphs"]

    assert in_child(work) == (expected, 1)
    assert len(index) == 6000


def test_a_spawned_worker_can_be_sent_the_index(path):
    with (
        vecsel.Index(path) as index,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        pool.submit(vecsel.Index.add, index, Document("a", "there", vectors=[1, 2])).result()
        assert pool.submit(vecsel.Index.search, index, [1, 0]).result() == index.search([1, 0])
        with pytest.raises(vecsel.UnknownDocumentError, match="'b'"):
            pool.submit(vecsel.Index.get, index, "b").result()
        assert index.get("a").text == "there"
        path.rename(path.with_name("moved"))
        with pytest.raises(vecsel.NotFoundError):
            pickle.loads(pickle.dumps(index))
    with pytest.raises(vecsel.InputTypeError, match="give it a path"):
        pickle.dumps(vecsel.Index())


def test_read_only_folders_can_be_read_and_follow_a_writer(monkeypatch, path, tmp_path):
    ledger.shrink(monkeypatch)
    state = ledger.filled(path)
    with vecsel.Index(shutil.copytree(path, tmp_path / "source")) as index:
        index.delete("last")
        shutil.copytree(index.path, tmp_path / "with a log")
        shutil.copytree(index.path, tmp_path / "log alone", ignore=shutil.ignore_patterns("*-shm"))
    code = """
        import pathlib, subprocess, sys, numpy as np, vecsel
        def allow(folder, writing):
            for path in (folder, *folder.iterdir()):
                path.chmod(0o555 | 0o200 * writing)
        for folder in map(pathlib.Path, sys.argv[1:]):
            allow(folder, False)
            index = vecsel.Index(folder)
            try:
                index.delete("a1")
            except vecsel.StorageError:
                print(index.verify()["documents"], len(index.search("says", mode="keyword")))
            allow(folder, True)
            command = [sys.executable, "-m", "vecsel", "delete", folder, "a1"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            print(len(index), len(index.search(np.ones(12))))
        """
    # With no user mapped, even root has to obey permissions.
    folders = path, tmp_path / "with a log", tmp_path / "log alone"
    lines = run_python(code, *folders, under=unshared("-U")).splitlines()
    assert lines == [f"{len(state) - gone} 10" for gone in (0, 1, 1, 2, 1, 2)]


def test_a_forked_child_can_close_an_index_whose_model_has_run():
    index = vecsel.Index()
    index.add([f"Sentence {number} is long enough to be encoded in bulk." for number in range(800)])

    def work():
        index.close()
        gc.collect()
        return "closed"

    assert in_child(work) == "closed"
    assert len(index.search("bulk")) == 10
