"""Builds a large segment's graph with FAISS, and keeps it in a file with its codes."""

from dataclasses import dataclass

import numpy as np

from vecsel.records import Doubles, Floats, Integers
from vecsel.search.calibration import MARGINS, Weighing, calibrate
from vecsel.search.codes import Codes, code_width, make_codes
from vecsel.search.exact import NOT_LOCAL, Table
from vecsel.search.walk import Graph
from vecsel.store.arrays import ArrayFile, ArrayWriter, aligned_bytes
from vecsel.store.batch import BATCH_ROWS
from vecsel.store.segment import Segment
from vecsel.weights import Moments, variance_weights

DEGREE = 48
_ENTRIES = 256
_LAYOUT_VERSION = 1  # raise it when codes, margins or arrays change meaning; old files are rebuilt


@dataclass(frozen=True, eq=False)
class CalibratedGraph:
    graph: Graph
    codes: Codes
    weights: Floats  # the global weights that it was calibrated with, besides none
    curves: Doubles  # (2, 2, margins): `calibrate` for those, and for local weights


def _link(vectors: Floats) -> tuple[Graph, Integers]:
    """Return the graph, and each row's next exact copy, or -1."""
    import faiss  # brings an OpenMP runtime, which searching does without

    count, dimension = vectors.shape
    index = faiss.IndexPiPNNSQ(
        dimension, faiss.ScalarQuantizer.QT_8bit, DEGREE, faiss.METRIC_INNER_PRODUCT
    )
    faiss.copy_array_to_vector(np.array([14, 2], np.int32), index.pipnn.fanout)
    index.pipnn.c_max = (
        640  # with that fanout, as good a graph as the defaults give, a fifth sooner
    )
    index.defer_build = True
    # Where lengths differ, an offset that all rows share makes every edge point at the same few.
    # Taking it away changes no ranking.
    sample = vectors[:: -(-count // BATCH_ROWS)]
    uneven = np.square(sample, dtype=np.float64).sum(axis=1).std() > 0.02 * sample.var(axis=0).sum()
    center = sample.mean(axis=0) * uneven
    index.train(np.array([vectors.min(axis=0), vectors.max(axis=0)]) - center)
    for start in range(0, count, BATCH_ROWS):
        index.add(vectors[start : start + BATCH_ROWS] - center)
    index.build()

    def read(values: object) -> Integers:
        # A copy, since the memory goes with the FAISS index.
        return np.array(faiss.rev_swig_ptr(values.data(), values.size()))  # type: ignore[attr-defined]

    edges = aligned_bytes(count * DEGREE * 4).view(np.int32).reshape(count, DEGREE)
    edges[:] = read(index.pipnn.graph).reshape(count, DEGREE)
    linked = np.flatnonzero(edges[:, 0] >= 0) if (edges[:, 0] >= 0).any() else np.array([0])
    entries = (
        np.random.default_rng(0).permutation(linked)[: min(_ENTRIES, count // 16)].astype(np.int32)
    )
    # PiPNN leaves the copies of a row out of the graph and chains them. Follow the chain.
    copies = read(index.pipnn.next_copy) if index.pipnn.next_copy.size() else np.full(count, -1)
    edges[copies >= 0, -1] = copies[copies >= 0]
    np.copyto(edges, np.arange(count, dtype=np.int32)[:, None], where=edges < 0)
    edges.flags.writeable = entries.flags.writeable = False
    return Graph(edges, entries), copies


def build_graph(table: Table, moments: Moments) -> CalibratedGraph:
    """Call this on a new thread: a thread that used OpenMP before a fork hangs after it."""
    graph, copies = _link(table.vectors)
    ones, weights = np.ones(len(moments.mean), np.float32), variance_weights(moments.spread)
    codes = make_codes(table, ones, NOT_LOCAL)
    plain = local = calibrate(
        table, graph, copies, [Weighing(codes, w, NOT_LOCAL) for w in (ones, weights)]
    )
    if len(table.spreads) and moments.spread.any():
        local_codes = make_codes(table, weights, moments.variance)
        local = calibrate(table, graph, copies, [Weighing(local_codes, weights, moments.variance)])
    return CalibratedGraph(graph, codes, weights, np.array([plain, local]))


def _layout(segment: Segment, entries: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    count, dimension = segment.vectors.shape
    return {
        "owner": ("<u8", (2,)),
        "edges": ("<i4", (count, DEGREE)),
        "entries": ("<i4", (entries,)),
        "packed": ("u1", (count, code_width(dimension))),
        "scales": ("<f4", (count,)),
        **dict.fromkeys(("center", "steps", "zeros", "weights"), ("<f4", (dimension,))),
        "curves": ("<f8", (2, 2, len(MARGINS))),
    }


def write_graph(writer: ArrayWriter, built: CalibratedGraph, segment: Segment) -> None:
    arrays = {
        "owner": np.array([_LAYOUT_VERSION, segment.file.checksum], np.uint64),
        **built.graph._asdict(),
        **built.codes._asdict(),
        "weights": built.weights,
        "curves": built.curves,
    }
    for name, (dtype, _) in _layout(segment, len(built.graph.entries)).items():
        writer.add(name, dtype, arrays[name])
    writer.finish()


def parse_graph(file: ArrayFile, segment: Segment) -> CalibratedGraph | None:
    """Return None unless the file belongs to this segment and is safe for the kernels to follow."""
    arrays = file.arrays
    found = {name: (array.dtype, array.shape) for name, array in arrays.items()}
    layout = _layout(segment, np.size(arrays.get("entries", 0)))
    if found != {name: (np.dtype(dtype), shape) for name, (dtype, shape) in layout.items()}:
        return None
    graph = Graph(arrays["edges"], arrays["entries"])
    if arrays["owner"].tolist() != [_LAYOUT_VERSION, segment.file.checksum] or any(
        nodes.view(np.uint32).max(initial=0) >= segment.rows for nodes in graph
    ):
        return None
    values = (arrays[name] for name in ("scales", "center", "steps", "zeros", "weights"))
    misses = arrays["curves"][:, 0]
    if not all(np.isfinite(array).all() for array in (*values, misses)) or misses.min() <= 0:
        return None
    codes = Codes(*(arrays[name] for name in Codes._fields))
    return CalibratedGraph(graph, codes, arrays["weights"], arrays["curves"])
