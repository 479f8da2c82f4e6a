"""An exported model, run by OpenVINO and `tokenizers`. This path imports no torch."""

import ctypes
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numba
import numpy as np

from vecsel.records import Floats
from vecsel.store.lock import letting_go
from vecsel.text.reference import (
    FINGERPRINT_PAIR,
    FINGERPRINT_TEXT,
    Pair,
    PairProfile,
    Profile,
    Task,
    TokenProfile,
    agree,
    score_alike,
    token_fingerprint,
    unpadded_batches,
)
from vecsel.text.tokens import Tokenizing, packs

_BATCH_TOKENS = 1024
_BULK_TOKENS = 8 * _BATCH_TOKENS  # from here it pays to compile the model a second time
_MOST_STREAMS = 8
_PACK_TOKENS = 320  # attention costs the square of this

Work = Iterator[tuple[list[int], list[Any]]]  # batches: their texts' places, and their inputs
Keep = Callable[[list[int], Floats], None]  # copies a batch's outputs, which the next overwrites


_networks: "weakref.WeakSet[_Network]" = weakref.WeakSet()


def _keep_for_good() -> None:
    """In a forked child, freeing a model would wait for threads that only the parent has."""
    for network in list(_networks):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(network))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_good)


def import_openvino() -> Any:
    """Import OpenVINO, which unless told otherwise reports the import to its makers."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


class _Network(Tokenizing):
    """`fields` are those of an encoding that the export takes as its inputs."""

    def __init__(self, folder: Path, fields: tuple[str, ...], *, float32: bool) -> None:
        """Without `float32`, run in bfloat16 or float16 on processors that have them."""
        super().__init__(folder)
        self._fields = fields
        _networks.add(self)
        # Read once, so that the cache may be deleted while this process runs.
        self._core, self._float32 = import_openvino().Core(), float32
        self._graph = self._core.read_model(str(folder / "model.xml"))
        self._request, self._lock = self._compile(1).create_infer_request(), threading.RLock()
        self._bulk_requests: list[Any] = []
        self._bulk_lock = threading.RLock()  # its own, so that a query never waits for an ingest

    def _compile(self, streams: int) -> Any:
        # Pinning would also tie the caller's thread, and any that it starts, to one core.
        options: dict[str, Any] = {"NUM_STREAMS": streams, "ENABLE_CPU_PINNING": False}
        if self._float32:
            options["INFERENCE_PRECISION_HINT"] = "f32"
        return self._core.compile_model(self._graph, "CPU", options)

    def _run(self, inputs: list[Any], width: int) -> Floats:
        outputs = np.empty((len(inputs), width), np.float32)
        self._infer(self._encodings(inputs), outputs.__setitem__)
        return outputs

    def _work(self, encodings: list[Any]) -> Work:
        for batch in unpadded_batches(encodings, _BATCH_TOKENS):
            columns = ([getattr(encodings[at], field) for at in batch] for field in self._fields)
            yield batch, [np.array(column, np.int64) for column in columns]

    def _infer(self, encodings: list[Any], keep: Keep) -> None:
        work = self._work(encodings)
        if sum(map(len, encodings)) >= _BULK_TOKENS:
            with letting_go(self._bulk_lock), self._bulk_lock:
                self._run_in_bulk(work, keep)
            return
        for batch, tensors in work:
            with letting_go(self._lock), self._lock:
                keep(batch, self._request.infer(tensors, share_outputs=True)[0])

    def _run_in_bulk(self, work: Work, keep: Keep) -> None:
        """Run batches side by side, which is a fifth faster than sharing each among the cores."""
        if not self._bulk_requests:
            streams = min(numba.config.NUMBA_NUM_THREADS, _MOST_STREAMS)
            compiled = self._compile(streams)
            self._bulk_requests = [compiled.create_infer_request() for _ in range(2 * streams)]
        running: deque[tuple[list[int], Any]] = deque()

        def collect() -> None:
            batch, request = running.popleft()
            request.wait()
            keep(batch, request.get_output_tensor().data)

        try:
            for (batch, tensors), request in zip(work, itertools.cycle(self._bulk_requests)):
                if len(running) == len(self._bulk_requests):
                    collect()
                running.append((batch, request))
                request.start_async(tensors)
        finally:  # also after Ctrl-C, so that the next call finds every request idle
            while running:
                collect()


class CompiledModel(_Network):
    def __init__(self, folder: Path, profile: dict[str, Any], *, float32: bool) -> None:
        super().__init__(folder, ("ids",), float32=float32)
        self.profile = Profile(**profile)

    def embed(self, texts: list[str], prompt: str, task: Task) -> Floats:
        return self._run([prompt + text for text in texts], len(self.profile.fingerprint))

    def intact(self) -> bool:
        probe = self.embed([FINGERPRINT_TEXT], "", "passage")[0]
        return agree(probe, self.profile.fingerprint, 0.999)


class CompiledPairModel(_Network):
    def __init__(self, folder: Path, profile: dict[str, Any], *, float32: bool) -> None:
        super().__init__(folder, ("ids", "type_ids"), float32=float32)
        self.profile = PairProfile(**profile)
        self._packed = len(self._graph.inputs) > len(self._fields)

    def _work(self, encodings: list[Any]) -> Work:
        """A few pairs differ in length, and would otherwise each read all the weights anew."""
        if not self._packed:
            yield from super()._work(encodings)
            return
        for batch in packs(encodings, range(len(encodings)), _PACK_TOKENS):
            pairs = [encodings[place] for place in batch]
            columns = [[getattr(pair, field) for pair in pairs] for field in self._fields]
            columns.append([np.arange(len(pair)) for pair in pairs])
            own = [np.concatenate(column, dtype=np.int64)[None] for column in columns]
            yield batch, [*own, np.flatnonzero(own[-1] == 0)[None]]

    def score(self, pairs: list[Pair]) -> Floats:
        return self._run(pairs, 1)[:, 0]

    def intact(self) -> bool:
        return score_alike(self.score([FINGERPRINT_PAIR]), [self.profile.fingerprint])


class CompiledTokenModel(_Network):
    def __init__(self, folder: Path, profile: dict[str, Any], *, float32: bool) -> None:
        super().__init__(folder, ("ids",), float32=float32)
        self.profile = TokenProfile(**profile)

    def embed_tokens(self, encodings: list[Any]) -> list[Floats]:
        found: dict[int, Floats] = {}
        self._infer(
            encodings, lambda batch, rows: found.update(zip(batch, rows.copy(), strict=True))
        )
        return [found[place] for place in range(len(encodings))]

    def intact(self) -> bool:
        return agree(token_fingerprint(self), self.profile.fingerprint, 0.999)
