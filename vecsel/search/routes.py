"""The choice of route for one segment: exact scores, a scan, a walk of its graph, or the GPU."""

import functools
import math
import os
import threading
from typing import TYPE_CHECKING

import numpy as np
from llvmlite.binding import get_host_cpu_features

from vecsel.devices import pick_device
from vecsel.progress import run_with_clock
from vecsel.records import Doubles, Floats, Integers
from vecsel.search.calibration import ROWS_PER_ESTIMATE, choose_margin, likeness
from vecsel.search.codes import Codes, make_codes
from vecsel.search.estimates import error_allowance
from vecsel.search.exact import NOT_LOCAL, Job, Table, search_exactly, search_lists
from vecsel.search.graph import CalibratedGraph, build_graph, parse_graph, write_graph
from vecsel.search.postings import Lexicon
from vecsel.search.refine import refine
from vecsel.search.scope import Scope, Scopes
from vecsel.search.sift import Sifter
from vecsel.search.signs import Signs, make_signs
from vecsel.search.tiled import is_tiled, scan_batch
from vecsel.search.walk import WALK_K, Limits, Scratch, make_scratch, walk
from vecsel.simd.building import AVX2_ONLY
from vecsel.store.files import Files
from vecsel.store.lock import letting_go
from vecsel.store.segment import Segment
from vecsel.threads import Spares
from vecsel.weights import Moments, local_drift

if TYPE_CHECKING:
    from vecsel.gpu.resident import Resident

EXACT_ROWS = 256  # up to here, codes save less than they cost
# From here, signs save more than they cost. With no quick way to count bits, they only save reads.
SIGN_ROWS = 3000 if AVX2_ONLY or get_host_cpu_features().get("avx512vpopcntdq") else 30_000
SIGN_DIMENSIONS = 129  # with fewer, codes take no more room than they do
REFINED_ROWS = 10_000  # from here fine codes outgrow the cache, and four bits save time
GRAPH_ROWS = 30_000  # from here, a segment gets a graph
GPU_ROWS = 30_000  # from here, a segment is searched on a GPU if there is one
CHECKED_BYTES = 1 << 27  # up to here, reading a whole segment adds little to a first search
_MOST_NARROWING = 2.5  # of the margin, as measured for k = 100
_TILE_GAIN = 1.5  # how much quicker a scan is for a batch
_FAMILIAR = 0.95  # least cosine between a search's weights and those a graph was calibrated with
_SAME = 0.999  # from here, what was measured with other weights does not matter


def search_device(device: str) -> str | None:
    return chosen if (chosen := pick_device(device)).startswith("cuda") else None


def _choose(graph: CalibratedGraph, job: Job, recall: float) -> tuple[float, float]:
    """Return a walk's margin and cost. Weights unlike the calibrated ones get no walk."""
    plain, weighted, local = graph.curves
    known = [(graph.weights, local)]
    if not len(job.variance):
        known = [(graph.weights, weighted), (np.ones_like(job.weights), plain)]
    cosines = [likeness(job.weights, weights, graph.codes.steps) for weights, _ in known]
    if max(cosines) < _FAMILIAR:
        return 0.0, math.inf
    same = [pair for pair, cosine in zip(known, cosines, strict=True) if cosine >= _SAME]
    choices = [choose_margin(curve, recall) for _, curve in same or known]
    return max(margin for margin, _ in choices), max(cost for _, cost in choices)


def _still_fit(codes: Codes, old: Doubles, new: Doubles) -> bool:
    """Tell whether local codes made under the old variance are off by far less than their error."""
    steps = codes.steps.astype(np.float64)
    length = math.sqrt(steps @ steps + np.square(codes.center, dtype=np.float64).sum())
    return bool(local_drift(old, new) * length <= 0.02 * steps.mean())


def _needs_no_codes(job: Job, scope: Scope, recall: float) -> bool:
    if recall == 1 and len(job.variance):  # local codes may be a bit stale
        return True
    return scope.count <= EXACT_ROWS * min(max(job.scores.shape[1] / 80, 1), 4)


def _refines(job: Job, scope: Scope) -> bool:
    """A batch is limited by its products instead, and a long list lets too many rows pass."""
    return len(job.queries) == 1 and scope.count >= REFINED_ROWS * max(job.scores.shape[1] / 50, 1)


