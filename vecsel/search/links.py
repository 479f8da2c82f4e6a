"""The edges of a graph, found by FAISS's PiPNN."""

from typing import Any

import numpy as np

from vecsel.devices import import_faiss
from vecsel.records import Floats, Integers
from vecsel.store.batch import BATCH_ROWS

DEGREE = 32


def _fill(index: Any, vectors: Floats) -> None:
    # Where lengths differ, an offset that all rows share makes every edge point at the same few.
    # Taking it away changes no ranking.
    sample = vectors[:: -(-len(vectors) // BATCH_ROWS)]
    uneven = np.square(sample, dtype=np.float64).sum(axis=1).std() > 0.02 * sample.var(axis=0).sum()
    center = sample.mean(axis=0) * uneven
    index.train(np.array([vectors.min(axis=0), vectors.max(axis=0)]) - center)
    for start in range(0, len(vectors), BATCH_ROWS):
        index.add(vectors[start : start + BATCH_ROWS] - center)


def _read(values: Any) -> Integers:
    """Return a copy, since the memory goes with the FAISS index."""
    return np.array(import_faiss().rev_swig_ptr(values.data(), values.size()))


def link(vectors: Floats, edges: Integers) -> Integers:
    """Fill `edges`, with -1 for none, and return each row's next exact copy, or -1.

    Of equal rows only the first is linked.
    """
    faiss, (count, dimension) = import_faiss(), vectors.shape
    index = faiss.IndexPiPNNSQ(
        dimension, faiss.ScalarQuantizer.QT_8bit, DEGREE, faiss.METRIC_INNER_PRODUCT
    )
    # As good a graph as the defaults give, sooner. Past its most leaders, one split is too coarse.
    few = count * index.pipnn.leader_fraction <= index.pipnn.leader_cap
    fanout, index.pipnn.c_max, index.pipnn.leaf_k = ([12], 2048, 4) if few else ([14, 2], 640, 2)
    faiss.copy_array_to_vector(np.array(fanout, np.int32), index.pipnn.fanout)
    index.defer_build = True
    _fill(index, vectors)
    index.build()
    edges[:] = _read(index.pipnn.graph).reshape(count, DEGREE)
    return _read(index.pipnn.next_copy) if index.pipnn.next_copy.size() else np.full(count, -1)
