"""Writes whose every byte follows from an id and a revision, so that any state can be checked."""

import contextlib
import zlib

import numpy as np
import pyarrow as pa

import vecsel
from vecsel.search import postings, routes
from vecsel.store import files

DIMENSION = 12


def shrink(monkeypatch):
    """Lower the thresholds, so that a small index has every kind of file."""
    monkeypatch.setattr(files, "INLINE_BYTES", 1 << 13)
    monkeypatch.setattr(postings, "STORED_BYTES", 1 << 12)
    monkeypatch.setattr(routes, "GRAPH_ROWS", 1000)


def document(id, revision):
    random = np.random.default_rng([zlib.crc32(id.encode()), revision])
    count = random.choice([1, 3, 20])
    return vecsel.Document(
        id,
        passages=[
            f"{id} says word{word} in {revision}" for word in random.integers(30, size=count)
        ],
        vectors=random.normal(size=(count, DIMENSION)).astype(np.float32),
        metadata={"revision": revision},
    )


def table(documents):
    return pa.Table.from_pylist(
        [
            {"id": one.id, "text": text, "vector": vector.tolist(), **one.metadata}
            for one in documents
            for text, vector in zip(one.passages, one.vectors, strict=True)
        ]
    )


def apply(index, kind, ids, revision):
    documents = [document(id, revision) for id in ids]
    if kind == "delete":
        index.delete(ids)
    elif kind == "optimize":
        index.optimize()
    elif kind == "ingest":
        index.ingest(table(documents), id="id", vector="vector")
    else:
        index.add(documents)


def after(state, kind, ids, revision):
    """Return the revision of each id once that write is done."""
    if kind == "delete":
        return {id: old for id, old in state.items() if id not in ids}
    return state | dict.fromkeys(ids, revision)


def read(index):
    """Return each id's revision, having checked that every document is whole and searchable."""
    state, vectors = {}, [np.empty((0, DIMENSION))]
    for id in index:
        found = index.get(id)
        expected = document(id, state.setdefault(id, found.metadata["revision"]))
        assert found.passages == expected.passages
        assert (found.vectors == expected.vectors).all()
        vectors.append(expected.vectors)
    assert len(index) == len(state)
    vectors = np.concatenate(vectors)
    for query, mode in ((np.ones(DIMENSION), "dense"), ("says", "keyword")):
        assert len(index.search(query, 10**6, mode=mode)) == len(vectors)
    if len(vectors) > 1:
        variance = vectors.var(axis=0)
        np.testing.assert_allclose(index.weights(), variance / variance.max(), rtol=1e-4, atol=1e-7)
    return state


def reopened(path):
    with contextlib.suppress(vecsel.NotFoundError), vecsel.Index(path, readonly=True) as index:
        index.verify()
        return read(index)
    return {}


def named(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


# Small and large commits, a graph, merges of both kinds, and a purge.
SCRIPT = [
    ("add", ["first"], 1),
    ("ingest", named("a", 140), 2),
    ("add", ["a3", "new"], 3),
    ("delete", ["a5", "first"], 4),
    ("add", named("b", 12), 5),
    ("delete", named("a", 100)[10:], 6),
    ("add", ["b1"], 7),
    ("optimize", [], 8),
]


def filled(path):
    """Return the state of an index that has every kind of file, and deletes."""
    state = {}
    with vecsel.Index(path) as index:
        for write in [*SCRIPT[:5], ("add", ["last"], 6)]:
            apply(index, *write)
            state = after(state, *write)
    return state
