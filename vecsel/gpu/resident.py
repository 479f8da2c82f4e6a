"""A segment on the card, and the rows among which its exact best are sure to be."""

import functools
import logging
import os
import threading
from collections.abc import Iterator

import numpy as np

from vecsel.gpu import scanners
from vecsel.progress import Progress
from vecsel.records import Doubles, Floats, Integers, Mask
from vecsel.search.codes import weighted_rows
from vecsel.search.exact import NOT_LOCAL, WHOLE, Job, Table
from vecsel.search.scope import Scope
from vecsel.store.batch import batch_rows
from vecsel.store.lock import letting_go
from vecsel.weights import local_drift

# Between vectors of length 1: the rounding of both, of the result, and of partial sums.
_ROUNDING = 5 * 2.0**-11
_MOST_DRIFT = 1e-3
_MOST_DEPTH = 1 << 16  # past this and 4k, too many rows tie for the card to be of use
_LISTED = 1 << 24  # rows fetched at once, for all queries

_turn = threading.RLock()  # FAISS's GPU resources serve one thread at a time
_owner: list[int] = []  # the process that has used the card; CUDA does not survive a fork
_log = logging.getLogger("vecsel")


class _Copy:
    """A segment's rows, weighted for a variance if one is given, centred, and of length up to 1."""

    def __init__(self, table: Table, weights: Floats, variance: Doubles) -> None:
        self.variance, self._table = variance, table
        self._rows = functools.partial(weighted_rows, table, weights, variance)
        count, size = len(table.vectors), batch_rows(table.vectors[0].nbytes)
        self._runs = [(start, min(start + size, count)) for start in range(0, count, size)]
        self._centre = self._rows(np.arange(0, count, -(-count // size))).mean(axis=0)
        self._radius = 1.0
        squares = (np.einsum("ij,ij->i", piece, piece, dtype="f8") for piece in self._pieces())
        self._radius = max(float(np.sqrt(max(map(np.max, squares)))), 1e-30)
        self._scanners: dict[type, scanners.Scanner] = {}

    def _pieces(self) -> Iterator[Floats]:
        with Progress("copying to the GPU", len(self._table.vectors), "passages") as bar:
            for start, stop in self._runs:
                yield (self._rows(np.arange(start, stop)) - self._centre) / np.float32(self._radius)
                bar.update(stop - start)

    def error(self, variance: Doubles) -> float:
        """Return the most by which a rough score can differ from the CPU's, on their scale."""
        drift = local_drift(self.variance, variance) if len(variance) else 0.0
        length = 1 + float(np.linalg.norm(self._centre.astype(np.float64))) / self._radius
        return _ROUNDING + (drift + 2e-6) * length

    def scanner(self, device: str, k: int, mask: Mask | None) -> scanners.Scanner:
        by_faiss = scanners.FaissScanner.can_serve(k, mask) and scanners.FaissScanner.is_installed()
        kind = scanners.FaissScanner if by_faiss else scanners.TorchScanner
        if kind not in self._scanners:
            rows, dimension = self._table.vectors.shape
            if scanners.has_room(device, rows, dimension):
                self._scanners[kind] = kind(device, (rows, dimension), self._pieces())
            elif scanners.TorchScanner in self._scanners:
                kind = scanners.TorchScanner
            else:
                raise MemoryError("the card has no room")
        return self._scanners[kind]


class Resident:
    def __init__(self, table: Table, device: str) -> None:
        self._table, self._device = table, device
        self._copies: dict[bool, _Copy] = {}  # by whether the weights are local
        self._failed = False

    def _copy(self, job: Job) -> _Copy:
        local = len(job.variance) > 0
        copy = self._copies.get(local)
        if copy is None or (local and local_drift(copy.variance, job.variance) > _MOST_DRIFT):
            self._copies.pop(local, None)
            weights = job.weights if local else np.ones_like(job.weights)
            copy = self._copies[local] = _Copy(self._table, weights, job.variance)
        return copy

    def _kth(self, scores: Floats, rows: Integers, k: int, *, distinct: bool) -> Floats:
        """Return each query's k-th score, or -inf where the list has too few documents."""
        if not distinct:
            return scores[:, min(k, scores.shape[1]) - 1]
        kth = np.full(len(scores), -np.inf, np.float32)
        for query, documents in enumerate(self._table.document_of[rows]):
            if len(firsts := np.sort(np.unique(documents, return_index=True)[1])) >= k:
                kth[query] = scores[query, firsts[k - 1]]
        return kth

    def _lists(self, job: Job, scope: Scope) -> Iterator[tuple[Integers, Integers | None]]:
        copy, k, mask = self._copy(job), job.scores.shape[1], scope.mask
        folded = job.queries.astype(np.float64) * (1 if len(job.variance) else job.weights)
        queries = (folded / np.linalg.norm(folded, axis=1)[:, None].clip(1e-300)).astype("f4")
        waiting, depth = np.arange(len(queries)), min(2 * k + 22, scope.count)
        own_mask, error = None if mask is WHOLE else mask, copy.error(job.variance)
        while len(waiting) and depth <= max(_MOST_DEPTH, 4 * k):
            scanner, unsure = copy.scanner(self._device, depth, own_mask), []
            for some in np.array_split(waiting, -(-len(waiting) * depth // _LISTED)):
                scores, rows = scanner.best(queries[some], depth, own_mask)
                # A row further than this below the k-th cannot overtake it.
                floors = self._kth(scores, rows, k, distinct=job.distinct)[:, None] - 2 * error
                sure = (scores[:, -1] < floors[:, 0]) | (depth == scope.count)
                yield some[sure], np.where(scores >= floors, rows, -1)[sure].astype(np.int32)
                unsure.append(some[~sure])
            waiting, depth = np.concatenate(unsure), min(8 * depth, scope.count)
        if len(waiting):
            yield waiting, None

    def shortlists(self, job: Job, scope: Scope) -> list[tuple[Integers, Integers | None]] | None:
        """Return groups of the job's queries, each with (queries, n) rows that end in -1s.

        In place of rows, None stands for the whole scope. If the card cannot serve, return None.
        """
        if self._failed or _owner not in ([], [os.getpid()]):
            return None
        if not len(self._table.spreads):  # local weights are then the global ones
            job = job._replace(variance=NOT_LOCAL)
        with letting_go(_turn), _turn:
            _owner[:] = [os.getpid()]
            try:
                return list(self._lists(job, scope))
            except (MemoryError, RuntimeError) as error:  # both libraries raise the latter
                _log.warning("a segment is searched on the CPU from now on: %s", str(error)[:200])
                self._failed, self._copies = True, {}
                return None
