"""Builds a large segment's graph with FAISS, and keeps it and its signs in two files."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from vecsel.records import Doubles, Floats, Integers
from vecsel.search.calibration import MARGINS, Weighing, calibrate
from vecsel.search.codes import Codes, code_width, make_codes
from vecsel.search.exact import NOT_LOCAL, Table
from vecsel.search.links import DEGREE, link
from vecsel.search.signs import Signs, sign_words
from vecsel.search.walk import Graph
from vecsel.store.arrays import ArrayFile, ArrayWriter, aligned_bytes
from vecsel.store.segment import Segment
from vecsel.weights import Moments, variance_weights

_ENTRIES = 256
_LAYOUT_VERSION = 6  # raise it when codes, margins or arrays change meaning; old files are rebuilt

_Layout = dict[str, tuple[str, tuple[int, ...]]]  # each array's type and shape


@dataclass(frozen=True, eq=False)
class CalibratedGraph:
    graph: Graph
    codes: Codes
    weights: Floats  # the global weights that it was calibrated with, besides none
    curves: Doubles  # (3, 2, margins): `calibrate` for none, for those, and for local weights


def _link(vectors: Floats) -> tuple[Graph, Integers]:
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
    return Graph(edges, entries), copies


def build_graph(table: Table, moments: Moments) -> CalibratedGraph:
    """Call this on a new thread: a thread that used OpenMP before a fork hangs after it."""
    graph, copies = _link(table.vectors)
    ones, weights = np.ones(len(moments.mean), np.float32), variance_weights(moments.spread)
    codes = make_codes(table, ones, NOT_LOCAL)
    weighings = [Weighing(codes, ones, NOT_LOCAL), Weighing(codes, weights, NOT_LOCAL)]
    if len(table.spreads) and moments.spread.any():
        local_codes = make_codes(table, weights, moments.variance)
        weighings.append(Weighing(local_codes, weights, moments.variance))
    curves = calibrate(table, graph, copies, weighings)
    return CalibratedGraph(graph, codes, weights, curves[[0, 1, -1]])


def _graph_layout(segment: Segment, entries: int) -> _Layout:
    count, dimension = segment.vectors.shape
    return {
        "edges": ("<i4", (count, DEGREE)),
        "entries": ("<i4", (entries,)),
        "packed": ("u1", (count, code_width(dimension))),
        "scales": ("<f4", (count,)),
        **dict.fromkeys(("center", "steps", "zeros", "weights"), ("<f4", (dimension,))),
        "curves": ("<f8", (3, 2, len(MARGINS))),
    }


def _signs_layout(segment: Segment) -> _Layout:
    groups, words, lanes = sign_words(*segment.vectors.shape)
    return {
        "words": ("<u8", (groups, words, lanes)),
        **dict.fromkeys(("gains", "errors"), ("<f4", (groups, lanes))),
        "flips": ("<f4", (2, 64 * words)),
    }


def _write(writer: ArrayWriter, segment: Segment, layout: _Layout, arrays: dict[str, Any]) -> None:
    writer.add("owner", "<u8", np.array([_LAYOUT_VERSION, segment.file.checksum], np.uint64))
    for name, (dtype, _) in layout.items():
        writer.add(name, dtype, arrays[name])
    writer.finish()


def _belongs(file: ArrayFile, segment: Segment, layout: _Layout) -> bool:
    found = {name: (array.dtype, array.shape) for name, array in file.arrays.items()}
    if found != {"owner": ("<u8", (2,)), **layout}:
        return False
    return bool(file.arrays["owner"].tolist() == [_LAYOUT_VERSION, segment.file.checksum])


def write_graph(built: CalibratedGraph, segment: Segment, writer: ArrayWriter) -> None:
    arrays = built.graph._asdict() | built.codes._asdict()
    arrays |= {"weights": built.weights, "curves": built.curves}
    _write(writer, segment, _graph_layout(segment, len(built.graph.entries)), arrays)


def parse_graph(file: ArrayFile, segment: Segment) -> CalibratedGraph | None:
    """Return None unless the file belongs to this segment and is safe for the kernels to follow."""
    arrays = file.arrays
    if not _belongs(file, segment, _graph_layout(segment, np.size(arrays.get("entries", 0)))):
        return None
    graph = Graph(arrays["edges"], arrays["entries"])
    if any(nodes.view(np.uint32).max(initial=0) >= segment.rows for nodes in graph):
        return None
    values = (arrays[name] for name in ("scales", "center", "steps", "zeros", "weights"))
    misses = arrays["curves"][:, 0]
    if not all(np.isfinite(array).all() for array in (*values, misses)) or misses.min() <= 0:
        return None
    codes = Codes(*(arrays[name] for name in Codes._fields))
    return CalibratedGraph(graph, codes, arrays["weights"], arrays["curves"])


def write_signs(signs: Signs, segment: Segment, writer: ArrayWriter) -> None:
    _write(writer, segment, _signs_layout(segment), signs._asdict())


def parse_signs(file: ArrayFile, segment: Segment) -> Signs | None:
    if not _belongs(file, segment, _signs_layout(segment)):
        return None
    return Signs(*(file.arrays[name] for name in Signs._fields))