def _sifts(job: Job, scope: Scope) -> bool:
    worthwhile = scope.count >= SIGN_ROWS and len(job.weights) >= SIGN_DIMENSIONS
    return worthwhile and (AVX2_ONLY or not is_tiled(job))  # only stripes beat tiles


class Router:
    """Holds what is derived from one segment. Codes and the graph are loaded when first needed."""

    def __init__(self, segment: Segment, files: Files, language: str, device: str) -> None:
        self.segment, self._files, self._device = segment, files, device
        if len(segment.file.buffer) <= CHECKED_BYTES:
            segment.check()
        self.scopes, self.lexicon = Scopes(segment), Lexicon(segment, files, language)
        self._graph: CalibratedGraph | None = None
        self._damaged_graph: tuple[int, int] | None = None
        self._codes: Codes | None = None
        self._local: tuple[Doubles, Doubles, Codes] | None = None  # made under, last fit, codes
        self._sifters: dict[bool, Sifter] = {}  # by whether the weights are local
        self._plan: tuple[Floats, bool, float, tuple[float, float]] | None = None
        self._scratches: Spares[Scratch] = Spares()
        self._turns: dict[int, threading.RLock] = {}  # by process

    @functools.cached_property
    def table(self) -> Table:
        own = self.segment
        return Table(own.vectors, own.document_of, own.first_rows, own.spread_of, own.spreads)

    @functools.cached_property
    def resident(self) -> "Resident | None":
        """The segment's place on a GPU. It is copied there when it is first searched."""
        if self.segment.rows < GPU_ROWS or (device := search_device(self._device)) is None:
            return None
        from vecsel.gpu.resident import Resident  # imports torch

        return Resident(self.table, device)

    def shortlists(self, job: Job, scope: Scope) -> list[tuple[Integers, Integers | None]] | None:
        """Return what the GPU leaves to be scored, or None if this search is for the CPU."""
        if self.resident is None or scope.count <= EXACT_ROWS:
            return None
        self.segment.check("vectors", "spreads")
        return self.resident.shortlists(job, scope)

    def search_on_gpu(self, job: Job, base: int, scope: Scope) -> bool:
        """Do as `search`, exactly, if a GPU can."""
        if (lists := self.shortlists(job, scope)) is None:
            return False
        for queries, rows in lists:
            if rows is not None:
                search_lists(self.table, job, base, queries, rows)
                continue
            job.redo(queries, lambda rest: search_exactly(self.table, rest, base, scope.rows))
        return True

    @property
    def has_graph(self) -> bool:
        """Whether a graph is loaded, or there is a file that has not been found damaged."""
        if self._graph is not None:
            return True
        return self._files.cache_stamp(self.segment, "graph") not in (None, self._damaged_graph)

    @property
    def needs_graph(self) -> bool:
        return self.segment.rows >= GRAPH_ROWS and self.graph() is None

    def build_graph(self, moments: Moments) -> None:
        """Needs the writer lock."""
        self.segment.check()
        label = f"building the graph of {self.segment.rows:,} passages"
        built = run_with_clock(label, functools.partial(build_graph, self.table, moments))
        self._graph, self._codes = built, None
        self._files.write_cache(
            self.segment, "graph", lambda writer: write_graph(writer, built, self.segment)
        )

    def graph(self) -> CalibratedGraph | None:
        if self._graph is None and self.segment.rows >= GRAPH_ROWS and self.has_graph:
            stamp = self._files.cache_stamp(self.segment, "graph")
            file = self._files.read_cache(self.segment, "graph")
            if graph := file and parse_graph(file, self.segment):
                self._graph, self._codes = graph, None
            else:
                self._damaged_graph = stamp
        return self._graph

    def _make_codes(self, weights: Floats, variance: Doubles, *, fine: bool = False) -> Codes:
        self.segment.check("vectors", "spreads")
        return make_codes(self.table, weights, variance, fine=fine)

    @functools.cached_property
    def _fine_codes(self) -> Codes:
        """For exact results: the worst rounding of four bits would rule out too few rows."""
        return self._make_codes(np.ones_like(self.table.vectors[0]), NOT_LOCAL, fine=True)

    def _codes_for(self, job: Job, graph: CalibratedGraph | None) -> Codes:
        if len(job.variance):
            local = self._local
            if local is None or local[1] is not job.variance:
                if local is not None and _still_fit(local[2], local[0], job.variance):
                    local = local[0], job.variance, local[2]
                else:
                    local = (
                        job.variance,
                        job.variance,
                        self._make_codes(job.weights, job.variance),
                    )
                self._local = local
            return local[2]
        if graph is not None:
            return graph.codes
        codes = self._codes or self._make_codes(np.ones_like(job.weights), NOT_LOCAL)
        self._codes = codes
        return codes

    def _turn(self) -> threading.RLock:
        """For what a batch's threads may all want at once. A forked child gets its own lock."""
        return self._turns.setdefault(os.getpid(), threading.RLock())

    def _sifter(self, job: Job, codes: Codes) -> Sifter:
        local = len(job.variance) > 0
        if (known := self._sifters.get(local)) is not None and known.codes is codes:
            return known
        with letting_go(turn := self._turn()), turn:
            if (known := self._sifters.get(local)) is None or known.codes is not codes:
                known = self._sifters[local] = Sifter(self.table, codes, self._signs(job, codes))
            return known

    def _signs(self, job: Job, codes: Codes) -> Signs:
        if (graph := self.graph()) is not None and codes is graph.codes:
            return graph.graph.signs
        self.segment.check("vectors", "spreads")
        weights = job.weights if len(job.variance) else np.ones_like(job.weights)
        return make_signs(self.table, codes, weights, job.variance)

    def _scan(self, job: Job, codes: Codes, base: int, scope: Scope, recall: float) -> None:
        if _sifts(job, scope):
            self._sifter(job, codes).sift(job, base, scope.rows, recall)
        else:
            scan_batch(self.table, codes, job, base, scope.rows, error_allowance(recall))

    def prepare(self, job: Job, scope: Scope, recall: float) -> None:
        """Load what `search` will need, before several threads each do so."""
        if _needs_no_codes(job, scope, recall):
            return
        if recall == 1:
            _ = self._fine_codes
        else:
            self.coded(job)

    def coded(self, job: Job) -> tuple[Job, Codes]:
        """Return the job as this segment's codes need it, and those codes."""
        # With no document of several passages here, local weights are the global ones.
        if len(job.variance) and not len(self.table.spreads):
            job = job._replace(variance=NOT_LOCAL)
        return job, self._codes_for(job, self.graph())

    def search(self, job: Job, base: int, scope: Scope, recall: float) -> None:
        """Offer the job this segment's best rows in scope. `base` numbers its first row."""
        if _needs_no_codes(job, scope, recall):
            search_exactly(self.table, job, base, scope.rows)
            return
        errors, budget = error_allowance(recall), scope.count // ROWS_PER_ESTIMATE
        if recall == 1:
            if _refines(job, scope):
                with letting_go(turn := self._turn()), turn:
                    coarse = self._codes_for(job, self.graph())
                refine(self.table, coarse, self._fine_codes, job, base, scope.rows)
            else:
                scan_batch(self.table, self._fine_codes, job, base, scope.rows, errors)
            return
        graph, (job, codes) = self.graph(), self.coded(job)
        margin, cost = self._margin(graph, job, recall) if graph else (0.0, math.inf)
        # A walk passes through the rows out of scope too, and grows with k.
        growth = math.sqrt(max(job.scores.shape[1] / WALK_K, 1))
        cost *= math.sqrt(growth * self.segment.rows / scope.count)
        if graph is None or cost > budget / (_TILE_GAIN if is_tiled(job) else 1):
            self._scan(job, codes, base, scope, recall)
            return
        most = self.segment.rows // ROWS_PER_ESTIMATE
        scratch = self._scratches.take() or make_scratch(codes, graph.graph, most)
        # Most of a long list lies well above its end, and is found with a narrower margin.
        limits = Limits(margin / min(growth, _MOST_NARROWING), errors, budget, hasty=True)
        gave_up, spent = walk(
            self.table, codes, graph.graph, job, base, scope.mask, limits, scratch
        )
        self._scratches.append(scratch)
        if gave_up:
            left = np.flatnonzero(spent < 0)
            job.redo(left, lambda rest: self._scan(rest, codes, base, scope, recall))

    def _margin(self, graph: CalibratedGraph, job: Job, recall: float) -> tuple[float, float]:
        plan, local = self._plan, len(job.variance) > 0
        if plan is None or plan[0] is not job.weights or plan[1] != local or plan[2] != recall:
            plan = self._plan = job.weights, local, recall, _choose(graph, job, recall)
        return plan[3]
