"""Single adds, replacements and deletes with no `optimize()`, beside the index as it was fresh."""

import gc
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from tqdm import trange

import vecsel
from bench.corpus import Corpus, corpus_parser
from bench.harness import CACHE, SEED, Row, own_memory, race, report, timed

K, _QUERIES, _CHECKS = 10, 300, 40


class Soak:
    """The corpus in blocks of rows. A document holds one block, and deleted blocks come back."""

    def __init__(self, corpus: Corpus, passages: int, folder: Path) -> None:
        self._corpus, self._passages = corpus, passages
        self._random, self._texts = np.random.default_rng(SEED), corpus.table["text"].to_pylist()
        self._sizes = np.array([len(text.encode()) for text in self._texts])
        self._live = [(block, block) for block in range(len(self._texts) // passages)]  # id, block
        self._spare: list[int] = []
        self._made = len(self._live)
        ids = pa.array(np.arange(len(self._texts)) // passages)
        self.fresh = vecsel.Index(corpus.folder / f"fresh-{passages}.vecsel")
        if not len(self.fresh):
            table = corpus.table.select(["text", "vector"]).append_column("id", ids)
            self.fresh.ingest(table, id="id", vector="vector")
        self.index = vecsel.Index(shutil.copytree(self.fresh.path, folder / "index"))

    def _rows(self, block: int) -> slice:
        return slice(block * self._passages, (block + 1) * self._passages)

    def write(self) -> None:
        kind = self._random.choice(["add", "replace", "delete"]) if self._spare else "delete"
        if kind == "add":
            id, self._made = self._made, self._made + 1
        else:
            place = self._random.integers(len(self._live))
            self._live[place], self._live[-1] = self._live[-1], self._live[place]
            id, freed = self._live.pop()
            self._spare.append(freed)
        if kind == "delete":
            self.index.delete(id)
            return
        self._live.append((id, block := self._spare.pop(0)))
        rows = self._rows(block)
        self.index.add(
            vecsel.Document(id, passages=self._texts[rows], vectors=self._corpus.vectors[rows])
        )

    def _recall(self, queries: np.ndarray, live: np.ndarray) -> float:
        block_of, found = dict(self._live), 0
        for some in np.array_split(queries, 6):
            scores = (some * self.index.weights()) @ self._corpus.vectors.T
            scores[:, ~live] = -np.inf
            for row, hits in zip(scores, map(self.index.search, some), strict=True):
                blocks = (block_of[int(hit.document_id)] for hit in hits)
                rows = np.fromiter(blocks, int) * self._passages + [hit.passage for hit in hits]
                found += np.sum(row[rows] >= np.partition(row, -K)[-K] - 1e-6)
        return found / K / len(queries)

    def check(self, names: list[str]) -> Row:
        live = np.repeat(~np.isin(np.arange(len(self.fresh)), self._spare), self._passages)
        assert set(self.index) == {str(id) for id, _ in self._live}
        info, row = self.index.info(), {}
        for name in names:
            queries = self._corpus.queries[name][:_QUERIES]
            row[f"recall, {name}"] = self._recall(queries, live)
            seconds = race(
                {
                    index: lambda index=index, queries=queries: list(map(index.search, queries))
                    for index in (self.index, self.fresh)
                },
                rounds=3,
            )
            row[f"time to fresh, {name}"] = seconds[self.index] / seconds[self.fresh]
        data = self._sizes[live].sum() + live.sum() * self._corpus.vectors[0].nbytes
        gc.collect()
        return row | {
            "disk to data": info["disk_bytes"] / data,
            "memory, MB": own_memory() / 1e6,
            "segments": info["segments"],
        }


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--writes", type=int, default=20_000)
    parser.add_argument("--passages", type=int, default=50, help="of a document")
    parser.add_argument("--queries", nargs="+", default=["held-out"])
    arguments, seconds = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        soak = Soak(arguments.corpus, arguments.passages, Path(folder))
        rows = [{"writes": 0, **soak.check(arguments.queries)}]
        for done in trange(1, arguments.writes + 1, unit="write", mininterval=5):
            seconds.append(timed(soak.write)[0])
            if done % (arguments.writes // _CHECKS) == 0:
                rows.append({"writes": done, **soak.check(arguments.queries)})
        soak.index.verify()
    spread = [
        {"figure": name, "least": min(values), "median": np.median(values), "most": max(values)}
        for name, values in [
            *((name, [row[name] for row in rows]) for name in list(rows[0])[1:]),
            ("one write, s", seconds),
        ]
    ]
    settings = {**arguments.corpus.settings, "passages": arguments.passages}
    report(
        f"soak-{arguments.passages}",
        settings | {"seconds": sum(seconds)},
        checks=rows,
        spread=spread,
    )


if __name__ == "__main__":
    main()
