"""The vector libraries that vecsel is measured against, behind one interface."""

from collections.abc import Callable

import faiss
import numpy as np
import rabitqlib

from bench.harness import SEED, THREADS

# (weighted queries, k, beam, threads) -> rows
Search = Callable[[np.ndarray, int, int, int], np.ndarray]


def hnsw(vectors: np.ndarray, *, eight_bit: bool) -> Search:
    dimension, metric = vectors.shape[1], faiss.METRIC_INNER_PRODUCT
    if eight_bit:
        graph = faiss.IndexHNSWSQ(dimension, faiss.ScalarQuantizer.QT_8bit, 32, metric)
        index = faiss.IndexRefineFlat(graph)
        index.k_factor = 2
    else:
        index = graph = faiss.IndexHNSWFlat(dimension, 32, metric)
    graph.hnsw.efConstruction = 100
    faiss.omp_set_num_threads(THREADS)
    index.train(vectors)
    index.add(vectors)
    state = {}

    def search(queries: np.ndarray, k: int, beam: int, threads: int) -> np.ndarray:
        if state.get("settings") != (beam, threads):
            state["settings"] = graph.hnsw.efSearch, _ = beam, threads
            faiss.omp_set_num_threads(threads)
        return index.search(queries, k)[1]

    return search


def symphony(vectors: np.ndarray, *, bits: int, degree: int) -> Search:
    index = rabitqlib.SymqgIndex(
        vectors.shape[1], nbits=bits, max_degree=degree, metric="ip", seed=SEED
    )
    index.add(vectors, num_threads=THREADS)
    return lambda queries, k, beam, threads: index.search(queries, k, beam, num_threads=threads)[0]


PEERS: dict[str, Callable[[np.ndarray], Search]] = {
    "FAISS HNSW32": lambda vectors: hnsw(vectors, eight_bit=False),
    "FAISS HNSW32, 8-bit + refine": lambda vectors: hnsw(vectors, eight_bit=True),
    "SymphonyQG, degree 32": lambda vectors: symphony(vectors, bits=32, degree=32),
    "SymphonyQG, degree 64": lambda vectors: symphony(vectors, bits=32, degree=64),
    "SymphonyQG, degree 32, 8-bit": lambda vectors: symphony(vectors, bits=8, degree=32),
}
