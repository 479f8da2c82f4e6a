"""Input past a limit is refused at once, and input far above the usual is taken."""

import functools
import itertools
import resource
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import in_child

import vecsel
from vecsel import Document
from vecsel.text.split import split_text


def nested(depth, operator="$and", copies=1):
    def wrap(inner, _):
        return {operator: inner if operator == "$not" else [inner] * copies}

    return functools.reduce(wrap, range(depth), {"n": {"$in": [1]}})


def huge(*shape):
    return np.broadcast_to(np.float32(1), shape)


def sparse(file, head):
    with file.open("wb") as opened:
        opened.write(head)
        opened.truncate(20 << 30)
    return file


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "rows.parquet")
    return folder / "rows.parquet"


def one_long_document(folder, rows, text):
    texts = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [text])
    vectors = pa.FixedSizeListArray.from_arrays(np.ones(rows, np.float32), 1)
    return parquet(folder, id=np.zeros(rows, int), text=texts, v=vectors)


PAST = {
    "16,384 values": [
        lambda index, _: index.add(huge(2, 10**11)),
        lambda index, _: index.search(huge(10**11)),
        lambda index, at: index.ingest(parquet(at, v=[[1] * 16_385]), text=None, vector="v"),
    ],
    "100,000,000 characters": [
        lambda index, _: index.add("a" * 100_000_001),
        lambda index, _: index.add(Document("a", passages=["a" * 10**7] * 10**5)),
        lambda index, _: index.search("a" * 100_000_001, mode="keyword"),
        lambda index, at: index.ingest(sparse(at / "a.txt", b"text")),
        lambda index, at: index.ingest(sparse(at / "a.csv", b"text\n")),
        lambda index, at: index.ingest(sparse(at / "a.jsonl", b'{"text": "')),
    ],
    "1,000,000 passages": [
        lambda index, _: index.add(Document("a", vectors=huge(10**11, 1))),
        lambda index, _: index.add(Document("a", passages=itertools.repeat("a"))),
        lambda index, at: index.ingest(one_long_document(at, 1_000_001, "a"), id="id", vector="v"),
    ],
    "65,536 characters": [lambda index, _: index.add(Document("a" * 65_537, vectors=[1]))],
    "10,000,000 bytes": [
        lambda index, _: index.add(Document("a", vectors=[1], metadata={"a": "a" * 10**7})),
        lambda index, at: index.ingest(
            parquet(at, v=[[1]], a=["a" * 10**7]), text=None, vector="v"
        ),
    ],
    "10,000 columns": [
        lambda index, at: index.ingest(sparse(at / "a.csv", b"text" + b",a" * 10**4 + b"\n" * 100))
    ],
    "32 nested levels": [
        lambda index, _: index.search([1], where=nested(33)),
        lambda index, _: index.search([1], where=nested(10**5, "$not")),
    ],
    "10,000 conditions": [lambda index, _: index.search([1], where=nested(30, copies=9))],
    "1,000,000 values": [lambda index, _: index.search([1], where={"n": {"$in": range(10**15)}})],
    "50,000,000 hits": [lambda index, _: index.search_many(huge(10**7, 1), 10**9)],
}


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
@pytest.mark.parametrize(("limit", "call"), [(key, call) for key in PAST for call in PAST[key]])
def test_past_a_limit_the_refusal_takes_little_memory_and_time(tmp_path, limit, call):
    index = vecsel.Index()
    index.add(np.ones((10, 1)))

    def work():
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        for kind, most in (
            (resource.RLIMIT_DATA, pages * resource.getpagesize() + (1 << 31)),
            (resource.RLIMIT_CPU, 30),
        ):
            resource.setrlimit(kind, (most, most))
        with pytest.raises(vecsel.InputError, match=f"limit of {limit}"):
            call(index, tmp_path)
        return len(index)

    assert in_child(work) == 10


def test_the_limits_themselves_are_allowed(index):
    vectors = np.random.default_rng(0).normal(size=(1100, 16_384)).astype(np.float32)
    metadata = {"n": 1, "long": "a" * 9_999_000}
    index.add([Document("i" * 65_536, vectors=vectors[:1], metadata=metadata)])
    index.add(Document("rest", vectors=vectors[1:]))
    for where in (nested(32), nested(32, "$not"), {"n": {"$in": range(999_990)}}):
        assert [hit.metadata for hit in index.search(vectors[5], 10**30, where=where)] == [metadata]
    assert index.search(vectors[5], 1)[0].passage == 4


def test_a_document_of_100_000_passages(index, monkeypatch):
    monkeypatch.setattr("vecsel.search.routes.GRAPH_ROWS", 10**9)
    vectors = np.random.default_rng(0).normal(size=(100_000, 8)).astype(np.float32)
    passages = [f"passage {number}" for number in range(len(vectors))]
    index.add(Document("book", passages=passages, vectors=vectors))
    (hit,) = index.search(vectors[0], weighting="none", distinct=True)
    assert hit.passage == (vectors @ vectors[0]).argmax()
    assert index.search("99999", mode="keyword", document="book")[0].passage == 99_999
    assert index.get("book").passages == passages


@pytest.mark.parametrize("unit", ["word ", "x"])
def test_10_mb_with_no_punctuation_is_one_sentence_and_can_be_found(index, unit):
    text = unit * (10**7 // len(unit)) + " needle"
    assert split_text(text, "sentence", "en") == [(0, len(text))]
    index.add(Document("long", text, vectors=[1]))
    assert index.search("needle", mode="keyword")[0].text == text
