"""Ground truth by brute force, and recall that allows ties."""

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
        self.queries, self.vectors, kth = queries, vectors, []
        for start in range(0, len(queries), 250):
            scores = queries[start : start + 250] @ vectors.T
            if scope is not None:
                scores[:, ~scope] = -np.inf
            if group > 1:
                scores = scores.reshape(len(scores), -1, group).max(axis=2)
            # The k-th best of a sample is a floor that leaves little to sort.
            floors = np.sort(scores[:, ::64], axis=1)[:, -min(k, scores.shape[1] // 64)]
            for row, floor in zip(scores, floors, strict=True):
                best = row[row >= floor]
                kth.append(np.sort(best if len(best) >= k else row)[-k])
        self.kth = np.array(kth)[:, None]

    def recall(self, rows: np.ndarray | vecsel.Results) -> float:
        if isinstance(rows, vecsel.Results):
            rows = np.array([list(map(row_of, hits)) for hits in rows])
        scores = np.einsum("qkd,qd->qk", self.vectors[rows], self.queries)
        return float(np.mean((scores >= self.kth - 2e-6 * np.abs(self.kth)) & (rows >= 0)))
