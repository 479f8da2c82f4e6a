"""Ground truth by brute force, and recall that allows ties."""

import copy
from typing import Self

import faiss
import numpy as np

import vecsel
from bench.corpus import row_of


class Truth:
    """Both arrays are already weighted. `group` rows in a run count once, by their best."""

    def __init__(
        self,
        queries: np.ndarray,
        vectors: np.ndarray,
        k: int,
        scope: np.ndarray | None = None,
        group: int = 1,
    ) -> None:
        self.queries, self.vectors, self.scope, tops = queries, vectors, scope, []
        candidates = vectors if scope is None else vectors[scope]
        for start in range(0, len(queries), 250):
            scores = queries[start : start + 250] @ candidates.T
            if group > 1:
                scores = scores.reshape(len(scores), -1, group).max(axis=2)
            # The k-th best of a sample is a floor that leaves little to sort.
            sample = scores[:, ::64] if scores.shape[1] >= 64 * k else scores
            for row, floor in zip(scores, np.sort(sample, axis=1)[:, -k], strict=True):
                tops.append(np.sort(row[row >= floor])[: -k - 1 : -1])
        self.best = np.array(tops)

    def at(self, k: int) -> Self:
        """Return the truth for a lower k."""
        lower = copy.copy(self)
        lower.best = self.best[:, :k]
        return lower

    def recall(self, rows: np.ndarray | vecsel.Results) -> float:
        """`rows` may be for only the first of the queries."""
        if isinstance(rows, vecsel.Results):
            rows = np.array([list(map(row_of, hits)) for hits in rows])
        real = (rows >= 0) & (rows < len(self.vectors))
        rows, kth = rows * real, self.best[: len(rows), -1:]
        scores, queries = np.empty(rows.shape, np.float32), self.queries.astype(np.float32)
        arrays = (
            np.ascontiguousarray(self.vectors, np.float32),
            np.array(rows, np.int64, order="C"),
        )
        pointers = map(faiss.swig_ptr, (scores, queries, *arrays))
        faiss.fvec_inner_products_by_idx(*pointers, queries.shape[1], *rows.shape)
        right = (scores >= kth - 4e-6 * np.abs(kth)) & real
        if self.scope is not None:
            right &= self.scope[rows]
        return float(right.sum() / self.best[: len(rows)].size)
