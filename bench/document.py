"""Search within one document of 50 passages, hits with their text, beside zvec."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import zvec

from bench.corpus import DOCUMENT_PASSAGES, Corpus, corpus_parser, row_of
from bench.harness import SEED, race, report

K = 10


def _collection(corpus: Corpus, folder: Path) -> zvec.Collection:
    """A flat index with an inverted one on the id: nothing is faster for so narrow a filter."""
    if (folder / "complete").exists():
        return zvec.open(str(folder / "store"))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    schema = zvec.CollectionSchema(
        name="passages",
        fields=[
            zvec.FieldSchema("document", zvec.DataType.INT64, index_param=zvec.InvertIndexParam()),
            zvec.FieldSchema("text", zvec.DataType.STRING),
        ],
        vectors=zvec.VectorSchema(
            "vector",
            zvec.DataType.VECTOR_FP32,
            corpus.vectors.shape[1],
            zvec.FlatIndexParam(zvec.MetricType.IP),
        ),
    )
    collection, texts = (
        zvec.create_and_open(str(folder / "store"), schema),
        corpus.table["text"].to_pylist(),
    )
    for start in range(0, len(texts), 1000):
        collection.insert(
            [
                zvec.Doc(
                    id=str(row),
                    vectors={"vector": corpus.vectors[row]},
                    fields={"document": row // DOCUMENT_PASSAGES, "text": texts[row]},
                )
                for row in range(start, min(start + 1000, len(texts)))
            ]
        )
    collection.optimize()
    (folder / "complete").touch()
    return collection


def main() -> None:
    corpus = corpus_parser(__doc__).parse_args().corpus
    index, collection = corpus.index(), _collection(corpus, corpus.folder / "zvec")
    queries = corpus.queries["held-out"]
    weighted = queries * index.weights()
    documents = np.random.default_rng(SEED).integers(len(index), size=len(queries)).tolist()
    ids = list(map(str, documents))

    def ours() -> Iterator[list]:
        return (index.search(query, K, document=id) for query, id in zip(queries, ids, strict=True))

    def theirs() -> Iterator[list]:
        return (
            collection.query(
                zvec.Query("vector", vector=query),
                topk=K,
                filter=f"document = {id}",
                output_fields=["text"],
            )
            for query, id in zip(weighted, ids, strict=True)
        )

    def recall(run: Callable[[], Iterator[list]], row: Callable) -> float:
        blocks = corpus.vectors.reshape(len(index), DOCUMENT_PASSAGES, -1)[documents]
        scores = np.einsum("qpd,qd->qp", blocks, weighted)
        places = (
            np.array([list(map(row, hits)) for hits in run()])
            - DOCUMENT_PASSAGES * np.c_[documents]
        )
        return float(
            np.mean(np.take_along_axis(scores, places, 1) >= np.sort(scores)[:, [-K]] - 1e-6)
        )

    recalls = {"vecsel": recall(ours, row_of), "zvec": recall(theirs, lambda hit: int(hit.id))}
    # A server reads each query's hits and drops them. Keeping all 10,000 also times new memory.
    seconds = race(
        {
            ("vecsel", "read"): lambda: sum(len(hit.text) for hits in ours() for hit in hits),
            ("zvec", "read"): lambda: sum(
                len(hit.fields["text"]) for hits in theirs() for hit in hits
            ),
            ("vecsel", "kept"): lambda: list(ours()),
            ("zvec", "kept"): lambda: list(theirs()),
        },
        rounds=21,
    )
    rows = [
        {"method": name, "hits": way, "recall": recalls[name], "one, ms": 1000 * took / len(ids)}
        for (name, way), took in seconds.items()
    ]
    report("document", corpus.settings, one_document=rows)


if __name__ == "__main__":
    main()
