"""An exported model, run by OpenVINO and `tokenizers`. This path imports no torch."""

import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from vecsel.records import Floats
from vecsel.text.reference import (
    FINGERPRINT_PAIR,
    FINGERPRINT_TEXT,
    Pair,
    PairProfile,
    Profile,
    Task,
    agree,
    score_alike,
)

_BATCH_TOKENS = 1024


def import_openvino() -> Any:
    """Import OpenVINO, which unless told otherwise reports the import to its makers."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


class _Network:
    """`fields` are those of an encoding that the export takes as its inputs."""

    def __init__(self, folder: Path, fields: tuple[str, ...], *, float32: bool) -> None:
        """Without `float32`, run in bfloat16 or float16 on processors that have them."""
        self._fields = fields
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # Pinning would also tie the caller's thread, and any that it starts, to one core.
        options = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        if float32:
            options["INFERENCE_PRECISION_HINT"] = "f32"
        compiled = import_openvino().Core().compile_model(str(folder / "model.xml"), "CPU", options)
        self._request, self._lock = compiled.create_infer_request(), threading.Lock()

    def _encodings(self, inputs: list[Any]) -> list[Any]:
        if len(inputs) > 16:  # for fewer, waking a pool of threads costs more than it saves
            return list(self._tokenizer.encode_batch_fast(inputs))
        encode = self._tokenizer.encode
        return [encode(item) if isinstance(item, str) else encode(*item) for item in inputs]

    def count(self, inputs: list[Any]) -> list[int]:
        return list(map(len, self._encodings(inputs)))

    def _run(self, inputs: list[Any], width: int) -> Floats:
        # Texts of one length go together, so nothing is padded and none depends on its batch.
        encodings, by_length = self._encodings(inputs), defaultdict(list)
        for place, encoding in enumerate(encodings):
            by_length[len(encoding)].append(place)
        outputs = np.empty((len(inputs), width), np.float32)
        for length, places in sorted(by_length.items(), reverse=True):
            size = max(1, _BATCH_TOKENS // max(length, 1))
            for start in range(0, len(places), size):
                batch = places[start : start + size]
                tensors = [
                    np.array([getattr(encodings[place], field) for place in batch], np.int64)
                    for field in self._fields
                ]
                with self._lock:
                    outputs[batch] = self._request.infer(tensors, share_outputs=True)[0]
        return outputs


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

    def score(self, pairs: list[Pair]) -> Floats:
        return self._run(pairs, 1)[:, 0]

    def intact(self) -> bool:
        return score_alike(self.score([FINGERPRINT_PAIR]), [self.profile.fingerprint])
