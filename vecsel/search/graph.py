"""Builds a large segment's graph with FAISS, and keeps it in a file with its codes and signs."""

from dataclasses import dataclass

import numpy as np

from vecsel.records import Doubles, Floats, Integers
from vecsel.search.calibration import MARGINS, Weighing, calibrate, likeness
from vecsel.search.codes import Codes, code_width, make_codes
from vecsel.search.exact import NOT_LOCAL, Table
from vecsel.search.links import DEGREE, link
from vecsel.search.signs import Signs, make_signs, turned_size
from vecsel.search.walk import Graph
from vecsel.store.arrays import ArrayFile, ArrayWriter, aligned_bytes
from vecsel.store.segment import Segment
from vecsel.weights import Moments, variance_weights

_ENTRIES = 256
_ALIKE = 0.98  # from this likeness, a search without weights is not calibrated on its own
_PLAIN_MISSES = 1.5  # it then misses about this many times as much at one margin, as measured
_LAYOUT_VERSION = 8  # raise it when codes, margins or arrays change meaning; old files are rebuilt


@dataclass(frozen=True, eq=False)
class CalibratedGraph:
    graph: Graph
    codes: Codes
    weights: Floats  # the global weights that it was calibrated with, besides none
    curves: Doubles  # (3, 2, margins): `calibrate` for none, for those, and for local weights


def _link(vectors: Floats, signs: Signs) -> tuple[Graph, Integers]:
    """Return the graph, and each row's next exact copy, or -1."""
    count = len(vectors)
    edges = aligned_bytes(count * DEGREE * 4).view(np.int32).reshape(count, DEGREE)
    copies = link(vectors, edges)
    linked = np.flatnonzero(edges[:, 0] >= 0) if (edges[:, 0] >= 0).any() else np.array([0])
    entries = (
        np.random.default_rng(0).permutation(linked)[: min(_ENTRIES, count // 16)].astype(np.int32)
    )
    edges[copies >= 0, -1] = copies[copies >= 0]  # so that a walk follows the chain
    np.copyto(edges, np.arange(count, dtype=np.int32)[:, None], where=edges < 0)
    edges.flags.writeable = entries.flags.writeable = False
    return Graph(edges, entries, signs), copies


def build_graph(table: Table, moments: Moments) -> CalibratedGraph:
    """Call this on a new thread: a thread that used OpenMP before a fork hangs after it."""
    ones, weights = np.ones(len(moments.mean), np.float32), variance_weights(moments.spread)
    codes = make_codes(table, ones, NOT_LOCAL)
    graph, copies = _link(table.vectors, make_signs(table, codes, ones, NOT_LOCAL))
    weighings = {"global": Weighing(codes, weights, NOT_LOCAL)}
    if likeness(weights, ones, codes.steps) < _ALIKE:
        weighings["none"] = Weighing(codes, ones, NOT_LOCAL)
    if len(table.spreads) and moments.spread.any():
        local_codes = make_codes(table, weights, moments.variance)
        weighings["local"] = Weighing(local_codes, weights, moments.variance)
    measured = calibrate(table, graph, copies, list(weighings.values()))
    curves = dict(zip(weighings, measured, strict=True))
    weighted = curves["global"]
    plain = curves.get("none", weighted * [[_PLAIN_MISSES], [1]])
    chosen = np.array([plain, weighted, curves.get("local", weighted)])
    return CalibratedGraph(graph, codes, weights, chosen)


def _layout(segment: Segment, entries: int) -> dict[str, tuple[str, tuple[int, ...]]]:
    count, dimension = segment.vectors.shape
    return {
        "owner": ("<u8", (2,)),
        "edges": ("<i4", (count, DEGREE)),
        "entries": ("<i4", (entries,)),
        "packed": ("u1", (count, code_width(dimension))),
        "scales": ("<f4", (count,)),
        **dict.fromkeys(("center", "steps", "zeros", "weights"), ("<f4", (dimension,))),
        "worst": ("<f4", (2,)),
        "lines": ("<f4", (count, turned_size(dimension) // 32)),
        "flips": ("<f4", (2, turned_size(dimension))),
        "curves": ("<f8", (3, 2, len(MARGINS))),
    }


def write_graph(writer: ArrayWriter, built: CalibratedGraph, segment: Segment) -> None:
    arrays = {
        "owner": np.array([_LAYOUT_VERSION, segment.file.checksum], np.uint64),
        **built.graph._asdict(),
        **built.codes._asdict(),
        **built.graph.signs._asdict(),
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
    graph = Graph(arrays["edges"], arrays["entries"], Signs._make(map(arrays.get, Signs._fields)))
    if arrays["owner"].tolist() != [_LAYOUT_VERSION, segment.file.checksum] or any(
        nodes.view(np.uint32).max(initial=0) >= segment.rows for nodes in graph[:2]
    ):
        return None
    values = (arrays[name] for name in (*Codes._fields[1:], "weights"))
    misses = arrays["curves"][:, 0]
    if not all(np.isfinite(array).all() for array in (*values, misses)) or misses.min() <= 0:
        return None
    codes = Codes(*(arrays[name] for name in Codes._fields))
    return CalibratedGraph(graph, codes, arrays["weights"], arrays["curves"])
