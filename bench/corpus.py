"""Builds the corpus that the benchmarks share, from Debian's packages or from your parquet file."""

import argparse
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tqdm import tqdm

import vecsel
from bench.harness import CACHE, MODEL, SEED
from bench.sentences import FIRST_ROWS, MORE_PACKAGES, PACKAGES, package_sentences
from vecsel.text.encoder import Encoder

DOCUMENT_PASSAGES = 50
QUERIES = 1000


@dataclass
class Corpus:
    """`corpus.parquet` has id, text, vector, source and place; 50 rows make a document.

    Each document has a random `place` from 0 to 1, by which to filter.
    """

    folder: Path

    @property
    def parquet(self) -> Path:
        return self.folder / "corpus.parquet"

    @cached_property
    def table(self) -> pa.Table:
        return pq.read_table(self.parquet)

    @cached_property
    def vectors(self) -> np.ndarray:
        return _matrix(self.table["vector"])

    @cached_property
    def queries(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.folder / "queries.npz"))

    @cached_property
    def questions(self) -> np.ndarray:
        """Up to 1,000 questions, as evenly from all sets as their sizes allow."""
        sets = [queries for name, queries in self.queries.items() if name != "held-out"]
        turns = np.concatenate([np.arange(len(queries)) for queries in sets])
        return np.concatenate(sets)[np.argsort(turns, kind="stable")[:QUERIES]]

    @property
    def settings(self) -> dict[str, object]:
        return {
            "corpus": self.folder.name,
            "rows": len(self.vectors),
            "dimension": self.vectors.shape[1],
        }

    def index(self) -> vecsel.Index:
        """Open the corpus's index, which is built once."""
        index = vecsel.Index(self.folder / "index.vecsel")
        if not len(index):
            index.ingest(self.parquet, id="id", vector="vector")
        index.optimize()
        return index


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--corpus", type=lambda name: Corpus(CACHE / name), default="sentences", help="its name"
    )
    return parser


def row_of(hit: vecsel.Hit) -> int:
    return int(hit.document_id) * DOCUMENT_PASSAGES + hit.passage


def _matrix(column: pa.ChunkedArray) -> np.ndarray:
    return np.array(column.combine_chunks().flatten(), np.float32).reshape(len(column), -1)


def _debian_table(rows: int) -> pa.Table:
    sources: dict[str, str] = {}
    for package in PACKAGES + MORE_PACKAGES * (rows > FIRST_ROWS):
        for sentence in package_sentences(package, CACHE / "packages"):
            sources.setdefault(sentence, package)
    return pa.table({"text": list(sources), "source": list(sources.values())})


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--parquet", type=Path, help="your own rows, instead of Debian's")
    parser.add_argument("--text", default="text", help="its text column")
    parser.add_argument("--vector", help="its vector column; without one, the text is encoded")
    parser.add_argument(
        "--questions", type=Path, nargs="*", default=[], help="parquet files with a `text` column"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=400_000)
    arguments = parser.parse_args()

    if arguments.parquet:
        names = {arguments.text: "text"} | (
            {arguments.vector: "vector"} if arguments.vector else {}
        )
        table = pq.read_table(arguments.parquet, columns=list(names)).rename_columns(names)
        table = table.append_column(
            "source", pa.array((np.arange(len(table)) * 4 // len(table)).astype(str))
        )
    else:
        table = _debian_table(arguments.rows)
    random = np.random.default_rng(SEED)
    held_out = random.choice(len(table), min(QUERIES, len(table) // 10), replace=False)
    rest = np.delete(np.arange(len(table)), held_out)
    documents = rest[: len(rest) - len(rest) % DOCUMENT_PASSAGES].reshape(-1, DOCUMENT_PASSAGES)
    rows = random.permutation(documents)[: arguments.rows // DOCUMENT_PASSAGES].ravel()
    table = table.take(np.concatenate([rows, held_out]))

    queries = {}
    if not arguments.vector or arguments.questions:
        encoder = Encoder(arguments.model, "auto")
    for path in arguments.questions:
        texts = pq.read_table(path)["text"]
        name = path.parent.name if path.stem == "questions" else path.stem
        queries[name] = encoder.encode_queries(
            texts.take(random.permutation(len(texts))[:QUERIES]).to_pylist()
        )
    if arguments.vector:
        vectors = _matrix(table["vector"])
    else:
        starts = tqdm(range(0, len(table), 8192), "encoding", unit="batch")
        vectors = np.concatenate(
            [
                encoder.encode_passages(table["text"][start : start + 8192].to_pylist())
                for start in starts
            ]
        )

    corpus, count = arguments.corpus, len(rows)
    for built in (*corpus.folder.glob("*.vecsel"), corpus.folder / "peers"):
        shutil.rmtree(built, ignore_errors=True)
    corpus.folder.mkdir(parents=True, exist_ok=True)
    places = random.permutation(count // DOCUMENT_PASSAGES)
    columns = {
        "id": np.arange(count) // DOCUMENT_PASSAGES,
        "text": table["text"][:count],
        "vector": pa.FixedSizeListArray.from_arrays(vectors[:count].ravel(), vectors.shape[1]),
        "source": table["source"][:count],
        "place": np.repeat(places / len(places), DOCUMENT_PASSAGES),
    }
    pq.write_table(pa.table(columns), corpus.parquet)
    np.savez(corpus.folder / "queries.npz", **{"held-out": vectors[count:]}, **queries)
    print(f"wrote {count:,} rows to {corpus.parquet}")


if __name__ == "__main__":
    main()
