"""Sentences a second through `Index.add`, beside each back end of sentence-transformers."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import vecsel
from bench.corpus import corpus_parser
from bench.harness import MODEL, NO_TELEMETRY, SEED, race, report
from vecsel.text.encoder import Encoder

_PEER = Path(__file__).with_name("encoding_peer.py")  # run as a file: its environment has no vecsel


def _least_cosine(first: np.ndarray, second: np.ndarray) -> float:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return round(float(((first * second).sum(axis=1) / lengths).min()), 5)


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument(
        "--peer-python", required=True, help="a Python with sentence-transformers[onnx,openvino]"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sentences", type=int, default=3000)
    parser.add_argument("--words", type=int, help="time passages of this length instead")
    arguments = parser.parse_args()
    column = arguments.corpus.table["text"]
    texts = column.take(
        np.random.default_rng(SEED).permutation(len(column))[: arguments.sentences]
    ).to_pylist()
    if arguments.words:
        runs = (column[start : start + 50].to_pylist() for start in range(0, 50 * len(texts), 50))
        texts = [" ".join(" ".join(run).split()[: arguments.words]) for run in runs]
        fit = Encoder(arguments.model, "cpu").fit  # the peer would cut longer ones off
        texts = [text for text in texts if len(fit(text, [(0, len(text))])) == 1]

    # The first is the reference.
    backends = [(sys.executable, "torch", "float32"), (sys.executable, "torch", "bfloat16")]
    backends += [(arguments.peer_python, backend, "default") for backend in ("onnx", "openvino")]
    rows, vectors, works = [], [], {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as peers:
        Path(folder, "texts.json").write_text(json.dumps(texts))
        for python, backend, dtype in backends:
            command = [python, "-P", _PEER, arguments.model, backend, dtype, folder]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            peer = peers.enter_context(
                subprocess.Popen(command, env=os.environ | NO_TELEMETRY, bufsize=0, **pipes)
            )
            chosen = json.loads(next(line for line in peer.stdout if line.startswith(b"{")))
            rows.append({"method": f"sentence-transformers, {backend} {dtype}", **chosen})
            works[rows[-1]["method"]] = lambda peer=peer: (
                peer.stdin.write(b"\n"),
                peer.stdout.readline(),
            )
            vectors.append(np.load(Path(folder, f"{backend} {dtype}.npy")))

        index = vecsel.Index(model=arguments.model)
        rows.append({"method": "vecsel"})
        works["vecsel"] = lambda: index.add(vecsel.Document("all", passages=texts))
        first = race(works, rounds=1, warm=False)
        close = {
            name: work
            for name, work in works.items()
            if first[name] < 1.5 * min(list(first.values())[:-1])
        }
        seconds = first | race(close | {"vecsel": works["vecsel"]}, rounds=5, warm=False)
    vectors.append(index.get("all").vectors)
    for row, encoded in zip(rows, vectors, strict=True):
        row["per second"] = len(texts) / seconds[row["method"]]
        row["least cosine"] = str(_least_cosine(encoded, vectors[0]))
    report(
        "encoding",
        {"model": arguments.model, "texts": len(texts), "words": arguments.words},
        encoding=rows,
    )


if __name__ == "__main__":
    main()
