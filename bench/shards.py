"""Shards on a local Ray beside a single index: building, and the time of a query."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import vecsel
from bench.corpus import corpus_parser, row_of
from bench.harness import CACHE, MODEL, THREADS, Row, race, report, timed
from vecsel.integrations.ray import ShardedIndex, start_local

K = 10


def _searches(index: vecsel.Index | ShardedIndex, vectors: np.ndarray, texts: list[str]) -> Row:
    return {
        "one vector": (lambda: [index.search(query, K) for query in vectors[:200]], 200),
        "one document": (
            lambda: [index.search(query, K, document=7) for query in vectors[:200]],
            200,
        ),
        "one text, hybrid": (lambda: [index.search(text, K) for text in texts], len(texts)),
        "a batch, with its hits": (lambda: list(index.search_many(vectors, K)), len(vectors)),
    }


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("questions", type=Path, help="a parquet file with a `text` column")
    parser.add_argument("--shards", type=int, default=2)
    arguments = parser.parse_args()
    corpus, columns = arguments.corpus, {"id": "id", "vector": "vector"}
    vectors = corpus.queries["held-out"]
    texts = pq.read_table(arguments.questions)["text"][:200].to_pylist()
    start_local(num_cpus=THREADS)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        single, path = vecsel.Index(Path(folder, "single"), model=MODEL), Path(folder, "shards")
        alone, _ = timed(lambda: single.ingest(corpus.parquet, **columns))
        apart, _ = timed(
            lambda: ShardedIndex.build(
                corpus.parquet, path, shards=arguments.shards, model=MODEL, **columns
            )
        )
        rows = [{"work": "building, s", "single": alone, "shards": apart}]
        with ShardedIndex(path) as sharded:
            both = {"single": single, "shards": sharded}
            works = {name: _searches(index, vectors, texts) for name, index in both.items()}
            for work, (_, count) in works["single"].items():
                seconds = race({name: works[name][work][0] for name in both}, rounds=5)
                rows.append(
                    {
                        "work": f"{work}, ms",
                        **{name: 1000 * took / count for name, took in seconds.items()},
                    }
                )
            truth = [set(map(row_of, hits)) for hits in single.search_many(vectors, K, recall=1.0)]
            recalls = {
                name: np.mean(
                    [
                        len(right & set(map(row_of, hits))) / K
                        for right, hits in zip(truth, index.search_many(vectors, K), strict=True)
                    ]
                )
                for name, index in both.items()
            }
            rows.append({"work": "recall", **recalls})
        size = sum(file.stat().st_size for file in path.rglob("*"))
    settings = {"shards": arguments.shards, "disk bytes a passage": size / len(corpus.vectors)}
    report("shards", corpus.settings | settings, overhead=rows)


if __name__ == "__main__":
    main()
