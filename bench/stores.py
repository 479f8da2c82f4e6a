"""The embedded stores that vecsel is measured against. Like it, they return the text."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import chromadb
import lancedb
import numpy as np
import pyarrow.parquet as pq
import zvec

from bench.corpus import DOCUMENT_PASSAGES

# A weighted query, and the filter's bound or the document -> the row and the text of each hit.
Query = Callable[[np.ndarray, Any], list[tuple[Any, str]]]


def _batches(parquet: Path, size: int) -> Iterator[tuple[range, np.ndarray, dict[str, list]]]:
    start = 0
    for batch in pq.ParquetFile(parquet).iter_batches(size):
        vectors = batch["vector"].flatten().to_numpy().reshape(len(batch), -1)
        yield range(start, start + len(batch)), vectors, batch.drop_columns("vector").to_pydict()
        start += len(batch)


class Store:
    exact = False

    def build(self, parquet: Path, folder: Path) -> None:
        """Take a corpus from its file to a store that is fully indexed."""
        raise NotImplementedError

    def load(self, folder: Path) -> None:
        raise NotImplementedError

    def query(self, k: int, effort: int, narrow: str | None) -> Query:
        """`narrow` is None, "place" for places under a bound, or "document"."""
        raise NotImplementedError


class Zvec(Store):
    def __init__(self, quantized: str | None) -> None:
        """None is a flat index, which nothing beats for a narrow filter."""
        self._quantized, self.exact = quantized, quantized is None

    def build(self, parquet: Path, folder: Path) -> None:
        kind, metric = zvec.DataType, zvec.MetricType.IP
        index = zvec.FlatIndexParam(metric)
        if self._quantized:
            quantized = getattr(zvec.QuantizeType, self._quantized)
            index = zvec.HnswIndexParam(metric, 32, 100, quantized, use_contiguous_memory=True)
        dimension = pq.read_schema(parquet).field("vector").type.list_size
        schema = zvec.CollectionSchema(
            name="passages",
            fields=[
                zvec.FieldSchema("document", kind.INT64, index_param=zvec.InvertIndexParam()),
                zvec.FieldSchema("place", kind.DOUBLE, index_param=zvec.InvertIndexParam(True)),
                zvec.FieldSchema("text", kind.STRING),
            ],
            vectors=zvec.VectorSchema("vector", kind.VECTOR_FP32, dimension, index),
        )
        collection = zvec.create_and_open(str(folder), schema)
        for rows, vectors, columns in _batches(parquet, 1000):
            fields = zip(columns["id"], columns["place"], columns["text"], strict=True)
            collection.insert(
                [
                    zvec.Doc(
                        id=str(row),
                        vectors={"vector": vector},
                        fields={"document": id, "place": place, "text": text},
                    )
                    for row, vector, (id, place, text) in zip(rows, vectors, fields, strict=True)
                ]
            )
        collection.optimize()
        collection.flush()

    def load(self, folder: Path) -> None:
        self._collection = zvec.open(str(folder))

    def query(self, k: int, effort: int, narrow: str | None) -> Query:
        refined = self._quantized == "INT8" and effort > 2 * k
        parameters = None if self.exact else zvec.HnswQueryParam(effort, is_using_refiner=refined)
        pattern = {None: "", "place": "place < {}", "document": "document = {}"}[narrow]
        return lambda query, value: [
            (hit.id, hit.fields["text"])
            for hit in self._collection.query(
                zvec.Query("vector", vector=query, param=parameters),
                topk=k,
                filter=pattern.format(value) or None,
                output_fields=["text"],
            )
        ]


class Lance(Store):
    def build(self, parquet: Path, folder: Path) -> None:
        table = pq.read_table(parquet, columns=["id", "text", "vector", "place"])
        table = table.append_column("row", [np.arange(len(table))])
        stored = lancedb.connect(folder).create_table("passages", table)
        stored.create_index("vector", config=lancedb.index.HnswSq("dot", ef_construction=100))
        for column in ("id", "place"):
            stored.create_index(column, config=lancedb.index.BTree())

    def load(self, folder: Path) -> None:
        self._table = lancedb.connect(folder).open_table("passages")

    def query(self, k: int, effort: int, narrow: str | None) -> Query:
        def run(query: np.ndarray, value: Any) -> list[tuple[Any, str]]:
            search = self._table.search(query).distance_type("dot").limit(k).ef(2 * effort)
            search = search.refine_factor(2).select(["row", "text", "_distance"])
            if narrow:
                search = search.where(f"place < {value}" if narrow == "place" else f"id = {value}")
            if narrow == "document":
                search = search.bypass_vector_index()
            found = search.to_arrow().to_pydict()
            return list(zip(found["row"], found["text"], strict=True))

        return run


class Chroma(Store):
    def _client(self) -> Any:
        # It would go on with the graph that it has loaded, and with that graph's beam.
        chromadb.api.client.SharedSystemClient.clear_system_cache()
        return chromadb.PersistentClient(
            self._folder, chromadb.Settings(anonymized_telemetry=False)
        )

    def build(self, parquet: Path, folder: Path) -> None:
        self._folder, graph = folder, {"space": "ip", "max_neighbors": 32, "ef_construction": 100}
        collection = self._client().create_collection(
            "passages", configuration={"hnsw": graph}, embedding_function=None
        )
        for rows, vectors, columns in _batches(parquet, 5000):
            records = [
                {"document": row // DOCUMENT_PASSAGES, "place": place}
                for row, place in zip(rows, columns["place"], strict=True)
            ]
            collection.add(list(map(str, rows)), vectors, records, columns["text"])

    def load(self, folder: Path) -> None:
        self._folder = folder

    def query(self, k: int, effort: int, narrow: str | None) -> Query:
        client = self._client()
        client.get_collection("passages").modify(configuration={"hnsw": {"ef_search": effort}})
        collection = self._client().get_collection("passages")

        def run(query: np.ndarray, value: Any) -> list[tuple[Any, str]]:
            where = narrow and {narrow: {"$lt" if narrow == "place" else "$eq": value}}
            found = collection.query(query, n_results=k, where=where, include=["documents"])
            return list(zip(found["ids"][0], found["documents"][0], strict=True))

        return run


STORES: dict[str, Store] = {
    "zvec HNSW": Zvec("UNDEFINED"),
    "zvec HNSW, 8-bit": Zvec("INT8"),
    "zvec flat": Zvec(None),
    "LanceDB": Lance(),
    "Chroma": Chroma(),
}
