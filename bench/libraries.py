"""The vector libraries that vecsel is measured against. They return bare rows."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import faiss
import numpy as np
import rabitqlib
import turbovec
import usearch.index

from bench.harness import SEED, THREADS

_IP = faiss.METRIC_INNER_PRODUCT

Find = Callable[[np.ndarray], np.ndarray]  # weighted queries -> (queries, k) rows


class Setting(NamedTuple):
    k: int
    effort: int  # a beam, or whatever else buys recall with time
    threads: int
    mask: np.ndarray | None  # the rows that a filter keeps


def _first_kept(rows: np.ndarray, k: int, mask: np.ndarray) -> np.ndarray:
    """Filter for a library that cannot."""
    kept = mask[rows] & (rows >= 0)
    order = np.argsort(~kept, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(np.where(kept, rows, -1), order, 1)


class Library:
    """`build` writes a file, and the constructor reads it."""

    exact = False

    def build(self, vectors: np.ndarray, file: Path) -> None:
        raise NotImplementedError

    def load(self, vectors: np.ndarray, file: Path) -> None:
        raise NotImplementedError

    def finder(self, setting: Setting) -> Find:
        raise NotImplementedError


class Faiss(Library):
    def __init__(self, kind: str, *, refined: bool = False) -> None:
        self._kind, self._refined, self.exact = kind, refined, kind == "Flat"

    def build(self, vectors: np.ndarray, file: Path) -> None:
        faiss.omp_set_num_threads(THREADS)
        count, dimension = vectors.shape
        if self._kind == "PiPNN":
            index = faiss.IndexPiPNNSQ(dimension, faiss.ScalarQuantizer.QT_8bit, 48, _IP)
        else:
            kind = self._kind.format(lists=int(2 * count**0.5), pairs=dimension // 2)
            index = faiss.index_factory(dimension, kind, _IP)
        if hasattr(index, "hnsw"):
            index.hnsw.efConstruction = 100
        index.train(vectors[:: -(-count // 100_000)])
        index.add(vectors)
        faiss.write_index(index, str(file))

    def load(self, vectors: np.ndarray, file: Path) -> None:
        self._base = self._index = faiss.read_index(str(file))
        if self._refined:
            self._index = faiss.IndexRefineFlat(self._base, faiss.swig_ptr(vectors))

    def finder(self, setting: Setting) -> Find:
        k, effort, threads, mask = setting
        bits = None if mask is None else np.packbits(mask, bitorder="little")
        options = {} if bits is None else {"sel": faiss.IDSelectorBitmap(bits)}
        if self.exact:
            parameters = faiss.SearchParameters(**options)
        elif self._kind.startswith("HNSW"):
            parameters = faiss.SearchParametersHNSW(efSearch=effort, **options)
        elif self._kind == "PiPNN":
            parameters = faiss.SearchParametersPiPNN(search_L=effort, **options)
        else:
            parameters = faiss.SearchParametersIVF(nprobe=effort - k + 1, **options)
        if self._refined:
            more = 3 + 20 / k if self._kind.startswith("IVF") else 1.2 + 4 / k
            parameters = faiss.IndexRefineSearchParameters(
                k_factor=more, base_index_params=parameters
            )
        faiss.omp_set_num_threads(threads)
        return lambda queries, _=bits: self._index.search(queries, k, params=parameters)[1]


class Symphony(Library):
    def __init__(self, bits: int, degree: int) -> None:
        self._options = {"nbits": bits, "max_degree": degree, "metric": "ip", "seed": SEED}

    def build(self, vectors: np.ndarray, file: Path) -> None:
        index = rabitqlib.SymqgIndex(vectors.shape[1], **self._options)
        index.add(vectors, num_threads=THREADS)
        index.save(file)

    def load(self, vectors: np.ndarray, file: Path) -> None:
        self._index = rabitqlib.SymqgIndex.load(file)

    def finder(self, setting: Setting) -> Find:
        (k, effort, threads, mask), search = setting, self._index.search
        if mask is None:
            return lambda queries: search(queries, k, effort, num_threads=threads)[0]
        return lambda queries: _first_kept(
            search(queries, effort, effort, num_threads=threads)[0], k, mask
        )


class Turbovec(Library):
    """Four bits a dimension. `effort` rows are rescored exactly, if that is more than k."""

    def build(self, vectors: np.ndarray, file: Path) -> None:
        index = turbovec.TurboQuantIndex(vectors.shape[1], 4)
        index.calibrate(np.random.default_rng(SEED).choice(vectors, 1024))
        index.add(vectors)
        index.write(str(file))

    def load(self, vectors: np.ndarray, file: Path) -> None:
        self._index, self._vectors = turbovec.TurboQuantIndex.load(str(file)), vectors
        self._index.prepare()

    def finder(self, setting: Setting) -> Find:
        (k, effort, _, mask), pointer = setting, faiss.swig_ptr
        faiss.omp_set_num_threads(1)  # its spinning threads would slow turbovec's own

        def find(queries: np.ndarray) -> np.ndarray:
            rows = self._index.search(queries, effort, mask=mask)[1]
            if rows.shape[1] <= k:
                return rows
            scores = np.empty(rows.shape, np.float32)
            arrays = map(pointer, (scores, queries, self._vectors, rows))
            faiss.fvec_inner_products_by_idx(*arrays, queries.shape[1], *rows.shape)
            best = scores.argpartition(-k)[:, -k:]
            return rows[:, best[0]] if len(rows) == 1 else np.take_along_axis(rows, best, 1)

        return find


class USearch(Library):
    def build(self, vectors: np.ndarray, file: Path) -> None:
        index = usearch.index.Index(
            ndim=vectors.shape[1], metric="ip", dtype="bf16", connectivity=32, expansion_add=100
        )
        index.add(np.arange(len(vectors)), vectors, threads=THREADS)
        index.save(file)

    def load(self, vectors: np.ndarray, file: Path) -> None:
        self._index = usearch.index.Index.restore(file)

    def finder(self, setting: Setting) -> Find:
        k, effort, threads, mask = setting
        self._index.expansion_search, count = effort, k if mask is None else effort

        def find(queries: np.ndarray) -> np.ndarray:
            keys = self._index.search(queries, count, threads=threads).keys
            rows = keys.view(np.int64).reshape(len(queries), -1)
            return rows if mask is None else _first_kept(rows % len(mask), k, mask)

        return find


LIBRARIES: dict[str, Library] = {
    "SymphonyQG 32": Symphony(32, 32),
    "SymphonyQG 64": Symphony(32, 64),
    "SymphonyQG 32, 8-bit": Symphony(8, 32),
    "turbovec": Turbovec(),
    "FAISS HNSW32": Faiss("HNSW32"),
    "FAISS HNSW32, 8-bit": Faiss("HNSW32,SQ8", refined=True),
    "FAISS PiPNN": Faiss("PiPNN", refined=True),
    "FAISS IVF FastScan": Faiss("IVF{lists},PQ{pairs}x4fs", refined=True),
    "USearch": USearch(),
    "FAISS flat": Faiss("Flat"),
}
