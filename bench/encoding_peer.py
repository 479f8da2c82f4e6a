"""Runs one sentence-transformers back end, in its own environment, once for each line of input."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import sentence_transformers


def main(name: str, backend: str, dtype: str, folder: str) -> None:
    texts = json.loads(Path(folder, "texts.json").read_text())
    options = {"dtype": dtype} if backend == "torch" else {}
    model = sentence_transformers.SentenceTransformer(
        name, device="cpu", backend=backend, model_kwargs=options
    )

    def seconds(batch_size: int, some: list[str] = texts) -> float:
        started = time.perf_counter()
        model.encode(some, batch_size=batch_size)
        return time.perf_counter() - started

    np.save(Path(folder, f"{backend} {dtype}.npy"), model.encode(texts))
    best = min((8, 16, 32, 64), key=lambda size: seconds(size, texts[: len(texts) // 3]))
    print(json.dumps({"version": sentence_transformers.__version__, "batch": best}), flush=True)
    for _ in sys.stdin:
        print(seconds(best), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
