"""Runs the GPU tests, then times search and encoding beside torch. It downloads nothing."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import vecsel
from bench.harness import CACHE, SEED, Row, race, report
from vecsel.devices import pick_device
from vecsel.search import routes

K, _DIMENSION, _DOCUMENT = 10, 384, 1000
_NEED_MODELS = "encoder or auto_answers or keywords"


def _tests() -> int:
    from huggingface_hub import scan_cache_dir
    from huggingface_hub.errors import CacheNotFound

    try:
        cached = (
            sum(
                "MiniLM-L6" in repo.repo_id or "qnli" in repo.repo_id
                for repo in scan_cache_dir().repos
            )
            >= 3
        )
    except CacheNotFound:
        cached = False
    folder = Path(__file__).parent.parent / "tests"
    files = [folder / f"test_{name}.py" for name in ("gpu", "routes", "keywords")]
    chosen = "gpu" if cached else f"gpu and not ({_NEED_MODELS})"
    command = [sys.executable, "-m", "pytest", "-q", "--numprocesses=0", *files, "-k", chosen]
    return subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}).returncode


def _search(rows: int, device: str, folder: Path) -> list[Row]:
    """The scan is exact, so its time and its recall do not depend on the vectors being real."""
    generator = torch.Generator(device).manual_seed(SEED)
    vectors = torch.randn(rows, _DIMENSION, device=device, generator=generator)
    vectors /= vectors.norm(dim=1, keepdim=True)
    queries = vectors[:1000].roll(1, 1).cpu().numpy()
    index = vecsel.Index(folder / "index", device=device)
    blocks = enumerate(vectors.split(_DOCUMENT))
    index.add(vecsel.Document(number, vectors=block.cpu().numpy()) for number, block in blocks)
    weighted = queries * index.weights()

    def baseline(some: np.ndarray) -> np.ndarray:
        pieces = torch.from_numpy(some).to(device).split(max((1 << 30) // rows, 1))
        return (
            torch.cat([torch.topk(piece @ vectors.T, K).indices for piece in pieces]).cpu().numpy()
        )

    found = [
        [int(hit.document_id) * _DOCUMENT + hit.passage for hit in hits]
        for hits in index.search_many(queries, K)
    ]
    pairs = zip(found, baseline(weighted).tolist(), strict=True)
    recall = np.mean([len({*ours} & {*right}) / K for ours, right in pairs])
    half = vectors[: rows // 2]  # as many bytes as the scan reads
    seconds = race(
        {
            "one": lambda: [index.search(query, K) for query in queries[:50]],
            "their one": lambda: [baseline(query[None]) for query in weighted[:50]],
            "floor": lambda: [half.sum().item() for _ in range(50)],
            "batch": lambda: index.search_many(queries, K),
            "their batch": lambda: baseline(weighted),
        },
        rounds=3,
    )
    return [
        {
            "method": name,
            "recall": own,
            "one, ms": 20 * seconds[one],
            "queries/s": 1000 / seconds[batch],
        }
        for name, own, one, batch in (
            ("vecsel", recall, "one", "batch"),
            ("float32 torch.topk", 1.0, "their one", "their batch"),
        )
    ] + [
        {
            "method": "reading its bytes",
            "one, ms": 20 * seconds["floor"],
            "GB/s": 50 * half.nbytes / seconds["floor"] / 1e9,
        }
    ]


def _encoding(count: int, device: str, folder: Path) -> list[Row]:
    """The model has MiniLM's shape and random weights, which take just as long."""
    from sentence_transformers import SentenceTransformer
    from transformers import BertConfig, BertModel, BertTokenizer

    words, random = [f"w{number}" for number in range(30_000)], np.random.default_rng(SEED)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    shape = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    BertModel(BertConfig(vocab_size=len(vocabulary), **shape)).save_pretrained(
        model := folder / "model"
    )
    BertTokenizer({word: place for place, word in enumerate(vocabulary)}).save_pretrained(model)
    sizes = random.integers(6, 40, count)
    texts = [
        " ".join(words[pick] for pick in random.integers(len(words), size=size)) for size in sizes
    ]
    ours = vecsel.Index(model=model, device=device)
    theirs = SentenceTransformer(str(model), device=device)
    works = {
        "vecsel": lambda: ours.encode(texts, kind="passage"),
        "sentence-transformers": lambda: theirs.encode(texts, normalize_embeddings=True),
    }
    cosine = float((works["vecsel"]() * works["sentence-transformers"]()).sum(axis=1).min())
    return [
        {
            "method": name,
            "sentences/s": count / took,
            "least cosine": cosine if name == "vecsel" else None,
        }
        for name, took in race(works, rounds=3, warm=False).items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--sentences", type=int, default=20_000)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--on-cpu", action="store_true", help="only to try this script out")
    arguments = parser.parse_args()
    device = "cpu" if arguments.on_cpu else pick_device("cuda")
    routes.search_device = lambda name: device
    status = 0 if arguments.no_tests else _tests()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        search = _search(arguments.rows, device, Path(folder))
        encoding = _encoding(arguments.sentences, device, Path(folder))
    card = "none" if arguments.on_cpu else torch.cuda.get_device_name()
    settings = {
        "card": card,
        "rows": arguments.rows,
        "tests passed": status == 0 and not arguments.no_tests,
    }
    report("gpu", settings, search=search, encoding=encoding)
    return status


if __name__ == "__main__":
    sys.exit(main())
