"""Times one sentence-transformers back end. It runs in that library's own environment."""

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

    def rate(sample: list[str], batch_size: int) -> float:
        started = time.perf_counter()
        vectors = model.encode(sample, batch_size=batch_size)
        seconds = time.perf_counter() - started
        np.save(Path(folder, "vectors.npy"), vectors)
        return len(sample) / seconds

    rate(texts[:100], 32)
    best = max((8, 16, 32, 64, 128), key=lambda size: rate(texts, size))
    rates = sorted(rate(texts, best) for _ in range(3))
    print(
        json.dumps(
            {"version": sentence_transformers.__version__, "batch": best, "per second": rates[1]}
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
