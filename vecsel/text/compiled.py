"""An exported model, run by OpenVINO and `tokenizers`. This path imports no torch."""

import os
import threading
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from vecsel.records import Floats
from vecsel.text.reference import Profile, Task

_BATCH_TOKENS = 1024


def import_openvino() -> Any:
    """Import OpenVINO, which unless told otherwise reports the import to its makers."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


class CompiledModel:
    def __init__(self, folder: Path, profile: Profile, *, float32: bool) -> None:
        """Without `float32`, run in bfloat16 or float16 on processors that have them."""
        self.profile = profile
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # Pinning would also tie the caller's thread, and any that it starts, to one core.
        options = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        if float32:
            options["INFERENCE_PRECISION_HINT"] = "f32"
        compiled = import_openvino().Core().compile_model(str(folder / "model.xml"), "CPU", options)
        self._request, self._lock = compiled.create_infer_request(), threading.Lock()

    def _tokens(self, texts: list[str]) -> list[list[int]]:
        if len(texts) == 1:  # a batch would wake a pool of threads
            return [self._tokenizer.encode(texts[0]).ids]
        return [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]

    def count(self, texts: list[str]) -> list[int]:
        return list(map(len, self._tokens(texts)))

    def embed(self, texts: list[str], prompt: str, task: Task) -> Floats:
        # Texts of one length go together, so nothing is padded and none depends on its batch.
        tokens, by_length = self._tokens([prompt + text for text in texts]), defaultdict(list)
        for place, ids in enumerate(tokens):
            by_length[len(ids)].append(place)
        vectors = np.empty((len(texts), len(self.profile.fingerprint)), np.float32)
        for length, places in sorted(by_length.items(), reverse=True):
            size = max(1, _BATCH_TOKENS // max(length, 1))
            for start in range(0, len(places), size):
                batch = places[start : start + size]
                ids_in = np.array([tokens[place] for place in batch], np.int64)
                with self._lock:
                    vectors[batch] = self._request.infer([ids_in], share_outputs=True)[0]
        return vectors
